"""Answers that are a turn of a conversation: a string, or a list of tool calls."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

from keepgate.core.errors import RequestError
from keepgate.core.judgement import Grade
from keepgate.kinds.base import Prompt, Question
from keepgate.kinds.catalog import Catalog
from keepgate.kinds.completion import Completion, UnparsedCall
from keepgate.kinds.demands import Demands
from keepgate.kinds.markup import holds_call
from keepgate.kinds.text import NORMALISED, Text
from keepgate.kinds.text_judges import TextJudge, json_in
from keepgate.kinds.tokens import Token, call_tokens, weakest_probability, without_punctuation
from keepgate.kinds.tool_calls import ToolCalls
from keepgate.kinds.values import is_blank

_CALLS = ToolCalls()


class Chat(Text):
    name = "chat"
    form = 'a string, or a list of calls such as [{"name": "set_alarm", "arguments": {}}]'
    converses = True

    def __init__(self, judge: TextJudge = NORMALISED) -> None:
        super().__init__(judge)
        self._demands = Demands()
        self._vetoes = True

    def read(self, value: Any) -> Any:
        """A number stands for its digits, as a label typed without quotes would."""
        if isinstance(value, list | dict):
            return _CALLS.read(value)
        if is_blank(value) or type(value) not in (str, int, float):
            raise self.not_an_answer(value)
        return str(value).strip()

    def judge(self, answer: Any, label: Any) -> bool | Grade:
        if isinstance(answer, str) and isinstance(label, str):
            return self._judge.same(answer, label)
        if isinstance(label, str):
            return Grade.WRONG
        return _CALLS.judge([] if isinstance(answer, str) else answer, label)

    def names(self, answer: Any) -> Sequence[str]:
        return _CALLS.names(answer) if isinstance(answer, list) else ()

    def problem(self, answer: Any) -> str | None:
        return self._demands.problem(answer) if self._vetoes else None

    def describe(self, answer: Any) -> str:
        return answer if isinstance(answer, str) else _CALLS.describe(answer)

    def detailed(self, answer: Any) -> bool:
        return isinstance(answer, list)

    def counts(self, answer: Any) -> Mapping[str, int]:
        return {"words": len(answer.split())} if isinstance(answer, str) else _CALLS.counts(answer)

    def from_text(self, text: str) -> Any:
        """Other JSON is text that the model wrote."""
        value = json_in(text)
        calls = value if isinstance(value, list) else []
        if calls and all(
            isinstance(c, dict) and c.keys() & {"arguments", "function"} for c in calls
        ):
            with contextlib.suppress(RequestError):
                return _CALLS.read(calls)
        return text

    def for_cloud(self, classes: Sequence[Any]) -> Self:
        """The caller gets from the cloud what a direct call would have given."""
        kind = copy.copy(self)
        kind._vetoes = False
        return kind

    def with_tools(self, tools: list[Any] | None) -> Self:
        return self._with(Demands(tools, self._demands.options)) if tools else self

    def with_options(self, options: Mapping[str, Any] | None) -> Self:
        return self._with(Demands(self._demands.tools, options)) if options else self

    def _with(self, demands: Demands) -> Self:
        kind = copy.copy(self)
        kind._demands = demands
        return kind

    def question(self, prompt: Prompt) -> Question:
        tools = self._demands.tools
        if tools and not all(isinstance(tool, dict) and "type" in tool for tool in tools):
            tools = Catalog.from_tools(tools).tools
        return Question(prompt.text, {"tools": tools} if tools else {})

    def from_completion(self, completion: Completion) -> tuple[Any, float | None]:
        text, demands = completion.text, self._demands
        if self._vetoes and demands.tools and not demands.wants_json and holds_call(text):
            raise UnparsedCall
        answer = self.read_from_model(completion.calls or text)
        return answer, weakest_probability(self.telling_tokens(completion))

    def telling_tokens(self, completion: Completion) -> list[Token]:
        if not completion.calls:
            return super().telling_tokens(completion)
        name = self.read_from_model(completion.calls)[0]["name"]
        return without_punctuation(call_tokens(completion.tokens, completion.text, name))
