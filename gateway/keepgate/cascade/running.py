"""One cascade while it serves: its request path, cloud link, audits and background work."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric

from keepgate.autopilot import status as autopilot_status
from keepgate.cascade.background import cancel
from keepgate.cascade.following import CascadeFollower, LedgerPoll, catch_up
from keepgate.cascade.path import RequestPath
from keepgate.cascade.setup import LoadedConfig, Setup, attach
from keepgate.cascade.timeline import Timeline
from keepgate.cloud.audits import Auditor
from keepgate.cloud.link import CloudLink
from keepgate.cloud.protocol import CloudBackend
from keepgate.core.errors import ConfigError, Unavailable
from keepgate.core.logs import CASCADE, Throttle
from keepgate.core.policy import finite_or_none
from keepgate.guard.next_steps import for_cascade
from keepgate.guard.verdict import judged_stats, state_metric
from keepgate.ledger.recorder import Recorder
from keepgate.monitor.savings import Savings

log = logging.getLogger(__name__)
_autopilot_logs = Throttle()

_AUTOPILOT_SECONDS = 0.1


def _judged_stats(setup: Setup) -> dict[str, Any]:
    return judged_stats(setup.monitor, setup.guard, setup.evidence, setup.certified_at)


async def _open_account(setup: Setup, has_cloud: bool) -> None:
    if setup.autopilot is None:
        return
    if not has_cloud:
        raise ConfigError("autopilot checks answers against the cloud; add `cloud: {url: URL}`")
    # A gateway must start without its ledger; the background work tries again.
    with suppress(Unavailable):
        await setup.autopilot.account.sync()


class RunningCascade:
    """Cascades share only the ledger, so a slow cascade holds up no other."""

    link: CloudLink
    auditor: Auditor
    path: RequestPath

    def __init__(self, setup: Setup, poll: LedgerPoll) -> None:
        self.setup, ledger = setup, poll.ledger
        self.problem: str | None = None
        """Why the files on disk are not the ones in force."""
        self._ledger = ledger
        self.savings = Savings(ledger, setup.scope)
        self.timeline = Timeline(ledger, setup.scope)
        self._follower = CascadeFollower(poll, lambda: self.setup, self.savings, self.timeline)
        self.activity = self._follower.activity
        self._exit_stack = AsyncExitStack()
        self._has_own_backend = False

    @classmethod
    async def start(
        cls,
        loaded: LoadedConfig,
        poll: LedgerPoll,
        recorder: Recorder,
        gateway_name: str,
        backend: CloudBackend | None = None,
    ) -> Self:
        ledger, config = poll.ledger, loaded.config
        self = cls(await asyncio.to_thread(attach, loaded, ledger), poll)
        async with AsyncExitStack() as starting, AsyncExitStack() as opened:
            # Tasks and threads that start here inherit the cascade's name for their logs.
            starting.callback(CASCADE.reset, CASCADE.set(loaded.scope.cascade))
            opened.push_async_callback(self._follower.aclose)
            # The review rate depends on recent traffic, so read that before the first request.
            await asyncio.shield(self._follower.next_pass())
            self.link = CloudLink(
                config.cloud,
                ledger,
                kind=loaded.edge.kind,
                scope=loaded.scope,
                backend=backend,
                judge=config.judge.as_cloud(config.cloud),
            )
            await self.link.start(self.activity)
            opened.push_async_callback(self.link.aclose)
            self._has_own_backend = backend is not None
            opened.push_async_callback(self._close_autopilot)
            await _open_account(self.setup, self.link.configured)
            self.auditor = Auditor(self.link, ledger, config.audit, config.autopilot is not None)
            self.path = RequestPath(self.link, self.auditor, recorder, gateway_name)
            for work in self.auditor.run(self.activity), self._run_autopilot():
                opened.push_async_callback(cancel, asyncio.create_task(work))
            self.setup.batcher.start()
            opened.callback(self.setup.batcher.close)
            opened.push_async_callback(lambda: self.setup.backend.aclose())
            self._exit_stack = opened.pop_all()
        return self

    @property
    def name(self) -> str:
        return self.setup.config.name

    async def switch_to(self, loaded: LoadedConfig) -> None:
        previous = self.setup
        setup = await asyncio.to_thread(attach, loaded, self._ledger, previous)
        cloud = loaded.config.cloud
        await _open_account(setup, cloud is not None or self._has_own_backend)
        self.link.configure(cloud, kind=loaded.edge.kind, judge=loaded.config.judge.as_cloud(cloud))
        self.auditor.configure(loaded.config.audit, setup.autopilot is not None)
        self.setup = setup
        self._follower.wake()
        await previous.backend.aclose()
        if previous.autopilot is not None:
            await previous.autopilot.aclose(successor=setup.autopilot)
        if setup.monitor is not previous.monitor:
            await self._follower.save(previous)

    async def aclose(self) -> None:
        await self._exit_stack.aclose()

    async def _run_autopilot(self) -> None:
        while True:
            await asyncio.sleep(_AUTOPILOT_SECONDS if self.setup.autopilot else 1)
            autopilot = self.setup.autopilot
            await self.activity.wait(autopilot.next_step_in if autopilot else None)
            try:
                if (autopilot := self.setup.autopilot) is not None:
                    # A write that has begun must end before the account's last one.
                    await asyncio.shield(autopilot.step(self._ledger))
            except Exception as error:
                if _autopilot_logs.allows():
                    unexpected = not isinstance(error, Unavailable)
                    log.error("the error account was not saved: %s", error, exc_info=unexpected)

    async def _close_autopilot(self) -> None:
        if self.setup.autopilot is not None:
            await self.setup.autopilot.aclose()

    def _with_autopilot(self, setup: Setup, stats: dict[str, Any]) -> dict[str, Any]:
        if setup.autopilot is None:
            return stats | {"autopilot": None}
        cloud_is_well = self.link.can_ask()
        return autopilot_status.with_autopilot(stats, setup.autopilot, self.savings, cloud_is_well)

    async def catch_up(self) -> None:
        await catch_up([self._follower])

    async def stats(self) -> dict[str, Any]:
        await self.catch_up()
        setup = self.setup
        policy = setup.policy
        judged = self._with_autopilot(setup, await asyncio.to_thread(_judged_stats, setup))
        if setup.scope.cascade:
            judged["verdict"]["next_step"] = for_cascade(judged["verdict"]["next_step"], self.name)
        return {
            **({"model": self.name} if setup.scope.cascade else {}),
            "config_version": setup.config_version,
            "config_error": self.problem,
            "policy": {"low": finite_or_none(policy.low), "high": finite_or_none(policy.high)},
            "savings": self.savings.summary(self.link.price()),
            **judged,
        }

    def collect(self) -> Iterable[Metric]:
        setup = self.setup
        yield InfoMetricFamily(
            "keepgate_config",
            "The config, and the model with its calibrator, that are in force.",
            {"config_version": setup.config_version, "edge_version": setup.edge.version},
        )
        thresholds = GaugeMetricFamily(
            "keepgate_threshold_ratio", "Thresholds in force; +Inf is never.", labels=["threshold"]
        )
        thresholds.add_metric(["low"], setup.policy.low)
        thresholds.add_metric(["high"], setup.policy.high)
        yield thresholds
        yield GaugeMetricFamily(
            "keepgate_pending_examples", "Examples being answered.", value=self.path.pending
        )
        stats = _judged_stats(setup)
        if setup.autopilot is not None:
            stats = autopilot_status.with_autopilot(stats, setup.autopilot, self.savings)
            yield from autopilot_status.metrics(stats["autopilot"])
        yield state_metric(stats["verdict"]["state"])
        yield from self.savings.collect()
        for part in (
            self.path.request_metrics,
            setup.monitor,
            setup.guard,
            self.link,
            self.auditor,
        ):
            yield from part.collect()
