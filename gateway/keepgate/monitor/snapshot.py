"""The totals at one moment. Figures are worked out when first asked for, and only once."""

from functools import cached_property
from typing import Any

import numpy as np

from keepgate.core.decision import OUTCOMES
from keepgate.monitor.caveats import caveats
from keepgate.monitor.figures import Population
from keepgate.monitor.judge_agreement import CELLS, judge_check
from keepgate.monitor.missing_labels import (
    OVERDUE_DELAYS,
    UnreviewedDraws,
    kept_draws,
    missing_labels,
)
from keepgate.monitor.settings import MonitorSettings
from keepgate.monitor.totals import (
    BUCKETS,
    EVERY_SLICE,
    OTHER_SLICES,
    Blocks,
    Level,
    TrafficColumn,
    WindowTotals,
    merge,
)
from keepgate_calibrators.scores import Floats

_ROUNDING = 1e-9
_DAY = 86400.0


def _without_slices(total: Blocks) -> Blocks:
    """The totals of the requests with no slice: the whole, less every slice.

    Totals of their own would double the work of a gateway that uses no slices. A peak stays the
    whole's, which can only widen an interval.
    """
    rest = {key: block for key, block in total.items() if key[1] == EVERY_SLICE}
    for (table, name, outcome), block in total.items():
        if name != EVERY_SLICE and not table.endswith("/peak"):
            negated = -block
            if table.endswith("/groups"):
                negated[:, 0] = block[:, 0]
            merge(rest, {(table, EVERY_SLICE, outcome): negated})
    for key, block in rest.items():
        if not key[0].endswith("/groups"):
            cancelled = np.abs(block) <= _ROUNDING * np.abs(total.get(key, block))
            rest[key] = np.where(cancelled, 0.0, block)
    # Where no episode is left, there must be no table of episodes.
    return {
        key: block
        for key, block in rest.items()
        if not key[0].endswith("/groups") or np.abs(block[:, 1:]).max() > _ROUNDING
    }


class Snapshot:
    """Without totals, every figure is unknown."""

    def __init__(
        self,
        settings: MonitorSettings,
        level: Level,
        totals: WindowTotals | None = None,
        ledger: str = "",
        unreviewed: UnreviewedDraws | None = None,
    ) -> None:
        self.unreviewed = unreviewed or UnreviewedDraws()
        self._settings, self._level, self.ledger = settings, level, ledger
        self.complete = totals is not None
        self.total = {} if totals is None else dict(totals.total)
        self.buckets = {} if totals is None else dict(totals.buckets)

    @cached_property
    def population(self) -> Population:
        return Population(self.total, self._settings)

    @cached_property
    def caveats(self) -> list[dict[str, str]]:
        return caveats(self.population)

    @cached_property
    def summary(self) -> dict[str, Any]:
        names = {name for table, name, _ in self.total if table == "traffic"}
        cells = (self.population.block("judge", outcome, CELLS, 1) for outcome in OUTCOMES)
        judge = judge_check(np.sum(list(cells), axis=(0, 2)).tolist())
        return {
            **self.population.summary(self._level),
            **({"judge": judge} if judge else {}),
            "reasons": self.population.by_name("reason"),
            "cloud_failures": self.population.by_name("cloud_failure"),
            "slices": {name: self._slice(name) for name in sorted(filter(None, names))},
            "other_slices": self._slice(OTHER_SLICES) if OTHER_SLICES in names else None,
        }

    def missing(self, now: float) -> dict[str, Any]:
        """The drawn kept answers with no label. Which of them are overdue depends on the time."""
        truth, window = self.summary["sources"]["truth"], self._settings.window
        draws, width = kept_draws(self.total), window / BUCKETS
        if truth["kept_error"] is None:
            return dict.fromkeys(("overdue", "recent", "overdue_share", "kept_error_high"))
        kept = self.population.samples["truth"].strata["kept"]
        delay = self.population.row("truth/delay", "kept", 1)[0] / kept.labels
        wait = min(OVERDUE_DELAYS * delay, window / 4)
        young = (each for n, each in self.buckets.items() if n * width > now - wait)
        older = draws - sum(map(kept_draws, young))
        recent = self.unreviewed.since(now - max(wait, width))
        return missing_labels(kept, truth["kept_error_high"], self._level, draws, older, recent)

    @cached_property
    def missing_audits(self) -> dict[str, Any]:
        """The same for audits. None is excused: one that waits may be one that keeps failing."""
        high = self.summary["sources"]["cloud"]["kept_error_high"]
        if high is None:
            return dict.fromkeys(("unanswered", "kept_error_high"))
        kept = self.population.samples["cloud"].strata["kept"]
        draws = kept_draws(self.total, "cloud")
        found = missing_labels(kept, high, self._level, draws, draws, (0, 0.0))
        return {"unanswered": found["overdue"], "kept_error_high": found["kept_error_high"]}

    @cached_property
    def unsliced(self) -> dict[str, Any] | None:
        """None unless some requests name a slice and some do not."""
        if not self.summary["slices"] and self.summary["other_slices"] is None:
            return None
        rest = Population(_without_slices(self.total), self._settings)
        return rest.summary(self._level) if any(rest.counts.values()) else None

    def _slice(self, name: str | None) -> dict[str, Any]:
        return Population(self.total, self._settings, name).summary(self._level)

    @cached_property
    def _activity(self) -> Floats:
        """For each bucket: its end, its decisions, and when the first of them was made."""
        width = self._settings.window / BUCKETS
        rows = [
            (end, blocks["traffic", EVERY_SLICE, outcome][0, TrafficColumn.COUNT], end - lead[0, 0])
            for number, blocks in self.buckets.items()
            for outcome in OUTCOMES
            if (lead := blocks.get(("lead/peak", EVERY_SLICE, outcome))) is not None
            for end in [(number + 1) * width]
        ]
        return np.array(rows).reshape(-1, 3)

    def pace(self, now: float) -> tuple[int, float | None]:
        """The decisions in the last day, and their rate per day."""
        ends, counts, starts = self._activity.T
        recent = ends > now - _DAY
        if not recent.any():
            return 0, None
        start = starts[recent].min()
        if not recent.all():
            # There was traffic before, so a quiet night is part of the day.
            start = min(start, now - _DAY)
        count = counts[recent].sum()
        return round(count), float(count * _DAY / max(now - start, 1.0))
