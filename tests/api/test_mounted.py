"""The gateway as an app inside another, on synthetic decisions."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import msgspec
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from playwright.sync_api import expect

from keepgate import ConfigError, Reply, create_app
from keepgate.cli.main import main
from support import clouds
from support.browser import chromium, visit
from support.chat import ChatMock, local_server
from support.gateway import eventually, own, samples, write_config
from support.pages import HOW_TO
from support.reviewing import press

POLICY = {"policy": {"low": 0.5, "high": 0.8}}
PAGE = (HOW_TO / "../reference/fastapi.md").read_text()
TOKEN = {"authorization": "Bearer for-the-test"}


def host_of(config, seen):
    gate = create_app(config)
    app = FastAPI(lifespan=gate.router.lifespan_context)
    app.mount("/gate", gate)

    @app.middleware("http")
    async def note(request, call_next):
        seen.append(request.url.path)
        return await call_next(request)

    return app


def test_the_hosts_middleware_sees_every_request(tmp_path):
    seen = []
    with TestClient(host_of(write_config(tmp_path / "keepgate.yaml", POLICY), seen)) as http:
        reply = http.post("/gate/v1/predict", json=own("cat", 0.9)).json()
        http.post("/gate/v1/predict/batch", json={"items": [own("cat", 0.9)]}).raise_for_status()
        http.post("/gate/v1/feedback", json={"id": reply["id"], "label": "dog"}).raise_for_status()
        assert http.get(f"/gate/v1/decisions/{reply['id']}").json()["correct"] is False
        kept = "keepgate_decisions_total", frozenset({("outcome", "kept")})
        assert samples(http.get("/gate/metrics").text)[kept] == 2
        assert http.get("/gate/openapi.json").json()["servers"] == [{"url": "/gate"}]
        assert http.post("/v1/predict", json=own("cat", 0.9)).status_code == 404
    assert len(seen) == 7


def test_the_limits_on_a_body_hold_when_mounted(tmp_path):
    config = write_config(tmp_path / "keepgate.yaml", POLICY | {"server": {"max_body": 200}})
    with TestClient(host_of(config, [])) as http:
        refused = http.post("/gate/v1/predict", json=own("cat", 0.9, input="x" * 200))
        assert (refused.status_code, list(refused.json())) == (413, ["error"])
        assert http.post("/gate/v1/predict", content=b"{").status_code == 400


def test_a_chat_answer_streams_through_the_hosts_middleware(tmp_path):
    with ChatMock(local_server()) as edge:
        chat = {"task": "chat", "chat": {"url": edge.base_url, "model": "small"}}
        config = write_config(tmp_path / "keepgate.yaml", {"edge": chat, "policy": {"high": 0}})
        question = {"messages": [{"role": "user", "content": "Capital of France?"}], "stream": True}
        with TestClient(host_of(config, [])) as http:
            response = http.post("/gate/v1/chat/completions", json=question)
    assert response.headers["x-keepgate-outcome"] == "kept"
    assert "Paris" in response.text and response.text.endswith("data: [DONE]\n\n")


def test_an_app_starts_again_and_says_when_it_was_never_started(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gate = create_app(POLICY)
    refused = TestClient(gate).post("/v1/predict", json=own("cat", 0.9))
    assert refused.status_code == 503 and "lifespan" in refused.json()["error"]
    for kept in (1, 2):
        with TestClient(gate) as http:
            http.post("/v1/predict", json=own("cat", 0.9)).raise_for_status()
            eventually(lambda: http.get("/v1/stats").json()["decisions"]["kept"] == kept)  # noqa: B023


def test_a_bad_config_fails_when_the_app_is_made(tmp_path):
    with pytest.raises(ConfigError, match="absent"):
        create_app(write_config(tmp_path / "k.yaml", POLICY | {"edge": {"model": "absent.onnx"}}))


@pytest.mark.parametrize(("opted_out", "status"), [(False, 403), (True, 200)])
def test_with_no_keys_it_answers_beyond_loopback_only_if_told_to(tmp_path, opted_out, status):
    server = {"server": {"allow_unauthenticated": opted_out}}
    gate = create_app(write_config(tmp_path / "keepgate.yaml", POLICY | server))
    # The test client opens no socket. It only tells the app that it was reached at this address.
    with TestClient(gate, base_url="http://192.0.2.7") as http:
        assert http.get("/v1/stats").status_code == status
        assert http.get("/healthz").status_code == 200


@pytest.mark.parametrize("response_model", [None, Reply])
def test_a_hosts_route_can_return_a_reply(tmp_path, response_model):
    with TestClient(create_app(write_config(tmp_path / "keepgate.yaml", POLICY))) as http:
        sent = http.post("/v1/predict", json=own("cat", 0.9))
    app = FastAPI()
    reply = msgspec.json.decode(sent.content, type=Reply)
    app.get("/", response_model=response_model)(lambda: reply)
    assert TestClient(app).get("/").json() == sent.json()


@contextmanager
def serving_the_page(folder, blocks, prefix="/gate"):
    """The page's first Python blocks as service.py, under the `uvicorn` command."""
    code = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[:blocks]
    (folder / "service.py").write_text("\n".join(code).replace('"/gate"', f'"{prefix}"'))
    env = os.environ | {"SERVICE_TOKEN": "for-the-test", "PYTHONUNBUFFERED": "1"}
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "out").open("w") as out:
        command = [sys.executable, "-m", "uvicorn", "service:app", "--fd", str(listener.fileno())]
        with subprocess.Popen(
            command, cwd=folder, env=env, stdout=out, pass_fds=[listener.fileno()]
        ) as process:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            try:
                with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                    yield http
            finally:
                process.terminate()


@pytest.mark.slow
def test_status_finds_a_gateway_under_a_prefix_that_ends_in_v1(tmp_path, capsys):
    write_config(tmp_path / "keepgate.yaml", POLICY)
    with serving_the_page(tmp_path, blocks=1, prefix="/api/v1") as http:
        assert main(["status", str(http.base_url.join("/api/v1")), "--json"]) == 0
    assert '"role": "gateway"' in capsys.readouterr().out


def test_the_how_to_gives_authentication_cors_and_spans(tmp_path):
    pytest.importorskip("fastapi.telemetry", reason="this FastAPI does not trace by itself")
    server = re.search(r"^```yaml\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]
    write_config(tmp_path / "keepgate.yaml", "policy: {high: 0.8}\n" + server)
    site = {"origin": "https://app.example.com", "host": "api.example.com"}
    with serving_the_page(tmp_path, blocks=None) as http:

        def predict(headers):
            return http.post("/gate/v1/predict", json=own("cat", 0.9), headers=headers)

        assert predict(site).status_code == 401
        preflight = site | {"access-control-request-method": "POST"}
        assert http.options("/gate/v1/predict", headers=preflight).status_code == 200
        answered = predict(site | TOKEN)
        assert answered.json()["outcome"] == "kept"
        assert answered.headers["access-control-allow-origin"] == site["origin"]
        assert predict(TOKEN | {"origin": "https://other.example"}).status_code == 403
        eventually(lambda: '"name": "POST /gate/v1/predict"' in (tmp_path / "out").read_text())


@pytest.mark.slow
def test_the_mounted_dashboard_works_in_a_browser(tmp_path):
    watched = {"guard": {"limit": 0.05}, "review": {"rate": 1}, "ledger": {"store_inputs": True}}
    write_config(tmp_path / "keepgate.yaml", POLICY | watched)
    with chromium() as browser, serving_the_page(tmp_path, blocks=1) as http:
        items = [own("cat", 0.98)] * 400
        replies = http.post("/gate/v1/predict/batch", json={"items": items}).json()["items"]
        labels = [{"id": reply["id"], "label": "cat"} for reply in replies]
        http.post("/gate/v1/feedback", json=labels).raise_for_status()
        # `visit` fails on any request to an address outside this prefix.
        with visit(browser, f"{str(http.base_url).rstrip('/')}/gate") as page:
            expect(page.locator("#headline")).to_have_text("Yes, the budget is holding")
            page.goto(f"{page.url}docs")
            expect(page.get_by_text("Answer one example")).to_be_visible()


@pytest.mark.slow
def test_autopilots_screens_and_the_review_queue_work_when_mounted(tmp_path, capsys):
    with clouds.FaultyCloud(clouds.reply({"prediction": "cat"})) as cloud:
        config = {"autopilot": {"budget": 0.1}, "cloud": {"url": cloud.url, "deadline": "60s"}}
        config["edge"] = {"labels": ["cat", "dog"]}
        write_config(tmp_path / "keepgate.yaml", config)
        with chromium() as browser, serving_the_page(tmp_path, blocks=1) as http:
            batch = {"items": [own("cat", 0.9)] * 10}
            for _ in range(50):
                http.post("/gate/v1/predict/batch", json=batch).raise_for_status()
            url = f"{str(http.base_url).rstrip('/')}/gate"
            eventually(
                lambda: main(["status", url]) == 0 and "Yes, as far" in capsys.readouterr().out
            )
            with visit(browser, url) as page:
                expect(page.locator("#gauge")).to_contain_text("of 500 so far")
                edit = {"policy": {"always_escalate": ["dog"]}}
                write_config(tmp_path / "keepgate.yaml", config | edit)
                expect(page.locator("#timeline")).to_contain_text("always_escalate")
                page.screenshot(path=tmp_path / "mounted.png", full_page=True)
                page.locator("#next-step").get_by_role("link", name="/review").click()
                expect(page).to_have_url(f"{url}/review")
                page.click("#review-start")
                press(page, "2", "Saved: dog")
