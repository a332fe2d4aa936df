"""Ask a chat model whether, or how often, each class is in a picture. It gives no geometry."""

import contextlib
import reprlib
from collections.abc import Sequence
from typing import Any

import msgspec

from keepgate.core.errors import ConfigError
from keepgate.core.parsing import to_json
from keepgate.kinds.base import Prompt, Question
from keepgate.kinds.completion import UnusableAnswer

_WRAPPING = " \t\r\n\"'`*.!"
_WORDS = {"yes": True, "true": True, "no": False, "false": False, "none": 0}


def word_question(prompt: Prompt, classes: Sequence[str], counting: bool) -> Question:
    if unknown := prompt.descriptions.keys() - set(classes):
        raise ConfigError(
            f"cloud.openai.labels describes {min(unknown)!r}, which is not asked about; "
            f"use the names in edge.boxes.classes ({', '.join(classes):.200})"
        )
    if len(classes) == 1 and not prompt.structured:
        form = "a whole number in digits" if counting else "yes or no"
    else:
        value = "a whole number" if counting else "true or false"
        sample = to_json(dict.fromkeys(classes, 0 if counting else False)).decode()
        form = f"a JSON object that has {value} for each, like {sample}"
    described = prompt.descriptions
    lines = [
        prompt.text,
        "How many are in the picture?" if counting else "Is there at least one in the picture?",
        *(f"- {name}: {described[name]}" if name in described else f"- {name}" for name in classes),
        f"Reply with {form}, and nothing else.",
    ]
    fields = {"response_format": _format(classes, counting)} if prompt.structured else {}
    return Question("\n".join(filter(None, lines)), fields)


def _format(classes: Sequence[str], counting: bool) -> dict[str, Any]:
    schema = {
        "type": "object",
        "properties": {name: {"type": "integer" if counting else "boolean"} for name in classes},
        "required": list(classes),
        "additionalProperties": False,
    }
    return {
        "type": "json_schema",
        "json_schema": {"name": "objects", "strict": True, "schema": schema},
    }


def read_counts(text: str, classes: Sequence[str]) -> dict[str, Any]:
    """Quotes, a full stop and letter case are forgiven. Looking for a count in prose is not."""
    value: Any = text.removeprefix("```json").strip(_WRAPPING)
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        value = msgspec.json.decode(value)
    if not isinstance(value, dict) and len(classes) == 1:
        value = {classes[0]: value}
    if isinstance(value, dict):
        counts = {name: _count(each) for name, each in value.items()}
        if all(isinstance(count, int) for count in counts.values()):
            return counts
    raise UnusableAnswer(f"{reprlib.repr(text)} does not answer the question")


def _count(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return int(value) if value.isdecimal() and len(value) < 9 else _WORDS.get(value.casefold())
