"""Group commit: decisions that arrive during one commit share the next."""

import asyncio
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from keepgate.core.decision import Decision
from keepgate.core.errors import KeepgateError
from keepgate.ledger.protocol import DecisionWriter

log = logging.getLogger(__name__)

_MAX_BACKLOG = 5000
"""Decisions held in memory for a stalled ledger, after their replies have gone."""

_Call = tuple[Sequence[Decision], asyncio.Future[bool]]


class Recorder:
    """Commits on its own thread. When the ledger fails or stalls, callers are let go."""

    def __init__(self, ledger: DecisionWriter, timeout: float = 2.0) -> None:
        self.unrecorded = 0
        """Decisions that were answered and are not in the ledger."""
        self.problem: str | None = None
        """Why the last commit failed; None if it succeeded."""
        self._ledger, self._timeout = ledger, timeout
        self._lock = threading.Lock()
        self._waiting: list[_Call] = []
        self._committing: list[_Call] = []
        self._backlog, self._started = 0, 0.0
        self._busy = self._stalled = self._closed = False
        self._watched: asyncio.AbstractEventLoop | None = None
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="keepgate-ledger", daemon=True)
        self._thread.start()

    async def record(self, decisions: Sequence[Decision]) -> bool:
        """Whether the decisions are committed. Never raises, and waits on no stalled commit."""
        return await self.submit(decisions)

    def submit(self, decisions: Sequence[Decision]) -> asyncio.Future[bool]:
        """`record` as a future, for callers that have no task."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[bool] = loop.create_future()
        with self._lock:
            if self._closed or (self._stalled and self._backlog >= _MAX_BACKLOG):
                self.unrecorded += len(decisions)
                future.set_result(False)
                return future
            self._waiting.append((decisions, future))
            self._backlog += len(decisions)
            if self._stalled:
                future.set_result(False)
                return future
            idle, self._busy = not self._busy, True
            if idle:
                self._started = time.monotonic()
        if idle:
            self._wakeups.put(True)
        if self._watched is not loop:
            # One timer for all calls, which costs less than a timeout on each.
            self._watched = loop
            loop.call_later(self._timeout, self._watch, loop)
        return future

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(
            "keepgate_unrecorded_decisions",
            "Decisions that were answered, but that the ledger could not store.",
            self.unrecorded,
        )
        yield GaugeMetricFamily(
            "keepgate_ledger_up", "Whether the last commit succeeded.", self.problem is None
        )

    async def aclose(self) -> None:
        """Commit what is waiting, and stop. The ledger stays open."""
        self._closed = True
        self._wakeups.put(False)
        await asyncio.to_thread(self._thread.join, 2 * self._timeout)

    def _work(self) -> None:
        if sys.platform == "linux":
            # When woken, this thread lets the event loop finish its turn: cutting in would only
            # bounce off the GIL, and make for smaller groups.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        running = True
        while running:
            running = self._wakeups.get()
            while calls := self._take():
                self._commit(calls)

    def _take(self) -> list[_Call]:
        with self._lock:
            calls = self._committing = self._waiting
            self._waiting, self._busy, self._stalled = [], bool(calls), False
            self._backlog, self._started = 0, time.monotonic()
        return calls

    def _commit(self, calls: list[_Call]) -> None:
        decisions = [decision for group, _ in calls for decision in group]
        try:
            self._ledger.append(decisions)
        except Exception as error:
            if len(calls) > 1 and not isinstance(error, KeepgateError):
                # Not a failure of storage: one caller's odd value must not sink the others.
                for call in calls:
                    self._commit([call])
                return
            with self._lock:
                self.unrecorded += len(decisions)
            self._report(str(error))
            _release(calls, False)
        else:
            self._report(None)
            _release(calls, True)

    def _report(self, problem: str | None) -> None:
        if problem is None and self.problem is not None:
            log.warning("the ledger works again; %d decisions went unrecorded", self.unrecorded)
        elif problem is not None and self.problem is None:
            log.error("answering without recording: %s", problem)
        self.problem = problem

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            left = self._started + self._timeout - time.monotonic()
            if self._busy and left > 0:
                loop.call_later(left, self._watch, loop)
                return
            self._watched = None
            if not self._busy:
                return
            # These are not counted as unrecorded: their commits may yet succeed.
            self._stalled = True
            calls = self._committing + self._waiting
            self._report(f"a commit has taken over {self._timeout:g} s; check the ledger's storage")
        _release(calls, False)


def _release(calls: list[_Call], committed: bool) -> None:
    for loop in {future.get_loop() for _, future in calls}:
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(_resolve, loop, calls, committed)


def _resolve(loop: asyncio.AbstractEventLoop, calls: list[_Call], committed: bool) -> None:
    for _, future in calls:
        if future.get_loop() is loop and not future.done():
            future.set_result(committed)
