"""A chat-completions server that does no work, as an ASGI application.

A question is `sure` or `unsure`, then the number of tokens, then the seconds between them.
"""

import asyncio
from typing import Any

from msgspec.json import decode, encode

TOKEN = "word "
_HEAD = {"id": "chatcmpl-mock", "created": 1, "model": "mock"}
_LOGPROBS = {"sure": -0.01, "unsure": -3.0}


def _event(delta: dict[str, str] | None, ending: str | None = None, **more: Any) -> bytes:
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": ending}]
    chunk = _HEAD | {"object": "chat.completion.chunk", "choices": choices} | more
    return b"data: %b\n\n" % encode(chunk)


_FIRST, _NEXT = _event({"role": "assistant", "content": TOKEN}), _event({"content": TOKEN})


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": 10, "completion_tokens": tokens, "total_tokens": 10 + tokens}


def _whole(tokens: int, logprob: float) -> bytes:
    score = {"token": TOKEN, "logprob": logprob, "bytes": list(TOKEN.encode())}
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": TOKEN * tokens},
        "logprobs": {"content": [score | {"top_logprobs": [score]}] * tokens},
        "finish_reason": "stop",
    }
    whole = {"object": "chat.completion", "choices": [choice], "usage": _usage(tokens)}
    return encode(_HEAD | whole)


async def application(scope: dict[str, Any], receive: Any, send: Any) -> None:
    async def start(content_type: bytes) -> None:
        headers = [(b"content-type", content_type)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(body: bytes, more: bool) -> None:
        await send({"type": "http.response.body", "body": body, "more_body": more})

    body = (message := await receive()).get("body", b"")
    while message.get("more_body"):
        body += (message := await receive())["body"]
    if not body:
        await start(b"application/json")
        await write(b"{}", False)
        return
    request = decode(body)
    confidence, count, gap = request["messages"][-1]["content"].split()
    if not request.get("stream"):
        await start(b"application/json")
        await write(_whole(int(count), _LOGPROBS[confidence]), False)
        return
    await start(b"text/event-stream")
    await write(_FIRST, True)
    for _ in range(int(count) - 1):
        await asyncio.sleep(float(gap))
        await write(_NEXT, True)
    usage = _event(None, usage=_usage(int(count))) if request.get("stream_options") else b""
    await write(_event({}, "stop") + usage + b"data: [DONE]\n\n", False)
