"""What true labels say of the cloud, before a head is trusted for agreeing with it."""

from dataclasses import dataclass

import numpy as np

from keepgate.offline.learning.lessons import Lessons
from keepgate.offline.learning.split import Split
from keepgate.offline.records.records import Bools
from keepgate_calibrators.contrast import Tally

_HARD_CASES = 2
"""A sound teacher may miss this many times the target, since it also gets the hard requests."""


@dataclass(frozen=True, slots=True)
class Teacher:
    labels: int
    wrong: float | None
    """The share of those labelled answers that the cloud got wrong."""
    on_kept: bool = False
    """The labels are those of requests that the head would keep."""
    bad: bool = False


def judge_teacher(lessons: Lessons, split: Split, kept: Bools, target: float) -> Teacher:
    """Bad: shown to miss the target on what the head would keep; or shown to miss it by far
    overall, with nothing to say that the kept part is better.

    The newest answers are also judged alone, or a long good past would hide a recent failure.
    """
    judged, newest = np.isfinite(lessons.cloud_right), np.zeros(len(lessons), bool)
    newest[split.held] = True
    weight = np.maximum(lessons.cloud.weight, lessons.truth.weight)

    def tally(rows: Bools) -> Tally:
        return Tally.of(lessons.cloud_right[rows] == 1, weight[rows], split.episode[rows])

    for rows in (judged, judged & newest):
        overall, on_kept = tally(rows), tally(rows & kept)
        if on_kept.interval[0] > target:
            return Teacher(on_kept.rows, on_kept.error, on_kept=True, bad=True)
        if overall.interval[0] > _HARD_CASES * target and not on_kept.error <= target:
            return Teacher(overall.rows, overall.error, bad=True)
    on_kept = tally(judged & kept)
    found = on_kept if on_kept.rows else tally(judged)
    return Teacher(found.rows, found.error if found.rows else None, on_kept=bool(on_kept.rows))
