"""How soon the kept-error alarm would notice trouble."""

from typing import Any

from keepgate.guard.settings import GuardSettings
from keepgate_calibrators.sequential import labels_to_detect


def time_to_detect(
    settings: GuardSettings,
    kept_error: float | None,
    kept_labels_per_day: float | None,
    draws_per_episode: float = 1.0,
) -> dict[str, Any]:
    """The median kept `labels` and `seconds` until the alarm, if kept error doubled to `error`.

    Doubling an error well inside the budget would not break it, so where the error is unknown or
    under three quarters of the limit, it is the limit that is doubled. Unknown values are None.
    An episode is one piece of evidence, however many labels it has.
    """
    limit = settings.limit
    if limit is None:
        return {"error": None, "labels": None, "seconds": None}
    base = limit if kept_error is None or kept_error < 0.75 * limit else kept_error
    error = min(float(f"{2 * base:.2g}"), 1.0)
    labels = labels_to_detect(limit, error, settings.labels_between_false_alarms)
    labels = labels and round(labels * draws_per_episode)
    seconds = None
    if labels is not None and kept_labels_per_day:
        seconds = labels / kept_labels_per_day * 86400 + settings.label_delay
    return {"error": error, "labels": labels, "seconds": seconds}
