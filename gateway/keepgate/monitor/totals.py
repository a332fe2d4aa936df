"""Sums over decisions, kept for each time bucket of the window so that old ones can be dropped."""

import math
from collections.abc import Iterable
from enum import IntEnum
from typing import Literal

import numpy as np

from keepgate_calibrators.intervals import merge_groups
from keepgate_calibrators.scores import Floats

Level = Literal["call", "tool"]
LEVELS: tuple[Level, ...] = ("call", "tool")

BUCKETS = 168
EVERY_SLICE = ""
OTHER_SLICES = None

Key = tuple[str, str | None, str]
"""A table, a slice and an outcome."""
Blocks = dict[Key, Floats]
"""Each block has a row for each bin of its table, and the table's columns.

A table whose name ends in "/groups" has a row for each group instead, as `group_sums` makes them.
"""


class TrafficColumn(IntEnum):
    """Columns of the table "traffic"."""

    COUNT = 0
    RATED = 1
    """Decisions that have a confidence."""
    CONFIDENCE = 2


class DrawColumn(IntEnum):
    """Columns of a source's table "draw", over all decisions."""

    DRAWN = 0
    REACHABLE = 1
    """Decisions that could have been drawn."""
    INVERSE_PROBABILITY = 2


class SumColumn(IntEnum):
    """Columns of the tables of labels, where w is the inverse probability of being drawn."""

    COUNT = 0
    W = 1
    W2 = 2
    W_CONFIDENCE = 3
    W_WRONG = 4
    W2_WRONG = 5
    W_WRONG_TOOL = 6
    W2_WRONG_TOOL = 7


class PeakColumn(IntEnum):
    """Columns of a source's table "peak", which holds maxima instead of sums."""

    WEIGHT = 0
    TIME = 1


class ExcludedFeedback(IntEnum):
    """Columns of the table "apart": feedback that enters no estimate."""

    COMPLAINTS = 0
    UNDRAWN = 1
    LATE = 2


def merge(into: Blocks, blocks: Blocks) -> None:
    """Never alters an array, so a shallow copy of `into` is a snapshot."""
    for key, block in blocks.items():
        held = into.get(key)
        if held is None:
            into[key] = block
        elif key[0].endswith("/groups"):
            into[key] = merge_groups(held, block)
        else:
            into[key] = np.maximum(held, block) if key[0].endswith("/peak") else held + block


def merged(parts: Iterable[Blocks]) -> Blocks:
    total: Blocks = {}
    for blocks in parts:
        merge(total, blocks)
    return total


class WindowTotals:
    """The window's buckets and their running total."""

    def __init__(self, window: float, first: int, buckets: dict[int, Blocks] | None = None) -> None:
        self.width = window / BUCKETS
        self.first = first
        """The oldest bucket in the window."""
        self.buckets = {number: each for number, each in (buckets or {}).items() if number >= first}
        self.total = merged(self.buckets.values())
        self.unsaved: set[int] = set()

    def add(self, delta: dict[int, Blocks]) -> None:
        for number, blocks in delta.items():
            if number >= self.first:
                # Replaced, not altered: snapshots share the buckets that they saw.
                self.buckets[number] = merged([self.buckets.get(number, {}), blocks])
                merge(self.total, blocks)
                self.unsaved.add(number)

    def drop_before(self, first: int) -> bool:
        """Whether that changed any figure."""
        self.first = max(first, self.first)
        expired = [number for number in self.buckets if number < self.first]
        for number in expired:
            del self.buckets[number]
            self.unsaved.discard(number)
        if expired:
            self.total = merged(self.buckets.values())
        return bool(expired)


def first_bucket(now: float, window: float) -> int:
    """The oldest bucket that lies wholly within the window."""
    return math.ceil((now - window) / (window / BUCKETS))
