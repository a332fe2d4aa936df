"""Sums for each of any number of groups, in bounded memory, for a variance that respects groups.

A block has a row for each group: its key, then its sums, all multiplied by a sign that the key
picks. Past a limit the groups are folded into a fixed number of rows. The signs then cancel the
products of different groups on average, so `products` stays unbiased, with a standard error of
about 9% (Alon, Matias and Szegedy 1996). Blocks can be merged in any order.
"""

import numpy as np
from numpy.typing import ArrayLike

from keepgate_calibrators.scores import Floats

_EXACT_UP_TO, _FOLDED_ROWS = 512, 256
_NOISE_REACH = 4.0
"""Standard deviations within which the folded rows of equal groups stay."""


def group_sums(groups: ArrayLike, values: Floats) -> Floats:
    """A block from rows of `values`, each in the group of some whole number."""
    mixed = np.asarray(groups).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    signs = np.where(mixed >> np.uint64(63), 1.0, -1.0)
    keys = ((mixed << np.uint64(1)) >> np.uint64(16)).astype(np.float64) + _FOLDED_ROWS
    return merge_groups(np.column_stack([keys, values * signs[:, None]]))


def merge_groups(*blocks: Floats) -> Floats:
    rows = np.concatenate(blocks)
    keys, index = np.unique(rows[:, 0], return_inverse=True)
    if len(keys) > _EXACT_UP_TO or keys[0] < _FOLDED_ROWS:
        keys, index = np.unique(rows[:, 0] % _FOLDED_ROWS, return_inverse=True)
    return np.column_stack([keys, *(np.bincount(index, column) for column in rows.T[1:])])


def products(block: Floats) -> Floats:
    """For each two columns, the sum over groups of the product of a group's two sums."""
    result: Floats = block[:, 1:].T @ block[:, 1:]
    return result


def largest(block: Floats, total: float) -> float:
    """The largest group's sum in the first column, where all groups add up to `total`."""
    sizes = np.abs(block[:, 1])
    if block[0, 0] >= _FOLDED_ROWS or not total > 0:
        return float(sizes.max())
    # Folding hides all but a group that stands out. Otherwise take that of a typical row.
    squares = float(sizes @ sizes)
    others = np.sqrt(max(squares - sizes.max() ** 2, 0) / len(sizes))
    return max(squares / total, float(sizes.max() - _NOISE_REACH * others))
