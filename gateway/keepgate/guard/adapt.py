"""What fresh labels say about the thresholds."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from keepgate.guard.rows import Mask, Rows, in_time_order, keepable, pick, servable
from keepgate.guard.settings import GuardSettings
from keepgate.guard.weights import match_traffic
from keepgate.policy import NEVER, Policy
from keepgate_calibrators.certification import certify
from keepgate_calibrators.intervals import weighted_interval
from keepgate_calibrators.sequential import likeliest_change

LEVEL = 0.95
_CHANGE_LOG_RATIO = 11.0
_CONFIDENCE_GROUPS = 4
_NEARLY = 1.5
_RECENT_DISPLACED = 200


@dataclass(frozen=True, slots=True)
class Estimate:
    """An error rate, with one-sided bounds at LEVEL."""

    labels: int = 0
    error: float = math.nan
    lower: float = 0.0
    upper: float = 1.0

    def within(self, limit: float) -> bool:
        """Good enough to end an alarm. Proof would take thousands of labels near the limit."""
        return self.error <= limit and self.upper <= min(_NEARLY * limit, (1 + limit) / 2)

    def __str__(self) -> str:
        return f"{self.error:.1%} on {self.labels} fresh labels"


def kept_error_at(threshold: float, labels: Rows, traffic: Rows, high: float) -> Estimate:
    """The error of all that `threshold` would keep, from labels gathered under `high`."""
    labels = pick(labels, keepable(labels, threshold))
    weight, reach = match_traffic(labels, pick(traffic, keepable(traffic, threshold)), high)
    if not len(labels) or reach > threshold:
        return Estimate()
    wrong = weight[labels["wrong"]]
    sums = (weight.sum(), wrong.sum(), weight @ weight, wrong @ wrong, weight.max())
    total, errors, squares, error_squares, heaviest = map(float, sums)
    bounds = weighted_interval(total, errors, squares, error_squares, heaviest, 2 * LEVEL - 1)
    return Estimate(len(labels), errors / total, *bounds)


def last_change(labels: Rows) -> tuple[float, bool] | None:
    """When the error at a given confidence changed, and whether it fell; None if it is steady."""
    labels = in_time_order(pick(labels, np.isfinite(labels["confidence"])))
    if len(labels) < 2:
        return None
    confidence, wrong = labels["confidence"], labels["wrong"]
    # Compared group by group, because moving a threshold changes which answers get labels.
    ranks = np.arange(1, _CONFIDENCE_GROUPS) * len(labels) // _CONFIDENCE_GROUPS
    group = np.searchsorted(np.sort(confidence)[ranks], confidence)
    change = likeliest_change(wrong, labels["stake"].astype(np.float64), group)
    if change.log_ratio < _CHANGE_LOG_RATIO:
        return None
    usual = np.bincount(group, wrong) / np.maximum(np.bincount(group), 1)
    fell = bool((wrong - usual[group])[change.index :].sum() < 0)
    # The labels just after the split chose it, and would flatter what follows.
    start = change.index + min((len(labels) - change.index) // 8, 50)
    return float(labels["time"][start]), fell


def _lowest_safe(
    labels: Rows,
    traffic: Rows,
    passes: Callable[[Rows, float], Mask],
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
    found = certify(rows["confidence"], ~rows["wrong"], target, LEVEL, weight=weight[known])
    if found.threshold is None:
        return NEVER
    return max(floor, reach) if found.kept == 1 else found.threshold


def recertify(
    labels: Rows, traffic: Rows, settings: GuardSettings, configured: Policy, high: float
) -> tuple[float, float]:
    """The lowest `low` and `high` that the labels certify, never below the configured ones."""
    assert settings.limit is not None
    new_high = _lowest_safe(labels, traffic, keepable, configured.high, settings.limit, high)
    if new_high == configured.high:
        return configured.low, configured.high
    if configured.low == configured.high:
        return new_high, new_high
    target = settings.fallback_limit or min(2 * settings.limit, (1 + settings.limit) / 2)
    new_low = _lowest_safe(labels, traffic, servable, configured.low, target, high)
    return min(new_low, new_high), new_high


def unanswered_share(traffic: Rows, configured: Policy) -> float | None:
    """Of the answers lately taken out of `kept`, the share that the cloud did not answer."""
    displaced = keepable(traffic, configured.high) & ~traffic["kept"]
    answered = traffic["escalated"][displaced][-_RECENT_DISPLACED:]
    return 1 - float(answered.mean()) if len(answered) else None
