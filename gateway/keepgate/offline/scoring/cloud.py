"""The cloud's answers to a random sample of the examples."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from tqdm import tqdm

from keepgate.cloud.link import CloudLink
from keepgate.cloud.protocol import CloudFailure, CloudRequest
from keepgate.cloud.settings import CloudSettings
from keepgate.core.decision import Scope
from keepgate.core.parsing import to_json
from keepgate.kinds.base import AnswerKind
from keepgate.ledger.open import visit_states
from keepgate.ledger.settings import LedgerSettings
from keepgate.offline.records import cells
from keepgate.offline.scoring.examples import Examples
from keepgate.offline.scoring.run import Columns

_IN_FLIGHT = 4


@contextmanager
def batch_link(
    cloud: CloudSettings,
    ledger: LedgerSettings,
    kind: AnswerKind,
    scope: Scope,
    judge: CloudSettings | None = None,
) -> Iterator[CloudLink]:
    # There is no traffic to take a share of, and a batch can wait for its turn.
    unhurried = cloud.model_copy(
        update={"max_share": None, "max_per_second": 0 if cloud.max_per_second == 0 else None}
    )
    accounts = ledger if cloud.spend else LedgerSettings(url="sqlite:///:memory:")
    with visit_states(accounts) as opened:
        yield CloudLink(unhurried, opened, kind=kind, scope=scope, judge=judge)


async def ask_all(
    link: CloudLink,
    ask: Callable[[CloudLink, int], Awaitable[Any]],
    whom: str,
    rows: list[int],
    per_second: float | None,
) -> tuple[dict[int, Any], Counter[str]]:
    """The answers by row, and the failures by reason."""
    answers: dict[int, Any] = {}
    failures: Counter[str] = Counter()
    next_turn = time.monotonic()

    async def work(queue: Iterator[int], progress: "tqdm[Any]") -> None:
        nonlocal next_turn
        for row in queue:
            if per_second:
                turn = max(next_turn, time.monotonic())
                next_turn = turn + 1 / per_second
                await asyncio.sleep(turn - time.monotonic())
            try:
                answers[row] = await ask(link, row)
            except CloudFailure as failure:
                failures[failure.reason] += 1
            progress.update()

    await link.start()
    try:
        with tqdm(total=len(rows), desc=whom, unit=" examples", disable=None) as progress:
            queue, workers = iter(rows), min(_IN_FLIGHT, link.settings.max_in_flight)
            await asyncio.gather(*(work(queue, progress) for _ in range(workers)))
    finally:
        await link.aclose()
    return answers, failures


def ask_cloud(
    examples: Examples,
    limit: int,
    cloud: CloudSettings,
    ledger: LedgerSettings,
    kind: AnswerKind,
    scope: Scope,
) -> Columns:
    """`cloud_prediction` and `cloud_weight`. The calls count against `cloud.spend`."""
    table = examples.table
    allowed = np.ones(len(table), bool)
    if "local_only" in table:
        allowed = ~cells.truths(table, "local_only")[0]
        table.note(~allowed, "are local only, and are not sent to the cloud")
    rows = np.random.default_rng(0).permutation(np.flatnonzero(allowed))[:limit].tolist()
    if len(rows) < allowed.sum():
        table.notes.append(f"the cloud is asked about {limit:,} random rows; see --cloud-limit")

    async def ask(link: CloudLink, row: int) -> Any:
        request = CloudRequest(uuid.uuid4().hex, to_json(examples.input(row)))
        return (await link.ask(request, urgent=False)).prediction

    with batch_link(cloud, ledger, kind, scope) as link:
        found, failures = asyncio.run(ask_all(link, ask, "cloud", rows, cloud.max_per_second))
    answers = [found.get(row) for row in range(len(table))]
    table.notes.extend(f"{n:,} cloud calls failed: {reason}" for reason, n in failures.items())

    answered = np.array([answer is not None for answer in answers])
    weight = cells.numbers(table, "weight") if "weight" in table else np.ones(len(table))
    if np.isnan(weight).any():
        weight = np.ones(len(table))
    chance = max(answered.sum(), 1) / max(allowed.sum(), 1)
    return {
        "cloud_prediction": answers,
        "cloud_weight": np.where(answered, weight / chance, np.nan),
    }
