"""Which decisions to delete, and when."""

import math
from itertools import takewhile

from keepgate.ledger.protocol import Retention
from keepgate.ledger.settings import LedgerSettings

_ROWS_PER_COMMIT = 1000
_COMMITS_PER_STEP = 20
_LABELLED_AGE_FACTOR = 4
# Labels are often on their way to recent decisions, so these rows outlast even labelled old ones.
_FRESH_SHARE = 0.25
_LEAST_ROOM = _LEAST_KEPT = 1_000_000


def prune(
    ledger: Retention, settings: LedgerSettings, now: float, unsent_since: float = math.inf
) -> bool:
    """One bounded step of retention. True if there is more to do.

    Decisions that a hub lacks go last: by age they stay as long as labelled ones.
    """
    more = all(_delete_some(ledger, settings, now, unsent_since) for _ in range(_COMMITS_PER_STEP))
    ledger.scrub()
    return more


def shortest_age(settings: LedgerSettings) -> float | None:
    return settings.max_age or settings.max_age_labelled


def make_room(ledger: Retention, capacity: int, unsent_since: float = math.inf) -> bool:
    """One step towards leaving some of a file free that cannot grow. True if it deleted rows."""
    size = max(capacity - max(capacity // 50, _LEAST_ROOM), _LEAST_KEPT)
    commits = (_shrink(ledger, size, unsent_since) for _ in range(_COMMITS_PER_STEP))
    return bool(list(takewhile(bool, commits)))


def _delete_some(
    ledger: Retention, settings: LedgerSettings, now: float, unsent_since: float
) -> bool:
    age = shortest_age(settings)
    if age is not None:
        labelled_age = settings.max_age_labelled or age * _LABELLED_AGE_FACTOR
        before = max(min(now - age, unsent_since), now - labelled_age)
        passed = ledger.delete_oldest(_ROWS_PER_COMMIT, before, labelled=False)
        passed += ledger.delete_oldest(_ROWS_PER_COMMIT, now - labelled_age, labelled=True)
        if passed:
            return True
    return settings.max_size is not None and _shrink(ledger, settings.max_size, unsent_since)


def _shrink(ledger: Retention, max_size: int, unsent_since: float) -> bool:
    size = ledger.stored_bytes()
    # Or a burst of labels, whose log must stay a while, would have every decision deleted.
    if size <= max_size or size - ledger.pinned_bytes() <= max_size:
        return False
    spared, whole = ledger.row_counts()
    # Large rows, such as stored images, go in smaller steps.
    rows = max(1, min(_ROWS_PER_COMMIT, (spared + whole) // 50))
    crowded = whole < _FRESH_SHARE * (spared + whole)
    return any(
        ledger.delete_oldest(rows, before, labelled)
        for before in (unsent_since, math.inf)
        for labelled in (crowded, not crowded)
    )
