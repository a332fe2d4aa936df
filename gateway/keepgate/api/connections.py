"""The limits on connections that uvicorn lacks: their number, their headers, and stalling."""

import asyncio
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from keepgate.api.admission import BODY_COMPLETE, Admission
from keepgate.core.parsing import to_json

MAX_HEAD_BYTES = 32 * 2**10
MAX_HEADERS = 200
PIECE_BYTES = 8 * 2**10
"""Parsed at a time, so that few of the requests sent ahead on a connection wait in memory."""
STALL_SECONDS = 30
"""For a request's headers to arrive, and for a caller to read more of a reply."""
KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep idle connections, so that they close first."""
SPARE_CONNECTIONS = 1024
"""Allowed beyond `server.max_pending`."""
SWEEP_SECONDS = 1.0

_HEAD_TOO_LARGE = (
    f"the URL and headers are over {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} lines; "
    "send data in the body"
)


class _Progress(NamedTuple):
    requests: int
    between_requests: bool
    unsent_bytes: int


class _Flow(FlowControl):
    unparsed: bytes = b""
    """Requests sent ahead. No more is read until their turn has come."""

    def resume_reading(self) -> None:
        if not self.unparsed:
            super().resume_reading()


class Connections:
    """The open connections of one server."""

    def __init__(self, admission: Admission) -> None:
        self.admission = admission
        # Each may need a socket to the edge's server and one to the cloud. The rest are for files.
        self._max_sockets = _raise_file_limit() // 4
        self.open: set[LimitedProtocol] = set()
        self._idle: list[LimitedProtocol] = []
        """As of the last sweep, with the first to be closed at the end."""

    def admit(self, connection: "LimitedProtocol") -> bool:
        """At the limit, an idle connection is closed to make room."""
        limit = min(self.admission.settings.max_pending + SPARE_CONNECTIONS, self._max_sockets)
        while len(self.open) >= limit:
            if not self._idle:
                return False
            if (idle := self._idle.pop()).idle_rank():
                self.open.discard(idle)
                idle.transport.abort()
        self.open.add(connection)
        return True

    async def sweep(self) -> None:
        """One task times out all connections, since a timer for each request would cost more."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            for connection in list(self.open):
                connection.check_progress()
            self.admission.memory.trim()
            rank = LimitedProtocol.idle_rank
            self._idle = sorted(filter(rank, self.open), key=rank)


class LimitedProtocol(HttpToolsProtocol):
    flow: _Flow

    def __init__(self, connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connections = connections
        self._room = MAX_HEAD_BYTES
        """The bytes that may still arrive before the headers end, or the body goes on."""
        self._requests = self._body_bytes = 0
        self._close_after_body = self._discarding = False
        self._refusal = b""
        """Sent after the replies to earlier requests."""
        self._last_progress: _Progress | None = None
        self._stalled_sweeps = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        address = self.client[0] if self.client else ""
        self._caller = self._connections.admission.memory.caller_at(address)
        self.app_state = {"caller": self._caller}
        if not self._connections.admit(self):
            self._refuse(503, "the gateway has too many connections; try again shortly")

    def connection_lost(self, exc: Exception | None) -> None:
        self._caller.gone = True
        self._connections.open.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self._discarding:
            if self.pipeline:
                self.flow.unparsed += data
                self.flow.pause_reading()
                return
            # The parser gathers a header without limit, so it is never given more than would fit.
            size = min(self._room, PIECE_BYTES)
            if len(data) <= size or self._all_body(len(data)):
                self._parse(data)
                return
            if not size:
                self._refuse(431, _HEAD_TOO_LARGE)
                return
            self._parse(data[:size])
            data = memoryview(data)[size:]  # type: ignore[assignment]

    def _parse(self, data: bytes) -> None:
        self._room -= len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse_as_malformed()
        if self._room < MAX_HEAD_BYTES and len(self.headers or ()) > MAX_HEADERS:
            self._refuse(431, _HEAD_TOO_LARGE)

    def _all_body(self, size: int) -> bool:
        """Whether the next `size` bytes are surely body, which need not be fed in pieces."""
        if not (self._answering and self.cycle.more_body and self._room == MAX_HEAD_BYTES):
            return False
        length = dict(self.cycle.scope["headers"]).get(b"content-length", b"0")
        return int(length) - self._body_bytes >= size

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java offers HTTP/2 with each request, and the parser would skip that request's body."""
        lines = [b"%b: %b\r\n" % line for line in self.headers if line[0] != b"upgrade"]
        if len(lines) == len(self.headers):
            self._refuse_as_malformed()
            return
        version = self.parser.get_http_version().encode()
        first = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, version)
        self.parser, self._room = httptools.HttpRequestParser(self), MAX_HEAD_BYTES
        self.data_received(b"".join([first, *lines, b"\r\n", rest]))

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            self._refuse(431, _HEAD_TOO_LARGE)
        if self._discarding:
            raise ConnectionAbortedError  # Stops the parser.
        if self.parser.should_upgrade():
            return
        self._room, self._body_bytes = MAX_HEAD_BYTES, 0
        self._requests += 1
        HttpToolsProtocol.on_headers_complete(self)
        # Closing while the caller still sends would reset the connection, and lose the reply.
        self._close_after_body, self.cycle.keep_alive = not self.cycle.keep_alive, True

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEAD_BYTES
        self._body_bytes += len(body)
        HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._room = MAX_HEAD_BYTES
        self.scope[BODY_COMPLETE] = True  # type: ignore[literal-required]
        HttpToolsProtocol.on_message_complete(self)
        if self._close_after_body:
            self.cycle.keep_alive, self._discarding = False, True
        # A connection that is not being read would not notice that its caller has left.
        if self.flow.read_paused and not self.pipeline:
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        if self._refusal and all(cycle.more_body for cycle, _ in self.pipeline):
            self.pipeline.clear()
            self.cycle.response_complete = True
            if not self.transport.is_closing():
                self.transport.write(self._refusal)
                self._end_replies()
            return
        # uvicorn's own method would only start a keep-alive timer, which the sweep replaces.
        if self.pipeline or self.flow.read_paused:
            HttpToolsProtocol.on_response_complete(self)
            self._unset_keepalive_if_required()
        if self.flow.unparsed and not self.pipeline:
            data, self.flow.unparsed = self.flow.unparsed, b""
            self.flow.resume_reading()
            self.data_received(data)
        # After an early refusal, a caller that sent `Expect` may or may not send its body.
        refused_early = self.cycle.response_complete and self.cycle.more_body
        if refused_early and (self._close_after_body or self.expect_100_continue):
            self._discarding = True
            self._end_replies()

    def _end_replies(self) -> None:
        """Closing while the caller still sends would reset the connection, and lose a reply."""
        self.flow.unparsed = b""
        if not self.transport.is_closing():
            self.flow.resume_reading()
            if self.transport.can_write_eof():
                with suppress(OSError):
                    self.transport.write_eof()

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _progress(self) -> _Progress | None:
        """None while the caller waits for the server."""
        unsent = self.transport.get_write_buffer_size()
        if self._answering and not unsent:
            return None
        whole = self.cycle is not None and BODY_COMPLETE in self.cycle.scope
        return _Progress(
            self._requests, whole and not unsent and self._room == MAX_HEAD_BYTES, unsent
        )

    def idle_rank(self) -> int:
        """0 while the connection is in use. A stalled one ranks above one between requests."""
        if (now := self._progress()) is None or now != self._last_progress:
            return 0
        return min(self._stalled_sweeps, 1) if now.between_requests else self._stalled_sweeps

    def check_progress(self) -> None:
        now, last = self._progress(), self._last_progress
        # A growing buffer is no progress: a stream may go on writing to a caller who is stuck.
        stalled = now and last and now[:2] == last[:2] and now.unsent_bytes >= last.unsent_bytes
        self._last_progress = now
        self._stalled_sweeps = self._stalled_sweeps + 1 if stalled else 0
        limit = KEEP_ALIVE_SECONDS if now and now.between_requests else STALL_SECONDS
        if self._stalled_sweeps * SWEEP_SECONDS >= limit:
            if self._room < MAX_HEAD_BYTES:
                self._refuse(408, f"the request's headers took over {STALL_SECONDS} s")
            self.transport.abort()

    def _refuse_as_malformed(self) -> None:
        self._refuse(400, "this is not valid HTTP/1.1; check the URL's scheme and Content-Length")

    def _refuse(self, status: int, message: str) -> None:
        if self._discarding:
            return
        self._discarding = True
        body = to_json({"error": message})
        head = b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
        head += b"retry-after: 1\r\n" * (status == 503) + b"connection: close\r\n\r\n"
        self._refusal = STATUS_LINE[status] + head + body
        # The refusal must not be taken for the reply to an earlier request.
        earlier = self._answering and (self.cycle.response_started or not self.cycle.more_body)
        if not (self.pipeline or earlier):
            self.transport.write(self._refusal)
            self.transport.close()


def _raise_file_limit() -> int:
    """Many systems start a process at 1,024 open files, and let it ask for more."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return soft if soft >= 0 else sys.maxsize
