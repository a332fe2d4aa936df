"""Reads a chat request: keepgate's own fields are taken out, and the rest is passed on."""

from typing import Annotated, Any, NamedTuple

import msgspec

from keepgate.cascade.chat_request import ChatRequest
from keepgate.cloud.relay import Relay
from keepgate.core.errors import RequestError
from keepgate.core.messages import PredictRequest
from keepgate.core.parsing import Parser, check_nesting
from keepgate.http.wire.calls import Call

_EXAMPLE = '{"model": "edge", "messages": [{"role": "user", "content": "Hello"}]}'
_OWN_FIELDS = ("key", "slice", "episode", "local_only")
_PREFIX = b"x-keepgate-"
_HEADERS = {_PREFIX + name.replace("_", "-").encode(): name for name in _OWN_FIELDS}
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class _Message(msgspec.Struct):
    role: str


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Wishes(msgspec.Struct):
    """The fields that keepgate itself must understand."""

    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    model: str | None = None
    tools: list[dict[str, Any]] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    @property
    def usage(self) -> bool:
        """Whether a stream is to end with the count of its tokens."""
        return bool(self.stream_options and self.stream_options.include_usage)


_OBJECT = Parser[dict[str, Any]](dict[str, Any], _EXAMPLE)
_WISHES = Parser[Wishes](Wishes, _EXAMPLE)
_TAGS = Parser[PredictRequest](PredictRequest, '{"episode": "chat-7", "local_only": true}')


class Asked(NamedTuple):
    wishes: Wishes
    fields: dict[str, Any]
    tags: PredictRequest

    def request(self, relay: Relay) -> ChatRequest:
        options, tags = self.fields, self.tags
        for name in ("model", "stream"):
            options.pop(name, None)
        if options.get("stream_options") is None:
            options.pop("stream_options", None)
        return ChatRequest(
            messages=options.pop("messages"),
            tools=options.pop("tools", None) or None,
            options=options,
            relay=relay,
            **{name: getattr(tags, name) for name in _OWN_FIELDS},
        )


def read_chat(call: Call) -> Asked:
    fields = _OBJECT.from_json(call.body)
    check_nesting(fields)
    wishes = _WISHES.from_values(fields)
    in_body = {name: value for name in _OWN_FIELDS if (value := fields.pop(name, None)) is not None}
    in_headers = _from_headers(call.headers)
    tags = _TAGS.from_values(in_headers | in_body)
    tags.local_only = tags.local_only or in_headers.get("local_only", False)
    return Asked(wishes, fields, tags)


def _from_headers(headers: dict[bytes, bytes]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for header, value in headers.items():
        if not header.startswith(_PREFIX) or header == b"x-keepgate-via":
            continue
        # A misspelt Local-Only must not let the input leave.
        if header not in _HEADERS:
            raise RequestError(
                f"{header.decode('latin-1'):.60} is not a header of keepgate's; use "
                "X-Keepgate-Key, X-Keepgate-Slice, X-Keepgate-Episode or X-Keepgate-Local-Only"
            )
        try:
            found[_HEADERS[header]] = value.decode().strip()
        except UnicodeError:
            raise RequestError(f"{header.decode()} is not UTF-8; send it in the body") from None
    if "local_only" in found:
        if found["local_only"].lower() not in _TRUTHS:
            raise RequestError("X-Keepgate-Local-Only is not understood; send true or false")
        found["local_only"] = _TRUTHS[found["local_only"].lower()]
    return found
