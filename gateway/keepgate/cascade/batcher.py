"""Runs the edge model on whatever is already waiting, without holding up the event loop."""

import asyncio
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from queue import SimpleQueue
from typing import Any, NamedTuple

from keepgate.cascade.assess import Assessment, assess_own_answer, prepare, run_model
from keepgate.cascade.setup import Setup
from keepgate.core.errors import BadItem, RequestError
from keepgate.core.messages import PredictRequest

QUICK_SECONDS = 0.005
"""A batch known to take less runs on the event loop: changing threads would cost more than it."""


@dataclass(slots=True)
class _Job:
    setup: Setup
    requests: Sequence[PredictRequest]
    keep_outputs: bool
    done: asyncio.Future[list[Assessment]]
    rows: list[Any] = field(default_factory=list)
    """Prepared examples at first, then assessments."""
    error: Exception | None = None


class _Pace(NamedTuple):
    """Seconds of processor time, for a model that takes the same time on every input."""

    setup: Setup | None
    last_batch: float
    least_for_a_row: float


class Batcher:
    """Never waits for a batch to fill: requests gather only while the model is busy."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: list[_Job] = []
        self._busy = False
        self._pace = _Pace(None, math.inf, math.inf)
        self._handed_over: SimpleQueue[list[_Job] | None] = SimpleQueue()
        threading.Thread(target=self._work, name="keepgate-model", daemon=True).start()

    def assess(
        self, setup: Setup, requests: Sequence[PredictRequest], keep_outputs: bool
    ) -> asyncio.Future[list[Assessment]]:
        done: asyncio.Future[list[Assessment]] = self._loop.create_future()
        self._waiting.append(_Job(setup, requests, keep_outputs, done))
        if not self._busy:
            self._busy = True
            # One turn of the loop later, requests that arrived together are all waiting.
            self._loop.call_soon(self._hand_over)
        return done

    def close(self) -> None:
        self._handed_over.put(None)

    def _hand_over(self) -> None:
        jobs, self._waiting = self._waiting, []
        self._busy = bool(jobs)
        if jobs and self._is_quick(jobs):
            self._run_timed(jobs)
            self._finish(jobs)
        elif jobs:
            self._handed_over.put(jobs)

    def _is_quick(self, jobs: list[_Job]) -> bool:
        pace = self._pace
        requests = [request for job in jobs for request in job.requests]
        return (
            all(job.setup is pace.setup for job in jobs)
            and all(request.tools is None for request in requests)
            and max(pace.last_batch, pace.least_for_a_row * len(requests)) < QUICK_SECONDS
        )

    def _run_timed(self, jobs: list[_Job]) -> None:
        setup, started = jobs[0].setup, time.thread_time()
        _run(jobs)
        # Refused rows never reach the model, so they say nothing about its speed.
        rows = sum(len(job.requests) for job in jobs if job.error is None)
        if rows and setup.edge.model is not None and setup.edge.model.steady:
            seconds = time.thread_time() - started
            least = self._pace.least_for_a_row if self._pace.setup is setup else math.inf
            self._pace = _Pace(setup, seconds, min(least, seconds / rows))

    def _work(self) -> None:
        while (jobs := self._handed_over.get()) is not None:
            for _, group in groupby(jobs, key=lambda job: id(job.setup)):
                self._run_timed(list(group))
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._finish, jobs)

    def _finish(self, jobs: list[_Job]) -> None:
        for job in jobs:
            if job.done.cancelled():
                continue
            if job.error is not None:
                job.done.set_exception(job.error)
            else:
                job.done.set_result(job.rows)
        self._hand_over()


def _run(jobs: list[_Job]) -> None:
    setup = jobs[0].setup
    model = setup.edge.model
    for job in jobs:
        try:
            for request in job.requests:
                job.rows.append(
                    prepare(setup, model, request) if model else assess_own_answer(setup, request)
                )
        except RequestError as error:
            job.error = BadItem(len(job.rows), str(error))
        except Exception as error:
            job.error = error
    if model is None:
        return

    sound = [job for job in jobs if job.error is None]
    requests = [request for job in sound for request in job.requests]
    prepared = [example for job in sound for example in job.rows]
    keep_outputs = any(job.keep_outputs for job in sound)
    size = setup.config.edge.max_batch
    assessments: list[Assessment] = []
    for at in range(0, len(requests), size):
        part = slice(at, at + size)
        assessments += run_model(setup, model, requests[part], prepared[part], keep_outputs)
    remaining = iter(assessments)
    for job in sound:
        job.rows = list(islice(remaining, len(job.requests)))
