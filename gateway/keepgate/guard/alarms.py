"""The two alarms that read labels: kept error, and calibration."""

from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from keepgate.guard.rows import Rows, in_time_order, pick
from keepgate_calibrators.scores import Floats
from keepgate_calibrators.sequential import ERROR_SHARES, advance, best_run, error_bets, mix

SURE = 0.8
"""Calibration is judged apart above and below this confidence, so that gaps cannot cancel."""
_GAP_BETS = np.array([0.1, 0.3, 0.7])
_GAP_SHARES = np.full(2 * len(_GAP_BETS), 1 / (2 * len(_GAP_BETS)))
_LEAST_LABELS_TO_CLEAR = 50


class Alarm(msgspec.Struct):
    since: float | None = None
    """When it was raised; None while quiet."""
    detail: str | None = None
    statistic: float = 0.0
    money: dict[int, list[float]] = {}
    """The detector's log statistic, for each group of labels and each bet."""

    def bet(self, group: int, log_bets: Floats, shares: Floats, level: float) -> bool:
        """Whether the level was reached after any of these labels."""
        if not len(log_bets):
            return False
        path = advance(self.money.get(group), log_bets)
        self.money[group] = path[-1].tolist()
        self.statistic = float(mix(np.array(list(self.money.values())), shares).max())
        return bool(mix(path, shares).max() >= level)

    def restart(self) -> None:
        self.money, self.statistic = {}, 0.0


@dataclass(frozen=True, slots=True)
class Finding:
    """Why an alarm is raised."""

    onset: float
    """When the trouble most likely began."""
    detail: str
    sure: bool = True
    """For calibration: on which side of SURE."""


def weighted_mean(labels: Rows, values: Floats) -> float:
    return float(np.average(values, weights=labels["stake"].astype(np.float64)))


def _alarming_run(rows: Rows, log_bets: Floats, new: Rows) -> Rows:
    """The stretch that raised the alarm, and not an older one that fell short of it."""
    _, start, stop = best_run(log_bets, int(np.searchsorted(rows["time"], new["time"].min())))
    return rows[min(start, stop - 1) : stop]


def watch_kept_error(
    alarm: Alarm, new: Rows, counted: Rows, limit: float, level: float
) -> Finding | None:
    """Bet on `new`, the last of the `counted` labels, that kept error is above the limit."""
    if not alarm.bet(0, error_bets(new["wrong"], limit, new["stake"]), ERROR_SHARES, level):
        return None
    rows = in_time_order(pick(counted, counted["kept_error"]))
    run = _alarming_run(rows, error_bets(rows["wrong"], limit, rows["stake"]), new)
    return Finding(
        float(run["time"][0]),
        f"{run['wrong'].sum()} of {len(run)} labelled kept answers were wrong; "
        f"the limit is {limit * 100:g}%",
    )


def _groups(labels: Rows) -> NDArray[np.int64]:
    """Kept answers stand apart, because their labels are sampled at another rate."""
    groups: NDArray[np.int64] = 2 * (labels["confidence"] >= SURE) + labels["kept"]
    return groups


def _gaps(labels: Rows) -> Floats:
    """Positive where confidence claimed too much."""
    gaps: Floats = labels["wrong"] - (1 - labels["confidence"])
    return gaps


def _allowed(tolerance: float, sure: bool) -> float:
    # A calibrator has fewer and noisier rows to fit below SURE.
    return tolerance if sure else 3 * tolerance


def _gap_bets(labels: Rows, allowed: float) -> Floats:
    """Bets on overconfidence, then on underconfidence."""
    gaps = _gaps(labels)
    excess = (np.stack([gaps, -gaps], axis=1) - allowed) / (1 + allowed)
    bets: Floats = (excess * labels["stake"][:, None])[:, :, None] * _GAP_BETS
    return np.log1p(bets.reshape(len(labels), len(_GAP_SHARES)))


def watch_calibration(
    alarm: Alarm, new: Rows, counted: Rows, tolerance: float, level: float
) -> Finding | None:
    """Bet that the error differs from what confidence claims by more than the tolerance."""
    groups = _groups(new)
    for group in np.unique(groups).tolist():
        sure = group >= 2
        allowed = _allowed(tolerance, sure)
        latest = pick(new, groups == group)
        if not alarm.bet(group, _gap_bets(latest, allowed), _GAP_SHARES, level):
            continue
        rows = in_time_order(pick(counted, counted["calibration"] & (_groups(counted) == group)))
        run = _alarming_run(rows, _gap_bets(rows, allowed), latest)
        claimed = weighted_mean(run, run["confidence"])
        right = weighted_mean(run, ~run["wrong"])
        return Finding(
            float(run["time"][0]),
            f"{'overconfident' if claimed > right else 'underconfident'}: {len(run)} labelled "
            f"answers claimed {claimed:.0%} on average, and {right:.0%} were right",
            sure,
        )
    return None


def calibrated_again(fresh: Rows, sure: bool, tolerance: float) -> bool:
    """Whether fresh labels show no gap on the side of SURE that raised the alarm."""
    confidence = fresh["confidence"]
    rows = pick(fresh, confidence >= SURE if sure else confidence < SURE)
    if len(rows) < _LEAST_LABELS_TO_CLEAR:
        # Such answers may have stopped altogether.
        rows = pick(fresh, np.isfinite(confidence))
        if len(rows) < 20 * _LEAST_LABELS_TO_CLEAR:
            return False
    return abs(weighted_mean(rows, _gaps(rows))) <= _allowed(tolerance, sure)
