"""The alarms that read labels: kept error, and calibration.

Each is a mixture of Shiryaev–Roberts detectors, so checking it after every label is safe.
Labels are counted as they arrive. Before an alarm fires, they are counted again: in the
order of their decisions, with guessed episodes, and with unanswered draws against the alarm.
"""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from keepgate.guard import episodes
from keepgate.guard.episodes import LogFactors, log_factors
from keepgate.guard.ledger_arrays import pick
from keepgate.monitor.evidence import Rows
from keepgate_calibrators.scores import Bools, Floats
from keepgate_calibrators.sequential import (
    ERROR_MIXTURE_WEIGHTS,
    error_lambdas,
    mixture_statistic,
    shiryaev_roberts,
    strongest_run,
)

HIGH_CONFIDENCE = 0.8
"""Calibration is judged apart above and below this confidence, so that gaps cannot cancel."""
_GAP_SIZES = np.array([0.1, 0.3, 0.7] * 2)
_GAP_SIGNS = np.repeat([1, -1], 3)
_GAP_SHARES = np.full(len(_GAP_SIZES), 1 / len(_GAP_SIZES))
_MIN_EPISODES_TO_CLEAR = 50
_EXACT_DRAWS = 64
"""The latest draws each have their time. Older ones are counted in spans that grow with age."""


class AlarmState(msgspec.Struct):
    since: float | None = None
    """When the alarm was raised; None while it is quiet."""
    detail: str | None = None
    statistic: float = 0.0
    """The mixture of the e-values, which is compared with the alarm's level."""
    log_e_values: dict[int, list[float]] = msgspec.field(default_factory=dict, name="money")
    """For each group of labels, one for each e-process of the mixture."""

    def update(self, group: int, factors: LogFactors, shares: Floats, level: float) -> bool:
        """True if the statistic reached the level after any of these labels."""
        path = shiryaev_roberts(self.log_e_values.get(group), factors.logs, factors.prior_weights)
        self.log_e_values[group] = path[-1].tolist()
        self.statistic = float(
            mixture_statistic(np.array(list(self.log_e_values.values())), shares).max()
        )
        return bool(mixture_statistic(path, shares).max() >= level)

    def restart(self) -> None:
        self.log_e_values, self.statistic = {}, 0.0


@dataclass(frozen=True, slots=True)
class AlarmCause:
    """The run of labels that raised an alarm."""

    start: int
    """Where it starts among the labels counted: where the trouble most likely began."""
    labels: Rows
    detail: str

    @property
    def onset(self) -> float:
        return float(self.labels["time"][0])


class DrawCounts(msgspec.Struct):
    """The number of draws up to each of a few times, to tell how many still have no label."""

    times: Floats = msgspec.field(default_factory=lambda: np.zeros(0))
    counts: Floats = msgspec.field(default_factory=lambda: np.zeros(0))

    def add(self, drawn_at: list[float]) -> None:
        if not drawn_at:
            return
        times = np.maximum.accumulate(np.r_[self.times, np.sort(drawn_at)])
        counts = np.r_[self.counts, self.counts[-1:].sum() + 1 + np.arange(len(drawn_at))]
        span = 2 ** np.floor(np.log2(np.maximum((counts[-1] - counts) / _EXACT_DRAWS, 1)))
        last_of_time = np.r_[np.diff(times) > 0, True]
        times, counts, span = times[last_of_time], counts[last_of_time], span[last_of_time]
        ends_span = counts // span > np.r_[0, counts[:-1]] // span
        self.times, self.counts = times[ends_span], counts[ends_span]

    def unanswered(self, labelled_at: Floats) -> Floats:
        """For each label, its share of the draws since the previous label that have none."""
        if not len(labelled_at):
            return np.zeros(0)
        spans, which, labels = np.unique(
            np.searchsorted(self.times, labelled_at), return_inverse=True, return_counts=True
        )
        before = np.r_[0, self.counts, self.counts[-1:].sum()]
        drawn = np.diff(before[spans + 1], prepend=before[spans[0]])
        shares: Floats = (np.maximum(drawn - labels, 0) / labels)[which]
        return shares


@dataclass(frozen=True, slots=True)
class Recount:
    """Labels in the order of their decisions."""

    labels: Rows
    unanswered: Floats
    """For each label: the draws just before it that have none."""

    def where(self, mask: Bools) -> "Recount":
        return Recount(pick(self.labels, mask), self.unanswered[mask])

    def with_guessed_episodes(self, start: int = 0) -> "Recount":
        labels = self.labels[start:].copy()
        labels["episode"] = episodes.guessed(labels)
        return Recount(labels, self.unanswered[start:])

    def unanswered_logs(self, excess: Floats, sizes: Floats) -> Floats:
        """The log factors of the unanswered draws, if each had this excess."""
        stake = self.labels["stake"].astype(np.float64)
        # They weigh as the labels do, and an episode's draws share one factor.
        scale = max(np.average(episodes.weight_of_episode(self.labels, stake), weights=stake), 1)
        logs: Floats = self.unanswered[:, None] * np.log1p(excess * sizes * stake.mean() / scale)
        return logs


def _confirmed_run(
    factors: LogFactors, against: Floats, first_new: int, shares: Floats, level: float
) -> slice | None:
    """The run that reaches the level, with the log factors of the unanswered draws against it."""
    factors = LogFactors(factors.logs + against, factors.prior_weights)
    path = shiryaev_roberts(None, factors.logs, factors.prior_weights)[first_new:]
    reached = mixture_statistic(path, shares).max(initial=0) >= level
    return _strongest_run(factors, first_new) if reached else None


def _strongest_run(factors: LogFactors, first_new: int) -> slice:
    """The run with the most evidence. It reaches the new labels, so it is never an older one."""
    _, start, stop = strongest_run(factors.logs, first_new)
    return slice(min(start, stop - 1), stop)


def first_at_or_after(labels: Rows, new: Rows) -> int:
    """Where the earliest of `new` lies among `labels`, which are in time order."""
    return int(np.searchsorted(labels["time"], new["time"].min()))


def describe_errors(labels: Rows) -> str:
    wrong, mention = labels["wrong"].sum(), episodes.episode_count_phrase(labels)
    return f"{wrong:,} of {len(labels):,} labelled kept answers{mention} were wrong"


@dataclass(frozen=True, slots=True)
class ErrorAlarm:
    """Tests whether kept error is above `limit`, on a gateway, a device, a tag or a fleet."""

    limit: float
    level: float
    """The statistic at which the alarm fires."""
    sizes: Floats
    """For each e-process of the mixture: how far one label moves it."""
    shares: Floats
    """Each e-process's weight in the mixture."""

    @classmethod
    def of_gateway(cls, limit: float, labels_between_false_alarms: int) -> "ErrorAlarm":
        return cls(limit, labels_between_false_alarms, error_lambdas(limit), ERROR_MIXTURE_WEIGHTS)

    def update(self, state: AlarmState, labels: Rows, new: int, weight: float = 1.0) -> bool:
        """Add the last `new` labels to the state. True if the alarm fires.

        `weight` is each label's prior weight. Alarms that share a false-alarm budget divide it.
        """
        return state.update(0, self._factors(labels, new, weight), self.shares, self.level)

    def cause(self, labels: Rows, first_new: int) -> AlarmCause:
        return self._cause(labels, _strongest_run(self._factors(labels, len(labels)), first_new))

    def confirm(
        self, state: AlarmState, recount: Recount, new: Rows, weight: float = 1.0
    ) -> AlarmCause | None:
        """After `update` was true for the `new` labels: the cause, if the recount agrees.

        The state takes what the labels alone show.
        """
        parts = [recount.with_guessed_episodes()]
        if (parts[0].labels["episode"] != recount.labels["episode"]).any():
            # One burst must not mute the alarm for the independent labels after it.
            start = episodes.after_last_burst(recount.labels["wrong"])
            if start < len(recount.labels):
                parts.append(recount.with_guessed_episodes(start))
        for part in parts:
            factors = self._factors(part.labels, len(part.labels), weight)
            state.restart()
            state.update(0, factors, self.shares, self.level)
            against = part.unanswered_logs(np.array([-self.limit]), self.sizes)
            first_new = first_at_or_after(part.labels, new)
            if run := _confirmed_run(factors, against, first_new, self.shares, self.level):
                return self._cause(part.labels, run)
        return None

    def _cause(self, labels: Rows, run: slice) -> AlarmCause:
        detail = f"{describe_errors(labels[run])}; the limit is {self.limit * 100:g}%"
        return AlarmCause(run.start, labels[run], detail)

    def _factors(self, labels: Rows, new: int, weight: float = 1.0) -> LogFactors:
        excess = (labels["wrong"] - self.limit)[:, None]
        factors = log_factors(labels, new, excess, self.sizes, self.limit)
        return LogFactors(factors.logs, factors.prior_weights * weight)


def _weighted_mean(labels: Rows, values: Floats) -> float:
    return float(np.average(values, weights=labels["stake"].astype(np.float64)))


def _groups(labels: Rows) -> NDArray[np.int64]:
    """High or low confidence, and kept or not, since kept answers are sampled at another rate."""
    groups: NDArray[np.int64] = 2 * (labels["confidence"] >= HIGH_CONFIDENCE) + labels["kept"]
    return groups


def _counted_in(group: int, labels: Rows) -> Bools:
    counted: Bools = labels["calibration"] & (_groups(labels) == group)
    return counted


def _gaps(labels: Rows) -> Floats:
    """Positive where confidence claimed too much."""
    gaps: Floats = labels["wrong"] - (1 - labels["confidence"])
    return gaps


def _allowed(tolerance: float, confident: bool) -> float:
    # A calibrator has fewer and noisier rows to fit at low confidence.
    return tolerance if confident else 3 * tolerance


def _gap_factors(labels: Rows, new: int, allowed: float) -> LogFactors:
    """The e-processes for overconfidence, then those for underconfidence."""
    excess = (np.outer(_gaps(labels), _GAP_SIGNS) - allowed) / (1 + allowed)
    return log_factors(labels, new, excess, _GAP_SIZES, 1.0)


def watch_calibration(
    state: AlarmState,
    new: Rows,
    held: Rows,
    recount: Callable[[], Recount],
    tolerance: float,
    level: float,
) -> AlarmCause | None:
    """Test whether the error differs from what confidence claims by more than the tolerance.

    `new` are the labels to count now. `held` are all that the guard holds, `new` included.
    """
    groups = _groups(new)
    for group in np.unique(groups).tolist():
        allowed = _allowed(tolerance, confident=group >= 2)
        latest = pick(new, groups == group)
        # Without episodes, a label's factor does not depend on earlier labels.
        rows = pick(held, _counted_in(group, held)) if held["episode"].any() else latest
        if not state.update(group, _gap_factors(rows, len(latest), allowed), _GAP_SHARES, level):
            continue
        counted = recount()
        counted = counted.where(_counted_in(group, counted.labels)).with_guessed_episodes()
        rows = counted.labels
        factors = _gap_factors(rows, len(rows), allowed)
        del state.log_e_values[group]
        state.update(group, factors, _GAP_SHARES, level)
        # An unanswered draw is right for overconfidence, and wrong for underconfidence.
        gaps = rows["confidence"][:, None] - (_GAP_SIGNS > 0)
        against = counted.unanswered_logs((gaps * _GAP_SIGNS - allowed) / (1 + allowed), _GAP_SIZES)
        span = _confirmed_run(factors, against, first_at_or_after(rows, latest), _GAP_SHARES, level)
        if span is None:
            continue
        run = rows[span]
        claimed = _weighted_mean(run, run["confidence"])
        right = _weighted_mean(run, ~run["wrong"])
        return AlarmCause(
            span.start,
            run,
            f"{'overconfident' if claimed > right else 'underconfident'}: {len(run)} labelled "
            f"answers{episodes.episode_count_phrase(run)} claimed {claimed:.0%} on average, and "
            f"{right:.0%} were right",
        )
    return None


def calibrated_again(fresh: Rows, confident: bool, tolerance: float) -> bool:
    """Whether fresh labels show no gap on the side of `HIGH_CONFIDENCE` that raised the alarm."""
    confidence = fresh["confidence"]
    rows = pick(fresh, confidence >= HIGH_CONFIDENCE if confident else confidence < HIGH_CONFIDENCE)
    if episodes.count(rows) < _MIN_EPISODES_TO_CLEAR:
        # Such answers may have stopped altogether.
        rows = pick(fresh, np.isfinite(confidence))
        if episodes.count(rows) < 20 * _MIN_EPISODES_TO_CLEAR:
            return False
    return abs(_weighted_mean(rows, _gaps(rows))) <= _allowed(tolerance, confident)
