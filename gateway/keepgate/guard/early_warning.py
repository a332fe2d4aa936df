"""The early warning: has the mix of confidence, novelty or slices left its reference?

Each watched share (such as "confidence under 0.62") gets a range from the first decisions: an exact
interval, so that the reference's own noise raises no warning, widened by a tolerance. An e-process
tests whether the share lies outside that range. Only an episode's first decision counts.
Where the first decisions show undeclared bursts, only one in each block of decisions does.
"""

from collections import Counter
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from keepgate.core.decision import Decision
from keepgate.monitor.evidence import short_hash
from keepgate_calibrators.bursts import block_by_confidence
from keepgate_calibrators.intervals import weighted_interval
from keepgate_calibrators.scores import Floats

LEVEL = 1_000_000
"""The least mean number of decisions between false warnings."""
RELEARN_AFTER = 7 * 86400.0

_CUT_ROWS = 200
_REFERENCE_ROWS = (500, 1000, 2000, 4000, 8000)
_REFERENCE_RISK = 0.01
_TOLERANCE = 0.02
_MAX_SLICES = 16
_EPISODES_REMEMBERED = 4096
_CLEAR_LEVEL = LEVEL / 100
_MAX_HOLD = 3600.0
# On the arcsine scale, where a step of one size is equally easy to see at any share.
_STEPS = np.array([0.06, 0.25])[:, None]
_FEATURES = ("confidence", "novelty")
_QUANTILES = (0.1, 0.25, 0.5, 0.75, 0.9)


class EarlyWarning(msgspec.Struct):
    since: float | None = None
    detail: str | None = None
    statistic: float = 0.0
    cleared: float = 0.0
    hold: float = 1.0
    """The least seconds that a warning lasts. It grows while bursty traffic makes it flap."""
    first: list[tuple[float | None, float | None, str | None]] = []
    """Decisions that choose what is watched, and are then left out of the reference."""
    cuts: list[tuple[int, bool, float]] = []
    """A feature, whether the share above the cut is watched or that below, and the cut."""
    slices: list[str | None] = []
    # Each list has a count for each watched share, and then the count of all decisions.
    reference: list[float] = []
    pending: list[float] = msgspec.field(default_factory=list, name="unsettled")
    recent: list[float] = []
    ranges: Floats = msgspec.field(default_factory=lambda: np.zeros((2, 0)))
    e_values: Floats = msgspec.field(
        default_factory=lambda: np.zeros((2, len(_STEPS), 0)), name="money"
    )
    episodes: dict[int, None] = {}
    """The hashes of the episodes already seen, least recently seen first."""
    block: int = 1
    to_skip: int = 0

    @property
    def learning(self) -> bool:
        return not self.ranges.size

    def observe(self, decisions: Sequence[Decision], now: float) -> None:
        decisions = [d for d in decisions if d.episode is None or self._is_new(d.episode)]
        if not self.slices:
            wanted = _CUT_ROWS - len(self.first)
            self.first += [(d.confidence, d.novelty, d.slice) for d in decisions[:wanted]]
            if len(self.first) == _CUT_ROWS:
                self._choose_shares()
            decisions = decisions[wanted:]
        skip, self.to_skip = self.to_skip, (self.to_skip - len(decisions)) % self.block
        decisions = decisions[skip :: self.block]
        if not decisions:
            return
        counts = self._count(decisions)
        self.recent = (np.array(self.recent) * 0.99 ** len(decisions) + counts).tolist()
        if not self.learning:
            self._update(counts, now)
        if self.reference[-1] < _REFERENCE_ROWS[-1]:
            self._learn(counts)

    def _is_new(self, episode: str) -> bool:
        name = short_hash(episode)
        new = name not in self.episodes
        self.episodes[name] = self.episodes.pop(name, None)
        if len(self.episodes) > _EPISODES_REMEMBERED:
            del self.episodes[next(iter(self.episodes))]
        return new

    def _choose_shares(self) -> None:
        for feature in range(len(_FEATURES)):
            values = [v for row in self.first if isinstance(v := row[feature], int | float)]
            if values:
                cuts = zip(_QUANTILES, np.quantile(values, _QUANTILES).tolist(), strict=True)
                self.cuts += sorted({(feature, share > 0.5, cut) for share, cut in cuts})
        self.block = block_by_confidence(np.array([row[0] for row in self.first], np.float64))
        common = Counter(row[2] for row in self.first).most_common(_MAX_SLICES)
        self.slices, self.first = [name for name, _ in common], []
        zeros = [0.0] * (len(self.cuts) + len(self.slices) + 3)
        self.reference, self.pending, self.recent = zeros, zeros.copy(), zeros.copy()

    def _count(self, decisions: Sequence[Decision]) -> NDArray[np.int64]:
        features = np.array(
            [[d.confidence for d in decisions], [d.novelty for d in decisions]], dtype=np.float64
        )
        beyond = [
            np.count_nonzero(features[feature] > cut if above else features[feature] < cut)
            for feature, above, cut in self.cuts
        ]
        seen = Counter([d.slice for d in decisions])
        named = [seen[name] for name in self.slices]
        missing = np.count_nonzero(np.isnan(features[0]))
        return np.array([*beyond, *named, len(decisions) - sum(named), missing, len(decisions)])

    def _names(self) -> list[str]:
        return [
            *(
                # A novelty score has no scale that a reader would know.
                f"an input that is {'less' if above else 'more'} familiar than most, by its "
                "novelty score"
                if _FEATURES[feature] == "novelty"
                else f"confidence {'above' if above else 'under'} {cut:.4g}"
                for feature, above, cut in self.cuts
            ),
            *("no slice" if name is None else f"slice {name!r}" for name in self.slices),
            "a new or rare slice",
            "no confidence",
        ]

    def _learn(self, counts: NDArray[np.int64]) -> None:
        """Grow the reference in a few stages, from traffic that raised no warning."""
        if self.since is not None:
            self.pending = [0.0] * len(counts)
            return
        self.pending = (self.pending + counts).tolist()
        grown = np.add(self.reference, self.pending)
        stage = next(rows for rows in _REFERENCE_ROWS if rows > self.reference[-1])
        if grown[-1] < stage or self.statistic > _CLEAR_LEVEL:
            return
        self.reference, self.pending = grown.tolist(), [0.0] * len(counts)
        *hits, rows = self.reference
        level = 1 - _REFERENCE_RISK / (len(hits) * len(_REFERENCE_ROWS))
        bounds = np.array([weighted_interval(rows, hit, rows, hit, 1.0, level) for hit in hits])
        if self.learning:
            self.e_values = np.zeros((2, len(_STEPS), len(hits)))
        # The most that each share may be, and the most that its complement may be.
        self.ranges = np.array([bounds[:, 1], 1 - bounds[:, 0]]) + _TOLERANCE

    def _update(self, counts: NDArray[np.int64], now: float) -> None:
        rows = counts[-1]
        hits = np.array([counts[:-1], rows - counts[:-1]])[:, None]
        upper = np.minimum(self.ranges, 0.98)[:, None]
        alternative = np.minimum(
            np.sin(np.minimum(np.arcsin(np.sqrt(upper)) + _STEPS, 1.5)) ** 2, 0.995
        )
        log_factors = hits * np.log(alternative / upper) + (rows - hits) * np.log(
            (1 - alternative) / (1 - upper)
        )
        grown = (self.e_values + rows / self.e_values.size) * np.exp(np.minimum(log_factors, 100))
        # A share that may be nearly anything is not tested.
        grown *= (self.ranges <= 0.98)[:, None]
        # Capped, so that a long warning takes no longer to clear than a short one.
        self.e_values = np.minimum(grown, LEVEL)
        self.statistic = float(self.e_values.sum())
        if self.since is None and self.statistic >= LEVEL:
            share = int(np.argmax(grown.sum(axis=(0, 1))))
            flapping = now - self.cleared < _MAX_HOLD
            self.since, self.hold = now, min(2 * self.hold, _MAX_HOLD) if flapping else 1.0
            self.detail = (
                f"{self.recent[share] / self.recent[-1]:.0%} of recent "
                f"{'episodes begin with' if self.episodes else 'decisions have'} "
                f"{self._names()[share]}, against "
                f"{self.reference[share] / self.reference[-1]:.0%} before"
            )
        elif (
            self.since is not None
            and self.statistic < _CLEAR_LEVEL
            and now >= self.since + self.hold
        ):
            self.since, self.detail, self.cleared = None, None, now
