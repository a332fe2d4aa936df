"""A reply that goes out as server-sent events."""

from typing import Any

from keepgate.core.parsing import to_json
from keepgate.http.wire.exchange import Exchange, Headers

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Without it, nginx holds the tokens back.
    (b"x-accel-buffering", b"no"),
]


def decision_headers(decision_id: str, outcome: str) -> Headers:
    return [(b"x-keepgate-outcome", outcome.encode()), (b"x-request-id", decision_id.encode())]


class EventStream:
    def __init__(self, exchange: Exchange, usage: bool) -> None:
        """`usage`: the caller asked for the count of tokens."""
        self._exchange, self._usage = exchange, usage

    @property
    def open(self) -> bool:
        return self._exchange.started

    def start(self, headers: Headers) -> None:
        if not self.open:
            self._exchange.start_stream([*_HEADERS, *headers])

    async def forward(self, chunks: list[dict[str, Any]]) -> None:
        """The cloud's tokens, as they come."""
        if not self.open:
            self.start(decision_headers(chunks[0]["id"], "escalated"))
        await self._exchange.stream(b"".join(map(_event, chunks)))

    async def finish(self, chunks: list[dict[str, Any]]) -> None:
        # Code that did not ask for the usage expects a choice in every chunk.
        wanted = [chunk for chunk in chunks if self._usage or chunk.get("choices")]
        body = b"".join(map(_event, wanted)) + b"data: [DONE]\n\n"
        await self._exchange.stream(body, last=True)

    async def fail(self, error: dict[str, Any]) -> None:
        await self._exchange.stream(_event(error), last=True)


def _event(value: Any) -> bytes:
    return b"data: %b\n\n" % to_json(value)
