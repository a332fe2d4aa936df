"""A random pick of the decisions that await a label.

Showing the newest instead would tie whether a label arrives to the time of day.
"""

import random

from keepgate.ledger.database import Database
from keepgate.ledger.rows import marks
from keepgate.ledger.schema import AWAITING

_LISTED_WHOLE = 10_000
_STRETCHES_PER_PICK = 4


def pick_awaiting(
    database: Database, versions: list[str], first: int, last: int, count: int
) -> list[int]:
    """Sequence numbers from `first` to `last`, each about as likely as any other."""
    query = f"""SELECT {database.dialect.concatenate}(CAST(sequence AS TEXT), ',') FROM (
        SELECT sequence FROM keepgate_decisions
        WHERE edge_version IN ({marks(len(versions))}) AND review_state = {AWAITING}
        AND sequence >= ? AND sequence <= ? LIMIT {_LISTED_WHOLE}) AS awaiting"""

    def listed(start: int, end: int) -> set[int]:
        [(numbers,)] = database.read(query, [*versions, max(start, first), end])
        return set(map(int, numbers.split(","))) if numbers else set()

    pool = listed(first, last)
    if len(pool) == _LISTED_WHOLE:
        # Too many to list: pool random stretches, each long enough to hold one on average.
        length = (last - first) // _LISTED_WHOLE + 1
        starts = [
            random.randint(first - length + 1, last)
            for _ in range(_STRETCHES_PER_PICK * max(count, 20))
        ]
        pool = set().union(*(listed(start, start + length - 1) for start in starts)) or pool
    return random.sample(sorted(pool), min(count, len(pool)))
