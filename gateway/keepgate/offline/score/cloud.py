"""Asking the cloud, or a judging model, about the examples that `score` runs."""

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
from keepgate.cloud.llm_judge import comparison
from keepgate.cloud.protocol import CloudFailure, CloudRequest, is_outage
from keepgate.cloud.settings import CloudSettings
from keepgate.cloud.version import cloud_version
from keepgate.config.schema import Config
from keepgate.core.parsing import to_json
from keepgate.data import cells
from keepgate.data.records import JUDGED_BY
from keepgate.kinds.base import AnswerKind
from keepgate.ledger.open import open_state_store
from keepgate.ledger.settings import LedgerSettings
from keepgate.offline.score.examples import ExampleSet
from keepgate.offline.score.run import Columns

_IN_FLIGHT = 4


@contextmanager
def _open_link(
    config: Config, kind: AnswerKind, judge: CloudSettings | None = None
) -> Iterator[CloudLink]:
    cloud = config.cloud
    assert cloud is not None
    # `max_share` needs live traffic, and `_ask_all` paces the calls instead of dropping them.
    unlimited = cloud.model_copy(
        update={"max_share": None, "max_per_second": 0 if cloud.max_per_second == 0 else None}
    )
    capped = cloud.spend and cloud.spend.limit
    accounts = config.ledger if capped else LedgerSettings(url="sqlite:///:memory:")
    with open_state_store(accounts) as opened:
        yield CloudLink(unlimited, opened, kind=kind, scope=config.scope(), judge=judge)


async def _ask_all(
    link: CloudLink,
    ask: Callable[[CloudLink, int], Awaitable[Any]],
    description: str,
    rows: list[int],
    per_second: float | None,
) -> tuple[dict[int, Any], dict[int, str]]:
    """By row: the answers, and the reasons for the failures."""
    answers: dict[int, Any] = {}
    failures: dict[int, str] = {}
    next_start = time.monotonic()

    async def work(queue: Iterator[int], progress: "tqdm[Any]") -> None:
        nonlocal next_start
        for row in queue:
            if per_second:
                start = max(next_start, time.monotonic())
                next_start = start + 1 / per_second
                await asyncio.sleep(start - time.monotonic())
            try:
                answers[row] = await ask(link, row)
            except CloudFailure as failure:
                failures[row] = failure.reason
            progress.update()

    await link.start()
    try:
        with tqdm(total=len(rows), desc=description, unit=" examples", disable=None) as progress:
            queue, workers = iter(rows), min(_IN_FLIGHT, link.settings.max_in_flight)
            await asyncio.gather(*(work(queue, progress) for _ in range(workers)))
    finally:
        await link.aclose()
    return answers, failures


def ask_cloud(examples: ExampleSet, config: Config, kind: AnswerKind, limit: int) -> Columns:
    """`cloud_prediction` and `cloud_weight`. The calls count against `cloud.spend`."""
    table, cloud = examples.table, config.cloud
    assert cloud is not None
    allowed = ~cells.flags(table, "local_only")
    table.note(~allowed, "are local only, and are not sent to the cloud")
    rows = np.random.default_rng(0).permutation(np.flatnonzero(allowed))[:limit].tolist()
    if len(rows) < allowed.sum():
        table.notes.append(f"the cloud is asked about {limit:,} random rows; see --cloud-limit")

    async def ask(link: CloudLink, row: int) -> Any:
        request = CloudRequest(uuid.uuid4().hex, to_json(examples.input(row)))
        return (await link.ask(request, urgent=False)).prediction

    with _open_link(config, kind) as link:
        found, failures = asyncio.run(_ask_all(link, ask, "cloud", rows, cloud.max_per_second))
    answers = [found.get(row) for row in range(len(table))]
    reasons = Counter(failures.values())
    table.notes.extend(f"{n:,} cloud calls failed: {reason}" for reason, n in reasons.items())

    # A failure that the input may have caused keeps its weight, so that `tune` counts it as wrong.
    drawn = np.zeros(len(table), bool)
    drawn[[row for row in rows if not is_outage(failures.get(row))]] = True
    weight = cells.numbers(table, "weight") if "weight" in table else np.ones(len(table))
    if np.isnan(weight).any():
        weight = np.ones(len(table))
    probability = max(drawn.sum(), 1) / max(allowed.sum(), 1)
    return {
        "cloud_prediction": answers,
        "cloud_weight": np.where(drawn, weight / probability, np.nan),
        "cloud_version": [cloud_version(cloud)] * len(table),
    }


def ask_judge(
    examples: ExampleSet,
    config: Config,
    kind: AnswerKind,
    answers: list[Any],
    references: list[Any],
) -> list[int | None]:
    """1 or 0 where the judging model compared the two. The calls count against `cloud.spend`."""
    table, cloud = examples.table, config.cloud
    assert cloud is not None
    local_only = cells.flags(table, "local_only")
    pairs = enumerate(zip(answers, references, strict=True))
    rows = [row for row, pair in pairs if kind.needs_model_judge(*pair) and not local_only[row]]

    async def ask(link: CloudLink, row: int) -> int:
        asked = CloudRequest(uuid.uuid4().hex, to_json(examples.input(row)))
        request = comparison(asked, answers[row], references[row])
        return int(await link.judge(request, background=False))

    judge = config.judge.as_cloud(cloud)
    with _open_link(config, kind, judge) as link:
        found, failures = asyncio.run(_ask_all(link, ask, "judge", rows, cloud.max_per_second))
    table.notes.extend(
        f"{count:,} calls to the judge failed, so those texts count as different: {reason}"
        for reason, count in Counter(failures.values()).items()
    )
    return [found.get(row) for row in range(len(table))]


def with_judge_verdicts(
    examples: ExampleSet, config: Config, kind: AnswerKind, columns: Columns
) -> Columns:
    """Let the judging model pass answers. `label` becomes `reference`, so that no later command
    judges them again by the rule."""
    address = config.judge.as_cloud(config.cloud)
    assert address is not None and address.openai is not None
    verdicts = ask_judge(examples, config, kind, columns["prediction"], columns["label"])
    renamed = {"reference" if name == "label" else name: each for name, each in columns.items()}
    for name in {"correct", "correct_tool"} & columns.keys():
        renamed[name] = [new or old for new, old in zip(verdicts, columns[name], strict=True)]
    return renamed | {JUDGED_BY: [address.openai.model] * len(verdicts)}
