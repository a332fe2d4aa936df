"""The tests that certify a goal, on counts alone."""

from dataclasses import dataclass, replace

import numpy as np

from keepgate.offline.tuning.goal import Goal
from keepgate.offline.tuning.path import Outlook, Path, plan_path
from keepgate.offline.tuning.rows import Rows
from keepgate_calibrators.certification import Counts, RiskCurve, binomial_p
from keepgate_calibrators.scores import Floats

_MARGIN = 0.84
"""Standard deviations of bad luck to allow for, so that four samples in five would pass."""


@dataclass(frozen=True, slots=True)
class Trial:
    """What each point of a path does to the certifying rows."""

    path: Path
    curve: RiskCurve
    rows: int
    cases: dict[str, int]
    missed: dict[str, Counts]
    outlook: Outlook
    latest_start: float

    @classmethod
    def of(cls, tested: Rows, pilot: Rows, pilot_weight: Floats, goal: Goal) -> "Trial":
        predicted = set().union(*tested.names, *pilot.names) if goal.max_miss else set()
        path = plan_path(pilot, pilot_weight, goal, predicted)
        position, keepable = path.position(tested), tested.keepable
        ahead, seen = path.position(pilot), pilot.keepable
        return cls(
            path=path,
            curve=RiskCurve.of(position[keepable], tested.wrong[keepable]),
            rows=len(tested),
            cases={name: int(rows.sum()) for name, rows in tested.cases.items()},
            missed={
                name: RiskCurve.of(position[keepable], rows[keepable]).wrong
                for name, rows in tested.misses.items()
            },
            outlook=Outlook.of(ahead[seen], pilot.wrong[seen], pilot_weight[seen]),
            latest_start=_share_before_misses(ahead, pilot, pilot_weight),
        )

    def furthest(self, goal: Goal, least_high: float = 0.0) -> int | None:
        """The point that keeps the most while the error and every miss goal are certified.

        Misses only grow along the path, so their tests form one fixed sequence.
        """
        risks = goal.risks
        start = self.outlook.best_start(goal.target, self.latest_start)
        safe = self.curve.certified(goal.target, risks.high, start)
        if least_high > 0:
            safe &= self.curve.thresholds >= self.path.position_of(least_high)
        for name, limit in goal.max_miss.items():
            missed = np.minimum(self.missed[name], self.cases[name])
            safe &= binomial_p(missed, self.cases[name], limit) <= risks.misses
        return int(np.flatnonzero(safe)[-1]) if safe.any() else None

    def within_cap(self, point: int, goal: Goal) -> bool:
        """Escalations only shrink along the path, so any point may be tested after choosing it."""
        if goal.max_escalation is None or goal.max_escalation == 1:
            return True
        escalated = self.rows - self.curve.kept[point]
        return bool(binomial_p(escalated, self.rows, goal.max_escalation) <= goal.risks.escalation)

    def meets(self, goal: Goal) -> bool:
        point = self.furthest(goal)
        return point is not None and self.within_cap(point, goal)

    def scaled(self, factor: float, fewest_kept: int) -> "Trial":
        """A larger sample of the same traffic, with a little bad luck; for planning only."""
        points = self.curve.kept >= fewest_kept
        kept = np.round(self.curve.kept[points] * factor).astype(np.int64)
        cases = {name: round(count * factor) for name, count in self.cases.items()}

        def unlucky(counts: Counts, most: Counts | int) -> Counts:
            mean = counts[points] * factor
            return np.asarray(np.minimum(np.round(mean + _MARGIN * np.sqrt(mean)), most), np.int64)

        return replace(
            self,
            curve=RiskCurve(self.curve.thresholds[points], kept, unlucky(self.curve.wrong, kept)),
            rows=round(self.rows * factor),
            cases=cases,
            missed={name: unlucky(counts, cases[name]) for name, counts in self.missed.items()},
        )


def certify_low(tested: Rows, pilot: Rows, pilot_weight: Floats, goal: Goal) -> float | None:
    """The lowest threshold at which all that is served in an outage meets its target."""
    if goal.outage_target == 1:
        return 0.0
    if goal.risks.low == 0:
        return None
    known = pilot.servable
    outlook = Outlook.of(pilot.confidence[known], pilot.wrong[known], pilot_weight[known])
    curve = RiskCurve.of(tested.confidence[tested.servable], tested.wrong[tested.servable])
    start = outlook.best_start(goal.outage_target)
    safe = curve.certified(goal.outage_target, goal.risks.low, start)
    if not safe.any():
        return None
    # Every threshold under the least confident row has that row's test, zero among them.
    return 0.0 if safe[-1] else float(curve.thresholds[safe][-1])


def _share_before_misses(position: Floats, pilot: Rows, weight: Floats) -> float:
    """Error tests must start well before the misses will stop them."""
    keepable, share = pilot.keepable, 1.0
    for missed in pilot.misses.values():
        if (missed & keepable).any():
            clear = keepable & (position > np.quantile(position[missed & keepable], 0.95))
            share = min(share, weight[clear].sum() / weight[keepable].sum() / 2)
    return share
