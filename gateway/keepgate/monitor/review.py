"""Fitting the draw for review to the labels that a person can give."""

from keepgate.monitor.settings import ReviewSettings

_DECISIONS_FOR_A_PACE = 20
_ASSUMED_PER_DAY = 86400.0


def review_chance(
    review: ReviewSettings, decisions: int, per_day: float | None, known: bool
) -> float:
    """From the last day's decisions and their pace. Never 0 unless `review.rate` is."""
    if review.per_day is None:
        return review.rate
    if not known:
        per_day = _ASSUMED_PER_DAY
    elif per_day is None or decisions < min(review.per_day, _DECISIONS_FOR_A_PACE):
        return review.rate
    return min(review.rate, review.per_day / per_day)
