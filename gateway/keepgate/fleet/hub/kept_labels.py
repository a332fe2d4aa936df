"""The labels on kept answers that reach the hub, read as a gateway's guard reads them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from keepgate.core.decision import Decision
from keepgate.fleet.hub.cascade_monitor import NO_THRESHOLDS, CascadeView
from keepgate.fleet.hub.devices import DeviceRegistry
from keepgate.fleet.hub.ledger import HubLedger
from keepgate.guard.ledger_arrays import (
    KEPT_LABEL,
    Batch,
    BatchBuilder,
    Cursors,
    RowBuilder,
    as_dtype,
    id_hashes,
    save_is_due,
)
from keepgate.monitor.evidence import Rows
from keepgate.monitor.follower import Cursor, Follower

_CHUNKS_PER_PASS = 16


class KeptLabels(NamedTuple):
    rows: Rows
    devices: Sequence[str]
    """The device of each row."""


class KeptLabelReader:
    def __init__(self, ledger: HubLedger, registry: DeviceRegistry, view: CascadeView) -> None:
        self._registry, self._cascade = registry, view.name
        self.settings, self._scope = view.settings, view.scope
        self._batches = BatchBuilder(ledger, view.settings, view.scope)
        self._rows = RowBuilder(view.settings, NO_THRESHOLDS)
        self._unsaved, self._saved_at = 0, 0.0

    def batches(self, follower: Follower, at: Cursors, now: float) -> Iterator[Batch]:
        refreshed = False
        for _ in range(_CHUNKS_PER_PASS):
            chunk = follower.after(self._scope, Cursor(at.decisions, at.revisions))
            batch = self._batches.build(chunk, at, now)
            if not refreshed and not all(map(self._is_known, batch.labelled.values())):
                # The report that brought them may have come since the registry was read.
                self._registry.refresh()
                refreshed = True
            if batch.cursors != at:
                at, self._unsaved = batch.cursors, self._unsaved + len(batch.labelled) + 1
                yield batch
            if chunk.last:
                return

    def _is_known(self, decision: Decision) -> bool:
        device = self._registry.devices.get(decision.origin)
        own = device.cascade(self._cascade) if device else None
        return own is not None and own.config_version == decision.config_version

    def split(
        self, batch: Batch, counts: Callable[[Decision], bool]
    ) -> tuple[KeptLabels, KeptLabels]:
        """The kept labels that `counts` accepts: the new ones, and the corrections."""
        kept = [d for d in batch.labelled.values() if d.outcome == "kept" and counts(d)]
        return (
            self._labels([each for each in kept if each.id not in batch.corrected]),
            self._labels([each for each in kept if each.id in batch.corrected]),
        )

    def _labels(self, decisions: list[Decision]) -> KeptLabels:
        rows = self._rows.labels(decisions)
        origin = dict(zip(id_hashes(decisions).tolist(), decisions, strict=True))
        origins = [origin[each] for each in rows["id"].tolist()]
        return KeptLabels(as_dtype(rows, KEPT_LABEL), [each.origin for each in origins])

    def save_is_due(self, now: float) -> bool:
        return save_is_due(self._unsaved, now - self._saved_at)

    def note_saved(self, now: float) -> None:
        self._unsaved, self._saved_at = 0, now
