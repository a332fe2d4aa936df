"""Runs synthetic streams through the gateway's request path, with a fake model and cloud.

The batcher, policy, judging, learner and stored account are the ones that serve. To be quick and
repeatable, the ledger keeps only states, threads run inline, refits are rarer, and a cloud call
skips the link's deadline, retries and budgets.
"""

import asyncio
import heapq
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from numpy.random import Generator

from keepgate.autopilot import learner
from keepgate.cascade.path import RequestPath
from keepgate.cascade.setup import Setup, attach, load
from keepgate.cloud.audits import Auditor
from keepgate.cloud.link import CloudLink
from keepgate.cloud.protocol import CloudAnswer, CloudFailure, CloudRequest
from keepgate.config.load import validate_file
from keepgate.core.decision import Decision
from keepgate.core.messages import PredictRequest
from keepgate.ledger.open import open_ledger
from keepgate.ledger.protocol import StoredState
from keepgate_loadtest.studies.autopilot import streams
from keepgate_loadtest.studies.autopilot.streams import STREAMS, Stream
from keepgate_models import ModelOutput
from keepgate_models.loaded_model import LoadedModel

BUDGET = 0.05
IN_FLIGHT = 64
REFIT_EVERY = 500
_SAME, _OTHER = CloudAnswer("same"), CloudAnswer("other")
_CONFIG = {
    "autopilot": {"budget": BUDGET, "learn": False},
    "ledger": {"url": "sqlite:///:memory:"},
}


@dataclass(frozen=True, slots=True)
class Scenario:
    stream: Callable[[Generator, int], Stream]
    slow: bool = False
    """Single requests, 64 in flight. An answer that differs takes ten times as long."""
    restart_every: int | None = None
    """Requests between two stops, on average. Three in four are crashes."""
    length: int = 1
    """Times the usual number of requests."""
    batch: int = 16


def steady_but_fails(random: Generator, requests: int) -> Stream:
    """The cloud fails on 90% of the inputs on which it would differ."""
    stream = streams.steady(random, requests)
    return replace(stream, fails=stream.differs & (random.random(requests) < 0.9))


SCENARIOS = {
    **{name: Scenario(stream) for name, stream in STREAMS.items()},
    "steady_but_fails": Scenario(steady_but_fails),
    "slow_answers": Scenario(streams.perfect_then_wrong, slow=True, length=2),
    "large_batches": Scenario(streams.perfect_then_wrong, length=4, batch=256),
    "restarts": Scenario(streams.just_over, restart_every=800),
}


class Result(NamedTuple):
    highest_share: float
    """Of the requests so far that got a differing kept answer, at its worst moment."""
    final_share: float
    kept_share: float
    fallback_share: float
    bound_held: bool
    """Whether the bound that /v1/stats would show at the end is at least `final_share`."""


class _Model(LoadedModel):
    """An input is a position in the stream."""

    fingerprint, gives_classes, steady = "synthetic", True, True
    stream: Stream

    def prepare(self, example: Any) -> Any:
        return example

    def run(self, prepared: Sequence[Any]) -> ModelOutput:
        return ModelOutput(["same"] * len(prepared), self.stream.confidence[list(prepared)])


class _Cloud:
    def __init__(self, stream: Stream, slow: bool) -> None:
        self._differs, self._fails = stream.differs.tolist(), stream.fails.tolist()
        self._slow = slow
        self.waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        """With the position in the stream at which each is answered."""

    async def ask(self, request: CloudRequest, *_: Any) -> CloudAnswer:
        index = int(request.input_json)
        differs = self._differs[index]
        if self._slow:
            answered = asyncio.get_running_loop().create_future()
            heapq.heappush(self.waiting, (index + (1000 if differs else 100), index, answered))
            await answered
        if self._fails[index]:
            raise CloudFailure("cloud_no_prediction")
        return _OTHER if differs else _SAME


class _Ledger:
    """Holds states as a ledger does, and no decisions."""

    def __init__(self) -> None:
        self._states: dict[str, StoredState] = {}

    def load_state(self, name: str) -> StoredState | None:
        return self._states.get(name)

    def save_state(self, name: str, value: bytes, expected_revision: int) -> bool:
        if self._states.get(name, StoredState(0, b"")).revision != expected_revision:
            return False
        self._states[name] = StoredState(expected_revision + 1, value)
        return True

    def audit_backlog(self, cascades: Sequence[str]) -> tuple[int, int]:
        return 0, 0

    async def record(self, decisions: Sequence[Decision]) -> bool:
        return True


class _Inline(ThreadPoolExecutor):
    def submit(self, work: Any, /, *arguments: Any, **options: Any) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(work(*arguments, **options))
        return done


class _Gateway:
    """One start of a gateway. Dropping it is a crash."""

    def __init__(self, template: Setup, ledger: Any, cloud: _Cloud, random: Generator) -> None:
        self._setup, self._ledger = attach(template, ledger, template), ledger
        assert self._setup.autopilot is not None
        self.autopilot = self._setup.autopilot
        self.autopilot.random.seed(int(random.integers(2**63)))
        link = CloudLink(None, ledger, kind=template.edge.kind, backend=cloud)
        link.ask = cloud.ask  # type: ignore[method-assign, assignment]
        self._path = RequestPath(link, Auditor(link, ledger, template.config.audit), ledger, "")

    async def step(self) -> None:
        await self.autopilot.step(self._ledger)

    async def answer(self, requests: Sequence[PredictRequest], outcomes: list[str]) -> None:
        decisions = await self._path.decide(self._setup, requests, (), None)
        start = requests[0].input
        outcomes[start : start + len(decisions)] = [each.outcome for each in decisions]


async def _in_batches(
    start: Callable[[], _Gateway],
    requests: Sequence[PredictRequest],
    outcomes: list[str],
    scenario: Scenario,
    random: Generator,
) -> _Gateway:
    gateway, size = start(), scenario.batch
    for first in range(0, len(requests), size):
        if scenario.restart_every and random.random() < size / scenario.restart_every:
            if random.random() < 0.25:
                await gateway.autopilot.aclose()
            gateway = start()
        await gateway.step()
        await gateway.answer(requests[first : first + size], outcomes)
    return gateway


async def _with_slow_answers(
    gateway: _Gateway, cloud: _Cloud, requests: Sequence[PredictRequest], outcomes: list[str]
) -> _Gateway:
    running: set[asyncio.Task[None]] = set()
    sent = 0
    while sent < len(requests) or running:
        await gateway.step()
        for request in requests[sent : sent + IN_FLIGHT - len(running)]:
            running.add(asyncio.create_task(gateway.answer([request], outcomes)))
            sent += 1
        # Until every request in flight waits for the cloud.
        while len(running) > len(cloud.waiting):
            await asyncio.sleep(0)
            for task in [each for each in running if each.done()]:
                running.remove(task)
                task.result()
        for _ in range(min(IN_FLIGHT // 4, len(cloud.waiting))):
            heapq.heappop(cloud.waiting)[2].set_result(None)
        while len(running) > len(cloud.waiting):
            await asyncio.sleep(0)
            running = {each for each in running if not each.done() or each.result()}
    return gateway


async def _run(
    template: Setup, scenario: Scenario, requests: Sequence[PredictRequest], seed: int
) -> Result:
    random, model = np.random.default_rng(seed), template.edge.model
    assert isinstance(model, _Model)
    stream = model.stream = scenario.stream(random, len(requests))
    ledger, cloud, outcomes = _Ledger(), _Cloud(stream, scenario.slow), [""] * len(requests)

    def start() -> _Gateway:
        return _Gateway(template, ledger, cloud, random)

    if scenario.slow:
        gateway = await _with_slow_answers(start(), cloud, requests, outcomes)
    else:
        gateway = await _in_batches(start, requests, outcomes, scenario, random)
    outcome = np.array(outcomes)
    kept = outcome == "kept"
    checked = np.cumsum(kept | (outcome == "escalated"))
    share = np.cumsum(kept & stream.differs) / np.maximum(checked, 1)
    _, bound = gateway.autopilot.account.differing(int(checked[-1]))
    fallbacks = np.mean(outcome == "fallback")
    return Result(share.max(), share[-1], kept.mean(), fallbacks, share[-1] <= (bound or 0) + 1e-9)


@contextmanager
def _quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        # Asking a question twice would only repeat the fake cloud's answer.
        with (
            patch.object(learner, "_REFIT_EVERY", (REFIT_EVERY, REFIT_EVERY)),
            patch("keepgate.autopilot.autopilot.MAX_REPEATS", 0),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)


def run(scenario: Scenario, seeds: Sequence[int], requests: int) -> list[Result]:
    config = validate_file(_CONFIG, Path.cwd()).choose()
    asked = [PredictRequest(input=index) for index in range(requests * scenario.length)]

    async def run_all(template: Setup) -> list[Result]:
        asyncio.get_running_loop().set_default_executor(_Inline(1))
        template.batcher.start()
        with closing(template.batcher):
            return [await _run(template, scenario, asked, seed) for seed in seeds]

    with closing(open_ledger(config.ledger)) as ledger, _quietly():
        template = replace(attach(load(config, model=_Model()), ledger), autopilot=None)
        return asyncio.run(run_all(template))
