"""A view: a gateway's monitor and guard, run on one cascade of the fleet or of one device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from keepgate.core import clock
from keepgate.core.class_names import class_name
from keepgate.core.policy import NEVER, Policy
from keepgate.fleet.hub.config import HubConfig
from keepgate.fleet.hub.feedback import stored_names
from keepgate.fleet.hub.ledger import EVERY_VERSION, FleetScope, HubLedger
from keepgate.fleet.hub.monitor import FleetMonitor
from keepgate.fleet.protocol import CascadeProfile
from keepgate.guard.evidence import LiveEvidence, Serving
from keepgate.guard.guard import Guard
from keepgate.guard.settings import GuardSettings
from keepgate.guard.status import QUIET_MESSAGE, AlarmStatus, no_labels_message
from keepgate.guard.verdict import with_verdict
from keepgate.monitor.evidence import Goals, fallback_limit
from keepgate.monitor.follower import Consumer
from keepgate.monitor.settings import MonitorSettings

NO_THRESHOLDS = Policy(low=0.0, high=0.0)
"""A placeholder: a hub reads each decision's outcome, and has no thresholds of its own."""
_MAX_MISS_GOALS = 32
"""A `DRAW` row has one bit for each miss goal."""
_FORMS = {"tools": "classification"}
"""Either of these tasks may answer with tool calls."""


@dataclass(frozen=True, slots=True)
class CascadeView:
    name: str
    scope: FleetScope
    settings: GuardSettings
    devices: Mapping[str, CascadeProfile]
    """The devices that run the cascade, by name."""
    monitor: FleetMonitor
    evidence: LiveEvidence
    guard: Guard
    """It has only the calibration and traffic alarms. The kept-error alarm is the fleet guard's."""

    @property
    def profiles(self) -> Sequence[CascadeProfile]:
        return list(self.devices.values())

    @property
    def consumers(self) -> list[Consumer]:
        return [self.monitor, self.evidence, self.guard]

    def different_jobs(self) -> tuple[str, str] | None:
        """Two devices whose answers have different forms, or no class in common."""
        jobs = {
            (_FORMS.get(each.task, each.task), frozenset(map(class_name, each.classes or ()))): name
            for name, each in reversed(list(self.devices.items()))
        }
        for (form, classes), (other_form, others) in combinations(jobs, 2):
            if form != other_form or (classes and others and classes.isdisjoint(others)):
                return jobs[other_form, others], jobs[form, classes]
        return None

    def _evidence(self) -> dict[str, Any]:
        """Of each device's draws, those that bear on what it serves now."""
        serving = {
            f"{name} {each.edge_version}": Serving(
                NEVER if each.low is None else each.low,
                NEVER if each.high is None else each.high,
                each.evidence_since,
                each.config_version,
            )
            for name, each in self.devices.items()
        }
        goals = self.evidence.goals
        # A certificate says nothing about goals that are stricter than its own.
        certified = bool(self.devices) and all(
            each.certified
            and (each.source, each.correctness) == (goals.source, goals.correctness)
            and (each.limit or 1) <= (goals.limit or 0)
            and all(each.max_miss.get(name, 1) <= goal for name, goal in goals.max_miss.items())
            for each in self.profiles
        )
        return self.evidence.summary(serving) | {"certified": certified}

    def _guard_status(self, kept_error: AlarmStatus) -> dict[str, Any]:
        status = self.guard.status()
        alarms = status["alarms"] = dict(status["alarms"])
        if self.scope.device is None:
            # Devices differ and report in turns, which would look like a change of traffic.
            off = {"state": "off", "since": None, "detail": None, "evidence": 0.0}
            alarms["traffic"] = alarms["traffic"] | off
        if self.settings.limit is not None:
            alarms["kept_error"] = kept_error._asdict()
            quiet = QUIET_MESSAGE if status["labels"] else no_labels_message()
            status["alarm"] = kept_error.state == "firing"
            status["message"], status["limit"] = kept_error.detail or quiet, self.settings.limit
            if status["alarm"]:
                status["inconclusive"] = not self.evidence.confirms_alarm(kept_error.since or 0.0)
        return status

    def stats(self, kept_error: AlarmStatus) -> dict[str, Any]:
        """A gateway's /v1/stats. What the devices do not agree on is null."""

        def shared(field: str) -> Any:
            values = {getattr(each, field) for each in self.profiles}
            return values.pop() if len(values) == 1 else None

        missing = shared("missing") or "unknown"
        guard = self._guard_status(kept_error)
        stats = with_verdict(self.monitor.stats(), guard, self._evidence(), missing)
        if (pair := self.different_jobs()) and stats["verdict"]["state"] != "broken":
            # One job's right answers would hide the other's wrong ones.
            stats["verdict"] |= {
                "state": "unknown",
                "headline": "Cannot tell: these devices do different jobs",
                "detail": f"{pair[0]} and {pair[1]} give different kinds of answer under the name "
                f"{self.name}. Give each job its own edge.name.",
                "next_step": f"Set `edge.name` on {pair[1]} to a name for its own job.",
            }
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
    name: str,
    devices: Mapping[str, CascadeProfile],
    previous: CascadeView | None,
    device: str | None = None,
) -> CascadeView:
    """Reuses the previous view's monitor and guard where their settings are unchanged. Blocks."""
    own, *inherited = stored_names(name)
    scope = FleetScope(EVERY_VERSION, own, next(iter(inherited), None), device)
    profiles = list(devices.values())
    settings = _budget(config.guard, profiles)
    level = settings.correctness
    if previous and previous.settings.correctness == level:
        monitor = previous.monitor
    else:
        monitor = FleetMonitor(ledger, config.monitor, scope, level)
    if previous and previous.settings == settings:
        guard = previous.guard
    else:
        # With a limit, each view would spend a false-alarm budget of its own.
        unlimited = settings.model_copy(update={"limit": None, "fallback_limit": None})
        guard = Guard(ledger, unlimited, NO_THRESHOLDS, scope)
    goals = replace(
        fleet_goals(settings, config.monitor, profiles, profiles),
        missing_at_random={each.missing for each in profiles} == {"random"},
    )
    evidence = previous.evidence if previous else None
    if evidence is None or evidence.goals != goals:
        window, now = config.monitor.window, clock.now()
        evidence = LiveEvidence(ledger, scope, goals, NO_THRESHOLDS, window, now, previous=evidence)
    return CascadeView(name, scope, settings, devices, monitor, evidence, guard)


def fleet_goals(
    guard: GuardSettings,
    monitor: MonitorSettings,
    profiles: Sequence[CascadeProfile],
    judged: Sequence[CascadeProfile],
) -> Goals:
    """The hub's own goals, and otherwise the strictest of its devices'.

    There is a fallback limit only if one of the `judged` devices serves more in an outage.
    """
    max_miss = dict(monitor.max_miss)
    for goal, name in sorted((g, name) for each in profiles for name, g in each.max_miss.items()):
        max_miss.setdefault(name, goal)
    stated = min((each.fallback_limit for each in profiles if each.fallback_limit), default=None)
    falls_back = any(each.low != each.high for each in judged)
    return Goals(
        guard.limit,
        fallback_limit(guard.limit, guard.fallback_limit or stated) if falls_back else None,
        dict(list(max_miss.items())[:_MAX_MISS_GOALS]),
        guard.source,
        guard.correctness,
        label_delay=guard.label_delay,
    )


def _budget(own: GuardSettings, profiles: Sequence[CascadeProfile]) -> GuardSettings:
    """A hub that sets no limit holds a cascade to the strictest of its devices' own."""
    budgets = [each for each in profiles if each.limit is not None]
    if own.limit is not None or not budgets:
        return own
    strictest = min(budgets, key=lambda each: (each.limit, each.source != "truth"))
    keys = {"limit", "source", "correctness"} - (own.model_fields_set - {"limit"})
    return own.model_copy(update={key: getattr(strictest, key) for key in keys})
