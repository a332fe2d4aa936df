"""What the guard carries over when its config is edited."""

import msgspec

from keepgate.core.policy import Policy
from keepgate.guard.alarms import Alarm
from keepgate.guard.rules import Rules
from keepgate.guard.settings import GuardSettings
from keepgate.guard.state import State, digest


def yield_to_edit(old: State, settings: GuardSettings, policy: Policy, now: float) -> Rules:
    """Put the configured thresholds in force, and keep whatever evidence still applies."""
    values = settings.model_dump()
    edited = {name for name, value in values.items() if old.settings.get(name, value) != value}
    state = msgspec.structs.replace(
        old, settings=values, policy=digest(policy), raised=None, contained=False
    )
    if edited & {"source", "correctness"}:
        state = State(
            settings=values,
            policy=state.policy,
            cursors=old.cursors,
            early=old.early,
            history=old.history,
        )
    rules = Rules(settings, policy, state)
    if old.raised:
        rules.record(now, "yielded", "kept_error", "the config was edited; its thresholds apply")

    alarmed = old.raised or old.kept_error.since is not None
    if alarmed:
        state.edited_at = now
    if alarmed or edited & {"limit", "label_delay"}:
        state.kept_error.restart()
        state.labels["kept_error"] = False
    if old.kept_error.since is not None:
        if not (settings.limit and rules.configured_error().error > settings.limit):
            state.kept_error = Alarm()
            rules.record(now, "cleared", "kept_error", "no labels speak against the edited config")
        elif settings.action == "adapt" and "action" in edited and state.policy == old.policy:
            rules.raise_thresholds(now)

    if edited & {"calibration_tolerance", "label_delay", "source", "correctness"}:
        if old.calibration.since is not None:
            rules.record(now, "cleared", "calibration", "the config was edited; judging afresh")
        state.calibration = Alarm()
        state.labels["calibration"] = False
    return rules
