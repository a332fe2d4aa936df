"""What ties one label to others: a shared episode, or the cloud's answers on the same traffic.

A table of labels, T, may have three more beside it. Their columns are a label's weight, that again
if it is wrong at each of the two levels, and six for the cloud, as `controlled_rate` has them.

    T/groups   those columns summed for each episode
    T/own      the squares of the first three and the sum of the first, over the rows in episodes
    T/control  the sums of all nine, then their products over the rows that are in no episode
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from keepgate.monitor.tallies import Floats, Level, Sum
from keepgate_calibrators.controlled import controlled_rate
from keepgate_calibrators.group_sums import largest, merge_groups, products

COLUMNS = 9
_SQUARES = [Sum.W2, Sum.W2_WRONG, Sum.W2_WRONG_TOOL]


@dataclass(frozen=True)
class Ties:
    sums: Floats
    """The columns of `Sum`, over the labels."""
    groups: Floats | None = None
    own: Floats | None = None
    control: Floats | None = None

    def __bool__(self) -> bool:
        return self.groups is not None or self.control is not None

    @property
    def in_episodes(self) -> float:
        return 0.0 if self.own is None else float(self.own[0, 3])

    @property
    def lone_squares(self) -> Floats:
        squares = self.sums[_SQUARES]
        return squares if self.own is None else np.maximum(squares - self.own[0, :3], 0)

    @cached_property
    def heaviest(self) -> float:
        return 0.0 if self.groups is None else largest(self.groups, self.in_episodes)

    @cached_property
    def inflation(self) -> Floats:
        """For each column of `Sum`, how much episodes add to it if each is right or wrong whole."""
        factors = np.ones(len(Sum))
        if self.groups is not None:
            grouped = self.lone_squares + products(self.groups).diagonal()[:3]
            ratios = grouped / np.maximum(self.sums[_SQUARES], 0.5)
            factors[_SQUARES] = np.maximum(ratios, max(ratios[0], 1))
        return factors


def tied_rate(
    parts: Sequence[tuple[float, Ties]], level: Level, heaviest: float
) -> tuple[float, float, float]:
    """The error rate and its interval over several outcomes, each with the scale of its weights."""
    totals, together, blocks = np.zeros(COLUMNS), np.zeros((COLUMNS, COLUMNS)), []
    for scale, ties in parts:
        scales = np.array([scale] * 3 + [1] * (COLUMNS - 3))
        sums, lone = np.zeros(COLUMNS), np.zeros((COLUMNS, COLUMNS))
        if ties.control is not None:
            sums, lone = ties.control[0].copy(), ties.control[1:].copy()
        sums[:3] = ties.sums[[Sum.W, Sum.W_WRONG, Sum.W_WRONG_TOOL]]
        every, call, tool = ties.lone_squares
        lone[:3, :3] = [[every, call, tool], [call, call, tool], [tool, tool, tool]]
        totals += sums * scales
        together += lone * np.outer(scales, scales)
        if ties.groups is not None:
            blocks.append(ties.groups * [1, *scales])
    if blocks:
        # An episode may have several outcomes.
        groups = merge_groups(*blocks)
        together += products(groups)
        mass = sum(scale * ties.in_episodes for scale, ties in parts)
        heaviest = max(heaviest, largest(groups, mass))
    used = [0, 1 if level == "call" else 2, *range(3, COLUMNS)]
    return controlled_rate(totals[used], together[np.ix_(used, used)], heaviest)
