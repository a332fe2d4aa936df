"""Text without what a reader would overlook: case, punctuation, spacing and a leading article."""

import re
import unicodedata

_ARTICLES = ("a", "an", "the")
# A number keeps its sign and its point, so that -1.5 is not 15.
_PIECE = re.compile(r"(?<!\w)-?\d++(?:[.,/:]\d++)*+|(?<![\w.])-?\.\d++|[^\w\s]|_")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})++(?:\.\d++)?")
_SIGNIFICANT = "%#"
_APOSTROPHES = str.maketrans({"'": None, "’": None, "−": "-"})


def every_word(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", text).casefold().translate(_APOSTROPHES)
    return _PIECE.sub(_respell, plain).split() or plain.split()


def words(text: str) -> list[str]:
    found = every_word(text)
    return found[1:] if len(found) > 1 and found[0] in _ARTICLES else found


def _respell(match: re.Match[str]) -> str:
    piece = match[0]
    if len(piece) > 1:
        return piece.replace(",", "") if _THOUSANDS.fullmatch(piece) else piece
    return " " if unicodedata.category(piece)[0] == "P" and piece not in _SIGNIFICANT else piece
