"""The queue before the edge model: who waits, for how long, and on which thread the model runs."""

import asyncio
import math
import threading
import time
from collections.abc import Sequence
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from keepgate.cascade.assess import Assessment
from keepgate.cascade.setup import Setup
from keepgate.cascade.turn import Job, take_turn
from keepgate.core.errors import Unavailable
from keepgate.core.memory import VISIT
from keepgate.core.messages import PredictRequest

QUICK_SECONDS = 0.005
"""A batch known to take less runs on the event loop: changing threads would cost more than it."""
STUCK_SECONDS = 300
"""A model that takes longer over one batch is not waited for."""
SWEEP_SECONDS = 0.1


class _Pace(NamedTuple):
    """Seconds of processor time, for a model that takes the same time on every input."""

    setup: Setup | None
    last_batch: float
    least_for_a_row: float


class Batcher:
    """Never waits for a batch to fill: requests gather only while the model is busy."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: list[Job] = []
        self._in_turn: list[Job] = []
        self._turn_began = 0.0
        self._busy = False
        self._pace = _Pace(None, math.inf, math.inf)
        self._row_seconds = 0.0
        """What a row took in the last turn, while there is a backlog; otherwise 0."""
        self._backlog = 0
        """The rows that a new request would wait for."""
        self._sweep: asyncio.TimerHandle | None = None
        self._handed_over: SimpleQueue[list[Job] | None] = SimpleQueue()
        work = partial(copy_context().run, self._work)
        threading.Thread(target=work, name="keepgate-model", daemon=True).start()

    def assess(
        self, setup: Setup, requests: Sequence[PredictRequest], keep_outputs: bool
    ) -> asyncio.Future[list[Assessment]]:
        max_wait, visit = setup.config.server.max_wait, VISIT.get()
        if self._backlog * self._row_seconds > max_wait:
            raise _too_slow(max_wait)
        done: asyncio.Future[list[Assessment]] = self._loop.create_future()
        deadline = time.monotonic() + max_wait
        job = Job(setup, requests, keep_outputs, done, deadline, visit.caller if visit else None)
        self._waiting.append(job)
        if self._row_seconds:
            self._backlog += job.next_rows
        if not self._busy:
            self._busy = True
            # One turn of the loop later, requests that arrived together are all waiting.
            self._loop.call_soon(self._hand_over)
        return done

    def close(self) -> None:
        if self._sweep is not None:
            self._sweep.cancel()
        self._handed_over.put(None)

    def _hand_over(self) -> None:
        jobs, self._waiting = self._waiting, []
        self._busy = bool(jobs)
        if jobs and self._is_quick(jobs):
            self._finish(jobs, self._run_timed(jobs))
        elif jobs:
            self._in_turn, self._turn_began = jobs, time.monotonic()
            self._handed_over.put(jobs)
            if self._sweep is None:
                self._sweep = self._loop.call_later(SWEEP_SECONDS, self._drop_unwanted)

    def _is_quick(self, jobs: list[Job]) -> bool:
        pace = self._pace
        if self._row_seconds or not all(job.setup is pace.setup for job in jobs):
            return False
        requests = [request for job in jobs for request in job.requests]
        return (
            all(request.tools is None for request in requests)
            and max(pace.last_batch, pace.least_for_a_row * len(requests)) < QUICK_SECONDS
        )

    def _run_timed(self, jobs: list[Job]) -> float:
        """Returns the seconds that each row took."""
        setup, began, started = jobs[0].setup, time.monotonic(), time.thread_time()
        # Refused rows never reach the model, so they say nothing about its speed.
        if not (rows := take_turn(jobs)):
            return 0.0
        if setup.edge.model is not None and setup.edge.model.steady:
            seconds = time.thread_time() - started
            least = self._pace.least_for_a_row if self._pace.setup is setup else math.inf
            self._pace = _Pace(setup, seconds, min(least, seconds / rows))
        return (time.monotonic() - began) / rows

    def _work(self) -> None:
        while (jobs := self._handed_over.get()) is not None:
            row_seconds = self._run_timed(jobs)
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._finish, jobs, row_seconds)
            del jobs

    def _finish(self, jobs: list[Job], row_seconds: float) -> None:
        unreached, begun = [], []
        for job in jobs:
            if job.done.done():
                continue
            if job.error is not None:
                job.done.set_exception(job.error)
                # Its traceback leads back to the job, and a cycle would keep the inputs alive.
                job.error = None
            elif len(job.rows) == len(job.requests):
                job.done.set_result(job.rows)
            elif job.caller is not None and job.caller.gone:
                job.done.set_exception(Unavailable("the caller left"))
            elif job.running:
                job.running, job.deadline = False, math.inf
                begun.append(job)
            else:
                unreached.append(job)
        self._in_turn = []
        if unreached or begun:
            # A long request goes to the back, so that it holds up no short one.
            self._waiting = unreached + self._waiting + begun
            self._backlog = sum(job.next_rows for job in self._waiting)
        self._row_seconds = row_seconds if unreached or begun else 0.0
        self._hand_over()

    def _drop_unwanted(self) -> None:
        """Ends the wait of those past their deadline, and of those whose caller has left."""
        now = time.monotonic()
        stuck = self._in_turn and now - self._turn_began > STUCK_SECONDS
        for job in (*self._in_turn, *self._waiting):
            if job.done.done():
                continue
            if job.running:
                if stuck:
                    problem = f"the edge model has not answered in {STUCK_SECONDS} s; restart it"
                    job.done.set_exception(Unavailable(problem))
                continue
            if job.caller is not None and job.caller.gone:
                job.done.set_exception(Unavailable("the caller left"))
            elif now > job.deadline or stuck:
                job.done.set_exception(_too_slow(job.setup.config.server.max_wait))
            else:
                continue
            self._backlog -= job.next_rows
        self._waiting = [job for job in self._waiting if not job.done.done()]
        self._sweep = None
        if self._busy:
            self._sweep = self._loop.call_later(SWEEP_SECONDS, self._drop_unwanted)


def _too_slow(max_wait: float) -> Unavailable:
    return Unavailable(
        f"the edge model is overloaded: the wait for it is over {max_wait:g} s (server.max_wait); "
        "try again shortly"
    )
