"""How much each label counts, given that labels are not an even sample of the traffic."""

import math

import msgspec
import numpy as np

from keepgate.guard import episodes
from keepgate.guard.ledger_arrays import join
from keepgate.monitor.evidence import Rows
from keepgate_calibrators.fleet_budgets import relative_weights
from keepgate_calibrators.scores import Floats

_RECENT_DECISIONS = 200
_MAX_PERIODS = 128
_LABELS_PER_STRATUM, _MAX_STRATA = 100, 10
_EPISODES_PER_STRATUM = 20
_UNEVEN = 3.0
"""Standard errors between a stratum's share of the labels and of the traffic."""


class MinLabelProbability(msgspec.Struct):
    """The lowest probability of a label among the decisions of each period.

    A factor must be bounded, so a label's weight is relative to the largest of its period.
    A sampling rate that is the same for all decisions, however low, then costs no evidence.
    """

    starts: list[float] = []
    probabilities: list[float] = msgspec.field(default_factory=list, name="chances")

    def note(self, traffic: Rows, new: int) -> None:
        """Take in the last `new` rows of the traffic."""
        probabilities = traffic["chance"][-(new + _RECENT_DECISIONS) :]
        probabilities = probabilities[probabilities > 0]
        if not new or not len(probabilities) or [probabilities.min()] == self.probabilities[-1:]:
            return
        self.starts.append(max([float(traffic["time"][-new:].min()), *self.starts[-1:]]))
        self.probabilities.append(float(probabilities.min()))
        if len(self.starts) > _MAX_PERIODS:
            # Merge the two neighbours for which that loses least.
            span = np.subtract(self.starts[2:], self.starts[:-2])
            first = int(np.argmin(np.abs(np.diff(np.log(self.probabilities[:-1]))) * span))
            self.probabilities[first : first + 2] = [min(self.probabilities[first : first + 2])]
            del self.starts[first + 1]

    def stakes(self, labels: Rows) -> Floats:
        """Each label's relative weight, within (0, 1]."""
        if not self.starts:
            return np.ones(len(labels))
        period = np.maximum(np.searchsorted(self.starts, labels["time"], side="right") - 1, 0)
        stakes: Floats = np.minimum(np.array(self.probabilities)[period] / labels["chance"], 1.0)
        return stakes


def append_labels(held: Rows, new: Rows, memory: int) -> Rows:
    """For a hub: each new label's stake is relative to the `memory` labels up to it."""
    rows = join(held, new)
    rows["stake"][len(held) :] = relative_weights(rows["chance"], len(new), memory)
    return rows


def match_traffic(labels: Rows, traffic: Rows, high: float) -> tuple[Floats, float]:
    """Weights that give the labels the traffic's mix of confidence, and how far down they reach.

    Outcomes differ in their probability of a label and in how many labels come back, and outcome
    follows confidence, so this corrects for both. The second value is the confidence below which
    traffic has gone unlabelled, or -inf.
    """
    stake = labels["stake"].astype(np.float64)
    if not len(labels) or not len(traffic):
        return stake, -math.inf
    strata = int(np.clip(episodes.count(labels) // _LABELS_PER_STRATUM, 2, _MAX_STRATA))
    # The effective sample sizes of the labels and of the traffic.
    size = stake.sum() ** 2 / (stake @ episodes.weight_of_episode(labels, stake))
    traffic_size = len(traffic) / episodes.weight_of_episode(traffic, np.ones(len(traffic))).mean()
    if traffic_size < len(traffic):
        strata = int(np.clip(traffic_size // _EPISODES_PER_STRATUM, 2, strata))
    ranked = np.sort(traffic["confidence"])
    ranks = np.arange(1, strata) * len(ranked) // strata
    # A thin stratum beside `high` would hold few labels, and get an extreme weight.
    apart = np.abs(ranks - np.searchsorted(ranked, high)) >= len(ranked) / strata / 2
    edges = np.unique(np.r_[ranked[ranks[apart]], high])
    stratum = np.searchsorted(edges, labels["confidence"], side="right")
    labelled = np.bincount(stratum, stake, len(edges) + 1)
    seen = np.diff(np.r_[0, np.searchsorted(ranked, edges), len(ranked)])

    # Weights estimated from an even sample would only add noise.
    label_share, traffic_share = labelled / stake.sum(), seen / len(ranked)
    share = (label_share * size + traffic_share * traffic_size) / (size + traffic_size)
    noise = np.sqrt(share * (1 - share) * (1 / size + 1 / traffic_size))
    if (np.abs(label_share - traffic_share) <= _UNEVEN * noise + 1e-9).all():
        return stake, -math.inf

    unlabelled = np.flatnonzero((labelled == 0) & (traffic_share > 0.01))
    reach = float(np.r_[edges, math.inf][unlabelled[-1]]) if len(unlabelled) else -math.inf
    return stake * (seen[stratum] + 1) / labelled[stratum], reach
