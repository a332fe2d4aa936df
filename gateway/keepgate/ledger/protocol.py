"""The seam between the gateway and its database."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from keepgate.core.decision import Decision, Label


@dataclass(frozen=True, slots=True)
class Revision:
    """A label or a cloud answer that reached a decision after it was recorded."""

    sequence: int
    time: float
    before: Decision
    after: Decision
    """`before` and `after` differ only in label, label_time, complaint and the cloud's answer."""
    decision_sequence: int = 0


@dataclass(frozen=True, slots=True)
class QueuedAudit:
    decision_id: str
    request: bytes


@dataclass(frozen=True, slots=True)
class StoredState:
    revision: int
    value: bytes


@dataclass(frozen=True, slots=True)
class Horizon:
    """How far retention has reached. Beyond it nothing is missing; before it only labels remain."""

    decisions: int = 0
    revisions: int = 0
    time: float = 0.0
    """When the newest deleted decision was made."""


HEAD = -(2**62)
"""The part of a checkpoint that describes the others."""


@dataclass(frozen=True, slots=True)
class CheckpointChange:
    time: float
    expected_head: bytes | None
    parts: dict[int, tuple[float, bytes]]
    """For each part to write: when it may be deleted, and its value."""
    whole: bool
    """Delete the parts that are not given."""


class Ledger(Protocol):
    """Every method blocks, is safe from any thread, and raises Unavailable if storage fails.

    Decisions and revisions are two append-only logs. Readers follow them by sequence number, and
    a later commit never has a lower number, so every replica sees the same history.
    """

    @property
    def name(self) -> str:
        """Random and stored, so replicas that share a database show the same name."""
        ...

    def append(self, decisions: Sequence[Decision]) -> None:
        """Commit decisions, and queue each `audit_request`, in one transaction."""
        ...

    def add_labels(
        self, labels: Sequence[Label], check: Callable[[int, Decision, Label], None] | None = None
    ) -> list[Decision]:
        """Commit all labels or none, and return their decisions as they now stand.

        Raises UnknownDecision, naming the index, or Unavailable if the last append failed too.
        `check` sees each label beside its decision, and may raise to refuse the whole list.
        """
        ...

    def get(self, decision_id: str) -> Decision | None: ...

    def scan(self, edge_version: str | None = None, since: float = 0.0) -> Iterator[Decision]:
        """Decisions as they now stand, oldest first, in bounded memory."""
        ...

    def decisions_after(
        self, sequence: int, limit: int, *, current: bool = False
    ) -> list[tuple[int, Decision]]:
        """Decisions as first recorded, or as they now stand; without inputs or logits."""
        ...

    def revisions_after(self, sequence: int, limit: int) -> list[Revision]: ...

    def log_ends(self) -> tuple[int, int]:
        """The newest sequence numbers: of decisions, and of revisions."""
        ...

    def horizon(self) -> Horizon: ...

    def first_sequence(self, edge_version: str, since: float) -> int | None:
        """No decision of this version and period has a lower number. None if there is none."""
        ...

    def awaiting_review(self, edge_version: str, since: float, limit: int) -> list[Decision]:
        """A random pick of the drawn decisions that have no label, with their inputs."""
        ...

    def claim_audits(self, limit: int, lease: float) -> list[QueuedAudit]:
        """The oldest queued audits, hidden from other callers for `lease` seconds."""
        ...

    def finish_audits(self, answers: Sequence[tuple[str, Any, float | None]]) -> None:
        """Dequeue (id, prediction, confidence) and store the answer; a None prediction drops it."""
        ...

    def audit_backlog(self) -> tuple[int, int]:
        """Queued audits, and their bytes."""
        ...

    def load_state(self, name: str) -> StoredState | None: ...

    def save_state(self, name: str, value: bytes, expected_revision: int) -> bool:
        """Store revision + 1 unless someone else already has. A new name has revision 0."""
        ...

    def load_checkpoint(self, name: str, head_only: bool = False) -> dict[int, bytes]:
        """State too large to write whole each time, as numbered parts."""
        ...

    def save_checkpoint(self, name: str, change: CheckpointChange) -> bool:
        """Write all the parts, unless the head is no longer the expected one."""
        ...

    def stored_bytes(self) -> int:
        """The space that live rows take, without states and checkpoints."""
        ...

    def pinned_bytes(self) -> int:
        """At least the part of `stored_bytes` that no deletion could free yet."""
        ...

    def row_counts(self) -> tuple[int, int]:
        """Decisions spared before the horizon, and about how many lie beyond it."""
        ...

    def delete_oldest(self, limit: int, before: float, labelled: bool) -> int:
        """Pass over up to `limit` of the oldest decisions made before a time; return how many.

        Without `labelled`, this advances the horizon and spares labelled rows. With it, it deletes
        the rows that were spared.
        """
        ...

    def scrub(self) -> None:
        """Erase what deleted inputs have left in the database's own log, where that is possible."""
        ...

    def close(self) -> None: ...
