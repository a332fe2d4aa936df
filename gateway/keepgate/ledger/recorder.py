"""Group commit: decisions that arrive during one commit share the next."""

import asyncio
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from keepgate.core.decision import Decision
from keepgate.core.errors import Unavailable
from keepgate.core.threads import disable_wakeup_preemption
from keepgate.ledger import codec
from keepgate.ledger.database import Unstorable
from keepgate.ledger.protocol import DecisionWriter

log = logging.getLogger(__name__)

MAX_HELD_BYTES = 64_000_000
"""For decisions whose replies have gone, and that wait for the ledger."""
CLOSING_SECONDS = 10.0
_RETRY_SECONDS = 0.25
_ROWS_PER_COMMIT = 2000
_BYTES_PER_COMMIT = 1_000_000
_OBJECT_BYTES, _OBJECT_FACTOR = 500, 4
"""A decision's size in memory: a fixed part, and a multiple of its record's length."""


@dataclass(slots=True)
class _Call:
    decisions: Sequence[Decision]
    future: asyncio.Future[bool]
    held_bytes: int = 0
    """Above 0 once its caller no longer waits for the commit."""


class Recorder:
    """Commits on its own thread. While the ledger fails or stalls, it holds decisions for later."""

    def __init__(self, ledger: DecisionWriter, timeout: float = 2.0) -> None:
        self.unrecorded = 0
        """Decisions that were answered and will never be in the ledger."""
        self.held = self.held_bytes = 0
        self.problem: str | None = None
        """Why replies do not wait for their commit; None while they do."""
        self._ledger, self._timeout = ledger, timeout
        self._lock = threading.Lock()
        self._queue: deque[_Call] = deque()
        """Oldest first. A call stays here until its commit is over."""
        self._started, self._ever_held = 0.0, 0
        self._closed = self._overflowing = False
        self._given_up = threading.Event()
        self._timer_loop: asyncio.AbstractEventLoop | None = None
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="keepgate-ledger", daemon=True)
        self._thread.start()

    def record(self, decisions: Sequence[Decision]) -> asyncio.Future[bool]:
        """Whether the decisions are committed. Never raises, and waits on no stalled commit."""
        loop = asyncio.get_running_loop()
        call = _Call(decisions, loop.create_future())
        with self._lock:
            if self._closed or (self.problem is not None and not self._hold(call)):
                self._lose(call)
                call.future.set_result(False)
                return call.future
            if not self._queue:
                self._started = time.monotonic()
                self._wakeups.put(True)
            self._queue.append(call)
        if call.held_bytes:
            call.future.set_result(False)
        elif self._timer_loop is not loop:
            # One timer for all calls, which costs less than a timeout on each.
            self._timer_loop = loop
            loop.call_later(self._timeout, self._check_timeout, loop)
        return call.future

    async def stored_so_far(self, patience: float) -> bool:
        """Whether all the decisions that are held now reach the ledger within this time."""
        wanted, deadline = self._ever_held, time.monotonic() + patience
        while self.held and self._ever_held - self.held < wanted:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(0.02)
        return True

    def find_held(self, decision_id: str) -> Decision | None:
        with self._lock:
            calls = list(self._queue) if self.held else []
        return next((d for call in calls for d in call.decisions if d.id == decision_id), None)

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(
            "keepgate_unrecorded_decisions",
            "Decisions that were answered, but that the ledger could not store.",
            self.unrecorded,
        )
        yield GaugeMetricFamily(
            "keepgate_ledger_up", "Whether the last commit succeeded.", self.problem is None
        )
        yield GaugeMetricFamily(
            "keepgate_ledger_held_decisions",
            "Decisions that were answered, and wait in memory for the ledger.",
            self.held,
        )

    async def aclose(self) -> None:
        """Commit what is waiting, and stop. The ledger stays open."""
        self._closed = True
        self._wakeups.put(False)
        await asyncio.to_thread(self._thread.join, CLOSING_SECONDS)
        self._given_up.set()
        with self._lock:
            left = sum(len(call.decisions) for call in self._queue)
        if left:
            log.error("stopping with %d decisions unrecorded: %s", left, self.problem)

    def _work(self) -> None:
        # Preempting the event loop would only contend for the GIL, and make the groups smaller.
        disable_wakeup_preemption()
        running = True
        while running:
            running = self._wakeups.get()
            while not self._given_up.is_set() and (calls := self._next_group()):
                try:
                    self._commit(calls)
                except Unavailable as error:
                    self._stop_waiting(str(error))
                    self._given_up.wait(_RETRY_SECONDS)

    def _next_group(self) -> list[_Call]:
        """A long backlog goes in parts, so that labels and other replicas get their turn."""
        calls: list[_Call] = []
        rows = size = 0
        with self._lock:
            self._started = time.monotonic()
            if not self.held:
                return list(self._queue)
            for call in self._queue:
                calls.append(call)
                rows, size = rows + len(call.decisions), size + call.held_bytes
                if rows >= _ROWS_PER_COMMIT or size >= _BYTES_PER_COMMIT:
                    break
        return calls

    def _commit(self, calls: list[_Call]) -> None:
        try:
            self._ledger.append([decision for call in calls for decision in call.decisions])
        except Exception as error:
            if isinstance(error, Unavailable) and not isinstance(error, Unstorable):
                raise
            if len(calls) == 1:
                log.error("a decision cannot be stored: %s", error)
                self._finish(calls, False)
                return
            # Not a failure of storage: retry singly, so one bad value fails only its own call.
            for call in calls:
                self._commit([call])
        else:
            self._finish(calls, True)

    def _finish(self, calls: list[_Call], committed: bool) -> None:
        with self._lock:
            for call in calls:
                self._queue.popleft()
                if not committed:
                    self._lose(call)
                if call.held_bytes:
                    self.held -= len(call.decisions)
                    self.held_bytes -= call.held_bytes
            # Replies wait again once the next commit can take all that is left.
            if self.problem is not None and self.held_bytes < _BYTES_PER_COMMIT:
                log.warning("the ledger works again; %d decisions went unrecorded", self.unrecorded)
                self.problem, self._overflowing = None, False
        _release(calls, committed)

    def _lose(self, call: _Call) -> None:
        self.unrecorded += len(call.decisions)
        self._ledger.note_lost(call.decisions)

    def _hold(self, call: _Call, force: bool = False) -> bool:
        size = 1 + sum(map(_size, call.decisions))
        if self.held_bytes + size > MAX_HELD_BYTES and not force:
            if not self._overflowing:
                log.error("no room is left to hold decisions for the ledger; new ones are lost")
            self._overflowing = True
            return False
        call.held_bytes = size
        self.held_bytes += size
        self.held += len(call.decisions)
        self._ever_held += len(call.decisions)
        return True

    def _stop_waiting(self, problem: str) -> None:
        with self._lock:
            first, waiting = self.problem is None, []
            if not self._queue:
                return
            if first:
                waiting = [call for call in self._queue if not call.held_bytes]
            for call in waiting:
                # These were in memory already, within the limits on pending requests.
                self._hold(call, force=True)
            self.problem = problem
        if first:
            log.error("answering without waiting for the ledger: %s", problem)
        _release(waiting, False)

    def _check_timeout(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            waited_on = bool(self._queue) and self.problem is None
            left = self._started + self._timeout - time.monotonic()
        if waited_on and left > 0:
            loop.call_later(left, self._check_timeout, loop)
            return
        self._timer_loop = None
        if waited_on:
            self._stop_waiting(
                f"a commit has taken over {self._timeout:g} s; check the ledger's storage"
            )


def _size(decision: Decision) -> int:
    size = sum(
        len(part or b"") for part in (decision.logits, decision.input, decision.audit_request)
    )
    with suppress(Exception):  # Its commit will fail in the same way, and say why.
        size += _OBJECT_FACTOR * len(codec.pack(decision))
    return size + _OBJECT_BYTES


def _release(calls: list[_Call], committed: bool) -> None:
    for loop in {call.future.get_loop() for call in calls}:
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(_resolve, loop, calls, committed)


def _resolve(loop: asyncio.AbstractEventLoop, calls: list[_Call], committed: bool) -> None:
    for call in calls:
        if call.future.get_loop() is loop and not call.future.done():
            call.future.set_result(committed)
