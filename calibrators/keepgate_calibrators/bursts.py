"""Guesses which consecutive rows are related when the data has no episode column.

There are two signs: inputs that repeat their neighbours, and errors that come in runs. Each is
tested on counts that add up, so a live monitor need not keep its rows. A sign must be both
statistically significant and large enough to matter.
"""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np
import scipy
from numpy.lib.stride_tricks import sliding_window_view

from keepgate_calibrators.episodes import Codes
from keepgate_calibrators.evidence import repeated_inputs, shared_groups
from keepgate_calibrators.scores import Bools, Floats

_NEAR = 4
"""A row's neighbours are this many rows before it, so that a few sources may take turns."""
_FAR = 100
_SIGNIFICANCE = 0.002
_MIN_EFFECT = 0.1
"""Neighbours that are this much alike make a variance about a fifth too small."""
_MIN_CORRELATION = 0.05
"""Under this autocorrelation, errors count as unrelated."""
_BLOCK_FACTOR = 3
"""A block is this many correlation lengths, or too many runs would straddle two blocks."""
_MIN_EVEN_RUNS = 10
_SPANS = (32, 128, 512)
"""Where many sources take turns, related rows are up to this far apart."""
_MIN_INFLATION = 2.0
"""Of the variance of a span's errors, over what independent rows would give."""
_MIN_Z, _MIN_Z_IF_FEW, _FEW_ROWS = 4.0, 2.5, 2000
"""An inflation's least size in standard errors. Few rows give only weak signs, so it is lower."""
_MIN_SPANS, _MIN_ERRORS_PER_SPAN = 5, 2
_WINDOW, _MAX_WINDOWS = 1000, 16
_RANKS_APART, _ROWS_APART = 32, 200
"""Within a window, two rows of one episode are up to about this far apart."""
_PAIR_WEIGHT = 0.25
"""The weight that two such rows typically get."""
_SHORT_RUN, _LONGEST_RUN, _AROUND_RUN = 25, 100, 32
_RUNS_PER_BLOCK = 2
"""In a stream, a block is this many runs long. A longer one would slow the alarms."""
_RUNS_TO_TELL, _MIN_LEVELS = 5, 5
_RUNS_SIGNIFICANCE = 0.02
_ALIKE = 0.5
"""A run's confidences are alike if they vary less than this share of what all rows' do."""


class RecentInputs:
    """A stream's latest inputs, from which `inputs_repeat` gets its counts."""

    def __init__(self) -> None:
        self._recent: deque[Hashable] = deque(maxlen=_FAR)

    def add(self, fingerprint: Hashable) -> tuple[bool, bool]:
        """Whether this input repeats one of its neighbours, and one of as many distant inputs."""
        recent = self._recent
        near = fingerprint in islice(reversed(recent), _NEAR)
        far = fingerprint in islice(recent, _NEAR)
        recent.append(fingerprint)
        return near, far


def inputs_repeat(rows: float, near: float, far: float) -> bool:
    """Whether inputs repeat their neighbours (`near` of `rows`) more than distant rows (`far`).

    This is a sign test. A popular input that recurs independently, or a coarse score, raises
    both counts alike.
    """
    near, far = round(near), round(far)
    if near - far < max(1, _MIN_EFFECT * rows):
        return False
    # At least this many rows match both ways, and the test drops them as ties.
    both = max(0, near + far - round(rows))
    return bool(scipy.special.bdtr(far - both, near + far - 2 * both, 0.5) < _SIGNIFICANCE)


def errors_cluster(
    pairs: float, expected: float, wrong: float, significance: float = _SIGNIFICANCE
) -> bool:
    """Whether there are more `pairs` of wrong neighbours than a shuffle would leave."""
    if pairs - expected < max(1, _MIN_EFFECT * (wrong - expected)):
        return False
    # Under a shuffle the count is hypergeometric, and a Poisson tail is wider than that.
    return bool(scipy.special.pdtrc(round(pairs) - 1, expected) < significance)


def block_by_confidence(confidence: Floats) -> int:
    """The rows in a block that holds whole bursts, if neighbours' confidences are alike; or 1."""
    scores = confidence[np.isfinite(confidence)]
    if len(np.unique(scores)) < _MIN_LEVELS:
        return 1
    # The inverse of von Neumann's ratio, which is 1 for independent rows.
    length = 2 * scores.var() / np.mean(np.diff(scores) ** 2)
    clear = max(2, 1 + _MIN_Z / math.sqrt(len(scores))) < length <= _LONGEST_RUN
    return math.ceil(_RUNS_PER_BLOCK * length) if clear else 1


def error_runs(wrong: Bools) -> tuple[Codes, Codes]:
    """Where each run of errors starts and stops."""
    edges = np.flatnonzero(np.diff(np.r_[0, wrong, 0]))
    return edges[::2], edges[1::2]


def block_by_errors(wrong: Bools, confidence: Floats, chance: Floats) -> int:
    """The block size, if errors come in runs. `chance` is each row's probability of being drawn.

    The error may have risen, so each run is compared with the rows around it. The longest run may
    be a real failure. It counts only while it spans few requests, or its confidences are alike.
    """
    starts, stops = error_runs(wrong)
    # Until there are errors to tell by, related inputs are taken to err together.
    least = block_by_confidence(confidence) if len(starts) < _RUNS_TO_TELL else 1
    counts = stops - starts <= _LONGEST_RUN
    if wrong.all() or not counts.any():
        return 1 if counts.size else least
    longest, scores = np.argmax(stops - starts), np.nan_to_num(confidence)
    run = slice(starts[longest], stops[longest])
    alike = scores[run].std() < _ALIKE * scores.std() - 1e-9
    counts[longest] &= alike or (1 / chance[run]).sum() <= _SHORT_RUN
    starts, stops = starts[counts], stops[counts]
    lengths, errors = stops - starts, np.r_[0, np.cumsum(wrong)]
    first, last = np.maximum(starts - _AROUND_RUN, 0), np.minimum(stops + _AROUND_RUN, len(wrong))
    around = (errors[last] - errors[first] - lengths + 1) / (last - first - lengths + 2)
    pairs, expected = int((lengths - 1).sum()), float(lengths @ around)
    if not errors_cluster(pairs, expected, lengths.sum(), _RUNS_SIGNIFICANCE):
        return least
    return max(least, math.ceil(_RUNS_PER_BLOCK * (lengths @ lengths) / lengths.sum()))


@dataclass(frozen=True, slots=True)
class Bursts:
    sign: Literal["repeats", "runs"]
    episode: Codes


def find_bursts(
    inputs: Floats, confidence: Floats, wrong: Bools, known: Bools, section: Codes
) -> Bursts | None:
    """None if the rows look independent. `inputs` are equal where the input was the same.

    Rows are compared only within a `section`, so a file sorted by class shows no burst.
    """
    steps = np.diff(confidence[np.isfinite(confidence)])
    if (steps > 0).any() != (steps < 0).any():
        return _even_runs(confidence, wrong)
    if 0 < np.count_nonzero(steps) < min(_MIN_EVEN_RUNS, len(np.unique(confidence))):
        # A handful of levels, each in one run: the file is arranged by confidence.
        return None
    episode = np.arange(len(confidence))
    earlier = _repeated(inputs)
    order = np.argsort(np.random.default_rng(0).random(len(section)))
    shuffled = inputs[order[np.argsort(section[order], kind="stable")]]
    near, far = (int((rows != episode).sum()) for rows in (earlier, _repeated(shuffled)))
    # A few inputs that take turns from start to end are a pattern, and no burst.
    far = max(far, _repeats_far_apart(inputs))
    if repeats := inputs_repeat(len(confidence), near, far):
        while (earlier[earlier] != earlier).any():
            earlier = earlier[earlier]
        episode = earlier
    if _repeats_within_spans(inputs, shuffled):
        codes = np.where(np.isnan(inputs), 0, np.unique(inputs, return_inverse=True)[1] + 1)
        episode, repeats = shared_groups(episode + 1, repeated_inputs(codes)), True
    judged = np.flatnonzero(known)
    judged = judged[np.unique(episode[judged], return_index=True)[1]]
    if length := _correlation_length(wrong[judged], confidence[judged], section[judged]):
        block = np.searchsorted(episode[judged], episode) // (_BLOCK_FACTOR * length)
        return Bursts("repeats" if repeats else "runs", block)
    return Bursts("repeats", episode) if repeats else None


def _repeated(values: Floats) -> Codes:
    """For each row, the index of an equal neighbour, or else its own index."""
    earlier = np.arange(len(values))
    for lag in range(1, _NEAR + 1):
        same = np.flatnonzero(values[lag:] == values[:-lag])
        earlier[same + lag] = same
    return earlier


def _repeats_far_apart(values: Floats) -> int:
    lags = range(len(values) // 2, len(values) // 2 + _NEAR)
    return int(np.any([values == np.roll(values, lag) for lag in lags], axis=0).sum())


def _repeats_within_spans(inputs: Floats, shuffled: Floats) -> bool:
    """Whether equal inputs lie closer together than they do in a shuffle."""

    def close(values: Floats) -> Floats:
        order = np.argsort(values, kind="stable")
        gaps = np.diff(order)[values[order][1:] == values[order][:-1]]
        return np.array([(gaps <= span).sum() for span in _SPANS], np.float64)

    # Inputs that take turns from start to end repeat at any distance, and are no burst.
    if _repeats_far_apart(inputs) > len(inputs) / 2:
        return False
    seen, by_chance = close(inputs), close(shuffled)
    needed = np.maximum(_MIN_EFFECT * len(inputs), 4 * np.sqrt(by_chance + 1))
    return bool((seen - by_chance > needed).any())


def expected_errors(wrong: Bools, confidence: Floats, weight: Floats, section: Codes) -> Floats:
    """For each row, the error rate in its section and its tenth of the confidences."""
    confidence = np.nan_to_num(confidence, nan=-1.0)
    tenth = np.searchsorted(np.quantile(confidence, np.arange(1, 10) / 10), confidence)
    cell = np.unique(section * 10 + tenth, return_inverse=True)[1]
    return np.asarray((np.bincount(cell, weight * wrong) / np.bincount(cell, weight))[cell])


def _inflation(wrong: Bools, confidence: Floats, section: Codes) -> float:
    """By what factor error counts vary more than independent rows'. 0 if they do not."""
    expected = expected_errors(wrong, confidence, np.ones(len(wrong)), section)
    excess, variance = wrong - expected, expected * (1 - expected)
    spans = [span for span in _SPANS if len(wrong) >= _MIN_SPANS * span]
    if not spans or not excess.any():
        return 0.0
    spans = [span for span in spans if wrong.mean() * span >= _MIN_ERRORS_PER_SPAN]
    estimates = [_in_spans(excess, variance, span) for span in spans]
    estimates.append(_at_like_confidence(excess, confidence))
    z = _MIN_Z_IF_FEW if len(wrong) < _FEW_ROWS else _MIN_Z
    clear = (found for found, error in estimates if found > max(_MIN_INFLATION, 1 + z * error))
    return float(max(clear, default=0))


def _in_spans(excess: Floats, variance: Floats, span: int) -> tuple[float, float]:
    """Bartlett's estimate of the inflation, and its standard error on independent rows."""

    def squared_moving_sums(values: Floats) -> float:
        total = np.cumsum(np.pad(values, span))
        return float(((total[span:] - total[:-span]) ** 2).sum())

    inflation = squared_moving_sums(excess) / (span * (excess**2).sum())
    return inflation, math.sqrt(4 * squared_moving_sums(variance) / (3 * span)) / variance.sum()


def _at_like_confidence(excess: Floats, confidence: Floats) -> tuple[float, float]:
    """The inflation, from rows that are close in both order and confidence (Mantel's test).

    An episode's confidences are alike, so this finds even the few wrong episodes of a lucky sample.
    """
    windows = np.array_split(np.arange(len(excess)), max(1, round(len(excess) / _WINDOW)))
    random, total, squares, scale = np.random.default_rng(0), 0.0, 0.0, 0.0
    for window in windows[:: math.ceil(len(windows) / _MAX_WINDOWS)]:
        ranked = window[np.lexsort((random.random(len(window)), confidence[window]))]
        rows = sliding_window_view(ranked, _RANKS_APART + 1)
        own, others = rows[:, :1], rows[:, 1:]
        close = np.maximum(1 - np.abs(others - own) / min(_ROWS_APART, len(window) / 5), 0)
        weight = (close - close.mean()) * np.linspace(1, 0, _RANKS_APART, endpoint=False)
        terms = excess[own] * excess[others] * weight
        total, squares = total + terms.sum(), squares + (terms**2).sum()
        scale += _PAIR_WEIGHT * (excess[window] ** 2).sum() / 2
    return (1 + total / scale, math.sqrt(squares) / scale) if scale else (1.0, 0.0)


def _correlation_length(wrong: Bools, confidence: Floats, section: Codes) -> int:
    """Over how many rows errors are autocorrelated; 0 if they are not."""
    errors = int(wrong.sum())
    changes = (wrong[1:] != wrong[:-1]) & (section[1:] == section[:-1])
    if np.bincount(section[1:], changes).max(initial=0) < 2:
        # Sorted by result, so the order says nothing.
        return 0
    section_errors = np.bincount(section, wrong)
    expected = float(
        (section_errors * (section_errors - 1) / np.maximum(np.bincount(section), 1)).sum()
    )

    def pairs(lag: int) -> int:
        return int((wrong[lag:] & wrong[:-lag]).sum())

    lags = [lag for lag in range(1, _NEAR + 1) if errors_cluster(pairs(lag), expected, errors)]
    if not lags:
        # A test allows for one more block, wholly wrong. At this size, that covers the inflation.
        block = math.sqrt(_inflation(wrong, confidence, section) * errors)
        return math.ceil(block / _BLOCK_FACTOR)
    # Where a few sources take turns, only multiples of their number are related.
    period, periods = max(lags, key=pairs), 2
    far = np.roll(wrong, len(wrong) // 2 // period * period)
    if period > 1 and (wrong & far).sum() - expected > (pairs(period) - expected) / 2:
        # The correlation never decays: the sources differ in error rate, which is no burst.
        return 0
    while period * periods < len(wrong) and (
        pairs(period * periods) - expected > _MIN_CORRELATION * (errors - expected)
    ):
        periods += 1 + periods // 8
    return period * periods


def _even_runs(confidence: Floats, wrong: Bools) -> Bursts | None:
    """Bursts in rows sorted by confidence: ties in runs of one length, each with one result.

    Sorting alone puts ties together, but would not make their runs so even.
    """
    _, run, lengths = np.unique(confidence, return_inverse=True, return_counts=True)
    if len(lengths) < _MIN_EVEN_RUNS or lengths.min() != lengths.max() or lengths[0] == 1:
        return None
    return None if (np.bincount(run, wrong) % lengths).any() else Bursts("repeats", run)
