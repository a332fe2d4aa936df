"""The fleet's figures at one moment: by device, tag, cascade and model version."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import structs
from prometheus_client.core import GaugeMetricFamily, Metric

from keepgate.autopilot.status import NOT_TRUTH, much_is_unchecked
from keepgate.fleet.hub import attention
from keepgate.fleet.hub.attention import Concern, Contact, FleetAlarm
from keepgate.fleet.hub.devices import Device
from keepgate.fleet.hub.monitor import FIGURE_NAMES, DeviceTotals, figures
from keepgate.fleet.hub.views import CascadeView
from keepgate.monitor.totals import Level

_WORST_FIRST = (
    *("alarm", "own_alarm", "stopped_release", "revoked_unsafe"),
    *("refused", "gap", "silent", "behind", "cloned"),
)
_NEWS = {
    "own_alarm": "errors have risen on {}",
    "refused": "the key of {} is refused",
    "silent": "no word from {}",
    "traffic": "the traffic has changed on {}",
}


class FleetSummary:
    """Covers one cascade, or all of them."""

    def __init__(
        self,
        devices: Mapping[str, Device],
        views: Sequence[CascadeView],
        alarms: Sequence[FleetAlarm],
        cascade: str | None,
        now: float,
        window: float,
        contact: Contact,
        release_concerns: Callable[[Device, str | None], Sequence[Concern]],
    ) -> None:
        self._views = [view for view in views if cascade in (None, view.name)]
        self.alarms = [each for each in alarms if cascade in (None, each.cascade)]
        self._cascade, self._now = cascade, now
        by_tool = self._views and all(v.settings.correctness == "tool" for v in self._views)
        self._level: Level = "tool" if by_tool else "call"
        self._by_view = {view.name: view.monitor.device_totals() for view in self._views}
        self._known = all(totals is not None for totals in self._by_view.values())
        self._by_device: dict[str, list[DeviceTotals]] = defaultdict(list)
        for entry in (entry for totals in self._by_view.values() for entry in totals or ()):
            self._by_device[entry.device].append(entry)
        self.devices = {
            name: device
            for name, device in devices.items()
            if cascade is None
            or name in self._by_device
            or device.last_seen is None
            or device.cascade(cascade)
        }
        self.concerns = {
            name: [
                *attention.concerns(device, self.alarms, cascade, now, window, contact),
                *release_concerns(device, cascade),
            ]
            for name, device in self.devices.items()
        }

    def _figures(self, totals: Sequence[DeviceTotals]) -> dict[str, Any]:
        return figures(totals if self._known else None, self._level)

    def by_urgency(self) -> list[str]:
        """The devices' names, those that need attention first."""

        def need(name: str) -> tuple[int, bool]:
            codes = [each.code for each in self.concerns[name]]
            ranks = (n for n, code in enumerate(_WORST_FIRST) if code in codes)
            return next(ranks, len(_WORST_FIRST) + (not codes)), self.devices[name].revoked

        return sorted(self.devices, key=need)

    def news(self) -> list[str]:
        """What is amiss on the devices now, each as a clause."""
        found = {
            text: [name for name, own in self.concerns.items() if any(c.code == code for c in own)]
            for code, text in _NEWS.items()
        }
        return [text.format(attention.list_names(names)) for text, names in found.items() if names]

    def focus(self, state: str, source: str) -> str | None:
        """The device that bears most on a verdict: by its errors, or by its lack of labels."""
        error, labels = FIGURE_NAMES[source]
        accounts = self.accounts()

        def weight(name: str) -> tuple[bool, float]:
            own = self._figures(self._by_device.get(name, []))
            kept = own["decisions"]["kept"] or 0
            if state in ("broken", "defended"):
                return False, own[f"{error}_low"] or own[error] or 0
            return name in accounts and much_is_unchecked(accounts[name]), kept / (1 + own[labels])

        return max((n for n, d in self.devices.items() if not d.revoked), key=weight, default=None)

    def _account(self, name: str) -> dict[str, Any] | None:
        """The last reported error account of the device's first cascade under autopilot."""
        accounts = self.devices[name].sync_state.accounts.items()
        own = next((each for cascade, each in accounts if self._cascade in (None, cascade)), None)
        return None if own is None else structs.asdict(own) | {"note": NOT_TRUTH}

    def accounts(self) -> dict[str, dict[str, Any]]:
        """By device. Empty unless every device that has reported is under autopilot."""
        found = {
            name: self._account(name)
            for name, device in self.devices.items()
            if device.last_seen is not None and not device.revoked
        }
        return {name: own for name, own in found.items() if own} if all(found.values()) else {}

    def device(self, name: str) -> dict[str, Any]:
        device, found = self.devices[name], self.concerns[name]
        running = [each for each in device.profile.cascades if self._cascade in (None, each.name)]
        return {
            "device": name,
            "tags": device.tags,
            "last_seen": device.last_seen,
            "config_version": running[0].config_version if running else None,
            "edge_version": running[0].edge_version if running else None,
            "bundle": running[0].bundles.in_force if running and running[0].bundles else None,
            "cascades": [each.name for each in running],
            "autopilot": self._account(name),
            **self._figures(self._by_device.get(name, [])),
            "alarm": any(each.code in ("alarm", "own_alarm") for each in found),
            "silent": attention.is_silent(device, self._now),
            "revoked": device.revoked,
            "backlog": device.sync_state.backlog,
            "missed": device.sync_state.missed,
            "clock_skew": -device.sync_state.skew + 0.0,
            "attention": [each._asdict() for each in found],
        }

    def tags(self, limit: int | None = None) -> list[dict[str, Any]]:
        """Those with an alarm first, then the largest."""
        members = defaultdict(list)
        for name, device in self.devices.items():
            for tag in device.tags.items():
                members["=".join(tag)].append(name)
        alarmed = {each.tag for each in self.alarms}
        order = sorted(members, key=lambda tag: (tag not in alarmed, -len(members[tag]), tag))
        return [
            {
                "tag": tag,
                "devices": len(names),
                "attention": sum(bool(self.concerns[name]) for name in names),
                **self._figures([c for name in names for c in self._by_device.get(name, ())]),
                "alarm": tag in alarmed,
            }
            for tag in order[:limit]
            for names in [members[tag]]
        ]

    def versions(self, limit: int | None = None) -> list[dict[str, Any]]:
        """Each version's `devices` counts those that run it now."""
        totals: dict[tuple[str, str], list[DeviceTotals]] = defaultdict(list)
        for name, own in self._by_view.items():
            for entry in own or ():
                totals[name, entry.edge_version].append(entry)
        running = Counter((v.name, each.edge_version) for v in self._views for each in v.profiles)
        order = sorted({*totals, *running}, key=lambda key: (-running[key], key))
        return [
            {
                "cascade": key[0],
                "edge_version": key[1],
                "devices": running[key],
                **self._figures(totals[key]),
            }
            for key in order[:limit]
        ]

    def counts(self) -> dict[str, int]:
        counts = dict.fromkeys(("ok", "attention", "silent", "revoked"), 0)
        for name, device in self.devices.items():
            if device.revoked or attention.is_silent(device, self._now):
                counts["revoked" if device.revoked else "silent"] += 1
            else:
                counts["attention" if self.concerns[name] else "ok"] += 1
        return counts

    def collect(self) -> Iterator[Metric]:
        states = GaugeMetricFamily("keepgate_fleet_devices", "Devices, by state.", labels=["state"])
        for state, count in self.counts().items():
            states.add_metric([state], count)
        yield states
        synced = [device.sync_state for device in self.devices.values()]
        for name, text, value in (
            ("missed", "Decisions that will never arrive.", sum(s.missed for s in synced)),
            (
                "backlog",
                "Decisions yet to be sent, as last told.",
                sum(s.backlog for s in synced),
            ),
        ):
            yield GaugeMetricFamily(f"keepgate_fleet_{name}_decisions", text, value=value)
