"""Reading an answer or a label: a class, or a list of tool calls."""

import math
import reprlib
from typing import Any

import msgspec

from keepgate.core.errors import RequestError

MAX_DEPTH = 32
"""Comparing and checking values recurses, so nesting is bounded where they come in."""

_CALL_EXAMPLE = '{"name": "set_alarm", "arguments": {"time": "7am"}}'
_CALL_KEYS = frozenset({"name", "arguments", "id", "type", "index"})


def is_blank(value: Any) -> bool:
    """Null or empty text is no answer; 0, false and [] are answers."""
    return value is None or (isinstance(value, str) and not value.strip())


def read_answer(value: Any) -> Any:
    """A class as it is, or calls as `[{"name": ..., "arguments": {...}}]`.

    Calls may also come in OpenAI's form, and one call may come without its list.
    """
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, dict):
        return [_read_call(value)]
    if isinstance(value, list):
        return [_read_call(call) for call in value]
    shown = "null" if value is None else reprlib.repr(value)
    raise RequestError(
        f"{shown} is not an answer; give a class (a string or a number), a list of calls "
        f'such as [{_CALL_EXAMPLE}], or [] for "no tool"'
    )


def _read_call(call: Any) -> dict[str, Any]:
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call["function"]
    name = call.get("name") if isinstance(call, dict) else None
    if not isinstance(name, str) or not name:
        raise RequestError(
            f"{reprlib.repr(call)} is not a tool call; write it like {_CALL_EXAMPLE}"
        )
    # Arguments under another key would silently compare as no arguments.
    if unknown := call.keys() - _CALL_KEYS:
        raise RequestError(
            f"the call to {name} has the unknown key {reprlib.repr(min(map(str, unknown)))}; "
            f"write it like {_CALL_EXAMPLE}"
        )
    return {"name": name, "arguments": _read_arguments(call.get("arguments"), name)}


def _read_arguments(arguments: Any, name: str) -> dict[str, Any]:
    if isinstance(arguments, str):
        try:
            # Some servers send an empty string for a tool that takes no arguments.
            arguments = msgspec.json.decode(arguments.strip() or "{}")
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            raise RequestError(
                f"the arguments of {name} are not JSON: {reprlib.repr(arguments)}; give an object"
            ) from None
    if arguments is None:
        return {}
    if not isinstance(arguments, dict):
        raise RequestError(
            f"the arguments of {name} are {reprlib.repr(arguments)}; give an object of "
            "values by name"
        )
    check_json(arguments, f"the arguments of {name}")
    return arguments


def check_json(value: Any, what: str, depth: int = 0) -> None:
    """Refuse what JSON cannot hold, and nesting beyond MAX_DEPTH."""
    if depth > MAX_DEPTH:
        raise RequestError(f"{what}: nested more than {MAX_DEPTH} levels deep; flatten it")
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            check_json(item, what, depth + 1)
    elif not (
        value is None
        or isinstance(value, str | int)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        raise RequestError(f"{what}: {reprlib.repr(value)} is not a JSON value; use one that is")
