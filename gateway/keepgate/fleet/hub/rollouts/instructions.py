"""Each device's bundle instruction, and the concerns about a device that runs a wrong bundle."""

from collections.abc import Collection, Iterator

from keepgate.fleet.hub.attention import Concern
from keepgate.fleet.hub.devices import BundleMemory, Device
from keepgate.fleet.hub.rollouts.store import RolloutLog, edit_of, possible_bundles
from keepgate.fleet.protocol import BundleInstruction, CascadeProfile


def instruct(
    device: Device, own: CascadeProfile, rollout_log: RolloutLog, on_trial: Collection[str]
) -> BundleInstruction | None:
    """The instruction for the reply to a report. It is also noted in the device's sync state.

    `on_trial` are the devices that the running rollout has reached.
    """
    if (status := own.bundles) is None:
        return None
    memory = device.sync_state.bundles.setdefault(own.name, BundleMemory())
    memory.offered = None
    if status.edit is None:
        memory.ran = status.in_force or memory.ran
        memory.kept |= own.high is not None
    if edit_of(device, own):
        return None
    wanted = rollout_log.latest(own.name, "running") if device.name in on_trial else None
    wanted = wanted or rollout_log.current(own.name)
    # A bundle that is not in the log is left alone: the hub may have lost its ledger.
    for bundle in filter(None, (status.in_force, *status.others)):
        tried = rollout_log.last_try(bundle)
        if tried and tried.state != "complete" and not (wanted and wanted.bundle == bundle):
            memory.ran, memory.kept = None, False
            return BundleInstruction(bundle, take_back=True)
    if wanted is None or wanted.bundle == status.in_force:
        return None
    if wanted.key != status.key or wanted.offer == status.refused:
        return None
    # A device too old to report edits names no bundle while it switches, which is not an edit.
    memory.offered, memory.ran = wanted.bundle, None
    return BundleInstruction(wanted.bundle, wanted.offer)


def concerns(device: Device, own: CascadeProfile, rollout_log: RolloutLog) -> Iterator[Concern]:
    in_force = own.bundles and own.bundles.in_force
    edit = edit_of(device, own)
    for bundle in possible_bundles(device, own):
        tried = rollout_log.last_try(bundle)
        if tried is None or tried.state == "complete":
            continue
        what = f"bundle {bundle}, which is {'stopped' if tried.state == 'stopped' else 'on trial'}"
        if device.revoked:
            ran = "last ran" if bundle == in_force else "may be running"
            yield Concern(
                "revoked_unsafe",
                f"It {ran} {what}, and the hub can neither watch it nor roll it back. Run "
                "`keepgate rollback` on it, and then `keepgate devices forget` here.",
            )
        elif tried.state == "stopped":
            remedy = "It rolls back when it next reports."
            if edit:
                remedy = "Undo the edit on it, or run `keepgate rollback` there."
            elif own.bundles and own.bundles.problem and not own.bundles.refused:
                remedy = f"It cannot roll back: {own.bundles.problem}."
            runs = "still runs" if bundle == in_force else "may still run"
            yield Concern("stopped_release", f"It {runs} {what}. {remedy}")
    if device.revoked and own.alarm:
        yield Concern(
            "revoked_unsafe",
            f"It last ran model {own.edge_version}, and its own alarm was firing. Switch it off, "
            "and then run `keepgate devices forget` here.",
        )
    if edit and not device.revoked:
        yield Concern("edited", f"It takes no bundle, because {edit}.")
