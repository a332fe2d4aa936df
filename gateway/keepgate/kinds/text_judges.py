"""Rules for whether a text says what its reference says."""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from keepgate.core.errors import RequestError
from keepgate.kinds.normalised import every_word, words
from keepgate.kinds.values import check_json, parsed_value

JudgeName = Literal["exact", "normalised", "overlap", "word_errors", "llm"]

MAX_ALIGNED_WORDS = 20_000
"""Aligning takes time and memory in proportion to the product of the two lengths."""
# Thai, Lao, Burmese, Khmer, kana and Han are written without spaces.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]"
)


@dataclass(frozen=True, slots=True)
class TextJudge:
    """`llm` is `normalised` here. A model may later overrule it on a cloud's answer."""

    name: JudgeName = "normalised"
    setting: float | str | None = None
    """The least overlap, the most word errors, or what names the judging model."""

    @property
    def identity(self) -> str:
        return self.name if self.setting is None else f"{self.name} {self.setting}"

    def same(self, answer: str, reference: str) -> bool:
        if self.name == "exact":
            return unicodedata.normalize("NFC", answer) == unicodedata.normalize("NFC", reference)
        # JSON is compared by value, since its punctuation has meaning.
        values = json_in(answer), json_in(reference)
        if None not in values:
            return parsed_value(values[0]) == parsed_value(values[1])
        if self.name == "overlap":
            return overlap(answer, reference) >= float(self.setting or 0)
        if self.name == "word_errors":
            return word_error_rate(answer, reference) <= float(self.setting or 0)
        return values == (None, None) and words(answer) == words(reference)


def json_in(text: str) -> Any:
    """The object or list that the whole text spells, or None."""
    if text.startswith(("{", "[")):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError, RequestError):
            check_json(value := msgspec.json.decode(text), "the text")
            return value
    return None


def _units(found: list[str]) -> list[str]:
    """Words, or characters where a script does not mark its words."""
    return _UNSPACED.sub(r" \g<0> ", " ".join(found)).split()


def overlap(answer: str, reference: str) -> float:
    """Token F1: the words that they share, in any order, over their mean length."""
    given, wanted = Counter(_units(words(answer))), Counter(_units(words(reference)))
    total = given.total() + wanted.total()
    return 2 * (given & wanted).total() / total if total else 1.0


def word_error_rate(answer: str, reference: str) -> float:
    """Words to change, add or drop, for each word of the reference."""
    given, wanted = _units(every_word(answer)), _units(every_word(reference))
    if (longest := max(len(given), len(wanted))) > MAX_ALIGNED_WORDS:
        raise RequestError(
            f"a text of {longest:,} words is too long to count its word errors; split it into "
            f"parts of at most {MAX_ALIGNED_WORDS:,}, or use the judge `overlap`"
        )
    return _edit_distance(given, wanted) / max(len(wanted), 1)


def _edit_distance(given: Sequence[str], wanted: Sequence[str]) -> int:
    """Myers (1999): a column of the usual table is two bit sets, where it rises and falls."""
    places: dict[str, int] = {}
    for place, word in enumerate(wanted):
        places[word] = places.get(word, 0) | 1 << place
    every = (1 << len(wanted)) - 1
    rises, falls = every, 0
    for word in given:
        equal = places.get(word, 0)
        level = (((equal & rises) + rises) ^ rises) | equal | falls
        grown = (falls | ~(level | rises)) << 1 | 1
        shrunk = (level & rises) << 1
        rises, falls = (shrunk | ~(level | grown)) & every, level & grown & every
    return len(given) + rises.bit_count() - falls.bit_count()
