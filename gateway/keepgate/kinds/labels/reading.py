"""The ways in which models, clouds and people write several labels."""

import re
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

from keepgate.core.errors import RequestError
from keepgate.core.names import class_name
from keepgate_models.scoring import RANGE_SLACK

_SEPARATOR = re.compile(r"[,;|]")


class LabelReader:
    def __init__(self, labels: Sequence[Any]) -> None:
        """`labels`: all that the model has, in the order of its scores; none if unknown."""
        self._own = {class_name(label): label for label in labels}
        self._position = {name: at for at, name in enumerate(self._own)}
        self._numbered = any(name.isdecimal() for name in self._own) or not labels

    def scores(self, value: Any) -> dict[str, float] | None:
        """Each label's probability, or None if the value only names labels."""
        pairs: Iterable[tuple[Any, Any]]
        if isinstance(value, dict):
            pairs = value.items()
        elif value and all(isinstance(each, dict) for each in value):
            pairs = ((each.get("label"), each.get("score")) for each in value)
        elif self._one_for_each(value):
            pairs = zip(self._own, value, strict=True)
        else:
            return None
        return {_name(name): _probability(name, score) for name, score in pairs}

    def _one_for_each(self, values: list[Any]) -> bool:
        """Whether these are scores or marks in the model's order, and not the ids of labels."""
        if not values or not all(isinstance(each, int | float) for each in values):
            return False
        fits = len(values) == len(self._own)
        fractions = any(isinstance(each, bool) or each % 1 for each in values)
        if not fractions and self._numbered:
            ids = [[0], [1], [0, 1], *([[1, 0]] if len(self._own) > 2 else [])]
            if max(values) > 1 or values in ids:
                return False
            # Of two numbered labels, [0, 1] would be read as ids and [1, 0] as marks.
            fits = fits and len(values) > 2
        if not fits:
            remedy = (
                f"give names, or a number for each of the {len(self._own)} labels"
                if not self._numbered or len(self._own) > 2
                else "give the labels names in edge.labels, or list ids once each, in rising order"
            )
            raise RequestError(f"{reprlib.repr(values)} does not show which labels apply; {remedy}")
        return True

    def in_order(self, labels: Iterable[Any]) -> list[Any]:
        """Each once, spelt and ordered as the model has them."""
        names = sorted(set(map(_name, labels)))
        names.sort(key=lambda name: self._position.get(name, len(self._position)))
        return [self._own.get(name, name) for name in names]

    def split(self, text: str) -> list[str]:
        """Names with commas, semicolons or bars between them, or the model's own with spaces."""
        if text in self._own:
            return [text]
        if (words := text.split()) and all(word in self._own for word in words):
            return words
        return [name.strip() for name in _SEPARATOR.split(text) if name.strip()]


def _name(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value == "":
        raise RequestError(f"{reprlib.repr(value)} is not a label's name; give a string or an id")
    return class_name(value)


def _probability(name: Any, score: Any) -> float:
    if not isinstance(score, int | float) or not -RANGE_SLACK <= score <= 1 + RANGE_SLACK:
        raise RequestError(
            f"the score of {reprlib.repr(name)} is {reprlib.repr(score)}; give a probability from "
            "0 to 1, which for a logit is its sigmoid"
        )
    # Whole numbers stay whole: they are marks, and say nothing of confidence.
    return min(max(score, 0.0), 1.0)
