"""Text to words and word pieces. Training and serving share this, so they cannot drift apart."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

UNKNOWN = "[UNK]"
PIECES_PER_WORD = 8

_WORD = re.compile(r"\d+(?:[:.,]\d+)*|[^\s\d,;:?!\"()\[\]<>“”]+")
_PART = re.compile(r"[^\W_]+|\S")
_LONGEST_PIECE = 20
_SMALL_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_SPOKEN = {str(number): name for number, name in enumerate(_SMALL_NUMBERS.split())}


@dataclass(frozen=True, slots=True)
class Word:
    start: int
    end: int
    """The place in the request, so that an argument is the caller's own text."""
    form: str
    """What the model reads."""


def split_words(text: str) -> list[Word]:
    """Words as a speech recogniser writes them: lower case, no sentence marks, numbers spoken."""
    spans = [match.span() for match in _WORD.finditer(text)]
    if spans:
        start, end = spans.pop()
        stem = text[start:end].rstrip(".")
        # The last full stop ends the sentence, unless it belongs to a letter as in "p. m."
        if len(stem) == 1 or stem[-2:-1] == ".":
            spans.append((start, end))
        elif stem:
            spans.append((start, start + len(stem)))
    return [Word(start, end, _form(text[start:end])) for start, end in spans]


def _form(word: str) -> str:
    if word[0].isdecimal():
        # The model needs to know only that it is a number; the argument keeps the digits.
        return _SPOKEN.get(word, "thirty")
    letters = unicodedata.normalize("NFKD", word.lower().replace("’", "'"))
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


class Vocabulary:
    """WordPiece: each word is cut into the longest known pieces, from the left. Id 0 pads."""

    def __init__(self, pieces: Sequence[str]) -> None:
        self.ids = {piece: index for index, piece in enumerate(pieces)}
        self._unknown = self.ids[UNKNOWN]

    def pieces(self, word: Word) -> list[int]:
        parts = _PART.findall(word.form[: PIECES_PER_WORD * _LONGEST_PIECE])
        found = [piece for part in parts for piece in self._cut(part)]
        return found[:PIECES_PER_WORD] or [self._unknown]

    def table(self, words: Sequence[Word]) -> NDArray[np.int64]:
        """(words, PIECES_PER_WORD) ids, padded."""
        table = np.zeros((len(words), PIECES_PER_WORD), np.int64)
        for row, word in zip(table, words, strict=True):
            pieces = self.pieces(word)
            row[: len(pieces)] = pieces
        return table

    def _cut(self, part: str) -> list[int]:
        pieces: list[int] = []
        start = 0
        while start < len(part) and len(pieces) < PIECES_PER_WORD:
            prefix = "##" if start else ""
            for end in range(min(len(part), start + _LONGEST_PIECE), start, -1):
                if (piece := self.ids.get(prefix + part[start:end])) is not None:
                    break
            else:
                return [self._unknown]
            pieces.append(piece)
            start = end
        return pieces
