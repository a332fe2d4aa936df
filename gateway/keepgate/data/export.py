"""Writing a ledger's decisions as records, with weights that correct for how they were sampled."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from keepgate.core.decision import MODEL, Decision
from keepgate.data.dataset import (
    cloud_stratum,
    dataset_from_decisions,
    edge_version_of,
    outcome_stratum,
    true_answer,
)
from keepgate.data.drift import BEFORE_ALARM
from keepgate.data.records import JUDGE_AGREES
from keepgate.data.table import KIND_COLUMN, TRAINING_COLUMN
from keepgate.data.training_log import RowIdentity, input_checksum
from keepgate.data.write import Block, write_records

REQUEST_COLUMNS = (
    *("id", "key", "time", "slice", "label", "weight", "cloud_prediction", "cloud_weight"),
    *("unweighted_label", "complaint_label", "review", "local_only", "stratum"),
    *("review_chance", "episode", "fingerprint", TRAINING_COLUMN),
    *("cloud_stratum", "cloud_version", "cached", "cache_source", "context"),
)
MODEL_COLUMNS = (
    *("prediction", "confidence", "calibrated_confidence", "correct", "correct_tool", "flagged"),
    *("outcome", "reason", "margin", "novelty", "edge_version", "model_hash", "logits"),
    *(KIND_COLUMN, JUDGE_AGREES, BEFORE_ALARM),
)
COLUMNS = (*REQUEST_COLUMNS, *MODEL_COLUMNS, "input")
_PROVENANCE = ("cascade", "origin")
_LOW_RESPONSE = 0.5
_BLOCK_ROWS = 1000


@dataclass(slots=True)
class Export:
    """One pass works out the weights and takes a snapshot, from which the rows are then written."""

    model_version: str | None
    """The prefix of this model's edge versions. None exports the decisions of every model, without
    their answers."""
    model_hash: str | None = None
    inputs: bool = False
    cascade: str = ""
    """The cascade's current name, which is also written on decisions from before it had one."""
    kind: str = ""
    used: set[int] = field(default_factory=set)
    """The checksums of rows that were used for training."""
    training_share: float = 0.0
    """This share of the other episodes is marked for training too."""
    alarm_onset: float = 0.0
    """While the kept-error alarm is on: when the errors behind it began."""
    for_training: list[RowIdentity] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    _response_rates: dict[str, float] = field(default_factory=dict)

    def write(self, decisions: Iterable[Decision], path: Path | None, horizon: float = 0.0) -> None:
        """Retention has deleted unlabelled decisions up to the time `horizon`."""
        with tempfile.TemporaryFile() as snapshot:
            dataset = dataset_from_decisions(
                self._copy_to_snapshot(decisions, horizon, snapshot), horizon
            )
            sample = dataset.representative
            truth, cloud = dataset.truth.take(sample), dataset.cloud.take(sample)
            weights = np.full((2, len(dataset)), np.nan)
            weights[0, sample], weights[1, sample] = truth.weights("truth"), cloud.weights("cloud")
            self.counts["labelled"] = int(truth.answered.sum())
            self._response_rates = truth.response_rates()

            snapshot.seek(0)
            copies = map(msgspec.json.Decoder(Decision).decode, snapshot)
            write_records(path, self._blocks(map(self._row, copies, sample, *weights)))

    def _copy_to_snapshot(
        self, decisions: Iterable[Decision], horizon: float, snapshot: IO[bytes]
    ) -> Iterator[Decision]:
        """The decisions to export, each counted and copied to the snapshot as it passes."""
        for decision in decisions:
            if not decision.edge_version.startswith(self.model_version or ""):
                self.counts["other_model"] += 1
                continue
            if decision.time <= horizon:
                self.counts["old"] += 1
                if self.model_version is not None:
                    continue
            if self._is_for_training(decision):
                self.counts["training"] += 1
                if self.training_share:
                    stored = decision.input and input_checksum(msgspec.json.decode(decision.input))
                    self.for_training.append(RowIdentity(decision.id, decision.episode, stored))
            if not self.inputs:
                decision.input = None
            self._count(decision)
            snapshot.write(msgspec.json.encode(decision) + b"\n")
            yield decision

    def _count(self, decision: Decision) -> None:
        self.counts["rows"] += 1
        self.counts["inputs"] += decision.input is not None
        self.counts["detailed"] += decision.judgement is not None and decision.judgement.detailed
        self.counts["episodes"] += decision.episode is not None
        self.counts["llm_judged"] += _judge_agrees(decision) is not None
        self.counts["logits"] += decision.logits is not None

    def _is_for_training(self, decision: Decision) -> bool:
        row = RowIdentity(decision.id, decision.episode)
        drawn = self.training_share > 0 and row.random_fraction() < self.training_share
        return drawn or row.is_among(self.used)

    def _column_names(self) -> list[str]:
        unused = {
            "correct_tool": not self.counts["detailed"],
            KIND_COLUMN: not self.kind,
            JUDGE_AGREES: not self.counts["llm_judged"],
            "logits": not self.counts["logits"],
            "episode": not self.counts["episodes"],
            "input": not self.inputs,
            BEFORE_ALARM: not self.alarm_onset,
            TRAINING_COLUMN: not (self.counts["training"] or self.training_share),
        }
        if self.model_version is None:
            unused |= dict.fromkeys(MODEL_COLUMNS, True)
        return [name for name in (*COLUMNS, *_PROVENANCE) if not unused.get(name)]

    def _blocks(self, rows: Iterator[dict[str, Any]]) -> Iterator[Block]:
        names = self._column_names()
        if not self.counts["rows"]:
            yield {name: [] for name in names}
        while block := list(islice(rows, _BLOCK_ROWS)):
            yield {name: [row[name] for row in block] for name in names}

    def _row(
        self, decision: Decision, representative: bool, weight: float, cloud_weight: float
    ) -> dict[str, Any]:
        """A weight is NaN unless the decision was drawn. `weight` also needs a label."""
        labelled, asked = not math.isnan(weight), not math.isnan(cloud_weight)
        label, judgement = true_answer(decision), decision.judgement if labelled else None
        logits, stored = decision.logits, decision.input
        return {
            "id": decision.id,
            "key": decision.key,
            "time": datetime.fromtimestamp(decision.time, UTC).isoformat(timespec="milliseconds"),
            "slice": decision.slice,
            "label": label if labelled else None,
            "weight": float(weight) if labelled else None,
            "cloud_prediction": decision.cloud_prediction if asked else None,
            "cloud_weight": float(cloud_weight) if asked else None,
            "unweighted_label": None if labelled else label,
            "complaint_label": decision.complaint,
            "review": int(decision.review),
            "review_chance": decision.review_chance if decision.review else None,
            "episode": decision.episode,
            "fingerprint": decision.fingerprint,
            TRAINING_COLUMN: int(self._is_for_training(decision)),
            "local_only": int(decision.local_only),
            "stratum": outcome_stratum(decision) if representative else None,
            "cloud_stratum": cloud_stratum(decision) if representative else None,
            "cloud_version": decision.cloud_version,
            "cached": int(decision.cached),
            "cache_source": decision.cache_source,
            "context": decision.context,
            BEFORE_ALARM: int(decision.time < self.alarm_onset),
            "prediction": decision.edge_prediction,
            "confidence": decision.raw_confidence,
            "calibrated_confidence": decision.confidence,
            "correct": None if judgement is None else int(judgement.grade.correct),
            "correct_tool": None if judgement is None else int(judgement.grade.correct_tool),
            "flagged": int(decision.reason == "edge_warning"),
            "outcome": decision.outcome,
            "reason": decision.reason,
            "margin": decision.margin,
            "novelty": decision.novelty,
            "edge_version": decision.edge_version,
            "model_hash": self.model_hash,
            "logits": None if logits is None else np.frombuffer(logits, "<f8").tolist(),
            "input": None if stored is None else msgspec.json.decode(stored),
            KIND_COLUMN: self.kind,
            JUDGE_AGREES: _judge_agrees(decision) if asked else None,
            "cascade": self.cascade or None,
            "origin": decision.origin or None,
        }

    def notes(self) -> Iterator[str]:
        counts = self.counts
        if counts["other_model"]:
            yield (
                f"{counts['other_model']:,} decisions of other models are left out; --all-models "
                "writes their stored inputs and labels, for `keepgate score`"
            )
        if counts["old"]:
            fate = "are left out" if self.model_version is not None else "have no weight"
            yield f"{counts['old']:,} old decisions {fate}: retention kept only labelled ones"
        if self.inputs and counts["inputs"] < counts["rows"]:
            yield (
                f"{counts['rows'] - counts['inputs']:,} decisions have no stored input; "
                "ledger.store_inputs keeps them"
            )
        # An edge version without any label is left out whole, which biases nothing.
        rates = self._response_rates
        reviewed = {edge_version_of(stratum) for stratum, rate in rates.items() if rate}
        for stratum, rate in rates.items():
            if rate < _LOW_RESPONSE and edge_version_of(stratum) in reviewed:
                caveat = "the weights assume that these are a fair sample"
                yield (
                    f"labels came back for {rate:.0%} of the decisions drawn in {stratum}; "
                    + (caveat if rate else "none speaks for them")
                )


def _judge_agrees(decision: Decision) -> int | None:
    agreement = decision.agreement
    return int(agreement.grade.correct) if agreement and agreement.judge == MODEL else None
