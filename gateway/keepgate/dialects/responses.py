"""OpenAI's Responses API."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from keepgate.dialects.base import Call, Dialect, Json, LocalAnswer, content_of, split_call
from keepgate.dialects.events import Event, named_events

LOCAL_MARK = "_kg"
"""In an id, between its kind and its decision's id. The provider's own ids are hexadecimal."""
NO_TOKENS = {
    "input_tokens": 0,
    "output_tokens": 0,
    "total_tokens": 0,
    "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
}
"""The request's fields that a response repeats, with their defaults."""


class Responses(Dialect):
    name, path = "responses", "/responses"

    def read_call(self, fields: Json) -> Call:
        call = split_call(fields, "input", fields.get("instructions"))
        for name in "previous_response_id", "conversation":
            # These ids differ on each turn, and would make each call a prompt of its own.
            call.fixed.pop(name, None)
        form = (fields.get("text") or {}).get("format") or {}
        if form.get("type") == "json_schema":
            call.schema = form["schema"]
        choice = fields.get("tool_choice")
        if (tools := fields.get("tools")) and choice != "none":
            forced: Any = tools[0] if choice == "required" and len(tools) == 1 else choice
            is_function = isinstance(forced, dict) and forced.get("type") == "function"
            call.force_tool(tools, forced["name"] if is_function else None, "parameters")
        if any(each.get("type") == "item_reference" for each in call.fixed["input"]):
            call.obstacle = "it refers to an item that the provider stores"
        if "message.output_text.logprobs" in (fields.get("include") or ()):
            call.relay_if_set("include")
        call.relay_if_set("previous_response_id", "conversation", "prompt", "background")
        call.relay_if_set("moderation", "top_logprobs")
        return call

    def read_answer(self, call: Call, reply: Json) -> str | None:
        items = [
            item
            for item in reply["output"]
            if item["type"] != "reasoning" and item.get("phase") != "commentary"
        ]
        if reply.get("status", "completed") != "completed" or len(items) != 1:
            return None
        (item,) = items
        if call.tool is not None:
            is_call = item["type"] == "function_call" and item["name"] == call.tool
            return str(item["arguments"]) if is_call else None
        if item["type"] != "message" or any(p["type"] != "output_text" for p in item["content"]):
            return None
        return content_of(item["content"])

    def read_stream(self, events: Iterable[Event]) -> Json:
        """The last event of a response holds all of it."""
        texts = [event.data for event in events if event.data != b"[DONE]"]
        last: Json = next((e for e in map(json.loads, reversed(texts)) if "response" in e), {})
        return dict(last["response"])

    def write_reply(self, call: Call, answer: LocalAnswer) -> Json:
        own, item = f"{LOCAL_MARK}{answer.id}", Json(status="completed")
        if call.tool is None:
            part = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}
            item |= {"type": "message", "id": f"msg{own}", "role": "assistant", "content": [part]}
        else:
            item |= {"type": "function_call", "id": f"fc{own}", "call_id": f"call_{answer.id}"}
            item |= {"name": call.tool, "arguments": answer.text}
        given = {name: value for name, value in call.fields.items() if value is not None}
        return {
            "id": f"resp{own}",
            "object": "response",
            "created_at": answer.time,
            "status": "completed",
            "error": None,
            "incomplete_details": None,
            "model": answer.model,
            "output": [item],
            "usage": NO_TOKENS,
            **{name: given.get(name, default) for name, default in _ECHOED.items()},
        }

    def write_stream(self, call: Call, reply: Json) -> bytes:
        return response_events(reply)


def response_events(reply: Json) -> bytes:
    """The stream of a local response, which has one item."""
    return named_events(
        {"type": f"response.{name}", "sequence_number": number, **fields}
        for number, (name, fields) in enumerate(_events(reply))
    )


def _events(reply: Json) -> Iterator[tuple[str, Json]]:
    (item,) = reply["output"]
    begun: Json = reply | {"status": "in_progress", "output": [], "usage": None}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    empty: Json = {"content": []} if item["type"] == "message" else {"arguments": ""}
    yield "output_item.added", {"output_index": 0, "item": item | empty | {"status": "in_progress"}}
    place = {"item_id": item["id"], "output_index": 0}
    if item["type"] == "message":
        (part,), place = item["content"], place | {"content_index": 0}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
        yield "output_text.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    else:
        whole = {"name": item["name"], "arguments": item["arguments"]}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | whole
    yield "output_item.done", {"output_index": 0, "item": item}
    yield "completed", {"response": reply}
