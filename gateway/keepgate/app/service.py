"""A running gateway without its HTTP face: what is open, and what changes on a reload."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric

from keepgate.app.reload import Reloader
from keepgate.cascade.background import Upkeep
from keepgate.cascade.labels import store_labels
from keepgate.cascade.path import RequestPath
from keepgate.cascade.setup import Loaded, attach, load
from keepgate.cloud.audits import Auditor
from keepgate.cloud.link import CloudLink
from keepgate.cloud.protocol import CloudBackend
from keepgate.config.schema import Config
from keepgate.core.decision import Decision
from keepgate.core.errors import ConfigError, Unavailable, UnknownDecision
from keepgate.core.messages import (
    DecisionReply,
    FeedbackReply,
    FeedbackRequest,
    PredictRequest,
    describe,
)
from keepgate.core.policy import finite_or_none
from keepgate.ledger.open import open_ledger
from keepgate.ledger.recorder import Recorder
from keepgate_models import Model

log = logging.getLogger(__name__)

ReloadHook = Callable[[Config], Callable[[], None]]
"""Checks a new config, raising to refuse it, and returns what to do once it is in force."""


class Service:
    """Every HTTP dialect and the in-process API go through one of these."""

    def __init__(
        self,
        loaded: Loaded,
        source: tuple[Path, bytes] | None = None,
        model: Model | None = None,
        backend: CloudBackend | None = None,
    ) -> None:
        self._loaded = loaded
        self._own_model = model
        self._backend = backend
        self._open = AsyncExitStack()
        self.reloader = Reloader(*source, loaded, self._apply) if source else None
        self.reload_hook: ReloadHook | None = None

    async def start(self) -> None:
        loaded, config = self._loaded, self._loaded.config
        del self._loaded
        async with AsyncExitStack() as opened:
            self.ledger = await asyncio.to_thread(open_ledger, config.ledger)
            opened.push_async_callback(asyncio.to_thread, self.ledger.close)
            self.setup = await asyncio.to_thread(attach, loaded, self.ledger)
            self._upkeep = Upkeep(self.ledger, lambda: self.setup)
            opened.push_async_callback(self._upkeep.aclose)
            # The pace of reviews must be known before the first request.
            await self._upkeep.call(self._upkeep.follow, self.setup)
            self.recorder = Recorder(self.ledger, config.ledger.timeout)
            opened.push_async_callback(self.recorder.aclose)
            self.link = CloudLink(
                config.cloud,
                self.ledger,
                labels=loaded.labels,
                catalog=loaded.catalog,
                backend=self._backend,
            )
            await self.link.start()
            opened.push_async_callback(self.link.aclose)
            self.auditor = Auditor(self.link, self.ledger, config.audit)
            self.path = RequestPath(self.link, self.auditor, self.recorder)
            opened.callback(self.path.close)
            background = [self._upkeep.run, self.auditor.run]
            for work in background + ([self.reloader.run] if self.reloader else []):
                opened.push_async_callback(_cancel, asyncio.create_task(work()))
            self._open = opened.pop_all()

    async def aclose(self) -> None:
        await self._open.aclose()

    def decide(
        self,
        requests: Sequence[PredictRequest],
        via: tuple[str, ...] = (),
        outputs: list[Any] | None = None,
    ) -> Coroutine[Any, Any, list[Decision]]:
        """Answer and record. `outputs`, if given, receives the model's own outputs for each row."""
        return self.path.decide(self.setup, requests, via, outputs)

    async def feedback(self, items: Sequence[FeedbackRequest]) -> FeedbackReply:
        failing = self.recorder.problem
        try:
            return await asyncio.to_thread(store_labels, self.setup, self.ledger, items)
        except UnknownDecision:
            # The decision may be waiting behind a stalled commit; a 404 would lose its label.
            if problem := failing or self.recorder.problem:
                raise Unavailable(f"labels cannot be stored now: {problem}") from None
            raise

    async def decision(self, decision_id: str) -> DecisionReply:
        found = None
        if decision_id.isascii() and decision_id.isalnum():
            found = await asyncio.to_thread(self.ledger.get, decision_id)
        if found is None:
            raise UnknownDecision(
                f"no decision has the id {decision_id[:64]!r}; use the `id` of a reply "
                "that is within the ledger's retention"
            )
        return describe(found)

    async def catch_up(self) -> None:
        await self._upkeep.catch_up()

    async def stats(self) -> dict[str, Any]:
        await self.catch_up()
        setup = self.setup
        policy = setup.guard.policy
        return {
            "config_version": setup.config_version,
            "config_error": self.reloader.problem if self.reloader else None,
            "policy": {"low": finite_or_none(policy.low), "high": finite_or_none(policy.high)},
            **await asyncio.to_thread(setup.monitor.stats),
            "guard": setup.guard.status(),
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
        thresholds.add_metric(["low"], setup.guard.policy.low)
        thresholds.add_metric(["high"], setup.guard.policy.high)
        yield thresholds
        yield GaugeMetricFamily(
            "keepgate_pending_examples", "Examples being answered.", value=self.path.pending
        )
        counters, link, auditor = self.path.counters, self.link, self.auditor
        for part in (counters, setup.monitor, setup.guard, link, auditor, self.recorder):
            yield from part.collect()
        if self.reloader:
            yield from self.reloader.collect()

    async def _apply(self, config: Config, content: bytes) -> Loaded:
        previous = self.setup
        if changed := config.ledger.needs_restart(previous.config.ledger):
            raise ConfigError(f"ledger.{changed} cannot change while serving; undo it, or restart")
        then = self.reload_hook(config) if self.reload_hook else None
        loaded = await asyncio.to_thread(load, config, content, previous, self._own_model)
        setup = await asyncio.to_thread(attach, loaded, self.ledger, previous)
        self.link.configure(config.cloud, labels=loaded.labels, catalog=loaded.catalog)
        self.auditor.configure(config.audit)
        self.setup = setup
        if then is not None:
            then()
        if setup.monitor is not previous.monitor:
            await self._upkeep.call(self._upkeep.save, previous)
        return loaded


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled() and (error := task.exception()):
        log.error("a background task had failed", exc_info=error)
