"""Follows the hub's ledger, and feeds the views, the rollouts and the fleet guard."""

import asyncio
import threading
from collections import OrderedDict, defaultdict
from functools import partial

from keepgate.cascade.background import POLL_SECONDS, PeriodicTask
from keepgate.config.load import MAX_CASCADES
from keepgate.core import clock
from keepgate.fleet.hub.config import HubConfig
from keepgate.fleet.hub.devices import DEFAULT_CASCADE, Device, DeviceRegistry
from keepgate.fleet.hub.guard import FleetGuard
from keepgate.fleet.hub.ledger import HubLedger
from keepgate.fleet.hub.rollouts.controller import RolloutController
from keepgate.fleet.hub.timeline import FleetTimeline
from keepgate.fleet.hub.views import CascadeView, open_view
from keepgate.fleet.protocol import CascadeProfile
from keepgate.monitor.follower import Lag, follow

_PACE_SECONDS = 4 * POLL_SECONDS
_PATIENCE_SECONDS = 3.0
_MAX_DEVICE_VIEWS = 32


class HubFollower:
    def __init__(
        self,
        ledger: HubLedger,
        config: HubConfig,
        registry: DeviceRegistry,
        rollouts: RolloutController,
        guard: FleetGuard,
    ) -> None:
        self.views: dict[str, CascadeView] = {}
        """By cascade. Until a device reports, one with the default name stands in."""
        self._ledger, self._registry = ledger, registry
        self._rollouts, self._guard = rollouts, guard
        self._open_view = partial(open_view, ledger, config)
        self._periodic, self._lag = PeriodicTask(), Lag()
        self._lock = asyncio.Lock()
        self._next_pass: asyncio.Task[None] | None = None
        self._passes: set[asyncio.Task[None]] = set()
        self._device_views: OrderedDict[tuple[str, str], CascadeView] = OrderedDict()
        self._device_lock = threading.Lock()
        self._timelines: dict[str, FleetTimeline] = {}

    def next_pass(self) -> asyncio.Future[None]:
        # Readers share a pass only if it has not begun, so each sees its own writes.
        if self._next_pass is None:
            self._next_pass = asyncio.create_task(self._pass())
            self._passes.add(self._next_pass)
            self._next_pass.add_done_callback(self._passes.discard)
        return asyncio.shield(self._next_pass)

    async def _pass(self) -> None:
        async with self._lock:
            self._next_pass = None
            with self._lag.timing_a_pass():
                await asyncio.to_thread(self._follow)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_PACE_SECONDS)
            await self.next_pass()

    async def catch_up(self) -> None:
        """Take in what is already committed, unless the ledger is slow to give it."""
        await asyncio.wait([self.next_pass()], timeout=_PATIENCE_SECONDS)

    async def aclose(self) -> None:
        await asyncio.gather(*self._passes)
        for view in self.views.values():
            for save in (view.monitor.save, view.evidence.save):
                await asyncio.to_thread(self._periodic.attempt, "saving the figures", save)

    def _follow(self) -> None:
        self._periodic.attempt("reading the devices", self._registry.refresh)
        self._periodic.attempt("reading the rollouts", self._rollouts.refresh)
        profiles: dict[str, dict[str, CascadeProfile]] = defaultdict(dict)
        for device in self._registry.devices.values():
            for each in device.profile.cascades:
                profiles[each.name] |= {} if device.revoked else {device.name: each}
        # The most widely run, so that one device cannot crowd the others out.
        names = sorted(profiles, key=lambda name: (-len(profiles[name]), name))[:MAX_CASCADES]
        self.views = {
            name: self._open_view(name, profiles[name], self.views.get(name))
            for name in names or [DEFAULT_CASCADE]
        }
        self._guard.set_views(self.views.values())
        self._timelines = {k: v for k, v in self._timelines.items() if k in self.views}
        for view in self.views.values():
            self._periodic.attempt(f"following {view.name}", self._follow_view, view)

    def _follow_view(self, view: CascadeView) -> None:
        view.monitor.lag = self._lag
        consumers = view.consumers
        if fleet_guard := self._guard.cascades.get(view.name):
            consumers.append(fleet_guard)
        consumers.append(self._rollouts.consumer(view, self._guard.alarms))
        follow(self._ledger, consumers, clock.now())
        if view.name not in self._timelines:
            self._timelines[view.name] = FleetTimeline(self._ledger, view)
        self._timelines[view.name].follow(view, self._guard.alarms(), clock.now())

    def of_device(self, device: Device, cascade: str) -> CascadeView:
        """A device's view, which is brought up to date only on request. Blocks."""
        key, profile = (device.name, cascade), device.cascade(cascade)
        with self._device_lock:
            previous = self._device_views.pop(key, None)
            profiles = {device.name: profile} if profile else {}
            view = self._open_view(cascade, profiles, previous, device.name)
            self._device_views[key] = view
            if len(self._device_views) > _MAX_DEVICE_VIEWS:
                self._device_views.popitem(last=False)
            self._periodic.attempt(
                "following a device", follow, self._ledger, view.consumers, clock.now()
            )
            return view
