"""Runs the hub's rollouts, and tells each device which bundle it should have."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric

from keepgate.fleet.hub.attention import Concern, FleetAlarm
from keepgate.fleet.hub.devices import Device, DeviceRegistry
from keepgate.fleet.hub.ledger import HubLedger
from keepgate.fleet.hub.monitor import figures
from keepgate.fleet.hub.rollouts import instructions
from keepgate.fleet.hub.rollouts.rules import Rollout, RolloutSignals, alarm_on
from keepgate.fleet.hub.rollouts.store import RolloutLog, RolloutStore, describe, eligible_devices
from keepgate.fleet.hub.rollouts.trial_reader import TrialReader
from keepgate.fleet.hub.views import CascadeView, fleet_goals
from keepgate.fleet.protocol import BundleInstruction
from keepgate.monitor.evidence import Goals
from keepgate.monitor.follower import Consumer, Follower
from keepgate.monitor.settings import MonitorSettings
from keepgate.releases.trial import Trial

log = logging.getLogger(__name__)

_MAX_SHOWN = 10
_JUDGE_SECONDS = 60.0
"""With nothing new, time alone can end a stage or a label delay."""


@dataclass(frozen=True, slots=True)
class _RolloutConsumer:
    rollouts: "RolloutController"
    view: CascadeView
    alarms: Callable[[], Sequence[FleetAlarm]]

    def catch_up(self, follower: Follower, now: float) -> None:
        alarms = [each for each in self.alarms() if each.cascade == self.view.name]
        self.rollouts.step(self.view, alarms, follower, now)


def _is_localised(view: CascadeView, alarms: Sequence[FleetAlarm]) -> bool:
    """Whether the fleet is within its budget without the devices that have their own alarm."""
    if not (alarmed := {each.device for each in alarms if each.device}):
        return False
    settings, totals = view.settings, view.monitor.device_totals() or ()
    rest = figures([each for each in totals if each.device not in alarmed], settings.correctness)
    error = rest["kept_error" if settings.source == "truth" else "kept_disagreement"]
    return error is not None and bool(error <= settings.limit)


class RolloutController:
    """Its methods are called from worker threads."""

    def __init__(
        self, ledger: HubLedger, registry: DeviceRegistry, monitor: MonitorSettings
    ) -> None:
        self.store = RolloutStore(ledger)
        self._ledger, self._registry, self._monitor = ledger, registry, monitor
        self._readers: dict[str, TrialReader] = {}
        self._judged: dict[str, object] = {}
        self._publish(RolloutLog())

    def _publish(self, rollout_log: RolloutLog) -> None:
        running = (each for each in rollout_log.rollouts if each.state == "running")
        self._offered = {each.cascade: {*each.earlier, *each.added} for each in running}
        self.rollout_log = rollout_log

    def refresh(self) -> None:
        """A command or another replica may have changed the log."""
        self._publish(self.store.read())

    def consumer(self, view: CascadeView, alarms: Callable[[], Sequence[FleetAlarm]]) -> Consumer:
        return _RolloutConsumer(self, view, alarms)

    def step(
        self, view: CascadeView, alarms: Sequence[FleetAlarm], follower: Follower, now: float
    ) -> None:
        """Only the follower's thread calls it."""
        if rollout := self.rollout_log.latest(view.name, "running"):
            if view.settings.limit:
                self._judge(rollout, view, alarms, follower, now)
        elif alarms and (current := self.rollout_log.current(view.name)):
            self._withdraw_on_alarm(current, view, alarms, now)

    def _judge(
        self,
        rollout: Rollout,
        view: CascadeView,
        alarms: Sequence[FleetAlarm],
        follower: Follower,
        now: float,
    ) -> None:
        if (reader := self._readers.get(view.name)) is None:
            reader = self._readers[view.name] = TrialReader(self._ledger, self._registry, view)
        goals = self._goals(rollout, view)
        firing = bool(alarms) or any(each.alarm for each in view.profiles)
        found = reader.open(rollout, view, goals, firing)
        changed = reader.read(found, rollout, goals, follower)
        reader.save(found, now)
        # Reading may have brought the first report from a device with the bundle.
        goals = replace(goals, fallback_limit=self._goals(rollout, view).fallback_limit)
        eligible = eligible_devices(rollout, self._registry.devices, now)
        alarm = alarm_on(eligible, alarms, rollout.started, _is_localised(view, alarms))
        late = now - rollout.since > rollout.patience
        inputs = rollout, eligible, goals, alarm, late, now // _JUDGE_SECONDS
        if changed or self._judged.get(view.name) != inputs:
            self._judged.pop(view.name, None)
            after, trial = deepcopy(rollout), Trial(goals, now, 1.0)
            observed = RolloutSignals(found.kept_shares(), found.after_alarm, alarm)
            after.step(eligible, found.draws, trial, observed)
            if after != rollout:
                self.replace(rollout, after)
            self._judged[view.name] = inputs

    def _goals(self, rollout: Rollout, view: CascadeView) -> Goals:
        devices = self._registry.devices.values()
        profiles = [own for d in devices if not d.revoked and (own := d.cascade(view.name))]
        on_bundle = [each for each in profiles if each.runs(rollout.bundle)]
        return fleet_goals(view.settings, self._monitor, profiles, on_bundle)

    def _withdraw_on_alarm(
        self, current: Rollout, view: CascadeView, alarms: Sequence[FleetAlarm], now: float
    ) -> None:
        last = self.rollout_log.latest(current.cascade, "complete", "stopped")
        assert last is not None
        # Labels on a later bundle go on arriving for a while, and say nothing about this one.
        since = last.since + (0.0 if last is current else self._monitor.window)
        eligible = eligible_devices(current, self._registry.devices, now)
        if alarm := alarm_on(eligible, alarms, since, _is_localised(view, alarms)):
            after = deepcopy(current)
            after.end("stopped", f"It was complete, and is rolled back. {alarm}", now)
            self.replace(current, after)

    def replace(self, before: Rollout, after: Rollout) -> None:
        """Store `after`, unless a command or another replica has changed the rollout meanwhile."""

        def edit(rollout_log: RolloutLog) -> None:
            rollout_log.rollouts = [
                after if each == before else each for each in rollout_log.rollouts
            ]

        self._publish(self.store.change(edit))
        if after.state != "running":
            level = logging.WARNING if after.state == "stopped" else logging.INFO
            log.log(level, "the rollout of %s is %s. %s", after.bundle, after.state, after.reason)

    def on_trial(self, cascade: str) -> Collection[str]:
        """The devices that the running rollout's present stage has added."""
        rollout = self.rollout_log.latest(cascade, "running")
        return rollout.added if rollout else ()

    def instructions_for(self, device: Device) -> dict[str, BundleInstruction]:
        """Call it before the device's sync state is stored."""
        rollout_log, offered = self.rollout_log, self._offered
        return {
            own.name: found
            for own in device.profile.cascades
            if (found := instructions.instruct(device, own, rollout_log, offered.get(own.name, ())))
        }

    def concerns(self, device: Device, cascade: str | None) -> list[Concern]:
        own = (each for each in device.profile.cascades if cascade in (None, each.name))
        return [c for each in own for c in instructions.concerns(device, each, self.rollout_log)]

    def describe(self) -> list[dict[str, Any]]:
        return describe(self.rollout_log, self._registry.devices, _MAX_SHOWN)

    def collect(self) -> Iterable[Metric]:
        text = "1 for the state of each cascade's latest rollout, 0 for the others."
        states = GaugeMetricFamily("keepgate_rollout_state", text, labels=["cascade", "state"])
        text = "When that rollout entered its state, or its present stage."
        since = GaugeMetricFamily(
            "keepgate_rollout_since_timestamp_seconds", text, labels=["cascade"]
        )
        for cascade, rollout in {each.cascade: each for each in self.rollout_log.rollouts}.items():
            since.add_metric([cascade], rollout.since)
            for state in ("running", "complete", "stopped"):
                states.add_metric([cascade, state], state == rollout.state)
        return states, since
