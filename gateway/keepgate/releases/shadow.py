"""Runs a candidate on copies of live requests, after their replies have gone."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from keepgate.cascade.context import context_and_episode
from keepgate.cascade.coverage import Coverage
from keepgate.cascade.setup import Setup
from keepgate.cloud.relay import Relay
from keepgate.core.decision import Decision
from keepgate.core.errors import KeepgateError
from keepgate.core.logs import error_location
from keepgate.core.messages import PredictRequest
from keepgate.core.policy import Reason
from keepgate.edge.backend import Assessment
from keepgate.edge.batcher import BatchedBackend
from keepgate.edge.chat_server import ChatRequest
from keepgate.ledger.protocol import ShadowAnswer, ShadowStore
from keepgate.monitor.sources import PROBABILITY_FIELD, was_drawn

log = logging.getLogger(__name__)

MAX_WAITING, MAX_WAITING_BYTES = 4096, 16 * 2**20
MAX_REQUESTS = 50_000
_BATCH_SIZE = 32
_PAUSE_FACTOR = 2.0
"""The pause after each batch, as a multiple of the processor time that it took."""
_IDLE_SECONDS = 0.1
_OBJECT_BYTES = 32


class ShadowRunner:
    """Sees only requests that were drawn for a label, and skips those it has no time for."""

    def __init__(self, setup: Setup, store: ShadowStore, trial: str) -> None:
        self.setup, self.trial = setup, trial
        self._coverage = Coverage(setup)
        self.stored = self.skipped = 0
        self.problem: str | None = None
        self._store, self._source = store, setup.config.guard.source
        self._waiting: deque[tuple[str, PredictRequest, int]] = deque()
        self._bytes = self._offered = self._unreachable = 0
        self._min_probability = 1.0

    def offer(self, requests: Sequence[PredictRequest], decisions: Sequence[Decision]) -> None:
        """Runs on the request path, so it only queues copies."""
        for request, decision in zip(requests, decisions, strict=True):
            probability = getattr(decision, PROBABILITY_FIELD[self._source])
            self._offered += 1
            self._unreachable += not probability
            self._min_probability = min(self._min_probability, probability or 1.0)
            if not was_drawn(decision, self._source):
                continue
            full = len(self._waiting) >= MAX_WAITING or self._bytes >= MAX_WAITING_BYTES
            if full or self.stored >= MAX_REQUESTS:
                self.skipped += 1
                continue
            copy, size = _detached(request)
            self._waiting.append((decision.id, copy, size))
            self._bytes += size

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(
                    await self._run_batch() * _PAUSE_FACTOR if self._waiting else _IDLE_SECONDS
                )
        finally:
            await self.setup.backend.aclose()

    async def _run_batch(self) -> float:
        """Returns the seconds of work."""
        backend = self.setup.backend
        count = min(len(self._waiting), _BATCH_SIZE if isinstance(backend, BatchedBackend) else 1)
        ids, requests, sizes = zip(*(self._waiting.popleft() for _ in range(count)), strict=True)
        self._bytes -= sum(sizes)
        try:
            if isinstance(backend, BatchedBackend):
                # Not through a batcher, which may run a quick model on the event loop.
                rows, seconds = await asyncio.to_thread(self._assess_blocking, backend, requests)
            else:
                began = time.monotonic()
                rows = await backend.assess(requests, via=(), keep_outputs=False)
                seconds = time.monotonic() - began
            answers = list(zip(ids, map(self._answer, requests, rows), strict=True))
            await asyncio.to_thread(self._store.add_shadow_answers, self.trial, answers)
        except Exception as error:
            self.skipped += count
            self._log_failure(error)
            return _IDLE_SECONDS
        self.stored += count
        return seconds

    def _answer(self, request: PredictRequest, row: Assessment) -> ShadowAnswer:
        """With the vetoes that the request path would add, were the candidate in force."""
        context, _ = context_and_episode(self.setup.edge, request, row.server_model)
        reason = self._coverage.veto(context, row.prediction) or row.reason
        kept, servable = reason == Reason.CONFIDENT, bool(reason <= Reason.UNCERTAIN)
        unreachable = self._unreachable / self._offered
        return ShadowAnswer(row.prediction, kept, self._min_probability, unreachable, servable)

    def _assess_blocking(
        self, backend: BatchedBackend, requests: Sequence[PredictRequest]
    ) -> tuple[list[Assessment], float]:
        """The rows and their processor time. An unreadable input counts as not kept."""
        began = time.thread_time()
        rows, prepared = [Assessment(Reason.EDGE_FAILED)] * len(requests), {}
        for index, request in enumerate(requests):
            # A candidate with a model can be tried where callers still send their own answers.
            if self.setup.edge.model is not None:
                request = msgspec.structs.replace(request, edge=None)
            try:
                prepared[index] = backend.prepare(request)
            except KeepgateError as error:
                self._log_failure(error)
        indexes = list(prepared)
        for start in range(0, len(indexes), backend.max_batch):
            batch = indexes[start : start + backend.max_batch]
            assessed = backend.run(
                [requests[i] for i in batch], [prepared[i] for i in batch], keep_outputs=False
            )
            for index, row in zip(batch, assessed, strict=True):
                rows[index] = row
        return rows, time.thread_time() - began

    def _log_failure(self, error: Exception) -> None:
        if self.problem is None:
            log.warning("the candidate failed on a request: %s", error_location(error))
        # The error itself may quote a caller's input.
        self.problem = "it failed on some requests; the log says why"


def _detached(request: PredictRequest) -> tuple[PredictRequest, int]:
    """A copy that holds on to no buffer of the caller's, and about its size."""
    copy = msgspec.structs.replace(request, input=_copied(request.input))
    if isinstance(copy, ChatRequest):
        copy.relay, copy.edge_reply = Relay(), None
    return copy, sum(map(_size, (copy.input, copy.messages, copy.tools, copy.edge)))


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _copied(part) for name, part in value.items()}
    return value.copy() if isinstance(value, np.ndarray | msgspec.Raw) else value


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple) and value:
        alike = not isinstance(value[0], dict | str)
        return len(value) * _size(value[0]) if alike else sum(map(_size, value))
    if isinstance(value, str | bytes | msgspec.Raw):
        return len(value)
    return int(getattr(value, "nbytes", _OBJECT_BYTES))
