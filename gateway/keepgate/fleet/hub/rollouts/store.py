"""Stores the log of rollouts, and the bundles that devices may still ask for."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from keepgate.core import clock
from keepgate.core.errors import RequestError
from keepgate.fleet.hub import attention
from keepgate.fleet.hub.devices import BundleMemory, Device
from keepgate.fleet.hub.ledger import HubLedger
from keepgate.fleet.hub.rollouts.rules import EligibleDevice, Rollout
from keepgate.fleet.protocol import CascadeProfile
from keepgate.ledger.state_store import StateCell
from keepgate.releases.bundle import PART_BYTES, Bundle, ManifestFile, SignedManifest
from keepgate.releases.signing import key_name

_KEPT_COMPLETE = 2
"""The current bundle, and the one that would be current if that were withdrawn."""


class RolloutLog(msgspec.Struct):
    rollouts: list[Rollout] = []
    """The latest is last."""
    files: dict[str, list[ManifestFile]] = {}
    """The files of each bundle that is still stored."""

    def latest(self, cascade: str, *states: str) -> Rollout | None:
        found = (each for each in reversed(self.rollouts) if each.cascade == cascade)
        return next((each for each in found if each.state in states), None)

    def current(self, cascade: str) -> Rollout | None:
        """The latest complete rollout. None if there is none, or its bundle has been deleted."""
        found = self.latest(cascade, "complete")
        return found if found and found.bundle in self.files else None

    def last_try(self, bundle: str | None) -> Rollout | None:
        return next((each for each in reversed(self.rollouts) if each.bundle == bundle), None)

    def needed(self) -> set[str]:
        """The bundles whose files must stay stored."""
        needed = {each.bundle for each in self.rollouts if each.state == "running"}
        for cascade in {each.cascade for each in self.rollouts}:
            done = [
                e.bundle for e in self.rollouts if (e.cascade, e.state) == (cascade, "complete")
            ]
            needed.update(done[-_KEPT_COMPLETE:])
        return needed


def edit_of(device: Device, own: CascadeProfile) -> str | None:
    """What a person has changed on the device. A device too old to say is judged by its reports."""
    if (status := own.bundles) is None:
        return None
    if status.edit is not None:
        return status.edit or None
    memory = device.sync_state.bundles.get(own.name, BundleMemory())
    if status.in_force is None and memory.ran:
        return f"its release was changed from bundle {memory.ran}"
    stopped = status.in_force is None and memory.kept and own.high is None
    return "policy.high has become never" if stopped else None


def possible_bundles(device: Device, own: CascadeProfile) -> list[str]:
    """The bundles whose model or thresholds the device may be serving now."""
    memory = device.sync_state.bundles.get(own.name, BundleMemory())
    if (status := own.bundles) is None:
        return []
    ran = memory.ran if status.edit is None else None
    return list(dict.fromkeys(filter(None, [status.in_force, *status.others, ran, memory.offered])))


def eligible_devices(
    rollout: Rollout, devices: Mapping[str, Device], now: float
) -> dict[str, EligibleDevice]:
    eligible = {}
    for name, device in devices.items():
        own = device.cascade(rollout.cascade)
        if not device.revoked and own and own.bundles and own.bundles.key == rollout.key:
            status = own.bundles
            refusal = status.problem if status.refused == rollout.offer else None
            running = status.in_force == rollout.bundle
            silent, edited = attention.is_silent(device, now), bool(edit_of(device, own))
            eligible[name] = EligibleDevice(running, silent, refusal, edited)
    return eligible


def describe(
    rollout_log: RolloutLog, devices: Mapping[str, Device], limit: int
) -> list[dict[str, Any]]:
    """The `rollouts` of /v1/fleet, the latest first."""
    found, now = [], clock.now()
    for each in rollout_log.rollouts[::-1][:limit]:
        eligible = eligible_devices(each, devices, now)
        stranded = each.state == "stopped" and each is rollout_log.last_try(each.bundle)
        still_on = devices_with(each, devices) if stranded else []
        current = each is rollout_log.current(each.cascade)
        found.append(
            {
                "bundle": each.bundle,
                "cascade": each.cascade,
                "state": each.state,
                "current": current,
                "started": each.started,
                "since": each.since,
                "stage": each.stage + 1,
                "stages": list(each.stages),
                "eligible": len(eligible),
                "offered": len(each.earlier) + len(each.added),
                "devices": sum(device.running for device in eligible.values()),
                "refused": sum(bool(device.refusal) for device in eligible.values()),
                **msgspec.structs.asdict(each.figures),
                "on_trial": each.added,
                "still_on": still_on,
                "reason": each.reason,
                "message": _message(each, eligible, still_on, current),
            }
        )
    return found


def devices_with(rollout: Rollout, devices: Mapping[str, Device]) -> list[str]:
    """Those that may be serving the rollout's bundle, also if they are revoked or edited."""
    return [
        name
        for name, device in devices.items()
        if (own := device.cascade(rollout.cascade))
        and rollout.bundle in possible_bundles(device, own)
    ]


def _message(
    rollout: Rollout, eligible: Mapping[str, EligibleDevice], still_on: list[str], current: bool
) -> str:
    running, figures = sum(each.running for each in eligible.values()), rollout.figures
    text = rollout.reason
    if rollout.state == "running":
        text = f"Stage {rollout.stage + 1} of {len(rollout.stages)} "
        names = attention.list_names(rollout.added) or "its devices"
        if figures.kept_error is None:
            text += f"waits for labels on the kept answers of {names}."
        else:
            text += (
                f"has {figures.labels:,} labels from {names}, with a "
                f"kept error of {figures.kept_error:.1%}."
            )
        if figures.unlabelled:
            text += (
                f" {figures.unlabelled:,} sampled answers have no label and count as wrong; label "
                "them, or see review.rate and review.missing."
            )
    if figures.kept_share is not None and figures.kept_share_before is not None:
        text += (
            f" It keeps {figures.kept_share:.0%}, against {figures.kept_share_before:.0%} before."
        )
    if still_on:
        text += f" It may still serve on {attention.list_names(still_on)}."
    if rollout.state == "running" or current:
        text += f" It is in force on {running:,} of {len(eligible):,} devices."
        if edited := [name for name, each in eligible.items() if each.edited]:
            text += f" It leaves the edits on {attention.list_names(edited)} alone."
    elif rollout.state == "complete":
        text += " A later bundle has replaced it."
    if refusals := [f"{name}: {each.refusal}" for name, each in eligible.items() if each.refusal]:
        text += f" Refused by {len(refusals):,}, such as {refusals[0]}."
    return text


class RolloutStore:
    """Its methods block."""

    def __init__(self, ledger: HubLedger) -> None:
        self._ledger = ledger

    def read(self) -> RolloutLog:
        return StateCell(self._ledger, "rollouts", RolloutLog).load() or RolloutLog()

    def change(self, edit: Callable[[RolloutLog], object]) -> RolloutLog:
        """`edit` runs again if another replica or command got there first."""
        cell = StateCell(self._ledger, "rollouts", RolloutLog)
        while True:
            rollout_log = cell.load() or RolloutLog()
            edit(rollout_log)
            needed = rollout_log.needed()
            unneeded = {
                name: rollout_log.files.pop(name) for name in rollout_log.files.keys() - needed
            }
            if cell.save(rollout_log):
                break
        used = {file for files in rollout_log.files.values() for file in files}
        for file in {file for files in unneeded.values() for file in files} - used:
            for part in file.parts:
                self._part(file.digest, part).overwrite(None)
        return rollout_log

    def start(self, bundle: Bundle, again: bool, **options: Any) -> Rollout:
        signed, manifest, now = bundle.signed, bundle.manifest, clock.now()
        rollout = Rollout(
            bundle=signed.name,
            cascade=manifest.cascade,
            key=key_name(signed.signer),
            started=now,
            since=now,
            start=self._ledger.log_ends(),
            again=again,
            **options,
        )

        def add(rollout_log: RolloutLog) -> None:
            _check_start(rollout_log, rollout, again)
            rollout_log.rollouts.append(rollout)
            rollout_log.files[rollout.bundle] = list(manifest.files.values())

        _check_start(self.read(), rollout, again)
        for name, file in manifest.files.items():
            for part in file.parts:
                content = bundle.files[name][part * PART_BYTES : (part + 1) * PART_BYTES]
                self._part(file.digest, part).overwrite(content)
        self._signed(signed.name).overwrite(signed)
        self.change(add)
        return rollout

    def stop(self, cascade: str, withdraw: bool) -> Rollout:
        """Stop the running rollout or, with `withdraw`, the current one."""
        found = []

        def end(rollout_log: RolloutLog) -> None:
            rollout = rollout_log.latest(cascade, "running", *(["complete"] if withdraw else []))
            if rollout is None:
                hint = "; add --withdraw to take back the one that is complete"
                hint = hint if rollout_log.latest(cascade, "complete") else ""
                raise RequestError(f"no rollout of {cascade} is running{hint}")
            rollout.end("stopped", "Stopped by hand.", clock.now())
            found.append(rollout)

        self.change(end)
        return found[-1]

    def signed(self, bundle: str) -> SignedManifest | None:
        return self._signed(bundle).load()

    def part(self, digest: str, number: int) -> bytes | None:
        return self._part(digest, number).load()

    def _signed(self, bundle: str) -> StateCell[SignedManifest]:
        return StateCell(self._ledger, f"bundle/{bundle}", SignedManifest)

    def _part(self, digest: str, number: int) -> StateCell[bytes]:
        return StateCell(self._ledger, f"bundle-file/{digest}/{number}", bytes)


def _check_start(rollout_log: RolloutLog, new: Rollout, again: bool) -> None:
    if running := rollout_log.latest(new.cascade, "running"):
        raise RequestError(
            f"bundle {running.bundle} is being rolled out to {new.cascade}; wait for it, or run "
            "`keepgate rollout stop`"
        )
    current = rollout_log.current(new.cascade)
    if current and (current.bundle, current.key) == (new.bundle, new.key):
        raise RequestError(f"bundle {new.bundle} is the current one already")
    if (tried := rollout_log.last_try(new.bundle)) and tried.state == "stopped" and not again:
        raise RequestError(
            f"bundle {new.bundle} was stopped before. {tried.reason} To try it anyway, add --again"
        )
