"""Whatever keepgate does not answer passes through unchanged."""

import asyncio
import gzip
import json
import random
import socket
import ssl
import threading

import httpx
import pytest
import trustme
from aiohttp import web

from support.commands import refusal
from support.gateway import eventually
from support.model_servers import MODEL, model_server  # noqa: F401
from support.provider import KEY, Provider
from support.proxy import Proxy, chat, new_prompt, outcome, tickets

HOP = {b"host", b"connection", b"transfer-encoding"}


def end_to_end(headers):
    return sorted((name.lower(), value) for name, value in headers if name.lower() not in HOP)


def raw_call(proxy, request):
    with socket.create_connection(("127.0.0.1", proxy.port)) as connection:
        connection.sendall(request + b"\r\nConnection: close\r\n\r\n")
        return b"".join(iter(lambda: connection.recv(65536), b""))


@pytest.mark.parametrize(
    ("method", "target", "body"),
    [
        ("GET", "/v1/models?limit=2&after=a%2Fb+c&after=&x", b""),
        ("DELETE", "/v1/files/a%2Fb%20c", b""),
        ("PATCH", "/", b"\x00\xff"),
        ("POST", "/v1/predict", b'{"input": [1]}'),
        ("GET", "/metrics", b""),
        ("GET", "/v1/decisions/abc", b""),
        ("POST", "/v1/embeddings", b'{ "model":"m",\n"input": "caf\\u00e9", "n": 1.50 }'),
        ("POST", "/v1/chat/completions", json.dumps(chat("Once.", "refund"), indent=1).encode()),
        ("POST", "/v1/threads/t/messages", b'{"role": "user", "content": "hi"}'),
    ],
)
def test_request_and_reply_are_those_of_a_direct_call(proxy, provider, method, target, body):
    headers = [("authorization", f"Bearer {KEY}"), ("x-twice", "1"), ("x-twice", "2")]
    headers += [("content-type", "application/json"), ("accept-encoding", "identity")]

    def call(url):
        with httpx.Client(trust_env=False) as client:
            reply = client.request(method, url + target, content=body or None, headers=headers)
        asked = provider.seen[-1]
        sent = [pair for pair in end_to_end(asked.headers) if pair != (b"content-length", b"0")]
        got = [
            p for p in end_to_end(reply.headers.raw) if not p[0].startswith((b"x-keep", b"date"))
        ]
        assert len(reply.headers.get_list("date")) == 1
        return asked.method, asked.target, asked.body, sent, reply.status_code, got, reply.content

    assert call(proxy.url) == call(provider.url)


@pytest.mark.parametrize("body", [b"", b"[", b"[]", b'{"messages": 3}', b'{"messages": [{}]}'])
@pytest.mark.parametrize("route", ["chat/completions", "responses", "decisions", "messages"])
def test_a_malformed_call_is_the_providers_to_refuse(proxy, provider, route, body):
    async def refuse(request):
        return web.Response(status=422, body=await request.content.read())

    provider.special[f"/odd/{route}"] = refuse
    reply = proxy.http.post(f"/odd/{route}", content=body)
    assert (reply.status_code, reply.content, outcome(reply)) == (422, body, "relayed")


@pytest.mark.parametrize("status", [204, 302, 304, 400, 429, 500, 529])
def test_statuses_headers_and_compressed_bodies_come_back_as_given(proxy, provider, status):
    body = b"" if status in (204, 304) else gzip.compress(b'[{"error": 1}]')
    headers = [("retry-after-ms", "20"), ("set-cookie", "a=1"), ("set-cookie", "b=2")]
    headers += [("location", f"{provider.url}/elsewhere"), ("content-encoding", "gzip")]

    async def answer(request):
        return web.Response(status=status, body=body, headers=headers)

    provider.special["/status"] = answer
    with proxy.http.stream("GET", "/status") as reply:
        assert (reply.status_code, b"".join(reply.iter_raw())) == (status, body)
    assert set(headers) <= set(reply.headers.multi_items())
    assert proxy.http.head("/status").status_code == status
    proxy.http.cookies.clear()
    proxy.http.get("/v1/models")
    assert provider.seen[-1].target == "/v1/models"
    assert b"cookie" not in dict(end_to_end(provider.seen[-1].headers))


@pytest.mark.parametrize("known_length", [True, False])
@pytest.mark.parametrize("kind", ["multipart/form-data; boundary=x", "application/json"])
def test_an_upload_over_the_body_limit_passes_whole(proxy, provider, known_length, kind):
    body = random.Random(0).randbytes(2**20) * 18
    parts = (body[at : at + 2**16] for at in range(0, len(body), 2**16))
    proxy.http.post(
        "/v1/files", content=body if known_length else parts, headers={"content-type": kind}
    )
    asked = provider.seen.pop()
    assert asked.body == body
    assert (b"content-length" in dict(end_to_end(asked.headers))) == known_length


def test_a_stream_is_passed_on_as_it_comes_and_ends_when_the_caller_leaves(proxy, provider):
    ended = threading.Event()

    async def endless(request):
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(request)
        await stream.write(b"data: 1\n\n")
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    provider.special["/endless"] = endless
    with proxy.http.stream("POST", "/endless", json={}) as reply:
        parts = reply.iter_raw()
        assert next(parts) == b"data: 1\n\n"
        assert not ended.is_set()
    assert ended.wait(30)


def test_a_stream_that_breaks_off_does_not_end_well_for_the_caller(proxy, provider):
    async def breaking(request):
        stream = web.StreamResponse()
        await stream.prepare(request)
        await stream.write(b"data: 1\n\n")
        await asyncio.sleep(0.05)
        request.transport.abort()
        return stream

    provider.special["/breaking"] = breaking
    with pytest.raises(httpx.RemoteProtocolError):
        proxy.http.get("/breaking")


def test_no_request_can_choose_another_host(proxy, provider):
    with Provider() as other:
        host = other.url.removeprefix("http://").encode()
        for target in b"http://%b/x" % host, b"//%b/x" % host, b"/@%b/x" % host:
            raw_call(proxy, b"GET %b HTTP/1.1\r\nHost: %b" % (target, host))
            assert provider.seen[-1].target.endswith("/x")
        assert b" 400 " in raw_call(proxy, b"CONNECT %b HTTP/1.1\r\nHost: %b" % (host, host))
        assert b" 400 " in raw_call(proxy, b"GET /v1/../x HTTP/1.1\r\nHost: localhost")
        assert b" 403 " in raw_call(proxy, b"GET /v1/models HTTP/1.1\r\nHost: rebound.example")
        assert other.seen == []


@pytest.mark.parametrize(
    "said",
    [
        {"headers": {"X-Keepgate-Local-Only": "true"}, "json": chat("", "secret")},
        {"params": {"local_only": "true"}, "json": chat("", "secret")},
        {"json": chat("", "secret", local_only=True)},
        {"json": chat("", "secret", metadata={"localOnly": "true"})},
    ],
)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/embeddings"])
def test_local_only_is_refused_and_not_sent(proxy, provider, path, said):
    reply = proxy.http.post(path, **said)
    assert reply.status_code == 400 and "local_only" in reply.json()["error"]["message"]
    assert not any(b"secret" in each.body for each in provider.seen)


def test_a_field_of_the_callers_schema_may_be_named_local_only(proxy):
    schema = {"type": "object", "properties": {"local_only": {"type": "boolean"}}}
    form = {"format": {"type": "json_schema", "name": "n", "schema": schema}}
    assert proxy.post({"model": "m", "input": "x", "text": form}, "/v1/responses").is_success


@pytest.mark.slow
def test_it_relays_without_an_encoder_and_says_why(provider, tmp_path):
    (tmp_path / "empty").mkdir()
    prompt = new_prompt()
    with Proxy(tmp_path, provider.url, encoder=tmp_path / "empty") as proxy:
        for _, text in zip(range(40), tickets(), strict=False):
            reply = proxy.post(chat(prompt, text))
            assert (reply.status_code, outcome(reply)) == (200, "relayed")
        assert proxy.http.get("/keepgate/readyz").is_success
        eventually(lambda: "holds no ONNX models" in proxy.task(prompt)["reason"])
        assert proxy.task(prompt)["state"] == "relayed"


@pytest.mark.slow
def test_an_unreachable_provider_is_a_502_that_clients_can_read(tmp_path):
    with Provider() as gone:
        pass
    with Proxy(tmp_path, gone.url) as proxy:
        reply = proxy.post(chat("", "refund"))
    assert reply.status_code == 502
    assert "no reply from the provider" in reply.json()["error"]["message"]


@pytest.mark.slow
def test_https_proxy_and_a_private_authority(provider, tmp_path):
    authority, tunnels = trustme.CA(), []
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    async def tunnel(reader, writer):
        """Ends the tunnel itself, so that the provider's name is never looked up."""
        tunnels.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("provider.test").configure_cert(context)
        await writer.start_tls(context)
        line = (await reader.readuntil(b"\r\n\r\n")).split()[1]
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(line), line))
        await writer.drain()
        writer.close()

    starting = asyncio.start_server(tunnel, "127.0.0.1", 0)
    server = asyncio.run_coroutine_threadsafe(starting, provider.loop).result()
    env = {"https_proxy": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", "no_proxy": ""}
    with Proxy(tmp_path, "https://provider.test/base/", "tls: {ca: ca.pem}", env=env) as proxy:
        assert proxy.http.get("/v1/models").text == "/base/v1/models"
    provider.loop.call_soon_threadsafe(server.close)
    assert tunnels == [[b"CONNECT", b"provider.test:443"]]


@pytest.mark.slow
def test_its_own_pages_need_a_key_and_relayed_calls_do_not(provider, tmp_path):
    config, admin = "server: {keys: [{env: OWN_KEY, rights: [admin]}]}", "k" * 24
    with Proxy(tmp_path, provider.url, config, env={"OWN_KEY": admin}) as proxy:
        assert proxy.post(chat("", "refund")).is_success
        for page in "", "v1/tasks", "metrics", "review", "dashboard/overview", "nothing":
            assert proxy.http.get(f"/keepgate/{page}").status_code == 401
        own = {"authorization": f"Bearer {admin}"}
        assert proxy.http.get("/keepgate/v1/tasks", headers=own).is_success
        assert proxy.http.get("/keepgate").headers["location"] == "/keepgate/"
    assert not any("keepgate" in each.target for each in provider.seen)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["api.openai.com", "--budget", "0.02"], "like https://api.openai.com"),
        (["https://u:p@provider.test", "--budget", "0.02"], "no password"),
        (["https://provider.test"], "--budget 0.02"),
        (["https://provider.test", "--budget", "2"], "for 2%, give 0.02"),
        (["https://provider.test", "--budget", "0.1", "-c", "none.yaml"], "does not exist"),
        (["http://localhost:8000", "--budget", "0.02"], "own address"),
    ],
)
def test_a_mistaken_command_names_the_remedy(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("keepgate.cli.proxy.start_logging", lambda: None)
    assert words in refusal("proxy", *arguments)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_bytes_to_and_from_a_real_server_are_identical(model_server, tmp_path):  # noqa: F811
    """A recorder sits between keepgate and the server, since no two replies of it are alike."""
    with Provider() as recorder, Proxy(tmp_path, recorder.url) as proxy:
        recorded = []

        async def record(request):
            body = await request.content.read()
            async with httpx.AsyncClient(trust_env=False, timeout=300) as client:
                url = model_server.url.removesuffix("/v1") + request.raw_path
                reply = await client.request(request.method, url, content=body)
            recorded.append((body, reply.status_code, reply.content))
            kind = {"content-type": reply.headers.get("content-type", "text/plain")}
            return web.Response(status=reply.status_code, body=reply.content, headers=kind)

        ask = {"model": MODEL, "temperature": 0, "max_tokens": 8}
        ask["messages"] = [{"role": "user", "content": "Say café."}]
        calls = [("/v1/chat/completions", ask), ("/v1/chat/completions", ask | {"stream": True})]
        calls += [("/v1/messages", ask), ("/v1/chat/completions", {"model": MODEL})]
        for path, fields in calls:
            recorder.special[path], body = record, json.dumps(fields, indent=2).encode()
            reply = proxy.http.post(path, content=body)
            assert recorded[-1] == (body, reply.status_code, reply.content)
        assert [status for _, status, _ in recorded[:2]] == [200, 200]

    (folder := tmp_path / "direct").mkdir()
    with Proxy(folder, model_server.url.removesuffix("/v1")) as proxy:
        direct = httpx.get(f"{model_server.url}/models", trust_env=False).json()["data"]
        assert proxy.http.get("/v1/models").json()["data"][0]["id"] == direct[0]["id"]
        streamed = proxy.post(ask | {"stream": True}).text
        assert streamed.rstrip().endswith("data: [DONE]")
        assert len(streamed.split("data: ")) == len(recorded[1][2].split(b"data: "))
