"""The cloud's answers to a random sample of the examples."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Iterator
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


async def _ask_all(
    link: CloudLink, examples: Examples, rows: list[int], per_second: float | None
) -> tuple[list[Any], Counter[str]]:
    answers: list[Any] = [None] * len(examples.table)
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
                request = CloudRequest(uuid.uuid4().hex, to_json(examples.input(row)))
                answers[row] = (await link.ask(request, urgent=False)).prediction
            except CloudFailure as failure:
                failures[failure.reason] += 1
            progress.update()

    await link.start()
    try:
        with tqdm(total=len(rows), desc="cloud", unit=" examples", disable=None) as progress:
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

    # There is no traffic to take a share of, and a batch can wait for its turn.
    unhurried = cloud.model_copy(
        update={"max_share": None, "max_per_second": 0 if cloud.max_per_second == 0 else None}
    )
    accounts = ledger if cloud.spend else LedgerSettings(url="sqlite:///:memory:")
    with visit_states(accounts) as opened:
        link = CloudLink(unhurried, opened, kind=kind, scope=scope)
        answers, failures = asyncio.run(_ask_all(link, examples, rows, cloud.max_per_second))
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
