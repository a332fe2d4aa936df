"""Records a fleet's alarms, and what changes on its devices, in each cascade's timeline."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from keepgate.cascade.timeline import Event, Timeline
from keepgate.config.changes import describe_changes, redacted
from keepgate.fleet.hub.attention import FleetAlarm
from keepgate.fleet.hub.ledger import HubLedger
from keepgate.fleet.hub.views import CascadeView
from keepgate.fleet.protocol import CascadeProfile


class FleetTimeline:
    """Only the follower's thread calls it."""

    def __init__(self, ledger: HubLedger, view: CascadeView) -> None:
        self._timeline = Timeline(ledger, view.scope)
        self._devices: Mapping[str, CascadeProfile] = view.devices
        self._alarms: dict[tuple[str | None, str | None], FleetAlarm] = {}

    def follow(self, view: CascadeView, alarms: Sequence[FleetAlarm], now: float) -> None:
        firing = {(each.device, each.tag): each for each in alarms if each.cascade == view.name}
        events = list(self._device_events(view.devices, now))
        for key in firing.keys() ^ self._alarms.keys():
            device, tag = key
            where, devices = ("", [device]) if device else (f" for {tag or 'the whole fleet'}", [])
            if alarm := firing.get(key):
                title = f"Error alarm fired{where}"
                events.append(Event(alarm.since or now, "alarm", title, alarm.message, [], devices))
            else:
                events.append(Event(now, "recovery", f"Error alarm ended{where}", "", [], devices))
        self._timeline.add(events)
        self._devices, self._alarms = view.devices, firing

    def _device_events(self, devices: Mapping[str, CascadeProfile], now: float) -> Iterator[Event]:
        alike = defaultdict(list)
        for name, new in devices.items():
            if (old := self._devices.get(name, new)) == new:
                continue
            changes = tuple(describe_changes(_values(old), _values(new)))
            if old.edge_version != new.edge_version:
                alike["release", "The model changed", changes].append(name)
            elif old.config_version != new.config_version:
                alike["config", "The config was edited", changes].append(name)
            elif changes:
                alike["thresholds", "The guard moved the thresholds", changes].append(name)
            if old.alarm != new.alarm:
                kind, verb = ("alarm", "fired") if new.alarm else ("recovery", "ended")
                alike[kind, f"The device's own alarm {verb}", ()].append(name)
        for (kind, title, changed), names in alike.items():
            yield Event(now, kind, title, "", list(changed), names)


def _values(profile: CascadeProfile) -> dict[str, str]:
    thresholds = {"policy.low": profile.low, "policy.high": profile.high}
    shown = {key: "never" if each is None else round(each, 4) for key, each in thresholds.items()}
    return redacted(shown | {"guard.limit": profile.limit})
