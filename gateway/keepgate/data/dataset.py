"""Which rows were drawn for an answer, which got one, and what each answer weighs.

An answer is a true label or the cloud's answer. A ledger's decisions fall into strata, named
`edge version/part`, and a draw represents only its own stratum. `export`, `tune` and `learn` all
take their weights from here.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from keepgate.core.decision import Decision
from keepgate.data import cells
from keepgate.data.records import Source
from keepgate.data.table import FORMAT_COLUMN, TRAINING_COLUMN, Column, Table
from keepgate.monitor.evidence import Goals, is_evidence
from keepgate_calibrators.episodes import Codes
from keepgate_calibrators.scores import Bools, Floats, Index

_UNANSWERABLE = "unanswerable"
_BY_CLOUD = Goals(None, source="cloud")

# Compact rows, because an export holds one for every decision in the ledger.
_DRAW = np.dtype([("drawn", "?"), ("answered", "?"), ("inverse", "f8"), ("stratum", "O")])
_DECISION = np.dtype([("truth", _DRAW), ("cloud", _DRAW), ("fair", "?"), ("fingerprint", "f4")])


def stratum_weights(stratum: Codes, inverse: Floats, population: Bools, sample: Bools) -> Floats:
    """Scale the inverse probabilities of the `sample` rows, as the live monitor does, so that each
    stratum's weights add up to its number of `population` rows. Other rows get NaN."""
    total = np.bincount(stratum, np.where(sample, inverse, 0))
    scale = np.bincount(stratum, population) / np.where(total > 0, total, 1)
    return np.where(sample, inverse * scale[stratum], np.nan)


@dataclass(frozen=True)
class SampledAnswers:
    """How one source's answers were sampled."""

    drawn: Bools
    answered: Bools
    """Drawn, and answered. An answer that was not drawn enters no estimate."""
    inverse_probability: Floats | None
    """Of being drawn; NaN if the probability is unknown or 0. None if all rows are alike."""
    strata: Column | None = None
    """Each row's stratum, by name. None for a plain file."""

    def take(self, rows: Index | Bools) -> "SampledAnswers":
        if rows.dtype == bool and rows.all():
            return self
        inverse = None if self.inverse_probability is None else self.inverse_probability[rows]
        strata = None if self.strata is None else self.strata[rows]
        return SampledAnswers(self.drawn[rows], self.answered[rows], inverse, strata)

    @property
    def base_weight(self) -> Floats:
        """The inverse probability, or 1 where that is unknown."""
        if self.inverse_probability is None:
            return np.ones(len(self.drawn))
        return np.nan_to_num(self.inverse_probability, nan=1.0)

    @cached_property
    def _strata(self) -> cells.CategoricalColumn:
        assert self.strata is not None
        return cells.factorize(self.strata)

    def weights(self, source: Source) -> Floats | None:
        """How many of these rows each answered row represents. None if all rows are alike.

        A draw that the cloud failed on keeps a weight too, so that no answered row represents it.
        """
        if self.strata is None:
            return self.inverse_probability
        sample = self.answered if source == "truth" else self.drawn
        return stratum_weights(self._strata.codes, self.base_weight, np.ones_like(sample), sample)

    def unrepresented(self) -> Bools:
        """The rows whose stratum has no answer at all."""
        if self.strata is None:
            return np.zeros_like(self.drawn)
        stratum = self._strata.codes
        return ~np.isin(stratum, stratum[self.answered])

    def response_rates(self) -> dict[str, float]:
        """For each stratum, the weighted share of its draws that were answered."""
        drawn, answered = (
            np.bincount(self._strata.codes, self.base_weight * rows)
            for rows in (self.drawn, self.answered)
        )
        rates = answered / np.where(drawn > 0, drawn, 1)
        return dict(zip(self._strata.values, rates.tolist(), strict=True))


@dataclass(frozen=True)
class Dataset:
    """Rows of traffic, with the draws for true labels and for the cloud's answers."""

    truth: SampledAnswers
    cloud: SampledAnswers
    representative: Bools
    """The rows that are a fair sample of the traffic. The others may only train a model."""
    fingerprint: Floats | None
    """Of each decision's input, oldest first. None for a plain file, whose order means nothing."""

    def __len__(self) -> int:
        return len(self.representative)

    def draws(self, source: Source) -> SampledAnswers:
        return self.truth if source == "truth" else self.cloud


def outcome_stratum(decision: Decision) -> str:
    return f"{decision.edge_version}/{decision.outcome}"


def cloud_stratum(decision: Decision) -> str:
    """A stratum for the cloud's answers that allows for why they are missing.

    An outage ignores the input, but a spent budget refuses the uncertain requests first.
    """
    part = decision.reason if decision.reason in ("confident", "uncertain") else "escalated"
    if decision.local_only:
        part = _UNANSWERABLE
    version = "+".join(filter(None, [decision.edge_version, decision.cloud_version]))
    return f"{version}/{part}"


def edge_version_of(stratum: str) -> str:
    return stratum.rpartition("/")[0]


def true_answer(decision: Decision) -> Any:
    """The label, or else the answer that feedback called right."""
    if decision.label is not None:
        return decision.label
    for answer, judgement in (
        (decision.edge_prediction, decision.judgement),
        (decision.cloud_prediction, decision.cloud_judgement),
    ):
        if judgement is not None and judgement.grade.correct:
            return answer
    return None


def dataset_from_decisions(decisions: Iterable[Decision], horizon: float) -> Dataset:
    """Read decisions, oldest first, in one pass that holds none of them.

    Up to the time `horizon`, retention has kept only labelled decisions, which are no fair sample.
    """

    def draw(drawn: bool, has_answer: bool, probability: float, stratum: str) -> tuple[Any, ...]:
        inverse = 1 / probability if probability > 0 else np.nan
        return drawn, drawn and has_answer, inverse, sys.intern(stratum)

    def row(d: Decision) -> tuple[Any, ...]:
        has_feedback = any(each is not None for each in (d.label, d.judgement, d.cloud_judgement))
        truth = draw(d.review, has_feedback, d.review_chance, outcome_stratum(d))
        has_cloud_answer = d.cloud_prediction is not None
        cloud = draw(is_evidence(d, _BY_CLOUD), has_cloud_answer, d.cloud_chance, cloud_stratum(d))
        return truth, cloud, d.time > horizon, d.fingerprint

    def draws(rows: Column) -> SampledAnswers:
        return SampledAnswers(rows["drawn"], rows["answered"], rows["inverse"], rows["stratum"])

    rows = np.fromiter(map(row, decisions), _DECISION)
    return Dataset(draws(rows["truth"]), draws(rows["cloud"]), rows["fair"], rows["fingerprint"])


def dataset_from_table(table: Table, has_label: Bools, has_cloud_answer: Bools) -> Dataset:
    """Read an export's draws back. In any other file, every row counts as drawn."""

    def draws(given: Bools, weight_column: str) -> SampledAnswers:
        weight = read_weight(table, weight_column, given)
        # An export also gives a weight to a row that feedback only called wrong.
        answered = np.isfinite(weight) if FORMAT_COLUMN in table and weight is not None else given
        return SampledAnswers(np.ones(len(table), bool), answered, weight)

    truth = draws(has_label, "weight")
    cloud = draws(has_cloud_answer, "cloud_weight" if "cloud_weight" in table else "weight")
    representative = ~cells.flags(table, TRAINING_COLUMN)
    if not (is_export(table) and "review_chance" in table and "fingerprint" in table):
        cloud = replace(cloud, answered=cloud.answered & has_cloud_answer)
        return Dataset(truth, cloud, representative, None)

    stratum = cells.texts(table, "stratum")
    strata = stratum.apply(str, object)
    cloud_strata = strata_of(table, "cloud").apply(str, object)
    inverse = 1 / cells.numbers(table, "review_chance")
    return Dataset(
        SampledAnswers(cells.flags(table, "review"), truth.answered, inverse, strata),
        SampledAnswers(
            cloud.answered,
            cloud.answered & has_cloud_answer,
            cloud.inverse_probability,
            cloud_strata,
        ),
        representative & stratum.given,
        cells.numbers(table, "fingerprint"),
    )


def strata_of(table: Table, source: Source) -> cells.CategoricalColumn:
    """An export's strata for this source."""
    if source == "cloud" and "cloud_stratum" in table:
        return cells.texts(table, "cloud_stratum")
    strata = cells.texts(table, "stratum")
    if source == "truth":
        return strata
    # An export from an earlier release has only the outcomes.
    apart = [f"{edge_version_of(str(name))}/{_UNANSWERABLE}" for name in strata.values]
    codes = strata.codes + len(apart) * cells.flags(table, "local_only")
    return cells.CategoricalColumn([*strata.values, *apart], codes)


def is_export(table: Table) -> bool:
    return {FORMAT_COLUMN, "stratum", "review"} <= table.columns.keys()


def read_weight(table: Table, name: str, needed: Bools) -> Floats | None:
    """A column of weights, which the `needed` rows must fill. None if the file gives none."""
    if name not in table:
        return None
    weight = cells.numbers(table, name)
    if np.isnan(weight).all() and FORMAT_COLUMN not in table:
        return None
    usable = np.isfinite(weight) & (weight > 0)
    if (bad := needed & ~usable).any():
        row = int(bad.argmax())
        raise table.error(
            row,
            f"{name} is {'empty' if np.isnan(weight[row]) else weight[row]}; a labelled row's "
            "weight is 1 over its chance of being labelled. Send labels to a gateway with "
            "`keepgate feedback`, and export again, to have it worked out",
        )
    return np.where(usable, weight, np.nan)


def _covered_and_reviewed(table: Table, known: Bools, source: Source) -> tuple[Bools, Bools]:
    """The rows whose stratum has a label, and the rows whose edge version has one."""
    stratum = version = np.zeros(len(table), np.intp)
    if FORMAT_COLUMN in table and "stratum" in table:
        strata = strata_of(table, source)
        versions = cells.factorize([edge_version_of(str(name)) for name in strata.values])
        stratum, version = strata.codes, versions.codes[strata.codes]
    return np.isin(stratum, stratum[known]), np.isin(version, version[known])


def covered_rows(table: Table, known: Bools, source: Source) -> Bools:
    """The rows that the labels represent.

    An outcome without labels leaves part of the confidence's range uncovered. An edge version
    without any is only a period that nobody labelled, which biases nothing.
    """
    covered, reviewed = _covered_and_reviewed(table, known, source)
    never_asked = cells.flags(table, "local_only") & ~known & (source == "cloud")
    return (covered | ~reviewed) & ~never_asked


def coverage(table: Table, known: Bools, source: Source) -> float:
    """The share of rows in strata with a label, among the edge versions that have any."""
    covered, reviewed = _covered_and_reviewed(table, known, source)
    return float(covered.sum() / (reviewed.sum() or 1))
