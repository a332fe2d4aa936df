"""Whether two answers are the same, for classes and for tool calls."""

from collections import Counter
from collections.abc import Hashable
from enum import IntEnum
from typing import Any


class Result(IntEnum):
    """How an answer relates to its label. A class is either RIGHT or WRONG."""

    RIGHT = 0
    WRONG_ARGUMENTS = 1
    WRONG = 2
    """A wrong class, a wrong tool or a needless call."""
    RIGHT_NO_TOOL = 3
    MISSED_CALL = 4

    @property
    def correct(self) -> bool:
        """Right at the full-call level."""
        return self in (Result.RIGHT, Result.RIGHT_NO_TOOL)

    @property
    def correct_tool(self) -> bool:
        return self.correct or self is Result.WRONG_ARGUMENTS


def class_name(value: Any) -> str:
    """One spelling for each class, so that 3, 3.0 and "3" are the same label."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def answer_names(answer: Any) -> tuple[str, ...]:
    """The class, or the tools, that an answer names."""
    if answer is None:
        return ()
    if isinstance(answer, list):
        return tuple(call["name"] for call in answer)
    return (class_name(answer),)


def parsed_value(value: Any) -> Hashable:
    """A JSON value in a form that ignores key order and how a number is spelt."""
    if isinstance(value, dict):
        return frozenset((key, parsed_value(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(parsed_value(item) for item in value)
    # Python holds True equal to 1; JSON does not.
    return (isinstance(value, bool), value)


def _calls(answer: list[Any]) -> Counter[Hashable]:
    return Counter((call["name"], parsed_value(call.get("arguments") or {})) for call in answer)


def compare(answer: Any, label: Any) -> Result:
    """Judge an answer against a label. No answer at all is wrong."""
    if answer is None or isinstance(answer, list) != isinstance(label, list):
        return Result.WRONG
    if not isinstance(answer, list):
        return Result.RIGHT if class_name(answer) == class_name(label) else Result.WRONG
    if not answer:
        return Result.MISSED_CALL if label else Result.RIGHT_NO_TOOL
    if sorted(answer_names(answer)) != sorted(answer_names(label)):
        return Result.WRONG
    return Result.RIGHT if _calls(answer) == _calls(label) else Result.WRONG_ARGUMENTS
