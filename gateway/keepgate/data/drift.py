"""Leaving out the rows from before the traffic got harder, so that they cannot vouch for it."""

from contextlib import suppress

import numpy as np

from keepgate.data import cells
from keepgate.data.dataset import is_export
from keepgate.data.records import Records
from keepgate.data.table import Table, as_text
from keepgate_calibrators.bursts import expected_errors
from keepgate_calibrators.scores import Floats, Index
from keepgate_calibrators.sequential import likeliest_change

BEFORE_ALARM = "before_alarm"
"""The column that marks an export's rows from before the errors that raised the alarm."""
_MIN_LOG_RATIO = 11.0
_MIN_POOLED_LOG_RATIO = 7.0
_KEEPABLE_ERROR = 0.15
"""Answers with a lower expected error are also tested as one group, which finds a small rise."""
_MIN_RISE = 1.25
"""A smaller rise in error is taken for the traffic's ordinary ups and downs."""
_BLOCK_ROWS = 32


def time_order(table: Table) -> Index | None:
    """The rows, oldest first. None if the file does not say."""
    if "time" not in table:
        return np.arange(len(table)) if is_export(table) else None
    times = as_text(table.columns["time"])
    with suppress(ValueError):
        times = times.astype(np.float64)
    return np.argsort(times, kind="stable") if times.ndim == 1 else None


def since_last_rise(records: Records) -> tuple[Records, str | None]:
    """The rows since the alarm's onset and the last rise in error, and a warning if any go.

    A fall in error leaves every row in, since the older rows can then only count against a claim.
    """
    if (order := time_order(records.table)) is None:
        return records, None
    stale = cells.flags(records.table, BEFORE_ALARM)[order]
    start = int(np.flatnonzero(stale).max(initial=-1)) + 1
    cause = "The guard's alarm is on"
    judged = start + np.flatnonzero(records.known[order[start:]])
    while change := _change(records, order[judged]):
        judged = judged[change[0] :]
        if change[1]:
            start, cause = int(judged[0]), "The answers got worse partway through the rows"
    if not start:
        return records, None
    return records.take(np.sort(order[start:])), (
        f"{cause}, so the {start:,} rows from before the change are left out. The promise rests "
        f"on the {len(order) - start:,} since."
    )


def _change(records: Records, rows: Index) -> tuple[int, bool] | None:
    """Where among these rows the error at a given confidence changed, and whether it rose."""
    if len(rows) < 2 * _BLOCK_ROWS:
        return None
    wrong, confidence = ~records.correct[rows], np.nan_to_num(records.confidence[rows])
    weight = np.ones(len(rows)) if records.weight is None else records.weight[rows]
    joint = weight
    if records.episode is not None:
        episode = records.episode[rows] + 1
        joint = np.where(episode > 0, np.bincount(episode, weight)[episode], weight)
    expected = expected_errors(wrong, confidence, weight, np.zeros(len(rows), np.intp))
    third = np.searchsorted(np.quantile(confidence, [1 / 3, 2 / 3]), confidence)
    for tested, group, needed in (
        (np.arange(len(rows)), third, _MIN_LOG_RATIO),
        (np.flatnonzero(expected < _KEEPABLE_ERROR), 0 * third, _MIN_POOLED_LOG_RATIO),
    ):
        if len(tested) < 2 * _BLOCK_ROWS:
            return None
        bad, rate, w, both = wrong[tested], expected[tested], weight[tested], joint[tested]
        change = likeliest_change(bad, rate, w, group[tested], both)
        if change.log_ratio >= needed * _burstiness(w * (bad - rate), w * both * rate * (1 - rate)):
            index = int(tested[change.index])
            break
    else:
        return None
    cell = 2 * third + (np.arange(len(rows)) >= index)
    seen, usual = (np.bincount(cell, weight * x, 6).reshape(3, 2) for x in (wrong, expected))
    # Compare the top one, two and three terciles of confidence: a threshold may lie anywhere.
    seen, usual = np.cumsum(seen[::-1], axis=0), np.cumsum(usual[::-1], axis=0)
    rose = seen[:, 1] * usual[:, 0] > _MIN_RISE * seen[:, 0] * usual[:, 1]
    return index, bool(rose.any())


def _burstiness(excess: Floats, variance: Floats) -> float:
    """The variance inflation from undeclared bursts.

    It uses differences between neighbouring blocks, so a lasting change does not count as one.
    """
    sums = np.bincount(np.arange(len(excess)) // _BLOCK_ROWS, excess)
    return max(1.0, float(np.diff(sums) @ np.diff(sums) / (2 * variance.sum() or 1)))
