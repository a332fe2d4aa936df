"""Relays one call to the provider, and its reply to the caller, byte for byte."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from time import monotonic

import aiohttp
import httpx
from starlette.types import Receive, Scope, Send
from yarl import URL

from keepgate.cloud.credentials import tls_context
from keepgate.cloud.relay import CallerLeft, Relay
from keepgate.cloud.settings import TlsSettings, check_url
from keepgate.cloud.transport import open_session, proxy_for, translate
from keepgate.core.errors import ConfigError, Unavailable
from keepgate.core.logs import Throttle
from keepgate.core.memory import RequestMemory
from keepgate.core.parsing import to_json

log = logging.getLogger(__name__)
_failure_logs = Throttle()

MAX_READ_REPLY = 2 * 2**20
"""A longer reply is relayed, and nothing is learned from it."""
CONNECT_SECONDS = 30.0
_TIMEOUT = aiohttp.ClientTimeout(connect=CONNECT_SECONDS)
_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
    | {b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"}
)
_OF_THIS_REQUEST = _HOP_BY_HOP | {b"host", b"expect"}
_OF_THIS_REPLY = _HOP_BY_HOP | {b"x-keepgate-outcome", b"x-keepgate-task", b"x-keepgate-id"}
_NOT_ADDED = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")
_MAX_HEADER_BYTES = 2**16
_LAST_EVENT = re.compile(rb'data: ?\[DONE]|"type": ?"(?:message_stop|response\.completed)"')
_CLOSING_SECONDS = 5.0

Headers = list[tuple[bytes, bytes]]


class Upstream:
    """The one address that calls go to."""

    def __init__(self, url: str, tls: TlsSettings) -> None:
        try:
            self.url = URL(check_url(url))
        except ValueError:
            raise ConfigError("give the provider's address, like https://api.openai.com") from None
        if self.url.user or self.url.password or self.url.query or self.url.fragment:
            raise ConfigError(
                "the provider's address must have no password and no query; each caller sends "
                "its own key"
            )
        self.base = str(self.url).rstrip("/")
        self._tls = tls_context(tls) if self.url.scheme == "https" else None
        try:
            self._proxy = proxy_for(self.url)
        except httpx.ConnectError as error:
            raise ConfigError(str(error)) from None

    def open(self) -> None:
        self.session = open_session(
            self._tls,
            self._proxy,
            auto_decompress=False,
            skip_auto_headers=_NOT_ADDED,
            max_field_size=_MAX_HEADER_BYTES,
        )

    def url_for(self, scope: Scope) -> URL:
        """The host is never read from the request."""
        path = self.url.raw_path.rstrip("/") + scope["raw_path"].decode("latin-1")
        return URL.build(
            scheme=self.url.scheme,
            authority=self.url.raw_authority,
            path=path,
            query_string=scope["query_string"].decode("latin-1"),
            encoded=True,
        )


class Exchange(Relay):
    """One call. The end of its reply waits for `finish`, so that its decision is stored first."""

    transparent = True

    def __init__(self, upstream: Upstream, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__()
        self.scope = scope
        self.body: bytes | None = None
        """The whole request body, if it has been read."""
        self.answered = False
        """The caller's reply has been begun, or left to the provider."""
        self.asked_at: float | None = None
        self.status: int | None = None
        """The provider's HTTP status."""
        self.reply_size = 0
        self.on_forward: Callable[[], None] | None = None
        self._upstream, self._receive, self._send = upstream, receive, send
        self._read: list[bytes] = []
        self._reply_headers: Headers = []
        self._reply: list[bytes] | None = None
        self._end: bytes | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def read_body(self, limit: int, memory: RequestMemory) -> None:
        """A body that does not fit is left to be relayed as it arrives. Raises CallerLeft."""
        size, more = 0, True
        while more and size <= limit:
            part, more = await self._next_part()
            self._read.append(part)
            size += len(part)
            try:
                memory.hold(len(part))
            except Unavailable:
                size = limit + 1
        if not more:
            self.body, self._read = b"".join(self._read), []

    async def forward(self, own_headers: Mapping[str, str], keep_reply: bool) -> None:
        """Call it once, within `while_caller_waits`. Raises CallerLeft."""
        self.answered, self.asked_at = True, monotonic()
        if self.on_forward is not None:
            self.on_forward()
        scope, body = self.scope, self.body
        names = {name for name, _ in scope["headers"]}
        if body is None and not names & {b"content-length", b"transfer-encoding"}:
            body = b""
        # aiohttp counts a whole body itself.
        dropped = _OF_THIS_REQUEST if body is None else _OF_THIS_REQUEST | {b"content-length"}
        headers = _without(scope["headers"], dropped)
        if body is not None:
            self._watch_caller()
        try:
            async with self._upstream.session.request(
                scope["method"],
                self._upstream.url_for(scope),
                headers=[(name.decode(), text.decode(errors="replace")) for name, text in headers],
                data=self._parts() if body is None else body or None,
                allow_redirects=False,
                timeout=_TIMEOUT,
            ) as reply:
                await self._pass_on(reply, _encoded(own_headers), keep_reply)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if self._caller_left:
                raise CallerLeft from None
            # Without an end, the server closes the connection, as the provider did.
            self._reply, cause = None, str(translate(error))
            if _failure_logs.allows():
                log.warning("the provider gave no whole reply: %s", cause)
            if self.status is None:
                message = f"keepgate got no reply from the provider: {cause}"
                await self.refuse(502, message, own_headers)

    async def _pass_on(self, reply: aiohttp.ClientResponse, own: Headers, keep: bool) -> None:
        self.status = status = reply.status
        dropped = _OF_THIS_REPLY | {b"content-length"} if status in (204, 304) else _OF_THIS_REPLY
        self._reply_headers = headers = _without(reply.raw_headers, dropped)
        await self._send(
            {"type": "http.response.start", "status": status, "headers": headers + own}
        )
        self._reply, content = [] if keep and status == 200 else None, reply.content
        while True:
            part = await content.readany()
            self.reply_size += len(part)
            if self._reply is not None:
                self._reply.append(part)
                self._reply = self._reply if self.reply_size <= MAX_READ_REPLY else None
            if content.at_eof():
                self._end = part
                return
            await self._send({"type": "http.response.body", "body": part, "more_body": True})

    def kept_reply(self) -> httpx.Response | None:
        """The provider's reply as it came, still compressed, if it was a whole 200."""
        if self._reply is None or self._end is None:
            return None
        return httpx.Response(200, headers=self._reply_headers, content=iter(self._reply))

    async def answer(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        """A reply of keepgate's own."""
        self.answered, self._end = True, body
        raw = _encoded({**headers, "content-length": str(len(body))})
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def refuse(
        self, status: int, message: str, own_headers: Mapping[str, str] | None = None
    ) -> None:
        """In a form that both OpenAI's and Anthropic's clients read."""
        kind = "api_error" if status >= 500 else "invalid_request_error"
        error = {"type": "error", "error": {"type": kind, "message": message}}
        headers = {"content-type": "application/json", **(own_headers or {})}
        await self.answer(status, headers, to_json(error))

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()

    async def finish(self) -> None:
        self.close()
        if self._end is not None:
            await self._send({"type": "http.response.body", "body": self._end})

    async def _next_part(self) -> tuple[bytes, bool]:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self.leave()
            raise CallerLeft
        return message.get("body", b""), message.get("more_body", False)

    async def _parts(self) -> AsyncIterator[bytes]:
        while self._read:
            yield self._read.pop(0)
        more = True
        while more:
            part, more = await self._next_part()
            yield part
        self._watch_caller()

    def _watch_caller(self) -> None:
        """When the caller hangs up, so does the relay, and the provider stops billing."""

        async def watch() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            if self._reply and _LAST_EVENT.search(b"".join(self._reply)):
                # Clients hang up at a stream's last event, often before the provider has closed it.
                await asyncio.sleep(_CLOSING_SECONDS)
            self.leave()

        self._watcher = asyncio.create_task(watch())


def _without(headers: Sequence[tuple[bytes, bytes]], names: frozenset[bytes]) -> Headers:
    """Also without those that `Connection` names."""
    for name, value in headers:
        if name.lower() == b"connection":
            names = names.union(value.lower().replace(b" ", b"").split(b","))
    return [pair for pair in headers if pair[0].lower() not in names]


def _encoded(headers: Mapping[str, str]) -> Headers:
    return [(name.encode(), value.encode()) for name, value in headers.items()]
