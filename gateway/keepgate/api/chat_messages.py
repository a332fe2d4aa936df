"""Reads a chat request, and builds the completion for its decision."""

from typing import Annotated, Any, NamedTuple

import msgspec

from keepgate.api.admission import RawRequest
from keepgate.cloud.relay import Relay
from keepgate.core.decision import Decision
from keepgate.core.errors import RequestError
from keepgate.core.local_only import is_spelling, refuse_overwritten, take_from
from keepgate.core.messages import PredictRequest
from keepgate.core.parsing import Parser, check_nesting, to_json
from keepgate.dialects.base import Json
from keepgate.dialects.chat import first_choice, tool_call
from keepgate.edge.chat_server import ChatRequest

_EXAMPLE = '{"model": "edge", "messages": [{"role": "user", "content": "Hello"}]}'
_OWN_FIELDS = ("key", "slice", "episode", "local_only")
_PREFIX = b"x-keepgate-"
_HEADERS = {_PREFIX + name.replace("_", "-").encode(): name for name in _OWN_FIELDS}


class _Message(msgspec.Struct):
    role: str


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChatOptions(msgspec.Struct):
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


class ChatBody(ChatOptions):
    """OpenAI's request, with keepgate's own fields beside it. Other fields are passed on."""

    key: str | None = None
    slice: str | None = None
    episode: str | None = None
    local_only: bool = False


_OBJECT = Parser[dict[str, Any]](dict[str, Any], _EXAMPLE)
_OPTIONS = Parser[ChatOptions](ChatOptions, _EXAMPLE)
_TAGS = Parser[PredictRequest](PredictRequest, '{"episode": "chat-7", "local_only": true}')


class ParsedChat(NamedTuple):
    options: ChatOptions
    fields: dict[str, Any]
    tags: PredictRequest

    def request(self, relay: Relay) -> ChatRequest:
        passed_on, tags = self.fields, self.tags
        passed_on.pop("stream", None)
        if passed_on.get("stream_options") is None:
            passed_on.pop("stream_options", None)
        return ChatRequest(
            messages=passed_on.pop("messages"),
            tools=passed_on.pop("tools", None) or None,
            options=passed_on,
            relay=relay,
            **{name: getattr(tags, name) for name in _OWN_FIELDS},
        )


def read_chat(raw: RawRequest) -> ParsedChat:
    fields = _OBJECT.from_json(raw.body)
    check_nesting(fields)
    local_only = take_from(fields)
    refuse_overwritten(raw.body, local_only)
    options = _OPTIONS.from_values(fields)
    in_body = {name: value for name in _OWN_FIELDS if (value := fields.pop(name, None)) is not None}
    tags = _TAGS.from_values(_from_headers(raw.headers) | in_body)
    tags.local_only = local_only or raw.local_only
    return ParsedChat(options, fields, tags)


def _from_headers(headers: dict[bytes, bytes]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for header, value in headers.items():
        if not header.startswith(_PREFIX) or header == b"x-keepgate-via" or is_spelling(header):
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
    return found


def completion(decision: Decision, request: ChatRequest, options: ChatOptions) -> Json:
    """The answering server's own completion, under the decision's id."""
    if decision.outcome != "escalated":
        assert request.edge_reply is not None
        reply = request.edge_reply
        reply = reply | {"choices": [_edge_choice(decision, reply["choices"][0], options)]}
    else:
        reply = request.relay.reply or _of_answer(decision)
    usual = {"created": int(decision.time), "model": options.model or "keepgate"}
    return usual | reply | {"id": decision.id, "object": "chat.completion"}


def _of_answer(decision: Decision) -> Json:
    """For a cloud that does not speak chat completions."""
    message = _message(decision.id, decision.cloud_prediction, {})
    return {"choices": [first_choice(message, None)]}


def _edge_choice(decision: Decision, choice: Json, options: ChatOptions) -> Json:
    logprobs = choice.get("logprobs") if options.logprobs else None
    if isinstance(logprobs, dict) and not options.top_logprobs:
        entries = logprobs.get("content") or []
        logprobs = logprobs | {"content": [entry | {"top_logprobs": []} for entry in entries]}
    message = _message(decision.id, decision.edge_prediction, choice["message"])
    return choice | first_choice(message, logprobs)


def _message(decision_id: str, answer: Any, written: Json) -> Json:
    """The server's message, with the very answer that was checked and recorded."""
    message = {key: value for key, value in written.items() if "_call" not in key}
    if isinstance(answer, str):
        same = isinstance(text := written.get("content"), str) and text.strip() == answer
        return message | {"role": "assistant", "content": text if same else answer}
    given = written.get("tool_calls")
    ids = [call.get("id") for call in given] if isinstance(given, list) else [None] * len(answer)
    calls = [
        tool_call(
            own_id or f"call_{decision_id}_{index}",
            call["name"],
            to_json(call["arguments"]).decode(),
        )
        for index, (call, own_id) in enumerate(zip(answer, ids, strict=True))
    ]
    content = written.get("content") or None
    return message | {"role": "assistant", "content": content, "tool_calls": calls or None}
