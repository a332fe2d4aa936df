"""Decisions as columns, and the ways of summing those into the blocks of the totals."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from keepgate.core.decision import Decision
from keepgate.core.threads import pause
from keepgate.monitor.estimator import DEPENDENCE_COLUMNS
from keepgate.monitor.sources import UNVETOED
from keepgate.monitor.totals import EVERY_SLICE, Blocks, merge
from keepgate_calibrators.intervals import group_sums
from keepgate_calibrators.scores import Floats

Indexes = NDArray[np.intp]
Entry = tuple[Decision, str | None, int]
"""A decision, the slice that it is counted under, and 1 to add it or -1 to take it out."""

THRESHOLDS = np.concatenate([np.arange(100) / 100, np.arange(991, 1001) / 1000])
"""The thresholds at which a what-if is exact. Its tables have one more bin, for vetoed answers."""


class DecisionColumns:
    """Entries as columns, grouped by the block that each belongs to."""

    def __init__(self, entries: Sequence[Entry], width: float, into: dict[int, Blocks]) -> None:
        pause()
        self.decisions, slices, signs = zip(*entries, strict=True)
        self.sign = np.array(signs, dtype=np.float64)
        self.time = self.column("time")
        self.buckets: list[int] = (self.time // width).astype(np.int64).tolist()
        self.outcomes = self.values("outcome")
        self._into = into
        self._groupings = [self._group([EVERY_SLICE] * len(entries))]
        if slices.count(EVERY_SLICE) < len(slices):
            self._groupings.append(self._group(slices))

    def values(self, field: str) -> list[Any]:
        return list(map(attrgetter(field), self.decisions))

    def column(self, field: str) -> Floats:
        """None becomes NaN."""
        return np.array(self.values(field), dtype=np.float64)

    def _group(self, slices: Sequence[str | None]) -> tuple[list[Any], Indexes]:
        groups: dict[Any, int] = {}
        keys = zip(self.buckets, slices, self.outcomes, strict=True)
        index = [groups.setdefault(key, len(groups)) for key in keys]
        return list(groups), np.array(index, dtype=np.intp)

    def add(
        self,
        table: str,
        columns: Sequence[Any],
        bin_of_row: Indexes | int = 0,
        bins: int = 1,
        by_slice: bool = True,
    ) -> None:
        pause()
        for sliced, (groups, group_of_row) in enumerate(self._groupings[: 1 + by_slice]):
            cell, size = group_of_row * bins + bin_of_row, len(groups) * bins
            sums = np.zeros((size, len(columns)))
            for number, column in enumerate(columns):
                if table.endswith("/peak"):
                    np.maximum.at(sums[:, number], cell, column)
                else:
                    sums[:, number] = np.bincount(cell, column * self.sign, size)
            blocks = sums.reshape(len(groups), bins, -1)
            for (bucket, name, outcome), block in zip(groups, blocks, strict=True):
                if not sliced or name != EVERY_SLICE:
                    merge(self._into.setdefault(bucket, {}), {(table, name, outcome): block.copy()})

    def add_matrix(self, table: str, matrix: Sequence[Sequence[Floats]]) -> None:
        """Each row of the matrix goes into a bin of its own."""
        values = np.array(matrix) * self.sign
        for key, bucket, chosen in self._blocks():
            merge(bucket, {(table, *key): values[..., chosen].sum(axis=-1)})

    def add_groups(
        self, table: str, group: NDArray[Any], columns: Sequence[Floats], used: Any = True
    ) -> None:
        values = np.column_stack(columns) * self.sign[:, None]
        for key, bucket, chosen in self._blocks():
            if (chosen := chosen & used).any():
                merge(
                    bucket, {(f"{table}/groups", *key): group_sums(group[chosen], values[chosen])}
                )

    def add_episodes(self, table: str, columns: Sequence[Floats]) -> None:
        """The tables that `LabelDependence` describes, from the first of their columns."""
        used = self.in_episode
        if not used.any():
            return
        names = [(each or "").encode(errors="surrogatepass") for each in self.values("episode")]
        blank = [np.zeros(len(used))] * (DEPENDENCE_COLUMNS - len(columns))
        self.add_groups(table, np.array(list(map(crc32, names))), [*columns, *blank], used)
        self.add(f"{table}/own", [*(used * each**2 for each in columns[:3]), used * columns[0]])

    @cached_property
    def in_episode(self) -> NDArray[np.bool_]:
        return np.array([each is not None for each in self.values("episode")])

    def _blocks(self) -> Iterator[tuple[tuple[str | None, str], Blocks, NDArray[np.bool_]]]:
        """Each block's slice and outcome, its bucket, and which rows are in it."""
        for sliced, (groups, group_of_row) in enumerate(self._groupings):
            for number, (bucket, name, outcome) in enumerate(groups):
                if not sliced or name != EVERY_SLICE:
                    yield (name, outcome), self._into.setdefault(bucket, {}), group_of_row == number

    def count_names(self, field: str) -> None:
        """A table for each of a field's few values."""
        counts = Counter(zip(self.buckets, self.values(field), self.outcomes, strict=True))
        for (bucket, name, outcome), count in counts.items():
            if name is not None:
                key = (f"{field}/{name}", EVERY_SLICE, outcome)
                merge(self._into.setdefault(bucket, {}), {key: np.full((1, 1), float(count))})

    def threshold_bins(self, confidence: Floats) -> Indexes:
        allowed = np.array([reason in UNVETOED for reason in self.values("reason")])
        index = np.searchsorted(THRESHOLDS[1:], confidence, side="right")
        return np.where(allowed & ~np.isnan(confidence), index, len(THRESHOLDS))
