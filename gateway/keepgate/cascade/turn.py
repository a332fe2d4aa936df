"""One turn of the edge model: waiting examples, in batches bounded in number, bytes and time."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from keepgate.cascade.assess import Assessment, assess_own_answer, prepare, run_model
from keepgate.cascade.setup import Setup
from keepgate.core.errors import BadItem, RequestError
from keepgate.core.memory import Caller
from keepgate.core.messages import PredictRequest

TURN_SECONDS = 0.1
"""After this long no more examples are taken up, so that replies go out and newcomers get in."""
MAX_BATCH_BYTES = 16 * 2**20
"""Of prepared examples. A small file can become a large tensor."""
MAX_OUTPUT_BYTES = 32 * 2**20
"""Of the model's own outputs, kept for one request."""


@dataclass(slots=True)
class Job:
    """One request's examples."""

    setup: Setup
    requests: Sequence[PredictRequest]
    keep_outputs: bool
    done: asyncio.Future[list[Assessment]]
    deadline: float
    """For its first example to be taken up."""
    caller: Caller | None
    running: bool = False
    rows: list[Assessment] = field(default_factory=list)
    error: Exception | None = None

    @property
    def next_rows(self) -> int:
        return min(len(self.requests) - len(self.rows), self.setup.config.edge.max_batch)


def take_turn(jobs: list[Job]) -> int:
    """Works through the jobs in order until the time is up. Returns how many rows it assessed."""
    batch, until = _Batch(jobs[0].setup), monotonic() + TURN_SECONDS
    for job in jobs:
        if job.setup is not batch.setup:
            break
        if job.done.done() or (job.caller is not None and job.caller.gone):
            continue
        if not batch.take(job, until):
            break
    batch.run()
    return batch.assessed


class _Batch:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.assessed = 0
        self._model = setup.edge.model
        self._most = setup.config.edge.max_batch
        self._jobs: list[Job] = []
        self._requests: list[PredictRequest] = []
        self._prepared: list[Any] = []
        self._bytes = self._last_bytes = 0

    def take(self, job: Job, until: float) -> bool:
        """Adds the job's examples, and runs whenever it is full. False once the time is up."""
        job.running, model = True, self._model
        for index in range(len(job.rows), len(job.requests)):
            request = job.requests[index]
            try:
                if model is None:
                    job.rows.append(assess_own_answer(self.setup, request))
                    self.assessed += 1
                else:
                    example = prepare(self.setup, model, request)
                    if not (self._last_bytes and model.steady):
                        self._last_bytes = _size(example)
                    self._bytes += self._last_bytes
                    self._jobs.append(job)
                    self._requests.append(request)
                    self._prepared.append(example)
            except RequestError as error:
                job.error = BadItem(index, str(error))
            except Exception as error:
                job.error = error
            if job.error is not None:
                self._forget(job)
            elif len(self._jobs) >= self._most or self._bytes >= MAX_BATCH_BYTES:
                self.run()
            if monotonic() > until:
                return False
            if job.error is not None:
                break
        return True

    def _forget(self, job: Job) -> None:
        while self._jobs and self._jobs[-1] is job:
            del self._jobs[-1], self._requests[-1], self._prepared[-1]

    def run(self) -> None:
        jobs, requests, prepared = self._jobs, self._requests, self._prepared
        if self._model is None or not jobs:
            return
        self._jobs, self._requests, self._prepared, self._bytes = [], [], [], 0
        keep_outputs = any(job.keep_outputs for job in jobs)
        rows = run_model(self.setup, self._model, requests, prepared, keep_outputs)
        for job, row in zip(jobs, rows, strict=True):
            job.rows.append(row)
            if keep_outputs and not job.keep_outputs:
                row.outputs = None
        self.assessed += len(rows)
        # Only the last job can have more to come.
        if job.keep_outputs and len(job.requests) > len(job.rows):
            _check_outputs(job)


def _check_outputs(job: Job) -> None:
    each = _size(job.rows[-1].outputs)
    if each * len(job.requests) > MAX_OUTPUT_BYTES:
        job.error = RequestError(
            f"the model's outputs for these rows would be over {MAX_OUTPUT_BYTES >> 20} MiB; send "
            f"at most {max(MAX_OUTPUT_BYTES // each, 1)} rows, or ask for `prediction` alone"
        )


def _size(value: Any) -> int:
    """The bytes in its arrays."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple) and len(value) <= 64:
        return sum(getattr(part, "nbytes", 0) for part in value)
    return int(getattr(value, "nbytes", 0))
