"""The queue in front of a blocking edge backend: batching, deadlines, and the model's thread.

Work is done in turns. A turn takes the waiting requests in order, and runs their examples in
batches until TURN_SECONDS have passed.
"""

import asyncio
import math
import threading
from abc import abstractmethod
from collections.abc import Sequence
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from time import monotonic, thread_time
from typing import Any, NamedTuple

from keepgate.core.errors import BadItem, RequestError, Unavailable
from keepgate.core.memory import REQUEST_MEMORY, Caller
from keepgate.core.messages import PredictRequest
from keepgate.edge.backend import Assessment, EdgeBackend

TURN_SECONDS = 0.1
"""A turn starts no example after this long, so that replies go out and new requests get in."""
QUICK_SECONDS = 0.005
"""A batch known to take less runs on the event loop, since changing threads would cost more."""
STUCK_SECONDS = 300
"""When one turn takes longer, the model counts as stuck, and its callers get an error."""
SWEEP_SECONDS = 0.1
"""How often waiting requests are checked for a passed deadline or a caller who has left."""
MAX_BATCH_BYTES = 16 * 2**20
"""The size of a batch's prepared examples. A small file can become a large tensor."""
MAX_OUTPUT_BYTES = 32 * 2**20
"""The size of the model's output tensors that are kept for one request."""


@dataclass(eq=False)
class BatchedBackend(EdgeBackend):
    """A backend whose work blocks. Subclasses give the two steps, and the batcher calls them."""

    batcher: "Batcher"
    max_batch: int
    max_wait: float
    steady: bool = field(default=False, init=False)
    """Every example takes about the same time, so a batch's time can be predicted."""
    sizes_vary: bool = field(default=False, init=False)
    """Prepared examples differ in size, so each must be measured."""

    def assess(
        self, requests: Sequence[PredictRequest], via: tuple[str, ...], keep_outputs: bool
    ) -> asyncio.Future[list[Assessment]]:
        return self.batcher.submit(self, requests, keep_outputs)

    @abstractmethod
    def prepare(self, request: PredictRequest) -> Any:
        """Checks and converts one request before it joins a batch. Raises RequestError."""

    @abstractmethod
    def run(
        self, requests: Sequence[PredictRequest], prepared: list[Any], keep_outputs: bool
    ) -> list[Assessment]:
        """Assesses one batch. Never raises."""


@dataclass(slots=True)
class _Job:
    """The examples of one call to `assess`."""

    backend: BatchedBackend
    requests: Sequence[PredictRequest]
    keep_outputs: bool
    result: asyncio.Future[list[Assessment]]
    deadline: float
    """The time by which its first example must start."""
    caller: Caller | None
    running: bool = False
    rows: list[Assessment] = field(default_factory=list)
    error: Exception | None = None

    @property
    def next_batch_size(self) -> int:
        return min(len(self.requests) - len(self.rows), self.backend.max_batch)


class _Timing(NamedTuple):
    """The processor time that a steady backend has taken."""

    backend: BatchedBackend | None
    last_turn_seconds: float
    min_row_seconds: float


class Batcher:
    """Never waits for a batch to fill: requests gather only while the model is busy.

    A cascade keeps one batcher through every reload, so its model never runs on two threads.
    """

    def __init__(self) -> None:
        self._waiting: list[_Job] = []
        self._in_turn: list[_Job] = []
        self._turn_began = 0.0
        self._busy = False
        self._timing = _Timing(None, math.inf, math.inf)
        self._row_seconds = 0.0
        """The time per row in the faster of the last two turns; 0 while there is no backlog."""
        self._previous_row_seconds = math.inf
        self._backlog = 0
        """The number of rows that a new request would wait for."""
        self._sweep_timer: asyncio.TimerHandle | None = None
        self._thread_turns: SimpleQueue[list[_Job] | None] = SimpleQueue()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        work = partial(copy_context().run, self._run_thread)
        # It starts with the first turn, so a cascade that is never asked has no thread.
        self._thread = threading.Thread(target=work, name="keepgate-model", daemon=True)

    def close(self) -> None:
        if self._sweep_timer is not None:
            self._sweep_timer.cancel()
        self._thread_turns.put(None)

    def submit(
        self, backend: BatchedBackend, requests: Sequence[PredictRequest], keep_outputs: bool
    ) -> asyncio.Future[list[Assessment]]:
        if self._backlog * self._row_seconds > backend.max_wait:
            raise _overloaded(backend.max_wait)
        result: asyncio.Future[list[Assessment]] = self._loop.create_future()
        memory, deadline = REQUEST_MEMORY.get(), monotonic() + backend.max_wait
        caller = memory.caller if memory else None
        job = _Job(backend, requests, keep_outputs, result, deadline, caller)
        self._waiting.append(job)
        if self._row_seconds:
            self._backlog += job.next_batch_size
        if not self._busy:
            self._busy = True
            self._loop.call_soon(self._gather, 1, backend.max_batch)
        return result

    def _gather(self, seen: int, enough: int) -> None:
        """Starts a turn once an iteration of the event loop brings no more requests.

        A request reaches the batcher one iteration after it is read. Starting sooner would leave
        the last few requests to a small batch of their own.
        """
        if seen < len(self._waiting) < enough:
            self._loop.call_soon(self._gather, len(self._waiting), enough)
        else:
            self._start_turn()

    def _start_turn(self) -> None:
        jobs, self._waiting = self._waiting, []
        self._busy = bool(jobs)
        if jobs and self._is_quick(jobs):
            self._finish_turn(jobs, self._run_turn(jobs))
        elif jobs:
            self._in_turn, self._turn_began = jobs, monotonic()
            self._thread_turns.put(jobs)
            if self._thread.ident is None:
                self._thread.start()
            if self._sweep_timer is None:
                self._sweep_timer = self._loop.call_later(SWEEP_SECONDS, self._sweep)

    def _is_quick(self, jobs: list[_Job]) -> bool:
        timing = self._timing
        if self._row_seconds or not all(job.backend is timing.backend for job in jobs):
            return False
        requests = [request for job in jobs for request in job.requests]
        expected = max(timing.last_turn_seconds, timing.min_row_seconds * len(requests))
        return expected < QUICK_SECONDS and all(request.tools is None for request in requests)

    def _run_thread(self) -> None:
        while (jobs := self._thread_turns.get()) is not None:
            row_seconds = self._run_turn(jobs)
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._finish_turn, jobs, row_seconds)
            # Frees the inputs while the thread waits.
            del jobs

    def _run_turn(self, jobs: list[_Job]) -> float:
        """Returns the elapsed seconds per row."""
        backend, began, cpu_began = jobs[0].backend, monotonic(), thread_time()
        batch, until = _Batch(backend), began + TURN_SECONDS
        for job in jobs:
            if job.backend is not backend:
                break
            if job.result.done() or (job.caller is not None and job.caller.gone):
                continue
            if not batch.add(job, until):
                break
        batch.run()
        # Refused rows never reach the model, so they say nothing about its speed.
        if not (rows := batch.rows_run):
            return 0.0
        if backend.steady:
            seconds = thread_time() - cpu_began
            fastest = self._timing.min_row_seconds if self._timing.backend is backend else math.inf
            self._timing = _Timing(backend, seconds, min(fastest, seconds / rows))
        return (monotonic() - began) / rows

    def _finish_turn(self, jobs: list[_Job], row_seconds: float) -> None:
        unstarted, unfinished = [], []
        for job in jobs:
            if job.result.done():
                continue
            if job.error is not None:
                job.result.set_exception(job.error)
                # The traceback refers to the job, and that cycle would keep the inputs alive.
                job.error = None
            elif len(job.rows) == len(job.requests):
                job.result.set_result(job.rows)
            elif job.caller is not None and job.caller.gone:
                job.result.set_exception(Unavailable("the caller left"))
            elif job.running:
                job.running, job.deadline = False, math.inf
                unfinished.append(job)
            else:
                unstarted.append(job)
        self._in_turn = []
        if unstarted or unfinished:
            # A long request goes to the back, so that it holds up no short one.
            self._waiting = unstarted + self._waiting + unfinished
            self._backlog = sum(job.next_batch_size for job in self._waiting)
        # One stalled turn, as while a head trains, must not make the whole queue look hopeless.
        faster = min(row_seconds, self._previous_row_seconds)
        self._previous_row_seconds = row_seconds or self._previous_row_seconds
        self._row_seconds = faster if unstarted or unfinished else 0.0
        self._start_turn()

    def _sweep(self) -> None:
        """Fails each job whose deadline has passed, caller has left, or model is stuck."""
        now = monotonic()
        stuck = self._in_turn and now - self._turn_began > STUCK_SECONDS
        for job in (*self._in_turn, *self._waiting):
            if job.result.done():
                continue
            if job.running:
                if stuck:
                    problem = f"the edge model has not answered in {STUCK_SECONDS} s; restart it"
                    job.result.set_exception(Unavailable(problem))
                continue
            if job.caller is not None and job.caller.gone:
                job.result.set_exception(Unavailable("the caller left"))
            elif now > job.deadline or stuck:
                job.result.set_exception(_overloaded(job.backend.max_wait))
            else:
                continue
            self._backlog -= job.next_batch_size
        self._waiting = [job for job in self._waiting if not job.result.done()]
        self._sweep_timer = None
        if self._busy:
            self._sweep_timer = self._loop.call_later(SWEEP_SECONDS, self._sweep)


class _Batch:
    """Prepared examples that have yet to run. The three lists have one entry for each example."""

    def __init__(self, backend: BatchedBackend) -> None:
        self.rows_run = 0
        self._backend = backend
        self._jobs: list[_Job] = []
        self._requests: list[PredictRequest] = []
        self._prepared: list[Any] = []
        self._bytes = 0
        self._example_bytes: int | None = None

    def add(self, job: _Job, until: float) -> bool:
        """Adds the job's examples, and runs the batch whenever it is full. False after `until`."""
        job.running, backend = True, self._backend
        for index in range(len(job.rows), len(job.requests)):
            request = job.requests[index]
            try:
                example = backend.prepare(request)
                if self._example_bytes is None or backend.sizes_vary:
                    self._example_bytes = _array_bytes(example)
                self._bytes += self._example_bytes
                self._jobs.append(job)
                self._requests.append(request)
                self._prepared.append(example)
            except RequestError as error:
                job.error = BadItem(index, str(error))
            except Exception as error:
                job.error = error
            if job.error is not None:
                self._remove(job)
            elif len(self._jobs) >= backend.max_batch or self._bytes >= MAX_BATCH_BYTES:
                self.run()
            if monotonic() > until:
                return False
            if job.error is not None:
                break
        return True

    def _remove(self, job: _Job) -> None:
        while self._jobs and self._jobs[-1] is job:
            del self._jobs[-1], self._requests[-1], self._prepared[-1]

    def run(self) -> None:
        jobs, requests, prepared = self._jobs, self._requests, self._prepared
        if not jobs:
            return
        self._jobs, self._requests, self._prepared, self._bytes = [], [], [], 0
        keep_outputs = any(job.keep_outputs for job in jobs)
        rows = self._backend.run(requests, prepared, keep_outputs)
        for job, row in zip(jobs, rows, strict=True):
            job.rows.append(row)
            if keep_outputs and not job.keep_outputs:
                row.outputs = None
        self.rows_run += len(rows)
        # Only the last job can have more examples to come.
        if job.keep_outputs and len(job.requests) > len(job.rows):
            _check_output_size(job)


def _check_output_size(job: _Job) -> None:
    row_bytes = _array_bytes(job.rows[-1].outputs)
    if row_bytes * len(job.requests) > MAX_OUTPUT_BYTES:
        job.error = RequestError(
            f"the model's outputs for these rows would be over {MAX_OUTPUT_BYTES >> 20} MiB; send "
            f"at most {max(MAX_OUTPUT_BYTES // row_bytes, 1)} rows, or ask for `prediction` alone"
        )


def _array_bytes(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple) and len(value) <= 64:
        return sum(getattr(part, "nbytes", 0) for part in value)
    return int(getattr(value, "nbytes", 0))


def _overloaded(max_wait: float) -> Unavailable:
    return Unavailable(
        f"the edge model is overloaded: the wait for it is over {max_wait:g} s (server.max_wait); "
        "try again shortly"
    )
