"""Answers that are a string: a transcript, what a page says, or a short answer."""

from collections.abc import Mapping
from typing import Any

from keepgate.kinds.base import AnswerKind, Prompt, Question
from keepgate.kinds.completion import Completion, UnusableAnswer
from keepgate.kinds.text_judges import TextJudge, json_in, overlap
from keepgate.kinds.tokens import Token, content_tokens, weakest_probability

NORMALISED = TextJudge()


class Text(AnswerKind):
    name = "text"
    form = "a string"
    example = "Paris"
    free_form = True

    def __init__(self, judge: TextJudge = NORMALISED) -> None:
        self._judge = judge
        self.identity = self.name if judge == NORMALISED else f"{self.name}, {judge.identity}"
        self.version = f"1 {judge.identity}"

    def read(self, value: Any) -> Any:
        """A number stands for its digits. An empty string is silence, or a blank page."""
        if type(value) not in (str, int, float):
            raise self.not_an_answer(value)
        return str(value).strip()

    def judge(self, answer: Any, label: Any) -> Any:
        return self._judge.same(answer, label)

    def likeness(self, answer: Any, other: Any) -> float:
        """Two long texts are never the same, but may share most of their words."""
        same = super().likeness(answer, other)
        prose = all(isinstance(each, str) and json_in(each) is None for each in (answer, other))
        return overlap(answer, other) if prose and not same else same

    def disputable(self, answer: Any, reference: Any) -> bool:
        texts = isinstance(answer, str) and isinstance(reference, str)
        return texts and self._judge.name == "llm" and not self._judge.same(answer, reference)

    def check_label(self, label: Any, answer: Any, current: bool) -> str | None:
        if not self.disputable(answer, label):
            return None
        return (
            "a model never judges the truth, so an answer in other words than its label counts "
            'as wrong; for a right one, send "correct": true'
        )

    def describe(self, answer: Any) -> str:
        return str(answer)

    def counts(self, answer: Any) -> Mapping[str, int]:
        return {"words": len(answer.split())}

    def from_text(self, text: str) -> Any:
        return text

    def slip(self, label: Any, seen: Any) -> str | None:
        return None

    def review(self, answer: Any) -> dict[str, Any]:
        return super().review(answer) | {"form": "text"}

    def question(self, prompt: Prompt) -> Question:
        return Question(prompt.text, {})

    def telling_tokens(self, completion: Completion) -> list[Token]:
        return content_tokens(completion.tokens, completion.text)

    def from_completion(self, completion: Completion) -> tuple[Any, float | None]:
        if completion.calls:
            raise UnusableAnswer("the reply is a tool call, not text")
        return completion.text, weakest_probability(self.telling_tokens(completion))
