"""A reply that goes out as server-sent events."""

from typing import Any

from keepgate.core.parsing import to_json
from keepgate.http.wire.calls import Headers, Send

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Without it, nginx holds the tokens back.
    (b"x-accel-buffering", b"no"),
]


def decision_headers(decision_id: str, outcome: str) -> Headers:
    return [(b"x-keepgate-outcome", outcome.encode()), (b"x-request-id", decision_id.encode())]


class EventStream:
    def __init__(self, send: Send, usage: bool) -> None:
        """`usage`: the caller asked for the count of tokens."""
        self._send, self._usage = send, usage
        self.open = False

    async def start(self, headers: Headers) -> None:
        if not self.open:
            self.open = True
            message = {"status": 200, "headers": [*_HEADERS, *headers]}
            await self._send({"type": "http.response.start", **message})

    async def forward(self, chunks: list[dict[str, Any]]) -> None:
        """The cloud's tokens, as they come."""
        if not self.open:
            await self.start(decision_headers(chunks[0]["id"], "escalated"))
        body = b"".join(map(_event, chunks))
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def finish(self, chunks: list[dict[str, Any]]) -> None:
        # Code that did not ask for the usage expects a choice in every chunk.
        wanted = [chunk for chunk in chunks if self._usage or chunk.get("choices")]
        body = b"".join(map(_event, wanted)) + b"data: [DONE]\n\n"
        await self._send({"type": "http.response.body", "body": body})

    async def fail(self, error: dict[str, Any]) -> None:
        await self._send({"type": "http.response.body", "body": _event(error)})


def _event(value: Any) -> bytes:
    return b"data: %b\n\n" % to_json(value)
