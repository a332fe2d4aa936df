"""Asking a chat model for every label that applies."""

import reprlib
from collections.abc import Sequence
from typing import Any

import msgspec

from keepgate.kinds.base import Prompt, Question
from keepgate.kinds.classes import listed
from keepgate.kinds.completion import UnusableAnswer


class _Reply(msgspec.Struct):
    labels: list[str | int]


def word_question(prompt: Prompt, names: Sequence[str]) -> Question:
    lines = [
        prompt.text or "Label the user's input.",
        'Reply with {"labels": [...]} and nothing else. List each of these labels that applies, '
        "which may be none:",
        *listed(names, prompt.descriptions),
    ]
    schema = {
        "type": "object",
        "properties": {"labels": {"type": "array", "items": {"type": "string", "enum": names}}},
        "required": ["labels"],
        "additionalProperties": False,
    }
    strict = {"name": "labels", "strict": True, "schema": schema}
    fields: dict[str, Any] = {"response_format": {"type": "json_schema", "json_schema": strict}}
    return Question("\n".join(lines), fields if prompt.structured else {})


def named_in(text: str) -> list[str | int]:
    bare = text.strip().removeprefix("```json").strip("`").strip()
    try:
        reply = msgspec.json.decode(bare, type=_Reply | list[str | int])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise UnusableAnswer(f"{reprlib.repr(text)} is not a JSON list of labels") from None
    names: list[str | int] = reply.labels if isinstance(reply, _Reply) else reply
    return names
