import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from keepgate.core.errors import KeepgateError
from keepgate_models.bundled import model_path
from support.clouds import FaultyCloud, reply
from support.echo_model import PLUGIN
from support.gateway import Gateway, eventually, own, write_config

POLICY = {"policy": {"low": 0.5, "high": 0.8}}


def post(url, request):
    return httpx.post(f"{url}/v1/predict", json=request, trust_env=False, timeout=60)


@pytest.mark.slow
def test_a_stuck_model_blocks_no_probe_and_overload_gets_503(tmp_path):
    gate = tmp_path / "gate"
    config = POLICY | {"edge": {"plugin": PLUGIN}, "server": {"max_pending": 8}}
    with Gateway(tmp_path, config) as gateway, ThreadPoolExecutor(8) as pool:
        held = [pool.submit(post, gateway.url, {"input": {"until": str(gate)}}) for _ in range(8)]
        try:
            eventually(lambda: gateway.metric("keepgate_pending_examples") == 8)
            assert gateway.http.get("/healthz").status_code == 200
            refused = post(gateway.url, {"input": [0, 1]})
        finally:
            gate.touch()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert [call.result().json()["outcome"] for call in held] == ["kept"] * 8


@pytest.mark.slow
def test_sigterm_drains_requests_in_flight(tmp_path):
    with FaultyCloud(reply({"prediction": "late"}, delay=1)) as cloud, ThreadPoolExecutor() as pool:
        with Gateway(
            tmp_path, POLICY | {"cloud": {"url": cloud.url, "deadline": "30s"}}
        ) as gateway:
            call = pool.submit(post, gateway.url, own("a", 0.6))
            eventually(lambda: cloud.calls)
            assert gateway.stop(signal.SIGTERM) == 0
        answer = call.result().json()
    assert answer["prediction"] == "late"
    with Gateway(tmp_path) as gateway:
        assert gateway.decision(answer["id"])["cloud"]["prediction"] == "late"


@pytest.mark.slow
def test_two_gateways_pointed_at_each_other_do_not_loop(tmp_path):
    def asking(other):
        cloud = {"url": f"{other.url}/v1/predict", "deadline": "30s"}
        return POLICY | {"edge": {"plugin": PLUGIN}, "cloud": cloud}

    with Gateway(tmp_path / "a", POLICY) as first, Gateway(tmp_path / "b", asking(first)) as second:
        first.reconfigure(asking(second))
        assert first.predict({"input": [0.4, 0.4]})["outcome"] == "abstained"
        for gateway in (first, second):
            assert sum(gateway.stats()["decisions"].values()) == 1


@pytest.mark.slow
def test_a_gateway_with_no_cascade_left_running_is_alive_but_not_ready(tmp_path):
    lost = POLICY | {"edge": {"model": "absent.onnx"}}
    with Gateway(tmp_path, {"cascades": {"sound": POLICY, "lost": lost}}) as gateway:
        assert gateway.http.get("/readyz").status_code == 200
        write_config(gateway.config, {"cascades": {"lost": lost}})
        eventually(lambda: gateway.http.get("/readyz").status_code == 503)
        assert gateway.http.get("/v2/health/ready").status_code == 503
        for path in ("/healthz", "/metrics", "/openapi.json", "/dashboard/overview"):
            assert gateway.http.get(path).status_code == 200


@pytest.mark.slow
def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        gateway = Gateway(tmp_path, POLICY, port=taken.getsockname()[1])
        with pytest.raises(KeepgateError, match="choose another with --port"):
            gateway.start()


@pytest.mark.slow
def test_no_generated_request_gets_a_5xx(tmp_path):
    model = {"edge": {"model": model_path("fashion-relu"), "scores": "logits"}}
    for name, config in {"own": POLICY, "model": POLICY | model}.items():
        with Gateway(tmp_path / name, config) as gateway:
            run = subprocess.run(
                [
                    *(Path(sys.executable).with_name("schemathesis"), "run"),
                    *(f"{gateway.url}/openapi.json", "--seed", "1", "--max-examples", "25"),
                    *("--checks", "not_a_server_error,response_schema_conformance"),
                ],
                cwd=tmp_path,
                capture_output=True,
                text=True,
            )
            assert run.returncode == 0, run.stdout + run.stderr
            assert "a request failed" not in gateway.log
            assert name == "model" or sum(gateway.stats()["decisions"].values()) > 0
