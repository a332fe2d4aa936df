"""Limits on connections, which uvicorn lacks: their number, their headers, and stalling."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from keepgate.core.memory import Caller, Tally
from keepgate.core.parsing import to_json

MAX_HEAD_BYTES = 32 * 2**10
MAX_HEADERS = 200
MAX_PIPELINED = 64
STALL_SECONDS = 30
"""For a request's headers to arrive, and for a caller to take more of a reply."""
SPARE_CONNECTIONS = 1024
"""Allowed beyond `server.max_pending`."""
SWEEP_SECONDS = 1.0

_HEAD_TOO_LARGE = (
    f"the URL and headers are over {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} lines; "
    "send data in the body"
)


class Connections:
    """All of one server's. One sweep times them out, since a timer for each request costs more."""

    def __init__(self, max_pending: Callable[[], int]) -> None:
        self._max_pending = max_pending
        # The rest are for the ledger, the clouds and the models.
        self._files = _raise_file_limit() * 3 // 4
        self._addresses: WeakValueDictionary[str, Tally] = WeakValueDictionary()
        self.open: set[Connection] = set()
        self.protocol: Any = partial(Connection, self)

    def caller_at(self, address: str) -> Caller:
        return Caller(self._addresses.setdefault(address, Tally()))

    def make_room(self) -> bool:
        if len(self.open) < min(self._max_pending() + SPARE_CONNECTIONS, self._files):
            return True
        idlest = max(self.open, key=Connection.idle_sweeps)
        if not idlest.idle_sweeps():
            return False
        self.open.discard(idlest)
        idlest.transport.abort()
        return True

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            for connection in list(self.open):
                connection.check_progress()


class Connection(HttpToolsProtocol):
    def __init__(self, siblings: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._siblings = siblings
        self._room = MAX_HEAD_BYTES
        """How much more may arrive before the headers end, or the body goes on."""
        self._refused = False
        self._requests = self._body_bytes = 0
        self._seen: tuple[int, int] | None = None
        self._sweeps = 0
        """How many have found it as `_seen`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._caller = self._siblings.caller_at(self.client[0] if self.client else "")
        self.app_state = {"caller": self._caller}
        if self._siblings.make_room():
            self._siblings.open.add(self)
        else:
            self._refuse(503, "the gateway has too many connections; try again shortly")

    def connection_lost(self, exc: Exception | None) -> None:
        self._caller.gone = True
        self._siblings.open.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # The parser gathers a header without limit, so it is never given more than would fit.
        while len(data) > self._room and not self._amid_body(len(data)):
            if not self._room:
                self._refuse(431, _HEAD_TOO_LARGE)
            if self.transport.is_closing():
                return
            fits, data = data[: self._room], memoryview(data)[self._room :]  # type: ignore[assignment]
            self.data_received(fits)
        if not self._refused:
            self._room -= len(data)
            HttpToolsProtocol.data_received(self, data)
            if self._room < MAX_HEAD_BYTES and len(self.headers or ()) > MAX_HEADERS:
                self._refuse(431, _HEAD_TOO_LARGE)

    def _amid_body(self, size: int) -> bool:
        """Whether this much is surely body, which need not be fed in pieces."""
        if not (self._answering and self.cycle.more_body and self._room == MAX_HEAD_BYTES):
            return False
        length = dict(self.cycle.scope["headers"]).get(b"content-length", b"0")
        return int(length) - self._body_bytes >= size

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            self._refuse(431, _HEAD_TOO_LARGE)
        elif len(self.pipeline) >= MAX_PIPELINED:
            self._refuse(429, "too many requests are waiting on this connection")
        if self._refused:
            raise ConnectionAbortedError  # Stops the parser.
        self._room, self._body_bytes = MAX_HEAD_BYTES, 0
        self._requests += 1
        HttpToolsProtocol.on_headers_complete(self)

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEAD_BYTES
        self._body_bytes += len(body)
        HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        self._room = MAX_HEAD_BYTES
        HttpToolsProtocol.on_message_complete(self)
        # A connection that is not being read would not notice that its caller has left.
        if self.flow.read_paused and not self.pipeline:
            self.flow.resume_reading()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "this is not a valid HTTP/1.1 request; check the URL's scheme")

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def idle_sweeps(self) -> int:
        return self._sweeps if self._seen == self._progress() else 0

    def _progress(self) -> tuple[int, int] | None:
        """None while it is the caller who waits."""
        unsent = self.transport.get_write_buffer_size()
        return None if self._answering and not unsent else (self._requests, unsent)

    def check_progress(self) -> None:
        now = self._progress()
        # More that is unsent is no progress: a stream may go on writing to a caller who is stuck.
        stalled = now and self._seen and now[0] == self._seen[0] and now[1] >= self._seen[1]
        # Between requests, uvicorn's keep-alive timer runs instead.
        resting = self.timeout_keep_alive_task is not None and now is not None and not now[1]
        self._seen, self._sweeps = now, self._sweeps + 1 if stalled else 0
        if resting:
            self._sweeps = min(self._sweeps, 1)
        elif self._sweeps * SWEEP_SECONDS >= STALL_SECONDS:
            if self._room < MAX_HEAD_BYTES:
                self._refuse(408, f"the request's headers took over {STALL_SECONDS} s")
            self.transport.abort()

    def _refuse(self, status: int, message: str) -> None:
        if self._refused:
            return
        self._refused = True
        # It must not pass for the reply to an earlier request.
        if not self.pipeline and not (
            self._answering and (self.cycle.response_started or not self.cycle.more_body)
        ):
            body = to_json({"error": message})
            head = b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
            head += b"retry-after: 1\r\n" * (status == 503) + b"connection: close\r\n\r\n"
            self.transport.write(STATUS_LINE[status] + head + body)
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
