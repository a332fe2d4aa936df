"""Running the new head, and the current release, on the held-out rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keepgate.cascade.edge import Edge
from keepgate.core.policy import Policy, Reason, decide
from keepgate.data.dataset import SampledAnswers
from keepgate.data.drift import since_last_rise
from keepgate.data.escape import escape
from keepgate.data.records import Records, Source
from keepgate.data.table import FORMAT_COLUMN, TEXT, Table
from keepgate.edge.model import scores_of
from keepgate.kinds.base import AnswerKind
from keepgate.kinds.judging import grade
from keepgate.offline.learn.sources import LearningData
from keepgate.offline.learn.split import MAX_HOLDOUT_ROWS, Split
from keepgate.offline.learn.training import FeatureRunner
from keepgate.offline.tune.goal import Goal
from keepgate.offline.tune.sample import TuningSample
from keepgate_calibrators import Scores, certify
from keepgate_calibrators.scores import Bools, Floats, Index
from keepgate_models.heads.model import HeadedModel

_ROW = "held_row"


@dataclass(frozen=True, slots=True)
class CurrentRelease:
    """The release that serves now. Its model is the new head's base, with or without a head."""

    edge: Edge
    policy: Policy


@dataclass(frozen=True, slots=True)
class Holdout:
    records: Records
    """The new head's answers. The `old_` fields are about the current release."""
    old_keeps: Bools
    old_confidence: Floats
    old_correct: Bools

    def kept_before(self, goal: Goal, missing_at_random: bool) -> tuple[float, float]:
        """The share that the current release keeps, and the share that it can within the goal."""
        sample = TuningSample.of(since_last_rise(self.records)[0], missing_at_random)
        rows = sample.records.table.columns[_ROW]
        keeps, weight = self.old_keeps[rows], sample.weight
        right, share = self.old_correct[rows][keeps], float(weight[keeps].sum() / weight.sum())
        # An unanswered row counts against a new head, but not against the current release.
        seen = self.records.known[rows][keeps]
        if not seen.any() or np.average(~right[seen], weights=weight[keeps][seen]) <= goal.target:
            return share, share
        episode = sample.records.episode
        certificate = certify(
            self.old_confidence[rows][keeps],
            right,
            goal.target,
            goal.level,
            weight=weight[keeps],
            episode=None if episode is None else episode[keeps],
        )
        return share, share * certificate.kept


def rows_to_run(draws: SampledAnswers, held: Index, missing_at_random: bool) -> Index:
    """The held-out rows that have an answer or may count as wrong. The rest are only counted."""
    if draws.strata is None:
        return held
    draws = draws.take(held)
    return held[draws.answered | draws.unrepresented() | (draws.drawn & (not missing_at_random))]


def evaluate(
    runner: FeatureRunner,
    head: HeadedModel,
    old: CurrentRelease | None,
    split: Split,
    rows: Index,
    source: Source,
    kind: AnswerKind,
    with_features: bool,
) -> Holdout:
    """Only `rows` are run. A row that the model refuses has no confidence, and is never kept."""
    data, held, count = runner.data, split.held, len(split.held)
    predictions, old_predictions = np.full((2, count), None)
    confidence, old_confidence = np.full((2, count), np.nan)
    old_keeps, features = np.zeros(count, bool), None
    for taken, output in runner.batches(rows, "testing"):
        at, answer = np.searchsorted(held, taken), head.read(output)
        predictions[at], confidence[at] = answer.predictions, answer.confidence
        if with_features and answer.features is not None and count <= MAX_HOLDOUT_ROWS:
            if features is None:
                features = np.full((count, answer.features.shape[1]), np.nan, np.float32)
            features[at] = answer.features
        if old is not None:
            model = old.edge.model
            old_output = model.read(output) if isinstance(model, HeadedModel) else output
            old_output = old.edge.read_output(old_output)
            evidence = old.edge.evidence(scores_of(old_output, [None] * len(at)))
            old_predictions[at], old_confidence[at] = old_output.predictions, evidence.confidence
            old_keeps[at] = decide(old.policy, evidence) == Reason.CONFIDENT

    draws, answers = data.draws(source).take(held), data.answers(source)
    rows_answered = zip(held.tolist(), draws.answered, strict=True)
    labels = [answers[row] if answered else None for row, answered in rows_answered]

    def right(given: Any) -> Bools:
        pairs = zip(given, labels, strict=True)
        return np.array([b is not None and grade(kind, a, b).correct for a, b in pairs], dtype=bool)

    records = Records(
        kind=kind,
        scores=Scores(confidence, predictions=predictions.tolist(), features=features),
        known=draws.answered,
        correct_call=right(predictions),
        labels=labels,
        weight=draws.weights(source),
        table=_table(data, draws, held),
        source=source,
        episode=_declared_episodes(data, split),
    )
    return Holdout(records, old_keeps, old_confidence, right(old_predictions))


def _table(data: LearningData, draws: SampledAnswers, held: Index) -> Table:
    """The columns from which `tune` finds an export's missing labels, bursts and contexts."""
    columns: dict[str, Any] = {_ROW: np.arange(len(held))}
    if data.contexts is not None:
        columns["context"] = np.array([escape(data.contexts[row] or "") for row in held], TEXT)
    if draws.strata is not None and data.fingerprint is not None:
        columns |= {
            FORMAT_COLUMN: np.ones(len(held), int),
            "stratum": draws.strata.astype(TEXT),
            "review": draws.drawn.astype(int),
            "review_chance": 1 / draws.base_weight,
            "fingerprint": data.fingerprint[held],
        }
    return Table(((data.name, "row"),), columns, held + 1)


def _declared_episodes(data: LearningData, split: Split) -> Index | None:
    """A row with no episode gets -1, so that `tune` searches such rows for bursts."""
    _, episode, sizes = np.unique(
        split.episode[split.held], return_inverse=True, return_counts=True
    )
    named = np.array([bool(data.rows[row].episode) for row in split.held.tolist()], dtype=bool)
    declared = named | (sizes[episode] > 1)
    return np.where(declared, episode, -1) if declared.any() else None
