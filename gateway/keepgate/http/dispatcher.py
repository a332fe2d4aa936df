"""The front of the server: checks every request, and answers the POST routes itself.

FastAPI's routing and dependency layers cost more than a small model does, so the routes that carry
traffic are plain functions called from here. FastAPI documents them and serves everything else.
"""

from collections.abc import Callable
from functools import lru_cache, partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keepgate.app.service import Service
from keepgate.config.schema import Config
from keepgate.core.logs import set_log_level
from keepgate.http.access import Access
from keepgate.http.body import BodyReader
from keepgate.http.calls import Answer, Call, Refusal, error_answer
from keepgate.http.handlers import find_handler

MAX_HOPS = 8

_PAGE_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
]


class Dispatcher:
    def __init__(self, service: Service, app: ASGIApp, access: Callable[[Config], Access]) -> None:
        self._service = service
        self._app = app
        self._make_access = access
        self._bodies = BodyReader()
        self._find_handler = lru_cache(maxsize=16)(partial(find_handler, service))
        self._prepare_reload(service.setup.config)()
        service.reload_hook = self._prepare_reload

    def _prepare_reload(self, config: Config) -> Callable[[], None]:
        access = self._make_access(config)

        def apply() -> None:
            self._access = access
            set_log_level(config.server.log_level)

        return apply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = dict(scope["headers"]), scope["path"]
        body = b""
        try:
            self._access.check(path, headers)
            handler = self._find_handler(path) if scope["method"] == "POST" else None
            if handler is None:
                await self._app(scope, receive, partial(_send_page, send))
                return
            via = self._hops(headers[b"x-keepgate-via"]) if b"x-keepgate-via" in headers else ()
            limit = self._service.setup.config.server.max_body
            body = await self._bodies.read(receive, headers, limit)
            answer = await handler(Call(body, headers, via))
        except Exception as error:
            answer = error_answer(error)
        finally:
            self._bodies.release(body)
        await _send_answer(send, answer)

    def _hops(self, header: bytes) -> tuple[str, ...]:
        via = tuple(name.strip() for name in header.decode("latin-1").split(","))
        if self._service.path.name in via or len(via) >= MAX_HOPS:
            raise Refusal(
                508, "this request has come round in a loop of gateways; check each cloud.url"
            )
        if not all(name.isascii() and name.isalnum() and len(name) <= 64 for name in via):
            raise Refusal(400, "X-Keepgate-Via is set by gateways; leave it out")
        return via


async def _send_answer(send: Send, answer: Answer) -> None:
    headers = [*answer.headers, (b"content-length", b"%d" % len(answer.body))]
    await send({"type": "http.response.start", "status": answer.status, "headers": headers})
    await send({"type": "http.response.body", "body": answer.body})


async def _send_page(send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        message["headers"] = [*message.get("headers", ()), *_PAGE_HEADERS]
    await send(message)
