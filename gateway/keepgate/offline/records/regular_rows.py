"""Splits regular CSV as arrays, several times faster than the `csv` module and to the same cells.

Regular means that each line is one row of the header's width, and that quotes enclose whole cells.
"""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from keepgate.offline.records.table import TEXT, Column

_QUOTE, _CR, _LF, _SPACE, _DELETE = b'"\r\n \x7f'
_LONGEST_WORD = 80
_MASKS = np.tri(_LONGEST_WORD + 1, _LONGEST_WORD, -1, np.uint8)
"""Row n starts with n ones."""

Places = NDArray[np.intp]


def split_regular(
    data: bytes, delimiter: str, width: int, wanted: Iterable[int]
) -> dict[int, Column | list[str]] | None:
    """The wanted columns of these whole lines of UTF-8, or None if the lines are not regular.

    A column comes as an array if it has no padding to drop.
    """
    data += (b"" if data.endswith(b"\n") else b"\n") + bytes(_LONGEST_WORD)
    codes = np.frombuffer(data, np.uint8)
    ends = _cell_ends(codes[:-_LONGEST_WORD], ord(delimiter), width)
    if ends is None:
        return None
    line_starts = np.concatenate([[0], ends[:-1, -1] + 1])
    returns = codes[ends[:, -1] - 1] == _CR
    if np.count_nonzero(codes == _CR) != np.count_nonzero(returns):
        return None
    ends[:, -1] -= returns
    windows = sliding_window_view(codes, _LONGEST_WORD)
    columns: dict[int, Column | list[str]] = {}
    for index in wanted:
        starts = ends[:, index - 1] + 1 if index else line_starts
        words = _words(windows, starts, ends[:, index] - starts)
        columns[index] = _cells(data, starts, ends[:, index]) if words is None else words
    return columns


def _cell_ends(codes: NDArray[np.uint8], delimiter: int, width: int) -> Places | None:
    """For each row and column, the place of the delimiter or line feed that ends the cell."""
    places = np.flatnonzero((codes == delimiter) | (codes == _LF) | (codes == _QUOTE))
    marks = codes.take(places)
    rows, is_quote = np.count_nonzero(marks == _LF), marks == _QUOTE
    if is_quote.any():
        quotes = places.compress(is_quote)
        # A doubled quote counts as closing one stretch and opening the next.
        before, after = codes[quotes[::2] - 1], codes[quotes[1::2] + 1]
        is_edge = np.bincount([delimiter, _LF, _QUOTE], minlength=256) > 0
        if not (is_edge[before].all() and (is_edge[after] | (after == _CR)).all()):
            return None
        places = places.compress(~(np.logical_xor.accumulate(is_quote) | is_quote))
    if len(places) != rows * width:
        return None
    ends = places.reshape(rows, width)
    return ends if (codes[ends[:, -1]] == _LF).all() else None


def _words(windows: NDArray[np.uint8], starts: Places, lengths: Places) -> Column | None:
    """None unless every cell is short, and is visible ASCII without quotes."""
    longest = int(lengths.max())
    if longest > _LONGEST_WORD:
        return None
    if not longest:
        return np.broadcast_to(np.zeros(1, TEXT), len(starts))
    letters = windows[starts, :longest]
    if lengths.min() < longest:
        letters *= _MASKS[:, :longest].take(lengths, axis=0)
    elif len(starts) > 1 and (letters == letters[0]).all():
        first = _words(windows, starts[:1], lengths[:1])
        return None if first is None else np.broadcast_to(first, len(starts))
    visible = (letters > _SPACE) & (letters < _DELETE) & (letters != _QUOTE)
    if np.count_nonzero(visible) != lengths.sum():
        return None
    return letters.view(f"S{longest}")[:, 0].astype(TEXT)


def _cells(data: bytes, starts: Places, ends: Places) -> list[str]:
    cells = [data[a:b].decode() for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
    return [c[1:-1].replace('""', '"') if c[:1] == '"' else c.lstrip(" ") for c in cells]
