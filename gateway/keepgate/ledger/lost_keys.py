"""Remembers keys whose latest decision was not saved, so a label cannot attach to an older one."""

import threading
from collections.abc import Iterable
from itertools import chain, islice

from keepgate.core.decision import Decision
from keepgate.ledger.database import Database, in_parts

MAX_KEYS = 50_000
_KEYS_PER_COMMIT = 1024
# A flat config and a named cascade may each have taken over the other's decisions.
_EARLIER = "(request_key = ? AND time < ? AND (cascade_name IN (?, '') OR ? = ''))"


class LostKeys:
    """Remembers the keys until the ledger works again, then clears them on earlier decisions."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._times: dict[tuple[str, str], float] = {}
        self._overflowed = 0.0
        """The time of the last lost decision whose key found no room."""

    def note(self, decisions: Iterable[Decision]) -> None:
        with self._lock:
            for each in decisions:
                if each.key is None:
                    continue
                name = (each.cascade, each.key)
                if len(self._times) < MAX_KEYS or name in self._times:
                    self._times[name] = max(each.time, self._times.get(name, 0.0))
                else:
                    self._overflowed = max(each.time, self._overflowed)

    def may_be_superseded(self, decision: Decision, cascades: Iterable[str]) -> bool:
        """Whether a later decision of these cascades may have had this one's key."""
        lost = (self._times.get((cascade, decision.key or ""), 0.0) for cascade in cascades)
        return decision.time < max([self._overflowed, *lost])

    def store_some(self, database: Database) -> None:
        """Clear a batch of the keys in the ledger, for other replicas and for after a restart."""
        if not self._times:
            return
        with self._lock:
            some = list(islice(self._times.items(), _KEYS_PER_COMMIT))
        rows = [(key.encode(errors="replace"), time, name, name) for (name, key), time in some]
        with database.transaction() as session:
            for part in in_parts(rows):
                earlier = " OR ".join([_EARLIER] * len(part))
                session.execute(
                    f"UPDATE keepgate_decisions SET request_key = NULL WHERE {earlier}",
                    list(chain(*part)),
                )
        with self._lock:
            for name, time in some:
                if self._times.get(name) == time:
                    del self._times[name]
