"""The config's `judge` section."""

import hashlib
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from keepgate.cloud.judge_settings import ModelJudgeSettings
from keepgate.cloud.settings import CloudSettings
from keepgate.core.fields import Fraction, Section
from keepgate.core.parsing import to_json
from keepgate.kinds.text_judges import JudgeName, TextJudge

_KIND_OF_KEY = {"min_overlap": "overlap", "max_word_errors": "word_errors", "llm": "llm"}


class JudgeSettings(Section):
    """When a `text` or `chat` answer is right, given a label or the cloud's answer."""

    kind: Annotated[
        JudgeName, BeforeValidator(lambda name: "normalised" if name == "normalized" else name)
    ] = "normalised"
    """`normalised` overlooks case, punctuation, spacing and a leading article."""
    min_overlap: Fraction = Field(default=0.6, gt=0)
    """For `overlap`: the least token F1 that is right."""
    max_word_errors: Fraction = Field(default=0.1, lt=1)
    """For `word_errors`: the highest word error rate that is right."""
    llm: ModelJudgeSettings = ModelJudgeSettings()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key, kind in _KIND_OF_KEY.items():
            if self.kind != kind and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} is for kind {kind}; change kind, or remove {key}")
        return self

    def check_fit(self, task: str, cloud: CloudSettings | None) -> None:
        if self.kind != "normalised" and task not in ("text", "chat"):
            raise ValueError("judge is for text; set edge.task to text or chat, or remove judge")
        if self.kind == "llm" and cloud is None:
            raise ValueError(
                "the judge `llm` compares answers with the cloud's, within the cloud's budgets; "
                "add a cloud section, or choose another judge"
            )
        if self.kind == "llm" and cloud and not (cloud.openai or self.llm.url):
            raise ValueError(
                "this cloud is no language model, so it cannot judge; "
                "add `llm: {url: URL, model: NAME}`"
            )

    def address(self, cloud: CloudSettings | None) -> CloudSettings | None:
        """Where the judging model is, if there is one."""
        return self.llm.address(cloud) if cloud and self.kind == "llm" else None

    def rule(self, cloud: CloudSettings | None) -> TextJudge:
        if (address := self.address(cloud)) and (asking := address.openai):
            asked = to_json([asking.model, asking.prompt, sorted(asking.options.items())])
            return TextJudge("llm", hashlib.sha256(asked).hexdigest()[:8])
        limits = {"overlap": self.min_overlap, "word_errors": self.max_word_errors}
        return TextJudge(self.kind, limits.get(self.kind))
