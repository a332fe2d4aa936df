"""The hypothesis tests that certify a goal, at each point of a threshold path."""

from dataclasses import dataclass, replace

import numpy as np

from keepgate.offline.tune.goal import Goal
from keepgate.offline.tune.threshold_path import (
    CalibratedRows,
    PilotEstimate,
    ThresholdPath,
    plan_path,
)
from keepgate_calibrators.certification import MAIN_START, RiskCurve
from keepgate_calibrators.scores import Bools, Floats
from keepgate_calibrators.share_tests import Share

_GUESS_FACTOR = 1.15
"""An exact test needs a few more rows than the normal approximation suggests."""
_EARLIEST_GUESS = 0.16
"""The least share kept at which to guess a start. A lower guess suggests underconfidence."""
_LATEST_GUESS = {False: MAIN_START, True: 0.6}
"""The largest such share, by whether the raw confidence is calibrated. If not, it may be high."""


@dataclass(frozen=True, slots=True)
class GoalTests:
    """What each point of a path does to the certifying rows."""

    path: ThresholdPath
    curve: RiskCurve
    rows: float
    """The total weight of the certifying rows, in the units of `curve.kept`."""
    missed: dict[str, Share]
    escalated: Share
    estimate: PilotEstimate
    latest_start: float
    """The largest share kept at which the main chain of error tests may start."""
    claimed: PilotEstimate
    latest_guess: float

    @classmethod
    def of(
        cls,
        tested: CalibratedRows,
        pilot: CalibratedRows,
        pilot_weight: Floats,
        goal: Goal,
        calibrated: bool = False,
    ) -> "GoalTests":
        """`calibrated` says that the raw confidence was calibrated on other rows."""
        predicted = set().union(*tested.names, *pilot.names) if goal.max_miss else set()
        path = plan_path(pilot, pilot_weight, goal, predicted)
        position, keepable = path.position(tested), tested.keepable
        pilot_position, pilot_keepable = path.position(pilot), pilot.keepable
        curve = RiskCurve.of(position[keepable], tested.wrong[keepable], tested.design_of(keepable))
        step = np.searchsorted(-curve.thresholds, -position)

        def share(whole: Bools, changing: Bools, initial: int, change: int) -> Share:
            """A share of `whole`, whose numerator changes as each `changing` row is kept."""
            in_whole, changed = np.flatnonzero(whole), np.flatnonzero(changing & keepable)
            sizes = [len(in_whole), len(changed)]
            return Share.of(
                len(curve.thresholds),
                np.concatenate([np.zeros_like(in_whole), step[changed]]),
                np.repeat([initial, change], sizes),
                np.repeat([1, 0], sizes),
                tested.design_of(np.concatenate([in_whole, changed])),
            )

        return cls(
            path=path,
            curve=curve,
            rows=float(tested.weight.sum()),
            missed={
                name: share(cases, tested.misses[name], 0, 1)
                for name, cases in tested.cases.items()
            },
            escalated=share(np.ones_like(keepable), keepable, 1, -1),
            estimate=PilotEstimate.of(
                pilot_position[pilot_keepable],
                pilot.wrong[pilot_keepable],
                pilot_weight[pilot_keepable],
            ),
            latest_start=_share_before_misses(pilot_position, pilot, pilot_weight),
            # The raw confidence, because the calibrator may have seen these rows' labels.
            claimed=PilotEstimate.claimed(
                tested.evidence.raw_confidence[keepable], tested.weight[keepable]
            ),
            latest_guess=_LATEST_GUESS[calibrated],
        )

    def furthest(self, goal: Goal, min_high: float = 0.0) -> int | None:
        """The point that keeps the most while the error and every miss goal are certified.

        Misses only grow along the path, so their tests form one fixed sequence.
        """
        risks = goal.risks
        start = self.estimate.best_start(goal.target, self.latest_start)
        guess = _GUESS_FACTOR * (self.claimed.best_start(goal.target) or 0)
        guess = min(guess, self.latest_guess) if guess >= _EARLIEST_GUESS else MAIN_START
        safe = self.curve.certified(goal.target, risks.high, start, guess)
        if min_high > 0:
            safe &= self.curve.thresholds >= self.path.position_of(min_high)
        for name, limit in goal.max_miss.items():
            points = np.flatnonzero(safe)
            safe[points] = self.missed[name].p(points, limit) <= risks.misses
        return int(np.flatnonzero(safe)[-1]) if safe.any() else None

    def within_cap(self, point: int, goal: Goal) -> bool:
        """Escalations only shrink along the path, so any point may be tested after choosing it."""
        if goal.max_escalation is None or goal.max_escalation == 1:
            return True
        [p] = self.escalated.p(np.array([point]), goal.max_escalation)
        return bool(p <= goal.risks.escalation)

    def meets(self, goal: Goal) -> bool:
        point = self.furthest(goal)
        return point is not None and self.within_cap(point, goal)

    def scaled(self, factor: float, min_kept: int) -> "GoalTests":
        """A larger sample of the same traffic, with a little bad luck; for planning only."""
        first = int(np.searchsorted(self.curve.kept, min_kept))
        curve = RiskCurve(self.curve.thresholds[first:], self.curve.error.scaled(factor, first))
        return replace(
            self,
            curve=curve,
            rows=self.rows * factor,
            missed={name: share.scaled(factor, first) for name, share in self.missed.items()},
            escalated=self.escalated.scaled(factor, first),
        )


def certify_low(
    tested: CalibratedRows, pilot: CalibratedRows, pilot_weight: Floats, goal: Goal
) -> float | None:
    """The lowest threshold at which all that is served in an outage meets its target."""
    if goal.outage_target == 1:
        return 0.0
    if goal.risks.low == 0:
        return None
    known = pilot.servable
    estimate = PilotEstimate.of(pilot.confidence[known], pilot.wrong[known], pilot_weight[known])
    served = tested.servable
    curve = RiskCurve.of(tested.confidence[served], tested.wrong[served], tested.design_of(served))
    start = estimate.best_start(goal.outage_target)
    safe = curve.certified(goal.outage_target, goal.risks.low, start)
    if not safe.any():
        return None
    # Every threshold under the least confident row, including zero, shares that row's test.
    return 0.0 if safe[-1] else float(curve.thresholds[safe][-1])


def _share_before_misses(position: Floats, pilot: CalibratedRows, weight: Floats) -> float:
    """Half the share that is kept before misses appear. The error tests must start by then."""
    keepable, share = pilot.keepable, 1.0
    for missed in pilot.misses.values():
        if (missed & keepable).any():
            clear = keepable & (position > np.quantile(position[missed & keepable], 0.95))
            share = min(share, weight[clear].sum() / weight[keepable].sum() / 2)
    return share
