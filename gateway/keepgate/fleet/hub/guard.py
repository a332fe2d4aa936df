"""Runs the fleet guard on the hub's ledger, and tells each device how many labels to ask for."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from prometheus_client.core import GaugeMetricFamily, Metric

from keepgate.core.decision import Decision
from keepgate.fleet.hub.attention import FleetAlarm, is_about
from keepgate.fleet.hub.devices import DeviceRegistry
from keepgate.fleet.hub.ledger import HubLedger
from keepgate.fleet.hub.rollouts.controller import RolloutController
from keepgate.fleet.hub.views import NO_THRESHOLDS, CascadeView
from keepgate.guard.fleet import DeviceInfo, FleetRules, FleetState, RaisedAlarm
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
from keepgate.guard.status import AlarmStatus
from keepgate.ledger.state_store import StateCell
from keepgate.monitor.evidence import Rows
from keepgate.monitor.follower import Cursor, Follower
from keepgate_calibrators.fleet_budgets import YEARS_BETWEEN_FALSE_ALARMS

log = logging.getLogger(__name__)

_BACKLOG = 20_000
"""How far back a guard with no stored state starts."""
_CHUNKS_PER_PASS = 16
_MAX_SHOWN = 10


class KeptLabels(NamedTuple):
    rows: Rows
    devices: Sequence[str]
    """The device of each row."""


class KeptLabelReader:
    """Reads the labels on kept answers from the hub's ledger, as a gateway's guard does."""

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
            known = (self._registry.knows(d, self._cascade) for d in batch.labelled.values())
            if not refreshed and not all(known):
                # The report that brought them may have come since the registry was read.
                self._registry.refresh()
                refreshed = True
            if batch.cursors != at:
                at, self._unsaved = batch.cursors, self._unsaved + len(batch.labelled) + 1
                yield batch
            if chunk.last:
                return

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


class _Saved(msgspec.Struct):
    question: str
    """The limit, source and correctness that were tested. A change restarts the guard."""
    cursors: Cursors
    state: FleetState


class _CascadeGuard:
    """The fleet guard of one cascade. Only the follower's thread calls `catch_up`."""

    def __init__(
        self,
        ledger: HubLedger,
        registry: DeviceRegistry,
        rollouts: RolloutController,
        view: CascadeView,
    ) -> None:
        self.reader = KeptLabelReader(ledger, registry, view)
        self.alarms: list[RaisedAlarm] = []
        self.review_factors: dict[str, float] = {}
        self.rules: FleetRules | None = None
        self._ledger, self._registry, self._rollouts = ledger, registry, rollouts
        self._cascade = view.name
        self._cell = StateCell(ledger, view.scope.state_name("fleet-guard"), _Saved)
        self._saved: _Saved | None = None
        self._ledger_name = ""
        self._devices: Mapping[str, DeviceInfo] | None = None

    def catch_up(self, follower: Follower, now: float) -> None:
        settings, ends = self.reader.settings, follower.ends
        assert settings.limit is not None
        if self._saved is None or self.rules is None:
            self._saved, self._ledger_name = self._open(ends), self._ledger.name
            state = self._saved.state
            self.rules = FleetRules(settings.limit, settings.labels_between_false_alarms, state)
            self._devices = None
        saved, rules = self._saved, self.rules
        if self._ledger_name != self._ledger.name:
            # The database was replaced. The guard's state still holds, but its cursors do not.
            self._cell.load_or_discard()
            saved.cursors, self._ledger_name = Cursors(), self._ledger.name
        self._update_devices(rules)
        for batch in self.reader.batches(follower, saved.cursors, now):
            self._update_devices(rules)
            new, changed = self.reader.split(
                batch, lambda each: self._is_current(each.origin, each.edge_version)
            )
            rules.absorb(*new, now)
            rules.correct(*changed, now)
            saved.cursors = batch.cursors
        before, self.alarms = self.alarms, rules.alarms()
        # Audits cost money, so only reviews are moved.
        if settings.source == "truth":
            self.review_factors = rules.review_factors(now, self._rollouts.on_trial(self._cascade))
        known = set(map(_message, before))
        for message in sorted(set(map(_message, self.alarms)) - known):
            log.warning("fleet guard, %s: %s", self._cascade, message)
        if self.alarms != before or self.reader.save_is_due(now):
            # If another replica saved first, the work is done again on its state.
            self._saved = saved if self._cell.save(saved) else None
            self.reader.note_saved(now)

    def _open(self, ends: tuple[int, int]) -> _Saved:
        settings, saved = self.reader.settings, self._cell.load_or_discard()
        question = f"{settings.limit}/{settings.source}/{settings.correctness}"
        if saved is not None and saved.question == question:
            return saved
        return _Saved(question, Cursors.before_end(ends, _BACKLOG), FleetState())

    def _update_devices(self, rules: FleetRules) -> None:
        devices = {
            name: DeviceInfo(
                [f"{key}={value}" for key, value in device.tags.items()],
                own.edge_version,
                own.review_rate,
                own.review_room,
            )
            for name, device in self._registry.devices.items()
            if not device.revoked and (own := device.cascade(self._cascade))
        }
        if devices != self._devices:
            rules.set_devices(devices)
            self._devices = devices

    def _is_current(self, device: str, version: str) -> bool:
        info = (self._devices or {}).get(device)
        return info is not None and info.version == version


def _message(alarm: RaisedAlarm) -> str:
    where = f"on {alarm.device}" if alarm.device else "in the fleet as a whole"
    if alarm.tag:
        where = f"on the devices with {alarm.tag}"
    return f"Kept error is over the budget {where}: {alarm.detail}."


class FleetGuard:
    """Guards every cascade that has a limit. Its methods are called from worker threads."""

    def __init__(
        self, ledger: HubLedger, registry: DeviceRegistry, rollouts: RolloutController
    ) -> None:
        self._ledger, self._registry, self._rollouts = ledger, registry, rollouts
        self.cascades: dict[str, _CascadeGuard] = {}
        """For the follower to feed."""

    def set_views(self, views: Iterable[CascadeView]) -> None:
        cascades = {}
        for view in views:
            if view.settings.limit is not None:
                guard = self.cascades.get(view.name)
                if guard is None or guard.reader.settings != view.settings:
                    guard = _CascadeGuard(self._ledger, self._registry, self._rollouts, view)
                cascades[view.name] = guard
        self.cascades = cascades

    def factors_for(self, device: str) -> dict[str, float]:
        """The device's review factor for each cascade."""
        found = {name: guard.review_factors.get(device) for name, guard in self.cascades.items()}
        return {name: factor for name, factor in found.items() if factor is not None}

    def alarms(self) -> list[FleetAlarm]:
        return [
            FleetAlarm(
                name, _message(each), each.device, each.tag, each.since, each.culprits, each.suspect
            )
            for name, guard in self.cascades.items()
            for each in guard.alarms
        ]

    def status(self, view: CascadeView) -> AlarmStatus:
        """The kept-error alarm of the view's whole cascade, or of its device."""
        device, spacing = view.scope.device, (YEARS_BETWEEN_FALSE_ALARMS, "years")
        found = [each for each in self.alarms() if each.cascade == view.name]
        if device is not None:
            known = self._registry.devices.get(device)
            found = [each for each in found if known and is_about(each, known)]
        if found:
            return AlarmStatus("firing", found[0].since, found[0].message, 1.0, *spacing)
        guard = self.cascades.get(view.name)
        evidence = guard.rules.evidence(device) if guard and guard.rules else 0.0
        return AlarmStatus("quiet", None, None, evidence, *spacing)

    def describe(self) -> list[dict[str, object]]:
        """The devices that get the most labels beyond their own rate."""
        found = [
            (factor, name, device)
            for name, guard in self.cascades.items()
            for device, factor in guard.review_factors.items()
            if factor >= 1.5
        ]
        return [
            {"cascade": name, "device": device, "factor": round(factor, 1)}
            for factor, name, device in sorted(found, reverse=True)[:_MAX_SHOWN]
        ]

    def collect(self) -> Iterable[Metric]:
        text = "Kept-error alarms that are firing: on the whole cascade, on tags, and on devices."
        family = GaugeMetricFamily("keepgate_fleet_alarms", text, labels=["cascade", "scope"])
        for name, guard in self.cascades.items():
            scopes = ["device" if a.device else "tag" if a.tag else "whole" for a in guard.alarms]
            for scope in ("whole", "tag", "device"):
                family.add_metric([name, scope], scopes.count(scope))
        yield family
