"""What `learn` learns from: inputs with their answers, from a ledger or a file of examples."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from keepgate.config.schema import Config
from keepgate.core.class_names import class_name
from keepgate.core.decision import Decision
from keepgate.core.errors import RequestError
from keepgate.data import cells
from keepgate.data.answers import name_classes
from keepgate.data.dataset import (
    Dataset,
    dataset_from_decisions,
    dataset_from_table,
    true_answer,
)
from keepgate.data.episodes import cached_answers
from keepgate.data.records import Source
from keepgate.data.table import Table
from keepgate.data.training_log import RowIdentity, identities
from keepgate.kinds.base import AnswerKind
from keepgate.kinds.judging import grade
from keepgate.ledger.inheritance import scan_own
from keepgate.ledger.protocol import Ledger
from keepgate.monitor.evidence import short_hash
from keepgate.offline.score.examples import read_examples
from keepgate_calibrators.episodes import Codes
from keepgate_calibrators.scores import Bools, Floats
from keepgate_models.loaded_model import LoadedModel

MAX_DECISIONS = 500_000


@dataclass(frozen=True)
class LearningData(Dataset):
    """A dataset with its inputs and answers. Any answer may train; only drawn ones may certify."""

    name: str
    rows: list[RowIdentity]
    input: Callable[[int], Any]
    labels: list[Any]
    """None where there is no label, or where feedback said only "wrong"."""
    cloud_answers: list[Any]
    cloud_correct: Floats
    """1 or 0 where a person has judged the cloud's answer, else NaN."""
    cloud_versions: list[str | None]
    cached_answer: Codes
    """Equal for rows that share one cached cloud answer, and 0 on the others."""
    contexts: list[str | None] | None
    """None if the rows do not say."""
    file: Table | None = None
    notes: list[str] = field(default_factory=list)

    def answers(self, source: Source) -> list[Any]:
        return self.labels if source == "truth" else self.cloud_answers

    def for_cloud(self, version: str | None, source: Source) -> "LearningData":
        """Without the answers of any other cloud model or prompt."""
        same = np.array([each in (None, version or each) for each in self.cloud_versions], bool)
        if same.all():
            return self
        return replace(
            self,
            cloud=replace(
                self.cloud, drawn=self.cloud.drawn & same, answered=self.cloud.answered & same
            ),
            cloud_answers=[
                a if keep else None for a, keep in zip(self.cloud_answers, same, strict=True)
            ],
            cloud_correct=np.where(same, self.cloud_correct, np.nan),
            representative=self.representative & (same | (source == "truth")),
        )


def is_given(answers: Sequence[Any]) -> Bools:
    return np.array([answer is not None for answer in answers], dtype=bool)


def from_decisions(
    decisions: list[Decision], read_input: Callable[[int], Any], horizon: float = 0.0
) -> LearningData:
    """`decisions` are oldest first."""
    cloud_correct = [d.cloud_judgement and d.cloud_judgement.grade.correct for d in decisions]
    return LearningData(
        **vars(dataset_from_decisions(decisions, horizon)),
        name="the ledger",
        rows=[RowIdentity(d.id, d.episode) for d in decisions],
        input=read_input,
        labels=list(map(true_answer, decisions)),
        cloud_answers=[d.cloud_prediction for d in decisions],
        cloud_correct=np.array(cloud_correct, dtype=np.float64),
        cloud_versions=[d.cloud_version for d in decisions],
        cached_answer=np.array([short_hash(d.cache_source, 7) for d in decisions], np.intp),
        contexts=[d.context for d in decisions],
    )


def equal_probability_subsample(drawn: list[Decision]) -> Bools:
    """Thin decisions that were drawn for review to a subsample in which each was equally likely.

    Returns the subsample's mask, and sets each decision's probabilities to those within it. A hash
    of the episode or id decides, so every run agrees.
    """
    lowest = min((each.review_chance for each in drawn if each.review_chance > 0), default=1.0)
    fair = []
    for each in drawn:
        name = (each.episode or each.id).encode(errors="replace")
        hashed = int.from_bytes(blake2b(name, digest_size=6, person=b"even").digest())
        fair.append(each.review_chance > 0 and hashed / 2**48 * each.review_chance < lowest)
        if each.paired and each.review_chance > 0:
            each.cloud_chance = min(each.cloud_chance / each.review_chance, 1.0)
        each.review_chance = 1.0
    return np.array(fair, dtype=bool)


def from_ledger(
    ledger: Ledger, config: Config, since: float = 0.0, at_hub: Sequence[str] = ()
) -> LearningData:
    """The cascade's newest decisions, by any model. Inputs are fetched as they are needed.

    `at_hub` has the cascade's names in a hub's ledger, which holds only inputs drawn for review.
    """
    newest: deque[Decision] = deque(maxlen=MAX_DECISIONS)
    without_input = 0
    found = ledger.scan(at_hub, since) if at_hub else scan_own(ledger, config.scope(), since)
    for decision in found:
        if decision.input is None:
            without_input += decision.review or not at_hub
        else:
            decision.input = decision.messages = decision.logits = None
            newest.append(decision)
    if at_hub and not newest:
        raise RequestError(
            f"the hub has no inputs of {config.name}; on the devices, set `hub.inputs: review` "
            "and `ledger.store_inputs: true`"
        )
    if not config.ledger.store_inputs and not newest:
        raise RequestError(
            "the ledger stores no inputs to learn from; set `ledger: {store_inputs: true}` and "
            "let traffic pass, or name a file of examples"
        )
    ids = [decision.id for decision in newest]

    def read_input(row: int) -> Any:
        stored = ledger.get(ids[row])
        if stored is None or stored.input is None:
            raise RequestError("its input has just been deleted")
        return msgspec.json.decode(stored.input)

    fair = equal_probability_subsample(list(newest)) if at_hub else np.ones(len(newest), bool)
    data = from_decisions(list(newest), read_input, ledger.horizon().time)
    data = replace(data, representative=data.representative & fair)
    if without_input:
        data.notes.append(
            f"{without_input:,} decisions have no stored input; they are left out, and the promise "
            "does not speak for them"
        )
    return data


def from_file(
    path: Path, column_map: Mapping[str, str], config: Config, model: LoadedModel, kind: AnswerKind
) -> LearningData:
    """Examples as `keepgate score` reads them, with labels or a `cloud_prediction` column."""
    examples = read_examples(path, column_map, config.edge, model, kind, new_classes=True)
    table = examples.table
    if examples.labels is None and "cloud_prediction" not in table:
        raise table.missing("label or cloud_prediction", "Name yours, as in --column label=intent.")

    def answers_in(column: str) -> list[Any]:
        if column not in table:
            return [None] * len(table)
        names = list(map(class_name, kind.classes or ()))
        return name_classes(cells.answers(table, column, kind, names), kind.classes).tolist()

    def texts_in(column: str) -> list[str | None] | None:
        return cells.texts(table, column).tolist() if column in table else None

    labels = examples.labels.tolist() if examples.labels else [None] * len(table)
    cloud_answers = answers_in("cloud_prediction")
    dataset = dataset_from_table(table, is_given(labels), is_given(cloud_answers))
    if dataset.truth.strata is not None:
        pairs = zip(labels, answers_in("unweighted_label"), strict=True)
        labels = [unweighted if label is None else label for label, unweighted in pairs]
    cloud_correct = [
        None if answer is None or label is None else grade(kind, answer, label).correct
        for answer, label in zip(cloud_answers, labels, strict=True)
    ]
    return LearningData(
        **vars(dataset),
        name=str(path),
        rows=identities(table, examples.input),
        input=examples.input,
        labels=labels,
        cloud_answers=cloud_answers,
        cloud_correct=np.array(cloud_correct, dtype=np.float64),
        cloud_versions=texts_in("cloud_version") or [None] * len(table),
        cached_answer=cached_answers(table, dataset.fingerprint),
        contexts=texts_in("context"),
        file=table,
        notes=table.notes,
    )
