"""Rows of one episode tend to be right or wrong together, so they are one piece of evidence."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from keepgate.guard.ledger_arrays import pick
from keepgate.monitor.evidence import Rows
from keepgate_calibrators.bursts import block_by_errors, error_runs
from keepgate_calibrators.evidence import repeated_inputs, shared_groups
from keepgate_calibrators.scores import Bools, Floats
from keepgate_calibrators.sequential import grouped_log_factors, running_sums
from keepgate_calibrators.two_sample import ErrorSums

_RECENT_EPISODES = 1000
"""Only these scale the factors, so that one huge episode does not mute the alarms for long."""
_LABELS_PER_EPISODE = 3


def numbered(rows: Rows) -> NDArray[np.intp]:
    """Each row's episode, from 0 up. A row that names none is an episode of its own."""
    named = rows["episode"] > 0
    numbers = np.empty(len(rows), dtype=np.intp)
    names, numbers[named] = np.unique(rows["episode"][named], return_inverse=True)
    numbers[~named] = len(names) + np.arange(np.count_nonzero(~named))
    return numbers


def guessed(labels: Rows) -> NDArray[np.uint32]:
    """The `episode` of labels in time order, with a guess for those that name none.

    Repeats of an input are one episode. Where errors come in runs, so is each block of labels.
    """
    episode: NDArray[np.uint32] = labels["episode"].copy()
    rows = pick(labels, episode == 0)
    if not len(rows):
        return episode
    firsts, group = np.unique(shared_groups(repeated_inputs(rows["input"])), return_inverse=True)
    block = block_by_errors(*(rows[name][firsts] for name in ("wrong", "confidence", "chance")))
    if block > 1 or len(firsts) < len(rows):
        episode[episode == 0] = group // block + 1
    return episode


def after_last_burst(wrong: Bools) -> int:
    """The index after the last run of errors that is at least half as long as the longest."""
    starts, stops = error_runs(wrong)
    lengths = stops - starts
    return int(stops[2 * lengths >= lengths.max(initial=0)].max(initial=0))


def count(rows: Rows) -> int:
    return int(numbered(rows).max(initial=-1)) + 1


def weight_of_episode(rows: Rows, weight: Floats) -> Floats:
    """For each row, the weight of its whole episode.

    Where a variance has a weight squared, the weight times this allows for the worst case: an
    episode that is all right or all wrong.
    """
    if not rows["episode"].any():
        return weight
    numbers = numbered(rows)
    return np.bincount(numbers, weight)[numbers].astype(np.float64)


def draws_per_episode(traffic: Rows) -> float:
    """The mean number of draws in a drawn decision's episode, as draws are evenly spread."""
    probability = traffic["chance"].astype(np.float64)
    if not traffic["episode"].any() or not probability.any():
        return 1.0
    return float(
        np.average(np.maximum(weight_of_episode(traffic, probability), 1), weights=probability)
    )


def error_sums(labels: Rows) -> ErrorSums:
    """For the weighted error rate, and an interval that allows for episodes."""
    return ErrorSums.of(~labels["wrong"], labels["stake"].astype(np.float64), numbered(labels))


def episode_count_phrase(rows: Rows) -> str:
    """Such as " in 3 episodes", to follow a number of labels in a message."""
    episodes = count(rows)
    return "" if episodes == len(rows) else f" in {episodes} episode{'s' * (episodes > 1)}"


@dataclass(frozen=True, slots=True)
class LogFactors:
    """For each label: the log of each e-process's factor, and the prior weight added before it."""

    logs: Floats
    prior_weights: Floats


def log_factors(rows: Rows, new: int, excess: Floats, sizes: Floats, worst: float) -> LogFactors:
    """The last `new` rows' factors, which grow while `excess` has a positive mean.

    `excess` is at least -`worst`. It has a column for each of `sizes`, or one for all.
    """
    old, start = len(rows) - new, 0
    if not rows["episode"].any():
        start = old
    elif old > _RECENT_EPISODES:
        firsts = np.sort(np.unique(numbered(rows[:old]), return_index=True)[1])
        start = int(firsts[-_RECENT_EPISODES:][0])
    rows = rows[start:]
    stake = rows["stake"].astype(np.float64)
    return LogFactors(
        *grouped_log_factors(excess[start:], stake, numbered(rows), sizes, worst, new)
    )


def subsample_per_episode(labels: Rows) -> Rows:
    """A few labels for each episode, drawn in proportion to their stakes and sharing its total."""
    if not labels["episode"].any():
        return labels
    # Stakes of kept and of other answers are on different scales.
    group = 2 * numbered(labels) + labels["kept"]
    stake = labels["stake"].astype(np.float64)
    step = np.bincount(group, stake)[group] / _LABELS_PER_EPISODE
    # Seeded by ids, so that replicas agree and the labels play no part.
    offset = np.random.default_rng(labels["id"][-8:]).random(group.max() + 1)[group]
    reached, previous = running_sums(stake / step, group)
    passed = np.floor(reached + offset)
    hits = passed - np.where(previous < 0, 0, passed[previous])
    labels = labels.copy()
    labels["stake"] = np.where(np.bincount(group)[group] > _LABELS_PER_EPISODE, hits * step, stake)
    return pick(labels, labels["stake"] > 0)
