"""Connections that are too many, too large or stalled, against a server in this process."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import pytest
import uvicorn

from keepgate.http.wire import connection
from keepgate.http.wire.connection import MAX_HEAD_BYTES, MAX_HEADERS, Connections
from support.clouds import until

GET = b"GET / HTTP/1.1\r\nhost: x\r\n"


async def app(scope, receive, send):
    size = 0
    while True:
        message = await receive()
        size += len(message.get("body", b""))
        if not message.get("more_body"):
            break
    await send({"type": "http.response.start", "status": 200, "headers": []})
    if scope["path"] == "/stream":
        await asyncio.sleep(0.6)
    body = b"x" * 2**24 if scope["path"] == "/large" else b"got %d" % size
    await send({"type": "http.response.body", "body": body})


@asynccontextmanager
async def serving():
    connections, writers = Connections(lambda: 0), []
    config = uvicorn.Config(app, http=connections.protocol, lifespan="off", log_config=None)
    config.load()
    state = uvicorn.server.ServerState()
    server = await asyncio.get_running_loop().create_server(
        lambda: connections.protocol(config=config, server_state=state, app_state={}),
        "127.0.0.1",
        0,
    )

    async def connect(sent=b""):
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        writers.append(writer)
        writer.write(sent)
        return reader

    sweeping = asyncio.create_task(connections.sweep())
    try:
        yield connect, connections
    finally:
        sweeping.cancel()
        for writer in writers:
            writer.transport.abort()
        server.close()
        await until(lambda: not state.tasks)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connection, "SWEEP_SECONDS", 0.02)
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.2)


async def status(reader):
    return int((await reader.readline()).split()[1])


def head_of(size):
    return GET + b"a: " + b"b" * (size - len(GET) - 7) + b"\r\n\r\n"


@pytest.mark.parametrize(
    ("sent", "wanted"),
    [
        (head_of(MAX_HEAD_BYTES), 200),
        (head_of(MAX_HEAD_BYTES + 1), 431),
        (b"GET /" + b"a" * MAX_HEAD_BYTES, 431),
        (GET + b"a: b\r\n" * (MAX_HEADERS - 1) + b"\r\n", 200),
        (GET + b"a: b\r\n" * MAX_HEADERS + b"\r\n", 431),
        (GET + b"a: b\r\n" * (MAX_HEADERS + 1), 431),
        (GET + b"transfer-encoding: chunked\r\n\r\n0\r\na: " + b"b" * 2 * MAX_HEAD_BYTES, 431),
        (b"\x16\x03\x01 a TLS greeting", 400),
    ],
    ids=["full", "over", "URL", "many", "too many", "never ending", "trailer", "not HTTP"],
)
async def test_headers_are_limited(sent, wanted):
    async with serving() as (connect, _):
        reader = await connect(sent)
        assert await status(reader) == wanted
        if wanted != 200:
            assert json.loads((await reader.read()).partition(b"\r\n\r\n")[2])["error"]


@pytest.mark.parametrize("chunked", [False, True])
async def test_bodies_and_earlier_requests_do_not_count_as_headers(chunked):
    body = b"x" * 300_000
    framed = b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    request = GET + (framed if chunked else b"content-length: 300000\r\n\r\n" + body)
    async with serving() as (connect, _):
        reader = await connect((request + head_of(20_000)) * 3)
        for ending in (b"got 300000", b"got 0") * 3:
            assert b"200 OK" in await reader.readuntil(ending)


async def test_requests_cannot_pile_up_on_one_connection():
    async with serving() as (connect, _):
        assert await (await connect((GET + b"\r\n") * 200)).read() == b""


async def test_stalled_callers_are_dropped_and_a_slow_reply_is_not(impatient):
    async with serving() as (connect, connections):
        silent, half_sent = await connect(), await connect(GET)
        slow = await connect(b"GET /stream HTTP/1.1\r\nconnection: close\r\n\r\n")
        await connect(b"GET /large HTTP/1.1\r\n\r\n")
        assert await silent.read() == b""
        assert await status(half_sent) == 408
        assert b"got 0" in await slow.read()
        await until(lambda: not connections.open)


async def test_an_idle_connection_makes_way_and_a_busy_one_does_not(monkeypatch):
    monkeypatch.setattr(connection, "SPARE_CONNECTIONS", 1)
    monkeypatch.setattr(connection, "SWEEP_SECONDS", 0.01)
    async with serving() as (connect, connections):
        idle = await connect()
        await until(lambda: any(each.idle_sweeps() for each in connections.open))
        await connect(GET + b"content-length: 5\r\n\r\n")
        assert await idle.read() == b""
        await until(lambda: any(each.cycle for each in connections.open))
        assert await status(await connect()) == 503
