"""CSV and its relatives: finding the delimiter and the header, then reading the cells."""

import csv
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TextIO

import numpy as np

from keepgate.errors import RequestError
from keepgate.records.table import TEXT, Column, Table, column_name, stack_blocks

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_BLOCK_CELLS = 100_000


def _split(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell for cell in cells if cell.strip()]


def _find_header(lines: list[str], known: Callable[[str], bool]) -> tuple[int, str]:
    """The line and delimiter that give the most known names, then the most cells."""

    def merit(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = _split(lines[candidate[0]], candidate[1])
        return len({name for name in map(column_name, cells) if known(name)}), len(cells)

    return max(((i, d) for i in range(len(lines)) for d in _DELIMITERS), key=merit)


def _rows(
    name: str, stream: TextIO, delimiter: str, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row after the first `skipped` lines, with the line that it starts on."""
    csv.field_size_limit(2**31 - 1)
    for strict in (True, False):
        stream.seek(0)
        lines = islice(stream, skipped, None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = skipped + 1
        try:
            for row in reader:
                yield line, row
                line = skipped + reader.line_num + 1
            return
        except csv.Error as error:
            # Text after a closing quote is harmless; a quote left open swallows rows.
            if not strict or skipped + reader.line_num > line or "end of data" in str(error):
                raise RequestError(
                    f"{name}, line {line}: a quote is never closed; close it, or double it"
                ) from error
            skipped = line - 1


def _fit(name: str, line: int, row: list[str], width: int, named: int) -> list[str]:
    """A row of another length than the header, if only unnamed or empty cells differ."""
    if len(row) < named:
        raise RequestError(
            f"{name}, line {line}: {len(row)} of the header's {named} cells "
            f"({','.join(row)[:60]!r}); complete the line, close its quotes or remove it"
        )
    if "".join(row[width:]).strip():
        raise RequestError(
            f"{name}, line {line}: {len(row)} cells, but the header has {width}; "
            "put quotes around a value that holds the delimiter, such as a decimal comma"
        )
    return (row + [""] * width)[:width]


def _trimmed(cells: tuple[str, ...]) -> Column:
    """Padding is dropped, except after the apostrophe that marks a cell as literal."""
    column = np.array(cells, dtype=TEXT)
    trimmed, literal = np.strings.strip(column), np.strings.startswith(column, "'")
    trimmed[literal] = column[literal]
    return trimmed


def _block(rows: list[list[str]], names: list[str]) -> tuple[int, dict[str, Column]]:
    return len(rows), {
        name: _trimmed(cells)
        for name, cells in zip(names, zip(*rows, strict=True), strict=True)
        if name
    }


def read_delimited(name: str, stream: TextIO, known: Callable[[str], bool]) -> Table:
    """Read a seekable stream. Titles above the header and empty rows are skipped."""
    skipped, delimiter = _find_header(list(islice(stream, _HEADER_SEARCH_LINES)), known)
    rows = _rows(name, stream, delimiter, skipped)
    header_line, header = next(rows)
    names = [column_name(cell) for cell in header]
    if not any(names):
        raise RequestError(f"{name} has no header; its first line must name the columns")
    for index, column in enumerate(names):
        if column and column in names[:index]:
            if known(column):
                raise RequestError(
                    f"{name}, line {header_line}: two columns are named {column!r}; rename one"
                )
            names[index] = f"{column}_{index + 1}"
    width = len(names)
    named = max(index for index, column in enumerate(names) if column) + 1

    blocks, lines = [], []
    while batch := list(islice(rows, max(1, _BLOCK_CELLS // width))):
        # Files that were joined end to end repeat their header.
        batch = [
            (line, row if len(row) == width else _fit(name, line, row, width, named))
            for line, row in batch
            if "".join(row).strip(" \t\xa0\x1a")
            and not (row[1:] == header[1:] and row[0].lstrip("\ufeff") == header[0])
        ]
        if batch:
            lines.append(np.array([line for line, _ in batch]))
            blocks.append(_block([row for _, row in batch], names))
    if not blocks:
        raise RequestError(f"{name} has a header (line {header_line}) but no rows under it")
    return Table(((name, "line"),), stack_blocks(blocks), np.concatenate(lines), None, delimiter)
