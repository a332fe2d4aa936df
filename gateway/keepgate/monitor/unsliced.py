"""The figures of requests that name no slice.

They have no tallies of their own, which would double the work of a gateway that uses no slices.
"""

import numpy as np

from keepgate.monitor.tallies import EVERY_SLICE, Blocks, merge

_ROUNDING = 1e-9


def without_slices(total: Blocks) -> Blocks:
    """The whole, less every slice. A peak stays the whole's, which can only widen an interval."""
    rest = {key: block for key, block in total.items() if key[1] == EVERY_SLICE}
    for (table, name, outcome), block in total.items():
        if name != EVERY_SLICE and not table.endswith("/peak"):
            negated = -block
            if table.endswith("/groups"):
                negated[:, 0] = block[:, 0]
            merge(rest, {(table, EVERY_SLICE, outcome): negated})
    for key, block in rest.items():
        if not key[0].endswith("/groups"):
            cancelled = np.abs(block) <= _ROUNDING * np.abs(total.get(key, block))
            rest[key] = np.where(cancelled, 0.0, block)
    # Where no episode is left, there must be no table of episodes.
    return {
        key: block
        for key, block in rest.items()
        if not key[0].endswith("/groups") or np.abs(block[:, 1:]).max() > _ROUNDING
    }
