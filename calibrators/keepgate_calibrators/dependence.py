"""Noticing rows that are not independent, where nobody has declared their episodes.

There are two signs. Each is judged from counts that add up, so a live monitor need not keep its
rows. A sign must be both beyond chance and large enough to matter.
"""

from collections import deque
from collections.abc import Hashable
from itertools import islice

import scipy

NEAR = 4
"""An input is "in a row" with this many before it, so that a few sources may take turns."""
_FAR = 100
_CHANCE = 0.002
_LEAST_EFFECT = 0.1
"""Neighbours that are this much alike make a variance about a fifth too small."""


class RecentInputs:
    """Marks each input of a stream, for `repeats_in_a_row`."""

    def __init__(self) -> None:
        self._recent: deque[Hashable] = deque(maxlen=_FAR)

    def add(self, fingerprint: Hashable) -> tuple[bool, bool]:
        """Whether it repeats one of the last few inputs, and one of as many from long before."""
        recent = self._recent
        near = fingerprint in islice(reversed(recent), NEAR)
        far = fingerprint in islice(recent, NEAR)
        recent.append(fingerprint)
        return near, far


def repeats_in_a_row(rows: float, near: float, far: float) -> bool:
    """Whether inputs repeat their neighbours (`near` of `rows`) more than distant rows (`far`).

    A popular input that recurs independently, or a coarse score, raises both counts alike.
    """
    near, far = round(near), round(far)
    if near - far < max(1, _LEAST_EFFECT * rows):
        return False
    # Rows that match both ways say nothing, and there are at least this many.
    both = max(0, near + far - round(rows))
    return bool(scipy.special.bdtr(far - both, near + far - 2 * both, 0.5) < _CHANCE)


def errors_in_runs(rows: float, wrong: float, after_wrong: float) -> bool:
    """Whether too many of the `wrong` rows came right after another wrong one.

    The counts are unweighted, over the judged rows in the order of their requests.
    """
    return wrong > 1 and beyond_chance(after_wrong, wrong * (wrong - 1) / rows, wrong)


def beyond_chance(pairs: float, expected: float, wrong: float) -> bool:
    """Whether there are more `pairs` of wrong neighbours than a shuffle would leave."""
    if pairs - expected < max(1, _LEAST_EFFECT * (wrong - expected)):
        return False
    # Under a shuffle the count is hypergeometric, and a Poisson tail is wider than that.
    return bool(scipy.special.pdtrc(round(pairs) - 1, expected) < _CHANCE)
