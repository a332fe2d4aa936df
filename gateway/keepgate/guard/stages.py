"""What the labels of one stage of a rollout prove. They may be looked at after every label."""

from typing import Literal, NamedTuple

import numpy as np

from keepgate.guard import episodes
from keepgate.guard.rows import Rows
from keepgate_calibrators.rivals import RISK, Sample, Side

_STOP_RISK = 0.02
"""Stricter than for going on, because every stage can stop a sound bundle."""
_GENTLER = 4
"""Scales down the bets on too many errors, or even the smallest would lose on a slight excess."""


class Proof(NamedTuple):
    finding: Literal["within", "over"] | None
    progress: float
    """Toward `within`, from 0 to 1."""


def prove(labels: Rows, limit: float) -> Proof:
    """`labels` are on kept answers, in the order in which they were read."""
    if not len(labels):
        return Proof(None, 0.0)
    numbers = episodes.numbered(labels)
    firsts = np.unique(numbers, return_index=True)[1]
    in_order = np.argsort(np.argsort(firsts))[numbers]
    sample = Sample(labels["stake"].astype(np.float64), in_order, heaviest=1.0)
    side = Side(np.ones(len(labels), dtype=bool), labels["wrong"].astype(np.float64))
    if sample.proof(side.wrong - limit, _GENTLER * limit) >= RISK / _STOP_RISK:
        return Proof("over", 0.0)
    proof = sample.error_under(side, limit)
    progress = float(np.clip(1 - np.log(proof) / np.log(RISK), 0, 1))
    # The proof is the best moment so far; labels since then must not contradict it.
    looks_within = sample.weight @ (side.wrong - limit) <= 0
    return Proof("within" if proof >= 1 and looks_within else None, progress)
