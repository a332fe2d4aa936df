"""The statistics of `action: adapt`: error at a threshold, change points, and new thresholds."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from keepgate.core.policy import NEVER, Policy
from keepgate.guard import episodes
from keepgate.guard.ledger_arrays import in_time_order, keepable, pick, servable
from keepgate.guard.settings import GuardSettings
from keepgate.guard.weights import match_traffic
from keepgate.monitor.evidence import Rows
from keepgate_calibrators.certification import certify
from keepgate_calibrators.intervals import weighted_interval
from keepgate_calibrators.scores import Bools
from keepgate_calibrators.sequential import likeliest_change

_LEVEL = 0.95
_NEW_THRESHOLD_LEVEL = 0.99
"""Stricter, because many thresholds are tested in turn, and earlier errors have used up budget."""
_CHANGE_LOG_RATIO = 13.0
_STRATA = 1 - 0.6 / 1.4 ** np.arange(14)
"""Edges of confidence, closer together toward 1."""
_MIN_MOVED_SHARE = 0.02
_CLEARING_MARGIN = 1.5
_RECENT_DISPLACED = 200
_NEARLY_ALL, _FEW_ANSWERED = 0.8, 0.5


@dataclass(frozen=True, slots=True)
class Estimate:
    """An error rate, with one-sided bounds."""

    labels: int = 0
    error: float = math.nan
    lower: float = 0.0
    upper: float = 1.0

    def within(self, limit: float) -> bool:
        """Enough to end an alarm. Near the limit, a full test would take thousands of labels."""
        return self.error <= limit and self.upper <= min(_CLEARING_MARGIN * limit, (1 + limit) / 2)

    def __str__(self) -> str:
        return f"{self.error:.1%} on {self.labels} fresh labels"


def kept_error_at(
    threshold: float, labels: Rows, traffic: Rows, high: float, level: float = _LEVEL
) -> Estimate:
    """The error of all that `threshold` would keep, from labels gathered under `high`."""
    labels = pick(labels, keepable(labels, threshold))
    weight, reach = match_traffic(labels, pick(traffic, keepable(traffic, threshold)), high)
    if not len(labels) or reach > threshold:
        return Estimate()
    wrong, joint = weight * labels["wrong"], episodes.weight_of_episode(labels, weight)
    sums = (weight.sum(), wrong.sum(), weight @ joint, wrong @ joint, joint.max())
    total, errors, squares, error_squares, heaviest = map(float, sums)
    bounds = weighted_interval(total, errors, squares, error_squares, heaviest, 2 * level - 1)
    return Estimate(len(labels), errors / total, *bounds)


def last_change(labels: Rows, high: float) -> tuple[float, bool] | None:
    """When the error at a given confidence changed, and whether it fell; None if it is steady."""
    labels = in_time_order(pick(labels, np.isfinite(labels["confidence"])))
    if len(labels) < 2:
        return None
    confidence, wrong = labels["confidence"], labels["wrong"]
    weight = labels["stake"].astype(np.float64)
    # Moving a threshold changes which answers get labels, so only like is compared with like.
    ranked = np.sort(confidence)
    ninths = ranked[np.arange(1, 9) * len(ranked) // 9]
    stratum = np.searchsorted(np.unique(np.r_[ninths, _STRATA, high]), confidence, side="right")
    expected = np.bincount(stratum, weight * wrong)[stratum] / np.bincount(stratum, weight)[stratum]
    thirds = np.searchsorted(ninths[2::3], confidence)
    joint = episodes.weight_of_episode(labels, weight)
    change = likeliest_change(wrong, expected, weight, thirds, joint)
    if change.log_ratio < _CHANGE_LOG_RATIO:
        return None
    fell = bool((weight * (wrong - expected))[change.index :].sum() < 0)
    # The labels just after the change point helped to choose it, so they are biased.
    start = change.index + min((len(labels) - change.index) // 8, 50)
    return float(labels["time"][start]), fell


def _lowest_safe(
    labels: Rows,
    traffic: Rows,
    passes: Callable[[Rows, float], Bools],
    floor: float,
    target: float,
    high: float,
) -> float:
    labels = pick(labels, passes(labels, floor))
    weight, reach = match_traffic(labels, pick(traffic, passes(traffic, floor)), high)
    known = labels["confidence"] >= reach
    if not known.any():
        return NEVER
    rows = pick(labels, known)
    found = certify(
        rows["confidence"],
        ~rows["wrong"],
        target,
        _NEW_THRESHOLD_LEVEL,
        weight=weight[known],
        episode=episodes.numbered(rows) if rows["episode"].any() else None,
    )
    if found.threshold is None:
        return NEVER
    return max(floor, reach) if found.kept == 1 else found.threshold


def recertify(
    labels: Rows, traffic: Rows, settings: GuardSettings, configured: Policy, high: float
) -> tuple[float, float]:
    """The lowest `low` and `high` that the labels certify, never below the configured ones."""
    assert settings.limit is not None
    if kept_error_at(configured.high, labels, traffic, high).upper <= settings.limit:
        return configured.low, configured.high
    new_high = _lowest_safe(labels, traffic, keepable, configured.high, settings.limit, high)
    if new_high > high:
        # The search can stop early by chance, so the threshold in force gets a test of its own.
        in_force = kept_error_at(high, labels, traffic, high, _NEW_THRESHOLD_LEVEL)
        new_high = high if in_force.upper <= settings.limit else new_high
    if new_high == configured.high:
        return configured.low, configured.high
    if configured.low == configured.high:
        return new_high, new_high
    target = settings.fallback_limit or min(2 * settings.limit, (1 + settings.limit) / 2)
    new_low = _lowest_safe(labels, traffic, servable, configured.low, target, high)
    return min(new_low, new_high), new_high


def labels_biased_to_errors(labels: Rows, read: int, drawn: int) -> bool:
    """Few of the decisions drawn got a label, and nearly all the kept ones that did were wrong."""
    wrong = labels["wrong"][labels["kept"]]
    return bool(read < _FEW_ANSWERED * drawn and len(wrong) and wrong.mean() >= _NEARLY_ALL)


def worth_moving(before: tuple[float, float], after: tuple[float, float], traffic: Rows) -> bool:
    """Whether `high` must rise, or either move would change the outcome of much traffic."""
    if after[1] > before[1] or not len(traffic):
        return after != before
    return any(
        np.mean(servable(traffic, old) != servable(traffic, new)) >= _MIN_MOVED_SHARE
        for old, new in zip(before, after, strict=True)
    )


def unanswered_share(traffic: Rows, configured: Policy) -> float | None:
    """Of the answers lately taken out of `kept`, the share that the cloud did not answer."""
    displaced = keepable(traffic, configured.high) & ~traffic["kept"]
    answered = traffic["escalated"][displaced][-_RECENT_DISPLACED:]
    return 1 - float(answered.mean()) if len(answered) else None
