"""Bounds the error that could hide in kept answers that were drawn, but have no label or audit."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from keepgate.core.decision import Decision
from keepgate.monitor.estimator import Stratum, bounded_rate, round_figure
from keepgate.monitor.totals import EVERY_SLICE, Blocks, DrawColumn, Level, SumColumn
from keepgate_calibrators.scores import Floats

OVERDUE_DELAYS = 4
"""A label is awaited for this many times the mean delay of those that came."""
_POSITIONS_PER_DOUBLING = 128


class DrawPosition(NamedTuple):
    """A draw, with the number and the weight of all draws before it."""

    sequence: int
    time: float
    before: int
    weight: float


class UnreviewedDraws(msgspec.Struct, frozen=True):
    """The drawn kept answers after the newest labelled one. No reviewer has skipped these."""

    sequence: int = 0
    time: float | None = None
    """When the newest kept answer with a label was given."""
    count: int = 0
    weight: float = 0.0
    positions: tuple[DrawPosition, ...] = msgspec.field(default=(), name="marks")
    """A sample of the draws. Sparser with age, so that they stay few if nobody labels."""

    def advance(
        self, drawn: Sequence[tuple[int, Decision]], labelled: Sequence[tuple[int, Decision]]
    ) -> "UnreviewedDraws":
        if not drawn and not labelled:
            return self
        newest = max([(self.sequence, self.time), *((n, each.time) for n, each in labelled)])
        positions, count, weight = list(self.positions), self.count, self.weight
        total = count + len(drawn)

        def wanted(number: int) -> bool:
            return not number % (
                1 << ((total - number) // _POSITIONS_PER_DOUBLING >> 1).bit_length()
            )

        for sequence, each in drawn:
            if sequence > newest[0] and wanted(count):
                positions.append(DrawPosition(sequence, each.time, count, weight))
            count, weight = count + 1, weight + 1 / each.review_chance
        kept = tuple(
            position
            for position in positions
            if position.sequence > newest[0] and wanted(position.before)
        )
        return UnreviewedDraws(*newest, count, weight, kept)

    def since(self, time: float) -> tuple[int, float]:
        """The number and weight of those made after `time`; a little under, if they are many."""
        first = bisect_right(self.positions, time, key=lambda position: position.time)
        if first == len(self.positions):
            return 0, 0.0
        return self.count - self.positions[first].before, self.weight - self.positions[first].weight


def kept_draws(blocks: Blocks, source: str = "truth") -> Floats:
    """The columns of `SumColumn` over the labels, then the number and the weight of the draws."""
    labels = blocks.get((source, EVERY_SLICE, "kept"), np.zeros((1, len(SumColumn)))).sum(axis=0)
    drawn = blocks.get((f"{source}/draw", EVERY_SLICE, "kept"), np.zeros((1, len(DrawColumn))))[0]
    count, weight = blocks.get((f"{source}/drawn", EVERY_SLICE, "kept"), np.zeros((1, 2)))[0]
    # A checkpoint of the first release has no weights, so take the mean one.
    weight += (
        (drawn[DrawColumn.DRAWN] - count)
        * drawn[DrawColumn.REACHABLE]
        / max(drawn[DrawColumn.DRAWN], 1)
    )
    return np.array([*labels, drawn[DrawColumn.DRAWN], weight])


def missing_labels(
    kept: Stratum,
    high: float,
    level: Level,
    draws: Floats,
    older: Floats,
    recent: tuple[int, float],
) -> dict[str, Any]:
    """The upper end of kept error if every overdue draw is wrong.

    `draws` are the window's, and `older` are those that have had time for their labels. Either
    the `recent` draws are excused, or all but the older ones are, with the labels that they have.
    """

    def worst(
        sums: Floats, excused: tuple[int, float] = (0, 0.0)
    ) -> tuple[float, float, int, float]:
        labels = sums[: len(SumColumn)] * kept.inflation
        count = max(round(sums[-2] - labels[SumColumn.COUNT] - excused[0]), 0)
        weight = max(sums[-1] - labels[SumColumn.W] - excused[1], count) if count else 0.0
        typical = max(weight / max(count, 1), sums[SumColumn.W2] / sums[SumColumn.W])
        squares = weight * typical * kept.inflation[SumColumn.W2_WRONG]
        hidden = np.array([count, weight, squares, 0, weight, squares, weight, squares])
        plain, bound = (
            bounded_rate(each, level, kept.heaviest).high or 1.0
            for each in (labels, labels + hidden)
        )
        return plain, bound, count, weight / (weight + labels[SumColumn.W])

    plain, bound, overdue, share = worst(draws, recent)
    # Add the difference to `high`, which uses the paired audits and the true episodes.
    bound += high - plain
    if overdue and draws[SumColumn.COUNT] <= 2 * older[SumColumn.COUNT] and older[-2] < draws[-2]:
        bound, overdue, share = min((bound, overdue, share), worst(older)[1:])
    return {
        "overdue": overdue,
        "recent": max(round(draws[-2] - draws[SumColumn.COUNT]) - overdue, 0),
        "overdue_share": round_figure(share),
        "kept_error_high": round_figure(min(max(bound, high), 1.0)),
    }
