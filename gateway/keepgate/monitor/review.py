"""Fitting the draw for review to the labels that a person can give."""

from decimal import ROUND_DOWN, Context
from typing import Any

from keepgate.monitor.settings import ReviewSettings

_DAY = 86400.0
_SHORTEST_SPAN = 3600.0
"""A burst counts as spread over this long, or its decisions would get almost no chance."""


def sustainable(labels: int, decisions: int, per_day: float | None, span: float) -> dict[str, Any]:
    """The `review` settings that would have drawn as many decisions as got a label."""
    rate = labels / decisions
    daily = per_day * rate if per_day and span >= _DAY else None
    return {"rate": _rounded_down(rate), "per_day": daily and _rounded_down(daily)}


def _rounded_down(value: float) -> float:
    return float(Context(prec=2, rounding=ROUND_DOWN).create_decimal(f"{value:.9g}"))


def review_chance(
    review: ReviewSettings, window: float, pace: tuple[int, float | None] | None
) -> float:
    """From the last day's decisions and what they make for a whole day. 0 only if `rate` is."""
    if review.per_day is None:
        return review.rate
    if pace is None:
        # The traffic is not known yet: guess one decision a second.
        return min(review.rate, review.per_day / _DAY)
    decisions, per_day = pace
    if per_day is None:
        return review.rate
    per_day = min(per_day, decisions * _DAY / min(window, _SHORTEST_SPAN))
    return min(review.rate, review.per_day / per_day)
