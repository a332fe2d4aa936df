"""From a stretch of the ledger's logs to what it adds to the tallies."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keepgate.core.decision import Decision
from keepgate.core.judgement import Grade, Judgement
from keepgate.monitor.settings import MonitorSettings
from keepgate.monitor.sources import (
    CHANCE_FIELD,
    UNVETOED,
    drawn_judgement,
    has_feedback,
    was_drawn,
)
from keepgate.monitor.tallies import BUCKETS, EVERY_SLICE, Blocks, Floats, merge
from keepgate_calibrators.metrics import bin_index, width_edges

Indexes = NDArray[np.intp]
Entry = tuple[Decision, str | None, int]
"""A decision, the slice that it is counted under, and 1 to add it or -1 to take it out."""

THRESHOLDS = np.concatenate([np.arange(100) / 100, np.arange(991, 1001) / 1000])
"""The thresholds at which a what-if is exact. Its tables have one more bin, for vetoed answers."""
HISTOGRAM_EDGES = width_edges(20)

_WRONG = np.array([[not each.correct, not each.correct_tool] for each in Grade], dtype=float)


class _Rows:
    """Entries as columns, grouped by the block that each belongs to."""

    def __init__(self, entries: Sequence[Entry], width: float, into: dict[int, Blocks]) -> None:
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


def _bins(confidence: Floats, edges: Floats) -> Indexes:
    """One bin past the last holds the answers that have no confidence."""
    return np.where(np.isnan(confidence), len(edges) - 1, bin_index(confidence, edges))


def _grades(judgements: Sequence[Judgement]) -> Indexes:
    return np.array([each.grade for each in judgements], dtype=np.intp)


def _label_sums(weight: Any, confidence: Floats, wrong: Floats) -> list[Any]:
    """The columns of `Sum`."""
    squared = weight**2
    call, tool = wrong.T
    rated = weight * np.nan_to_num(confidence)
    return [1, weight, squared, rated, weight * call, squared * call, weight * tool, squared * tool]


class TallyChanges:
    """What some decisions add to each bucket, or take from it."""

    def __init__(self, settings: MonitorSettings) -> None:
        self.buckets: dict[int, Blocks] = {}
        self._settings = settings
        self._width = settings.window / BUCKETS
        self._edges = width_edges(settings.bins)

    def _rows(self, entries: Sequence[Entry]) -> _Rows:
        return _Rows(entries, self._width, self.buckets)

    def traffic(self, entries: Sequence[Entry]) -> None:
        """What is known of a decision when it is made, and never changes."""
        if not entries:
            return
        rows = self._rows(entries)
        confidence = rows.column("confidence")
        columns = [1, ~np.isnan(confidence), np.nan_to_num(confidence)]
        rows.add("traffic", columns)
        rows.add("thresholds", columns, rows.threshold_bins(confidence), len(THRESHOLDS) + 1, False)
        rows.add("histogram", [1], _bins(confidence, HISTOGRAM_EDGES), len(HISTOGRAM_EDGES), False)
        # As a maximum: how long before its bucket's end the earliest decision was made.
        rows.add("lead/peak", [self._width - rows.time % self._width], by_slice=False)
        rows.count_names("reason")
        rows.count_names("cloud_failure")
        for source, drawn_field in (("truth", "review"), ("cloud", "cloud_drawn")):
            chance = rows.column(CHANCE_FIELD[source])
            reachable = chance > 0
            inverse = np.divide(1, chance, out=np.zeros_like(chance), where=reachable)
            rows.add(f"{source}/draw", [rows.column(drawn_field) * reachable, reachable, inverse])

    def labels(self, entries: Sequence[Entry]) -> None:
        """Everything that a label or a cloud answer bears on."""
        truth, cloud, both, unjudged, apart = (list[Entry]() for _ in range(5))
        for entry in entries:
            each = entry[0]
            if drawn_judgement(each, "cloud") is not None:
                cloud.append(entry)
            feedback = has_feedback(each)
            if reviewed := feedback and was_drawn(each, "truth"):
                (unjudged if each.judgement is None else truth).append(entry)
                if each.cloud_judgement is not None and was_drawn(each, "cloud"):
                    both.append(entry)
            if each.complaint is not None or (feedback and not reviewed):
                apart.append(entry)
        if truth:
            rows = self._rows(truth)
            arrived = np.fmax(rows.column("label_time"), rows.time)
            self._source("truth", rows, rows.values("judgement"), arrived)
            rows.add("truth/delay", [arrived - rows.time])
        if cloud:
            rows = self._rows(cloud)
            self._source("cloud", rows, rows.values("agreement"), rows.time)
        if both:
            rows = self._rows(both)
            wrong = _WRONG[_grades(rows.values("cloud_judgement"))]
            weight = 1 / (rows.column("review_chance") * rows.column("cloud_chance"))
            rows.add("both", _label_sums(weight, np.zeros(len(both)), wrong))
            rows.add("both/peak", [weight, rows.time])
        if unjudged:
            rows = self._rows(unjudged)
            columns = [1, 1 / rows.column("review_chance")]
            by_threshold = rows.threshold_bins(rows.column("confidence"))
            rows.add("truth/unjudged", columns)
            rows.add("truth/unjudged/thresholds", columns, by_threshold, len(THRESHOLDS) + 1, False)
        if apart:
            rows = self._rows(apart)
            complaints = [each.complaint is not None for each in rows.decisions]
            undrawn = [has_feedback(each) and not each.review for each in rows.decisions]
            rows.add("apart", [np.array(complaints), np.array(undrawn), 0])

    def late(self, entries: Sequence[Entry]) -> None:
        """Labels for decisions that had left the window; each entry is dated by its arrival."""
        if entries:
            self._rows(entries).add("apart", [0, 0, 1])

    def _source(
        self, source: str, rows: _Rows, judgements: list[Judgement], arrived: Floats
    ) -> None:
        grades, weight = _grades(judgements), 1 / rows.column(CHANCE_FIELD[source])
        wrong, bins = _WRONG[grades], len(self._edges)
        confidence, raw = rows.column("confidence"), rows.column("raw_confidence")
        sums = _label_sums(weight, confidence, wrong)
        rows.add(source, sums, _bins(confidence, self._edges), bins)
        rows.add(f"{source}/peak", [weight, arrived])
        by_threshold = rows.threshold_bins(confidence)
        rows.add(f"{source}/thresholds", sums, by_threshold, len(THRESHOLDS) + 1, False)
        raw_sums = _label_sums(weight, raw, wrong)
        rows.add(f"{source}/raw", raw_sums, _bins(raw, self._edges), bins, False)

        detailed = np.array([each.detailed for each in judgements])
        if detailed.any():
            rows.add(f"{source}/results", [detailed, detailed * weight], grades, len(Grade))
        for name in self._settings.max_miss:
            member = np.array([name in (each.names or ()) for each in judgements])
            omitted = np.array([name not in each.given_names for each in judgements])
            missed = omitted & (np.array(rows.outcomes) == "kept")
            sums = _label_sums(weight, confidence, np.column_stack([missed, missed]))
            rows.add(f"{source}/miss/{name}/sums", [member * column for column in sums])
            # Called wrong with no label: it may have been this class.
            maybe = omitted & np.array([each.names is None for each in judgements])
            if maybe.any():
                rows.add(f"{source}/miss/{name}/maybe", [maybe * column for column in sums])
