"""How a device describes itself to the hub."""

from collections.abc import Sequence

from keepgate.cascade.setup import Setup
from keepgate.config.hub import HubSettings
from keepgate.core.policy import finite_or_none
from keepgate.sync.messages import CascadeProfile, Profile


def profile_of(settings: HubSettings, setups: Sequence[Setup]) -> Profile:
    return Profile(
        tags=dict(settings.tags),
        interval=settings.interval,
        sends_inputs=settings.inputs == "review",
        cascades=list(map(_cascade, setups)),
    )


def _cascade(setup: Setup) -> CascadeProfile:
    config, edge, policy = setup.config, setup.edge, setup.guard.policy
    return CascadeProfile(
        name=config.name,
        stored_as=setup.scope.cascades,
        edge_version=edge.version,
        config_version=setup.config_version,
        model_hash=edge.fingerprint,
        # A user's own kind is named by a path on this machine.
        task="" if ":" in config.edge.task else config.edge.task,
        kind=edge.kind.identity,
        classes=None if edge.labels is None else list(edge.labels),
        runs_model=edge.model is not None,
        low=finite_or_none(policy.low),
        high=finite_or_none(policy.high),
        limit=config.guard.limit,
        source=config.guard.source,
        correctness=config.guard.correctness,
        missing=config.review.missing,
        alarm=setup.guard.status()["alarm"],
        warnings=_warnings(setup),
        boxes=config.edge.boxes.model_dump(mode="json") if config.edge.boxes else None,
    )


def _warnings(setup: Setup) -> list[str]:
    bursts = setup.monitor.warns_of("bursts")
    traffic = setup.guard.status()["alarms"]["traffic"]["state"] == "firing"
    return ["bursts"] * bursts + ["traffic"] * traffic
