"""Finds devices with problems, and adjusts the fleet's verdict and warnings for them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from keepgate.core.clock import describe_jump
from keepgate.fleet.hub.devices import Device
from keepgate.guard.next_steps import RETUNE, WAIT
from keepgate.guard.verdict import Verdict

_SILENT_INTERVALS = 10
_MIN_SILENCE = 30.0
_LARGE_BACKLOG = 10_000
_CLONE_MEMORY = 3600.0
_EVENT_MEMORY = 86400.0
_MAX_NAMED = 3

_EVENTS = {
    "wiped": "Its ledger began again. Whatever it had not yet sent is lost.",
    "rewound": "Its ledger went back, as from a backup or a disk image.",
    "resent": "The hub had lost some of its reports, as after a restore, and asked for them again.",
    "misdated": "Some of its decisions had impossible times, and count as made when they arrived.",
}
_WARNINGS = {
    "bursts": "Its requests seem to come in bursts. Give related ones the same `episode`.",
    "traffic": "Its traffic has changed, which the labels may not show yet.",
}
_ASK_DEVICE = "Run `keepgate status` on {}, and do what it says."
_VERDICT_CAVEATS = {
    "own_alarm": ("The device's own alarm is firing on {}.", _ASK_DEVICE),
    "stopped_release": (
        "A stopped bundle may still serve on {}.",
        "Run `keepgate rollback` on {}.",
    ),
    "revoked_unsafe": (
        "A release that is not known to be safe may still serve on the revoked {}.",
        "Roll back or switch off {0}, then run `keepgate devices forget {0}` here.",
    ),
    "refused": (
        "The hub refuses the key of {}, so the latest traffic there is unchecked.",
        "Run `keepgate devices add {0} > device.key` here, copy that file to {0}, and name it in "
        "`hub.key_file` there.",
    ),
    "gap": (
        "Some decisions in this window never arrived from {}, so no figure covers them.",
        "Raise `ledger.max_size` or `ledger.max_age` on {}.",
    ),
    "silent": (
        "No word lately from {}, so the latest traffic there is unchecked.",
        "Run `keepgate status` on {}, which says why it cannot reach the hub.",
    ),
    "hub_restarted": (
        "The hub has just started, and has yet to hear from {}.",
        "Wait for {} to report again, which `keepgate devices list` will show.",
    ),
    "behind": ("Many decisions have yet to arrive from {}.", _ASK_DEVICE),
    "bursts": (
        "Requests seem to come in bursts on {}, so the intervals may be too narrow.",
        'On {}, give related requests the same `"episode"`.',
    ),
    "traffic": ("The traffic has changed on {}, which the labels may not show yet.", _ASK_DEVICE),
}
"""For each concern: the caveat that it adds to the verdict, and the next step."""
HUB_URL = "HUB_URL"
"""Whoever shows a step replaces this, since a hub does not know the address that reaches it."""


class FleetAlarm(NamedTuple):
    """With neither a device nor a tag, it is about the whole cascade."""

    cascade: str
    message: str
    device: str | None = None
    tag: str | None = None
    """Written like `site=north`."""
    since: float | None = None
    culprits: Sequence[str] = ()
    """Devices whose own alarm fired during this one. If there are any, only they are blamed."""
    suspect: str | None = None
    """With no culprit, the device that is nearest to an alarm of its own."""


class Contact(NamedTuple):
    """What this hub process knows of why devices are not heard from."""

    started: float = 0.0
    refused: Mapping[str, float] = {}
    """When each device's key was last refused."""


class Concern(NamedTuple):
    code: str
    message: str


def _silence_limit(device: Device) -> float:
    return max(_SILENT_INTERVALS * device.profile.interval, _MIN_SILENCE)


def is_silent(device: Device, now: float) -> bool:
    seen = device.last_seen
    return not device.revoked and (seen is None or now - seen > _silence_limit(device))


def is_about(alarm: FleetAlarm, device: Device) -> bool:
    name, _, value = (alarm.tag or "").partition("=")
    tagged = device.tags.get(name) == value and device.cascade(alarm.cascade) is not None
    return (tagged and not alarm.culprits) or alarm.device == device.name


def concerns(
    device: Device,
    alarms: Sequence[FleetAlarm],
    cascade: str | None,
    now: float,
    window: float,
    contact: Contact,
) -> Iterator[Concern]:
    """Why this device needs attention, the most serious reason first."""
    sync_state = device.sync_state

    def lately(event: str, seconds: float) -> bool:
        return event in sync_state.events and now - sync_state.events[event] < seconds

    yield from (Concern("alarm", each.message) for each in alarms if is_about(each, device))
    for each in () if device.revoked else device.profile.cascades:
        if each.alarm and cascade in (None, each.name):
            yield Concern("own_alarm", f"Its own guard says that {each.name} is over budget.")
    if lately("gap", window):
        yield Concern(
            "gap",
            f"{sync_state.missed:,} of its decisions were deleted or damaged before they could be "
            "sent. Raise its ledger.max_size or ledger.max_age.",
        )
    if device.revoked:
        return
    if contact.refused.get(device.name, 0.0) > (device.last_seen or 0.0):
        yield Concern("refused", "It tries to report, but the hub refuses its key.")
    elif device.last_seen is None:
        yield Concern("never_seen", "It has a key, but has never reported.")
    elif is_silent(device, now) and now - contact.started <= _silence_limit(device):
        yield Concern("hub_restarted", "The hub has just started, and has yet to hear from it.")
    elif is_silent(device, now):
        yield Concern("silent", "It has stopped reporting. If it is gone for good, revoke it.")
    elif sync_state.backlog >= _LARGE_BACKLOG:
        yield Concern("behind", f"It has {sync_state.backlog:,} decisions still to send.")
    reported = {w for c in device.profile.cascades if cascade in (None, c.name) for w in c.warnings}
    yield from (Concern(code, text) for code, text in _WARNINGS.items() if code in reported)
    if lately("cloned", _CLONE_MEMORY):
        yield Concern("cloned", "Two gateways report under this name. Give each its own.")
    if sync_state.skew:
        text = (
            f"Its clock is {describe_jump(-sync_state.skew)}. The hub corrects its times; set it."
        )
        yield Concern("wrong_clock", text)
    yield from (
        Concern(code, text) for code, text in _EVENTS.items() if lately(code, _EVENT_MEMORY)
    )


def list_names(names: Sequence[str]) -> str:
    rest = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {rest:,} more" if rest > 0 else "")


def add_device_warnings(
    stats: dict[str, Any],
    found: Mapping[str, Sequence[Concern]],
    alarms: Sequence[FleetAlarm],
    focus: str | None,
) -> dict[str, Any]:
    """The stats, with the verdict and warnings adjusted for these devices' concerns and alarms.

    `focus` is the device on which the verdict's own next step would do most good.
    """
    having = {
        code: names
        for code in _VERDICT_CAVEATS
        if (names := [name for name, own in found.items() if any(c.code == code for c in own)])
    }
    warnings = [
        {
            "source": "all",
            "code": code,
            "message": _VERDICT_CAVEATS[code][0].format(list_names(names)),
        }
        for code, names in having.items()
    ]
    verdict = dict(stats["verdict"])
    verdict["doubts"] = [*(each["message"] for each in warnings), *verdict["doubts"]]
    step = verdict["next_step"]
    if step not in (None, WAIT) and focus and f" on {focus} " not in step:
        verdict["next_step"] = f"For {focus}, {step[0].lower()}{step[1:]}"
    if having and (verdict["state"] != "broken" or "own_alarm" in having):
        code, names = next(iter(having.items()))
        verdict["next_step"] = _VERDICT_CAVEATS[code][1].format(names[0])
    if alarms and not stats["guard"]["inconclusive"]:
        verdict |= _alarm_verdict(alarms, verdict["doubts"], having.get("own_alarm", []))
    elif verdict["state"] == "broken":
        verdict["headline"] += f", most of all on {focus}" * (len(found) > 1 and bool(focus))
    else:
        if warnings and verdict["state"] in ("holding", "certified"):
            claim = "Within budget" if verdict["state"] == "holding" else "Certified"
            verdict |= {"state": "qualified", "headline": f"{claim}, with reservations"}
        if "own_alarm" in having:
            verdict["headline"] = f"The alarm on {list_names(having['own_alarm'])} is firing"
            verdict["detail"] = f"The hub's own check has not fired. {verdict['detail']}"
    return stats | {"verdict": verdict, "warnings": [*warnings, *stats["warnings"]]}


def _alarm_verdict(
    alarms: Sequence[FleetAlarm], doubts: list[str], own_alarms: list[str]
) -> dict[str, Any]:
    """A device's alarm comes first, since its errors can also fire its tags' and the fleet's."""
    first, *others = sorted(alarms, key=lambda each: each.device is None)
    names = [each.device for each in alarms if each.device] or own_alarms
    detail, where = first.message, f"for {list_names(names)}"
    if not names and (names := list(first.culprits)):
        where = f"after errors on {list_names(names)}"
        detail += " No device has an alarm of its own now. This one ends as new labels come in."
        step = f"Label new answers of {names[0]} at `/review`, to show that it is mended."
    else:
        if not names:
            names = [first.suspect or "its devices"]
            where = f"for {first.tag or 'the fleet'}, and points most to {names[0]}"
        step = f"On {names[0]}, find what changed, then run `keepgate rollback` or {RETUNE}."
    if groups := [each.tag or "the whole fleet" for each in others if not each.device]:
        doubts = [f"The alarm for {list_names(groups)} fires too, which that may explain.", *doubts]
    headline = f"No, the alarm is firing {where}"
    found = {"headline": headline, "detail": detail, "doubts": doubts, "next_step": step}
    return found | {"state": "broken"}


def first_device_verdict(needs_key: bool, waiting: str | None, refused: str | None) -> Verdict:
    """The verdict before any report. A device may be `waiting` with a key, or be `refused`."""
    name = refused or waiting or "door-1"
    detail = "A device is a gateway with a `hub` section in its config."
    key, step = ", key_file: device.key", "Add"
    if refused:
        detail = f"{name} tries to report, but the hub refuses its key."
    if refused or (needs_key and not waiting):
        step = (
            f"Run `keepgate devices add {name} > device.key` here, copy that file to the device, "
            "and add"
        )
    elif not waiting:
        key = ""
    step += f' `hub: {{url: "{HUB_URL}", device: {name}{key}}}` to the device\'s config.'
    return Verdict("unknown", "No device has reported yet", detail, next_step=step)
