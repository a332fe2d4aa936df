"""A running hub, without HTTP: its ledger, its devices, their reports and their figures."""

import asyncio
import os
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from keepgate.autopilot.status import with_accounts
from keepgate.cascade.background import cancel
from keepgate.cascade.ledger_service import find_decision, open_ledger_service
from keepgate.cascade.metrics import by_cascade
from keepgate.config.server import ServerSettings
from keepgate.core import clock
from keepgate.core.errors import (
    KeepgateError,
    RequestError,
    Unauthorized,
    Unavailable,
    UnknownModel,
)
from keepgate.core.messages import DecisionReply, FeedbackReply, FeedbackRequest
from keepgate.fleet.hub import attention
from keepgate.fleet.hub.config import HubConfig
from keepgate.fleet.hub.devices import Device, DeviceRegistry, check_name
from keepgate.fleet.hub.feedback import early_label_cutoff, store_feedback
from keepgate.fleet.hub.follower import HubFollower
from keepgate.fleet.hub.guard import FleetGuard
from keepgate.fleet.hub.intake import Delivery, Intake, ReportQueue
from keepgate.fleet.hub.ledger import HubLedger
from keepgate.fleet.hub.rollouts.controller import RolloutController
from keepgate.fleet.hub.summary import FleetSummary
from keepgate.fleet.hub.views import CascadeView
from keepgate.fleet.protocol import Instructions, SyncReply, SyncRequest
from keepgate.guard import status
from keepgate.guard.next_steps import for_cascade
from keepgate.guard.verdict import state_metric

_WORST_FIRST = ("broken", "unknown", "unsure", "defended", "qualified", "certified", "holding")


class Hub:
    def __init__(self, config: HubConfig) -> None:
        self.config = config
        self.name = os.urandom(6).hex()
        self._refused, self._started = 0, clock.now()
        self._refused_keys: dict[str, float] = {}
        self._resources = AsyncExitStack()

    async def start(self) -> None:
        settings = self.config.ledger
        async with AsyncExitStack() as opened:
            self._ledger_service = await opened.enter_async_context(open_ledger_service(settings))
            self.ledger = HubLedger(self._ledger_service.database)
            with suppress(Unavailable):
                await asyncio.to_thread(self.ledger.prepare)
            self.registry = DeviceRegistry(self.ledger)
            self._intake = Intake(
                self.ledger, self.registry, bool(self.server.keys), self._instruct
            )
            self._reports = ReportQueue(self._intake.take)
            opened.push_async_callback(self._reports.aclose)
            self.rollouts = RolloutController(self.ledger, self.registry, self.config.monitor)
            self._guard = FleetGuard(self.ledger, self.registry, self.rollouts)
            self._follower = HubFollower(
                self.ledger, self.config, self.registry, self.rollouts, self._guard
            )
            opened.push_async_callback(self._follower.aclose)
            await self._follower.next_pass()
            for work in (self._ledger_service.run(lambda: (settings, [""])), self._follower.run()):
                opened.push_async_callback(cancel, asyncio.create_task(work))
            self._resources = opened.pop_all()

    async def aclose(self) -> None:
        await self._resources.aclose()

    @property
    def server(self) -> ServerSettings:
        return self.config.server

    @property
    def views(self) -> dict[str, CascadeView]:
        return self._follower.views

    async def catch_up(self) -> None:
        await self._follower.catch_up()

    async def authenticate(self, name: str, key: bytes) -> Device:
        """Raises unless the caller has this device's key."""
        device = await asyncio.to_thread(self.registry.find, check_name(name))
        device.check_key(key, bool(self.server.keys))
        return device

    async def pre_authenticate(self, name: str, key: bytes) -> None:
        """Like `authenticate`, but from the registry in memory. Intake checks the key again."""
        known = self.registry.devices.get(name) or Device(name)
        try:
            if known.refusal(key, bool(self.server.keys)):
                await self.authenticate(name, key)
        except KeepgateError as error:
            self._refused += 1
            if isinstance(error, Unauthorized):
                self._note_refused_key(name)
            raise

    def _note_refused_key(self, name: str) -> None:
        """Anyone can claim any name, so only the latest unknown name is remembered."""
        known = {k: v for k, v in self._refused_keys.items() if k in self.registry.devices}
        self._refused_keys = known | {name: clock.now()}

    async def sync(self, report: SyncRequest, key: bytes) -> SyncReply:
        await self._reports.deliver(delivery := Delivery(report, key))
        if delivery.error is not None:
            self._refused += 1
            raise delivery.error
        assert delivery.reply is not None
        return delivery.reply

    def _instruct(self, device: Device) -> Instructions:
        bundles = self.rollouts.instructions_for(device)
        return Instructions(bundles or None, self._guard.factors_for(device.name))

    async def feedback(
        self, items: Sequence[FeedbackRequest], device: str | None = None
    ) -> FeedbackReply:
        def choose(model: str | None) -> str:
            # A label may come before any device has reported its cascade.
            return model if model is not None else self.cascade(None, device)

        if any(item.key is not None and item.model is None for item in items):
            await self.catch_up()
        window, name = self.config.monitor.window, device and check_name(device)
        return await asyncio.to_thread(
            store_feedback, self.ledger, items, self.registry.find, choose, name, window
        )

    async def decision(self, decision_id: str) -> DecisionReply:
        return await find_decision(self.ledger, decision_id)

    def cascade(self, model: str | None, device: str | None = None) -> str:
        """The cascade of this name, or the only one that the fleet or the device has."""
        names, known = list(self.views), self.registry.devices.get(device or "")
        if model is None and known and known.profile.cascades:
            names = [each.name for each in known.profile.cascades]
        if model is None and len(names) > 1:
            raise RequestError(
                f"there are several models; set `model` to one of {', '.join(names)}"
            )
        if model is not None and model not in names:
            raise UnknownModel(f"no model is named {model!r:.70}; the fleet has {', '.join(names)}")
        return model or names[0]

    def view(self, model: str | None, device: str | None = None) -> CascadeView:
        """Blocks."""
        if device is None:
            return self.views[self.cascade(model)]
        if (known := self.registry.devices.get(device)) is None:
            raise UnknownModel(f"no device is named {device!r:.70}; /v1/fleet lists them")
        return self._follower.of_device(known, self.cascade(model, device))

    def fleet(self, cascade: str | None = None, device: str | None = None) -> FleetSummary:
        alarms, devices = self._guard.alarms(), self.registry.devices
        if device is not None:
            devices = {device: devices[device]}
            alarms = [each for each in alarms if attention.is_about(each, devices[device])]
        views, window = list(self.views.values()), self.config.monitor.window
        contact = attention.Contact(self._started, self._refused_keys)
        return FleetSummary(
            devices, views, alarms, cascade, clock.now(), window, contact, self.rollouts.concerns
        )

    def stats_of(self, view: CascadeView, fleet: FleetSummary | None = None) -> dict[str, Any]:
        fleet = fleet or self.fleet(view.name, view.scope.device)
        stats = with_accounts(view.stats(self._guard.status(view)), fleet.accounts())
        focus = fleet.focus(stats["verdict"]["state"], view.settings.source)
        stats = attention.add_device_warnings(stats, fleet.concerns, fleet.alarms, focus)
        heard = any(each.last_seen for each in self.registry.devices.values())
        if not (heard or any(stats["decisions"].values())):
            waiting = next((name for name, each in fleet.devices.items() if not each.revoked), None)
            refused = next(reversed(self._refused_keys), None)
            first = attention.first_device_verdict(bool(self.server.keys), waiting, refused)
            if stats["window"]["status"] == "current":
                stats["verdict"] = asdict(first)
        elif len(self.views) > 1:
            stats["verdict"]["next_step"] = for_cascade(stats["verdict"]["next_step"], view.name)
        return stats | {"warnings": [*self._ledger_service.warnings(), *stats["warnings"]]}

    async def stats(self, model: str | None = None, device: str | None = None) -> dict[str, Any]:
        await self.catch_up()
        return await asyncio.to_thread(lambda: self.stats_of(self.view(model, device)))

    def verdicts(self) -> list[dict[str, Any]]:
        """Each cascade's verdict, the worst first."""
        found = [
            {"cascade": name, "devices": len(view.profiles), **self.stats_of(view)["verdict"]}
            for name, view in self.views.items()
        ]
        return sorted(found, key=lambda each: _WORST_FIRST.index(each["state"]))

    def waiting_labels(self) -> int | None:
        with suppress(Unavailable):
            query = "SELECT count(*) FROM keepgate_early_labels WHERE time >= ?"
            return int(self.ledger.read(query, [early_label_cutoff(clock.now())])[0][0])
        return None

    def extras(self) -> dict[str, Any]:
        return {"rollouts": self.rollouts.describe(), "moved_labels": self._guard.describe()}

    def describe_fleet(self, model: str | None) -> dict[str, Any]:
        """/v1/fleet. Blocks."""
        fleet = self.fleet(model and self.cascade(model))
        verdicts = [each for each in self.verdicts() if model in (None, each["cascade"])]
        return {
            "verdict": verdicts[0],
            "counts": fleet.counts(),
            "alarms": [each._asdict() for each in fleet.alarms],
            "cascades": verdicts,
            "devices": list(map(fleet.device, fleet.devices)),
            "tags": fleet.tags(),
            "versions": fleet.versions(),
            "waiting_labels": self.waiting_labels(),
            **self.extras(),
        }

    def collect(self) -> Iterable[Metric]:
        """No series names a device or a tag, so their number does not grow with the fleet."""
        yield from by_cascade((name, self._metrics_of(view)) for name, view in self.views.items())
        yield from self.fleet().collect()
        if (waiting := self.waiting_labels()) is not None:
            text = "Labels whose decisions have not arrived."
            yield GaugeMetricFamily("keepgate_fleet_waiting_labels", text, value=waiting)
        for name, text, value in (
            ("received_decisions", "Decisions in the reports taken.", self._intake.received),
            ("refused_syncs", "Reports that were refused, or not stored.", self._refused),
        ):
            yield CounterMetricFamily(f"keepgate_fleet_{name}", text, value=value)
        yield from self._ledger_service.collect()
        yield from self.rollouts.collect()
        yield from self._guard.collect()

    def _metrics_of(self, view: CascadeView) -> Iterable[Metric]:
        stats = self.stats_of(view)
        yield state_metric(stats["verdict"]["state"])
        # The sums that add up across gateways would count each decision a second time.
        yield from (each for each in view.monitor.collect() if "_window_" not in each.name)
        yield from status.metrics(stats["guard"])
