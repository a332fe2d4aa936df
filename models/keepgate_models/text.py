"""Turns the bytes of a user's file into text. Not for secrets, which must never be guessed at."""

from charset_normalizer import CharsetMatch, from_bytes

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1251", "cp1252"]


def match_text(data: bytes) -> CharsetMatch:
    """The text with its encoding, for those who report it or write the file back."""
    match = from_bytes(data, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise UnicodeError("it is not text in a known encoding; save it as UTF-8")
    return match


def decode_text(data: bytes) -> str:
    """The text, without a byte-order mark. Raises UnicodeError."""
    return str(match_text(data))
