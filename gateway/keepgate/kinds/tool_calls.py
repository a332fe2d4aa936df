"""Answers that are lists of tool calls. The empty list says that no tool applies."""

import reprlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import msgspec

from keepgate.core.errors import RequestError
from keepgate.core.judgement import Grade
from keepgate.kinds.base import AnswerKind, Prompt, Question
from keepgate.kinds.catalog import Catalog
from keepgate.kinds.completion import Completion, UnusableAnswer, call_tokens, joint_probability
from keepgate.kinds.values import check_json, parsed_value

_CALL_EXAMPLE = '{"name": "set_alarm", "arguments": {"time": "7am"}}'
_CALL_KEYS = frozenset({"name", "arguments", "id", "type", "index"})


class ToolCalls(AnswerKind):
    form = f'a list of calls such as [{_CALL_EXAMPLE}], or [] for "no tool"'
    example: Any = []

    def __init__(self, catalog: Catalog | None = None) -> None:
        self.catalog = catalog

    def read(self, value: Any) -> list[dict[str, Any]]:
        """Calls may also come in OpenAI's form, and one call may come without its list."""
        if not isinstance(value, list | dict):
            raise self.not_an_answer(value)
        return [_read_call(call) for call in (value if isinstance(value, list) else [value])]

    def judge(self, answer: Any, label: Any) -> Grade:
        if not answer:
            return Grade.MISSED_CALL if label else Grade.RIGHT_NO_TOOL
        if sorted(self.names(answer)) != sorted(self.names(label)):
            return Grade.WRONG
        return Grade.RIGHT if _counted(answer) == _counted(label) else Grade.WRONG_ARGUMENTS

    def names(self, answer: Any) -> Sequence[str]:
        return [call["name"] for call in answer]

    def problem(self, answer: Any) -> str | None:
        return None if self.catalog is None else self.catalog.problem(answer)

    def detailed(self, answer: Any) -> bool:
        return True

    def counts(self, answer: Any) -> Mapping[str, int]:
        return {"arguments": sum(len(call["arguments"]) for call in answer)}

    def with_tools(self, tools: list[Any] | None) -> "ToolCalls":
        return self if tools is None else ToolCalls(Catalog.from_tools(tools))

    def question(self, prompt: Prompt) -> Question | None:
        if self.catalog is None:
            return None
        # OpenAI refuses an empty list of tools.
        return Question(prompt.text, {"tools": self.catalog.tools} if self.catalog.tools else {})

    def from_completion(self, completion: Completion) -> tuple[Any, float | None]:
        text, tokens = completion.text, completion.tokens
        if completion.calls:
            calls = self.read_from_model(completion.calls)
            return calls, joint_probability(call_tokens(tokens, text, calls[0]["name"]))
        if completion.finish_reason in ("tool_calls", "function_call") or _is_call_markup(text):
            raise UnusableAnswer("the model tried to call a tool, but its server parsed no call")
        # The first word is where the model chose to talk; how it goes on is only wording.
        first_word = next((i for i, token in enumerate(tokens) if token.text.strip()), 0)
        return [], joint_probability(tokens[: first_word + 1])

    def review(self, answer: Any) -> dict[str, Any]:
        tools = sorted(self.catalog.names) if self.catalog else []
        return super().review(answer) | {"form": "calls", "tools": tools}


def _counted(calls: list[Any]) -> Counter[Hashable]:
    return Counter((call["name"], parsed_value(call.get("arguments") or {})) for call in calls)


def _is_call_markup(text: str) -> bool:
    markers = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<function=")
    return any(marker in text for marker in markers) or (
        '"name"' in text and ('"arguments"' in text or '"parameters"' in text)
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
