"""A gateway's monitor and guard, on one cascade of the fleet or of one device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from keepgate.guard.guard import Guard
from keepgate.guard.settings import GuardSettings
from keepgate.guard.verdict import judged_stats
from keepgate.hub.census import FleetMonitor
from keepgate.hub.config import HubConfig
from keepgate.hub.labels import stored_names
from keepgate.hub.ledger import EVERY_VERSION, FleetScope, HubLedger
from keepgate.hub.view_guard import Reading, ViewGuard
from keepgate.monitor.settings import ReviewSettings
from keepgate.sync.messages import CascadeProfile


@dataclass(frozen=True, slots=True)
class View:
    name: str
    scope: FleetScope
    settings: GuardSettings
    review: ReviewSettings
    profiles: Sequence[CascadeProfile]
    """Of the devices that run it."""
    monitor: FleetMonitor
    guard: Guard

    def stats(self) -> dict[str, Any]:
        """What the devices do not agree on is null."""

        def shared(field: str) -> Any:
            values = {getattr(each, field) for each in self.profiles}
            return values.pop() if len(values) == 1 else None

        stats = judged_stats(self.monitor, self.guard, self.review)
        policy = {"low": shared("low"), "high": shared("high")}
        return {
            "model": self.name,
            "device": self.scope.device,
            "config_version": shared("config_version"),
            "policy": policy,
            **stats,
            "window": stats["window"] | {"edge_version": shared("edge_version")},
            "guard": stats["guard"] | {"configured": policy},
        }


def open_view(
    ledger: HubLedger,
    config: HubConfig,
    read: Callable[[str, str | None], Reading],
    name: str,
    profiles: Sequence[CascadeProfile],
    previous: View | None,
    device: str | None = None,
) -> View:
    """Keeps what it can of the previous one. Blocks."""
    own, *inherited = stored_names(name)
    scope = FleetScope(EVERY_VERSION, own, next(iter(inherited), None), device)
    settings = _budget(config.guard, profiles)
    level = settings.correctness
    if previous and previous.settings.correctness == level:
        monitor = previous.monitor
    else:
        monitor = FleetMonitor(ledger, config.monitor, scope, level)
    if previous and previous.settings == settings:
        guard = previous.guard
    else:
        guard = ViewGuard(ledger, settings, scope, lambda: read(name, device))
    at_random = bool(profiles) and all(each.missing == "random" for each in profiles)
    review = ReviewSettings(missing="random" if at_random else "unknown")
    return View(name, scope, settings, review, profiles, monitor, guard)


def _budget(own: GuardSettings, profiles: Sequence[CascadeProfile]) -> GuardSettings:
    """A hub that sets no limit holds a cascade to the strictest of its devices' own."""
    budgets = [each for each in profiles if each.limit is not None]
    if own.limit is not None or not budgets:
        return own
    strictest = min(budgets, key=lambda each: (each.limit, each.source != "truth"))
    keys = {"limit", "source", "correctness"} - (own.model_fields_set - {"limit"})
    return own.model_copy(update={key: getattr(strictest, key) for key in keys})
