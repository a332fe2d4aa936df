"""A judging model's word on the answers that differ from their references."""

import asyncio
import uuid
from typing import Any

from keepgate.cloud.judge import comparison
from keepgate.cloud.link import CloudLink
from keepgate.cloud.protocol import CloudRequest
from keepgate.config.schema import Config
from keepgate.core.parsing import to_json
from keepgate.kinds.base import AnswerKind
from keepgate.offline.records import cells
from keepgate.offline.records.text_columns import JUDGED_BY
from keepgate.offline.scoring.cloud import ask_all, batch_link
from keepgate.offline.scoring.examples import Examples
from keepgate.offline.scoring.run import Columns


def rulings(
    examples: Examples, config: Config, kind: AnswerKind, answers: list[Any], references: list[Any]
) -> list[int | None]:
    """1 or 0 where the model ruled. Its calls count against `cloud.spend`."""
    table, cloud = examples.table, config.cloud
    assert cloud is not None
    private = cells.truths(table, "local_only")[0] if "local_only" in table else [0] * len(table)
    pairs = enumerate(zip(answers, references, strict=True))
    rows = [row for row, pair in pairs if kind.disputable(*pair) and not private[row]]

    async def rule(link: CloudLink, row: int) -> int:
        asked = CloudRequest(uuid.uuid4().hex, to_json(examples.input(row)))
        request = comparison(asked, answers[row], references[row])
        return int(await link.judge(request, background=False))

    judge = config.judge.address(cloud)
    with batch_link(cloud, config.ledger, kind, config.scope(), judge) as link:
        found, failures = asyncio.run(ask_all(link, rule, "judge", rows, cloud.max_per_second))
    table.notes.extend(
        f"{count:,} calls to the judge failed, so those texts count as different: {reason}"
        for reason, count in failures.items()
    )
    return [found.get(row) for row in range(len(table))]


def trusting_the_judge(
    examples: Examples, config: Config, kind: AnswerKind, columns: Columns
) -> Columns:
    """The label becomes `reference`, so that no later command judges it afresh by the rule."""
    address = config.judge.address(config.cloud)
    assert address is not None and address.openai is not None
    ruled = rulings(examples, config, kind, columns["prediction"], columns["label"])
    renamed = {"reference" if name == "label" else name: each for name, each in columns.items()}
    for name in {"correct", "correct_tool"} & columns.keys():
        renamed[name] = [new or old for new, old in zip(ruled, columns[name], strict=True)]
    return renamed | {JUDGED_BY: [address.openai.model] * len(ruled)}
