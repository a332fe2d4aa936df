"""The fleet guard's rules: an error alarm for each device, each tag and a cascade's whole fleet,
and where labels should go. No storage, no clock."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from keepgate.guard.alarms import AlarmState, ErrorAlarm, Recount
from keepgate.guard.episodes import error_sums, guessed
from keepgate.guard.ledger_arrays import KEPT_LABEL, LABEL, apply_corrections, as_dtype
from keepgate.guard.weights import append_labels
from keepgate.monitor.evidence import Rows
from keepgate_calibrators.fleet_budgets import (
    ALARM_LEVEL,
    DEVICE_MIXTURE_WEIGHTS,
    FLEET_MIXTURE_WEIGHTS,
    ODDS_RATIOS,
    TAG_MIXTURE_WEIGHTS,
    decayed_count,
    label_rate_factors,
    prior_weight_per_label,
)
from keepgate_calibrators.scores import Floats
from keepgate_calibrators.sequential import error_lambdas

_MAX_LABELS_IN_ALARM = 20_000
_RECOVERY_WINDOWS = np.geomspace(20, _MAX_LABELS_IN_ALARM, 16).astype(int)
"""Numbers of the latest labels. Any of these windows can end an alarm."""
_BASELINE = 1 / 365
"""The statistic at which a group attracts as many labels as are left evenly spread."""
_WHOLE_WEIGHT = 10
"""A small fleet-wide rise needs evenly spread labels, so evidence of one keeps them from moving."""
_TRIAL_SHARE = 0.7
"""The share of the movable labels that goes to the devices that try a bundle."""


class _Tier(NamedTuple):
    """What the groups of all devices, of all tags, or of the whole have in common."""

    alarm: ErrorAlarm
    budget: float
    """Their share of the false-alarm budget."""
    max_labels: int
    """The labels that each holds, for episodes, corrections and messages."""
    weight_memory: int
    """A label's weight is relative to the largest among this many."""


class AlarmGroup(msgspec.Struct):
    """The latest labels of a device, a tag or the whole fleet, and the state of their alarm."""

    alarm: AlarmState = msgspec.field(default_factory=AlarmState)
    held: bytes = b""
    """`KEPT_LABEL` rows."""
    ceiling: float = 0.0
    """During an alarm: the error that labels must rule out to end it."""
    traced: bool = False
    """One of its devices has an alarm, so a run of other devices' labels cannot end its own."""
    culprits: list[str] = []
    """The devices that have had an alarm of their own during this one."""

    def absorb(self, new: Rows, tier: _Tier, weight: float, now: float) -> bool:
        """True if these labels raised the alarm."""
        rows = append_labels(np.frombuffer(self.held, KEPT_LABEL), new, tier.weight_memory)
        return self._update(rows, len(new), tier, weight, now)

    def correct(self, corrections: Rows, tier: _Tier, weight: float, now: float) -> None:
        """A factor cannot be undone, so the alarm counts all held labels again."""
        rows = np.frombuffer(self.held, KEPT_LABEL).copy()
        if apply_corrections(rows, corrections):
            if error_sums(rows).error <= tier.alarm.limit:
                self.alarm = AlarmState()
            self.alarm.restart()
            self._update(rows, len(rows), tier, weight, now)

    def _update(self, rows: Rows, new: int, tier: _Tier, weight: float, now: float) -> bool:
        limit = tier.alarm.limit
        raised = self.alarm.since is None and tier.alarm.update(self.alarm, rows, new, weight)
        raised = raised and self._more_than_bursts(rows, new, tier.alarm, weight)
        if raised:
            cause = tier.alarm.cause(rows, len(rows) - new)
            halfway = (limit + error_sums(cause.labels).error) / 2
            self.ceiling = float(np.clip(halfway, 1.1 * limit, 1.5 * limit))
            self.alarm, rows = AlarmState(now, cause.detail), rows[cause.start :]
        if self.alarm.since is not None and self._recovered(rows, limit):
            self.alarm, rows = AlarmState(), rows[-tier.weight_memory :]
        max_labels = tier.max_labels if self.alarm.since is None else _MAX_LABELS_IN_ALARM
        self.held = rows[-max_labels:].tobytes()
        return raised

    def _more_than_bursts(self, rows: Rows, new: int, alarm: ErrorAlarm, weight: float) -> bool:
        """A group holds few labels, so they are counted again only if errors come in runs."""
        labels = as_dtype(rows, LABEL)
        labels["time"] = np.arange(len(labels))
        if (guessed(labels) == labels["episode"]).all():
            return True
        recount = Recount(labels, np.zeros(len(labels)))
        return alarm.confirm(self.alarm, recount, labels[-new:], weight) is not None

    def _recovered(self, rows: Rows, limit: float) -> bool:
        sizes = [len(rows)] if self.traced else np.unique(np.minimum(_RECOVERY_WINDOWS, len(rows)))
        latest = (error_sums(rows[-size:]) for size in sizes)
        return any(each.error <= limit and each.interval[1] <= self.ceiling for each in latest)


class DeviceAlarmGroup(AlarmGroup):
    version: str = ""
    traffic: float = 0.0
    """About the last week's kept decisions, estimated from the device's labels."""
    counted_at: float = 0.0


class FleetState(msgspec.Struct):
    whole: AlarmGroup = msgspec.field(default_factory=AlarmGroup)
    tags: dict[str, AlarmGroup] = {}
    devices: dict[str, DeviceAlarmGroup] = {}
    recent: float = 0.0
    """About the last week's labels, as of `recent_at`."""
    recent_at: float = 0.0
    prior_weight: float = msgspec.field(default=0.0, name="deposit")
    """Of each of the latest labels, before the tiers divide it."""
    raised: int = 0
    """Alarms so far, also those that one batch of labels both raised and ended."""


class DeviceInfo(NamedTuple):
    tags: Sequence[str]
    version: str
    """Of its model and calibrator."""
    rate: float = 1.0
    """The share of its decisions that its own config draws for review."""
    max_factor: float = 1.0
    """The most that `rate` may be multiplied by. At 1 it neither gets labels nor gives any up."""


class RaisedAlarm(NamedTuple):
    """With neither a device nor a tag, it is about the whole fleet."""

    device: str | None
    tag: str | None
    since: float
    detail: str
    culprits: Sequence[str]
    """Of a tag or the whole: its devices that have had an alarm of their own meanwhile."""
    suspect: str | None
    """Without any, the device that is nearest to one."""


class FleetRules:
    """Updates a `FleetState` from labels. All its alarms share one false-alarm budget."""

    def __init__(self, limit: float, labels_between_false_alarms: int, state: FleetState) -> None:
        def alarm(shares: Floats) -> ErrorAlarm:
            return ErrorAlarm(limit, ALARM_LEVEL, error_lambdas(limit, ODDS_RATIOS), shares)

        self.state = state
        self._min_labels = labels_between_false_alarms
        self._whole = _Tier(
            alarm(FLEET_MIXTURE_WEIGHTS), budget=0.6, max_labels=10_000, weight_memory=200
        )
        self._tag = _Tier(
            alarm(TAG_MIXTURE_WEIGHTS), budget=0.2, max_labels=1_000, weight_memory=100
        )
        self._device = _Tier(
            alarm(DEVICE_MIXTURE_WEIGHTS), budget=0.2, max_labels=250, weight_memory=25
        )
        self._devices: Mapping[str, DeviceInfo] = {}
        self._tagged: dict[str, list[str]] = {}

    def set_devices(self, devices: Mapping[str, DeviceInfo]) -> None:
        """A device with another model starts afresh, and devices that have left are forgotten."""
        state, tagged = self.state, defaultdict(list)
        for name, info in devices.items():
            for tag in info.tags:
                tagged[tag].append(name)
            held = state.devices.get(name) or DeviceAlarmGroup()
            if held.version != info.version:
                state.devices[name] = DeviceAlarmGroup(
                    version=info.version, traffic=held.traffic, counted_at=held.counted_at
                )
        # A tag of one device would only repeat that device's alarm.
        self._devices, self._tagged = devices, {t: n for t, n in tagged.items() if len(n) > 1}
        state.devices = {name: state.devices[name] for name in devices}
        state.tags = {tag: state.tags.get(tag) or AlarmGroup() for tag in self._tagged}
        self._trace()

    def absorb(self, labels: Rows, devices: Sequence[str], now: float) -> None:
        """Labels on kept answers, in the order of their decisions, and each one's device."""
        if not len(labels):
            return
        state = self.state
        recent = decayed_count(state.recent, now - state.recent_at)
        state.prior_weight = prior_weight_per_label(recent, len(labels), self._min_labels)
        state.recent, state.recent_at = recent + len(labels), now
        for group, tier, rows, weight in self._groups(labels, devices):
            state.raised += group.absorb(rows, tier, weight, now)
            if isinstance(group, DeviceAlarmGroup):
                earlier = decayed_count(group.traffic, now - group.counted_at)
                group.traffic, group.counted_at = earlier + float((1 / rows["chance"]).sum()), now
        self._trace()

    def correct(self, labels: Rows, devices: Sequence[str], now: float) -> None:
        if len(labels) and self.state.prior_weight:
            for group, tier, rows, weight in self._groups(labels, devices):
                group.correct(rows, tier, weight, now)

    def _groups(
        self, labels: Rows, devices: Sequence[str]
    ) -> Iterator[tuple[AlarmGroup, _Tier, Rows, float]]:
        """Each group with its tier, its labels and their prior weight. Devices come first."""
        state = self.state
        own: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(devices):
            own[name].append(index)
        shared: dict[str, list[int]] = defaultdict(list)
        for name, indexes in own.items():
            weight = state.prior_weight * self._device.budget
            yield state.devices[name], self._device, labels.take(indexes), weight
            for tag in self._devices[name].tags:
                if tag in self._tagged:
                    shared[tag] += indexes
        self._trace()
        for tag, indexes in shared.items():
            max_tags = max(len(self._devices[devices[index]].tags) for index in set(indexes))
            weight = state.prior_weight * self._tag.budget / max_tags
            yield state.tags[tag], self._tag, labels.take(sorted(indexes)), weight
        yield state.whole, self._whole, labels, state.prior_weight * self._whole.budget

    def _trace(self) -> None:
        state = self.state
        alarmed = [name for name, each in state.devices.items() if each.alarm.since is not None]
        tags = {tag for name in alarmed for tag in self._devices[name].tags}
        state.whole.traced = bool(alarmed)
        for tag, group in state.tags.items():
            group.traced = tag in tags
        for tag, group in [("", state.whole), *state.tags.items()]:
            own = (name for name in alarmed if not tag or tag in self._devices[name].tags)
            group.culprits = [] if group.alarm.since is None else sorted({*group.culprits, *own})

    def _suspect(self, tag: str | None) -> str | None:
        devices = self.state.devices
        names = self._tagged[tag] if tag else devices
        return max(names, key=lambda name: devices[name].alarm.statistic, default=None)

    def alarms(self) -> list[RaisedAlarm]:
        state = self.state
        groups: list[tuple[str | None, str | None, AlarmGroup]] = [(None, None, state.whole)]
        groups += [(name, None, group) for name, group in state.devices.items()]
        groups += [(None, tag, group) for tag, group in state.tags.items()]
        return [
            RaisedAlarm(
                device, tag, each.alarm.since, each.alarm.detail or "", each.culprits, suspect
            )
            for device, tag, each in groups
            if each.alarm.since is not None
            for suspect in [None if device or each.culprits else self._suspect(tag)]
        ]

    def evidence(self, device: str | None = None) -> float:
        """Progress toward an alarm on this device, or on anything; on a log scale, up to 1."""
        state = self.state
        groups = [state.whole, *state.tags.values(), *state.devices.values()]
        if device is not None:
            groups = [state.devices[device]] if device in state.devices else []
        largest = max((each.alarm.statistic for each in groups), default=0.0)
        return min(math.log(max(largest / _BASELINE, 1)) / math.log(ALARM_LEVEL / _BASELINE), 1.0)

    def review_factors(self, now: float, on_trial: Collection[str] = ()) -> dict[str, float]:
        """Each device's review factor. Labels move to a group in proportion to its statistic."""
        state, usual = self.state, {}
        for name, info in self._devices.items():
            if info.max_factor > 1:
                device = state.devices[name]
                usual[name] = decayed_count(device.traffic, now - device.counted_at) * info.rate
        if not (total := sum(usual.values())):
            return {}
        # A device with no label yet is taken to have little traffic.
        usual = {name: max(each, total / len(usual) / 100) for name, each in usual.items()}
        pull = dict.fromkeys(usual, 0.0)

        def attract(names: Collection[str], amount: float) -> None:
            among = [name for name in names if name in usual]
            labels = sum(usual[name] for name in among)
            for name in among:
                pull[name] += amount * usual[name] / labels

        for name in usual:
            pull[name] = _suspicion(state.devices[name])
        for tag, names in self._tagged.items():
            attract(names, _suspicion(state.tags[tag]))
        total_pull = sum(pull.values()) + _WHOLE_WEIGHT * _suspicion(state.whole) + _BASELINE
        if on_trial:
            total_pull /= 1 - _TRIAL_SHARE
            attract(on_trial, total_pull * _TRIAL_SHARE)
        max_factor = np.array([self._devices[name].max_factor for name in usual])
        found = label_rate_factors(
            np.array(list(usual.values())), max_factor, np.array(list(pull.values())) / total_pull
        )
        return dict(zip(usual, found.tolist(), strict=True))


def _suspicion(group: AlarmGroup) -> float:
    """A group whose alarm is on needs only enough labels to show that it has recovered."""
    return group.alarm.statistic if group.alarm.since is None else _BASELINE
