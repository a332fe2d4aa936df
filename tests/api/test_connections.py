"""Connections that are too many, too large or stalled, against a server in this process."""

import asyncio
import http.client
import json
import re
import socket
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest
from fastapi import FastAPI, Response
from fastapi.responses import StreamingResponse

from keepgate.api import admission, server
from keepgate.api import connections as limits
from keepgate.api.access import Access
from keepgate.api.connections import MAX_HEAD_BYTES, MAX_HEADERS
from keepgate.api.routing import PostDep, new_router
from keepgate.config.server import ServerSettings
from support.clouds import until

GET = b"GET / HTTP/1.1\r\nhost: x\r\n"
POST = b"POST / HTTP/1.1\r\nhost: x\r\ncontent-length: 5\r\n"


router = new_router()


@router.post("/closed")
async def refuse():
    return Response(b"no", 401)


@router.api_route("/{path:path}", methods=["GET", "POST"])
async def answer(raw: PostDep, path: str):
    async def parts():
        await asyncio.sleep(0.6)
        yield b"got "
        yield b"%d" % len(raw.body)

    if path == "stream":
        return StreamingResponse(parts())
    if path == "never":
        await asyncio.Event().wait()
    return Response(b"x" * 2**24 if path == "large" else b"got %d" % len(raw.body))


@asynccontextmanager
async def serving():
    app, writers = FastAPI(), []
    app.include_router(router)
    app.state.service = None
    app.state.admission = admission.Admission("test", ServerSettings(max_pending=1), Access)
    uvicorn = server.Server(app)
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()

    async def connect(sent=b""):
        reader, writer = await asyncio.open_connection(*address)
        reader.send = writer.write
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        writers.append(writer)
        writer.write(sent)
        return reader

    connect.port = address[1]
    connect.stop = lambda: setattr(uvicorn, "should_exit", True)
    running = asyncio.create_task(uvicorn.serve([listener]))
    try:
        yield connect, uvicorn.connections
    finally:
        for writer in writers:
            writer.transport.abort()
        connect.stop()
        await running


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(limits, "SWEEP_SECONDS", 0.02)
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.2)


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


@pytest.mark.parametrize("count", [100, 1000])
async def test_requests_sent_ahead_are_all_answered_in_order(count):
    post = b"POST / HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b"
    async with serving() as (connect, _):
        reader = await connect(b"".join(post % (size, b"x" * size) for size in range(count)))
        reader.send(GET + b"connection: close\r\n\r\n")
        sizes = re.findall(rb"got (\d+)", await reader.read())
    assert list(map(int, sizes)) == [*range(count), 0]


async def test_requests_cannot_pile_up_on_one_connection():
    request = GET + b"\r\n"
    async with serving() as (connect, connections):
        reader = await connect(request * 200_000)
        for _ in range(300):
            await reader.readuntil(b"got 0")
            [connection] = connections.open
            assert len(connection.pipeline) <= limits.PIECE_BYTES // len(request) + 1
            assert len(connection.flow.unparsed) <= 2**18


@pytest.mark.parametrize(
    ("sent", "wanted"),
    [
        (POST + b'\r\n{"input": 1}', [200, 400]),
        (POST + b"\r\n" + b"{" * 2**22, [200, 400]),
        (GET + b"content-length: five\r\n\r\n", [400]),
        (GET + b"\r\n" + GET + b"\r\n" + GET + b"content-length: -1\r\n\r\n", [200, 200, 400]),
        (GET + b"\r\n" + GET + b"transfer-encoding: chunked\r\n\r\nzz\r\n", [200, 400]),
    ],
    ids=["too short", "far too short", "no number", "after others", "a bad chunk"],
)
async def test_a_wrong_length_is_refused_after_the_replies_that_are_owed(sent, wanted):
    async with serving() as (connect, _):
        replies = await (await connect(sent)).read()
    assert list(map(int, re.findall(rb"HTTP/1.1 (\d+) ", replies))) == wanted
    assert b"Content-Length" in replies


def test_making_room_does_not_search_every_connection():
    class Idle:
        transport, looked_at = SimpleNamespace(abort=lambda: None), 0

        def idle_rank(self):
            Idle.looked_at += 1
            return 1

    connections = limits.Connections(SimpleNamespace(settings=ServerSettings()))
    connections._max_sockets = 5100
    assert all(connections.admit(Idle()) for _ in range(5100))
    connections._idle = list(connections.open)
    assert all(connections.admit(Idle()) for _ in range(1000))
    assert (len(connections.open), Idle.looked_at) == (5100, 1000)


async def test_stalled_callers_are_dropped_and_a_slow_reply_is_not(impatient):
    async with serving() as (connect, connections):
        silent, half_sent = await connect(), await connect(GET)
        slow = await connect(b"GET /stream HTTP/1.1\r\nconnection: close\r\n\r\n")
        await connect(b"GET /large HTTP/1.1\r\n\r\n")
        assert await silent.read() == b""
        assert await status(half_sent) == 408
        assert (await slow.read()).endswith(b"\r\n\r\n4\r\ngot \r\n1\r\n0\r\n0\r\n\r\n")
        await until(lambda: not connections.open)


async def test_an_idle_connection_makes_way_and_a_busy_one_does_not(monkeypatch):
    monkeypatch.setattr(limits, "SPARE_CONNECTIONS", 0)
    monkeypatch.setattr(limits, "SWEEP_SECONDS", 0.01)
    async with serving() as (connect, connections):
        idle = await connect()
        await until(lambda: any(each.idle_rank() for each in connections.open))
        await connect(GET + b"content-length: 5\r\n\r\n")
        assert await idle.read() == b""
        await until(lambda: any(each.cycle for each in connections.open))
        assert await status(await connect()) == 503


@pytest.mark.slow
async def test_a_resting_connection_outlasts_a_stalled_one_and_then_ends(impatient, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 1)
    async with serving() as (connect, _):
        resting = await connect(GET + b"\r\n")
        await resting.readuntil(b"got 0")
        assert await (await connect()).read() == b""
        assert await (await connect()).read() == b""
        resting.send(GET + b"\r\n")
        await resting.readuntil(b"got 0")
        assert await resting.read() == b""


async def test_a_body_that_is_held_back_is_asked_for_only_if_it_is_wanted():
    expect = b"expect: 100-continue\r\n\r\n"
    async with serving() as (connect, _):
        reader = await connect(POST + expect)
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        reader.send(b"hello")
        assert b"connection: close" not in await reader.readuntil(b"got 5")
        reader.send(POST.replace(b"/ ", b"/closed ") + expect)
        assert await status(reader) == 401
        assert (await reader.read()).endswith(b"no")


async def test_the_body_of_a_refused_request_is_passed_over():
    head = b"POST /closed HTTP/1.1\r\ncontent-length: 400000\r\n\r\n"
    async with serving() as (connect, _):
        reader = await connect(head + b"x" * 200_000)
        assert b" 401 " in await reader.readuntil(b"\r\n\r\nno")
        reader.send(b"x" * 200_000 + POST + b"\r\nhello")
        assert b" 200 " in await reader.readuntil(b"got 5")


@pytest.mark.parametrize("header", [{"Expect": "100-continue"}, {"Connection": "close"}])
async def test_a_refusal_reaches_a_caller_who_goes_on_sending(header):
    def upload(port):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as client:
            client.request("POST", "/closed", b"x" * 2**24, header)
            return client.getresponse().status

    async with serving() as (connect, connections):
        assert await asyncio.to_thread(upload, connect.port) == 401
        await until(lambda: not connections.open)


@pytest.mark.parametrize("piece", [1, 7, 1000])
async def test_an_offer_of_http_2_loses_no_body_however_the_bytes_arrive(piece):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    sent = (POST + offer + b"\r\nhello") * 2
    async with serving() as (connect, _):
        reader = await connect()
        for at in range(0, len(sent), piece):
            reader.send(sent[at : at + piece])
            await asyncio.sleep(0)
        for _ in range(2):
            assert b" 200 " in await reader.readuntil(b"got 5")
        assert await status(await connect(b"CONNECT a:1 HTTP/1.1\r\n\r\n")) == 400


async def test_a_body_that_stops_arriving_gets_408(monkeypatch):
    monkeypatch.setattr(admission, "READ_SECONDS", 0.1)
    async with serving() as (connect, _):
        reply = await (await connect(POST + b"\r\nhe")).read()
        assert b" 408 " in reply and b"the body took over" in reply


@pytest.mark.parametrize(("piece", "wanted"), [(100_000, 200), (10, 408)])
async def test_a_slow_body_is_read_while_it_makes_progress(monkeypatch, piece, wanted):
    """Forty pieces, one a second by the loop's clock."""
    loop, seconds = asyncio.get_running_loop(), 0
    monkeypatch.setattr(loop, "time", lambda real=loop.time: real() + seconds)
    async with serving() as (connect, connections):
        reader = await connect(GET + b"content-length: %d\r\n\r\n" % (40 * piece))
        await until(lambda: any(each.cycle for each in connections.open))
        [connection] = connections.open
        while seconds < 40 and not connection.cycle.response_complete:
            reader.send(b"x" * piece)
            seconds += 1
            while connection._answering and connection._body_bytes < seconds * piece:
                await asyncio.sleep(0.001)
        assert await status(reader) == wanted


async def test_a_caller_that_asks_to_close_gets_its_reply_and_then_the_end():
    async with serving() as (connect, _):
        for request in (GET + b"connection: close\r\n\r\n", b"GET / HTTP/1.0\r\n\r\n and more"):
            assert (await (await connect(request)).read()).endswith(b"close\r\n\r\ngot 0")


async def test_stopping_finishes_what_is_in_hand_and_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(server, "DRAIN_SECONDS", 1)
    async with serving() as (connect, connections):
        idle, arriving = await connect(), await connect(POST + b"\r\nhe")
        stuck = await connect(b"GET /never HTTP/1.1\r\n\r\n")
        queued = await connect(b"GET /stream HTTP/1.1\r\n\r\n" + POST + b"\r\nhello")
        await until(lambda: sum(each._requests for each in connections.open) == 4)
        connect.stop()
        assert await idle.read() == b""
        arriving.send(b"llo")
        assert (await arriving.read()).endswith(b"got 5")
        assert (await queued.read()).endswith(b"got 5")
        assert await status(stuck) == 503
