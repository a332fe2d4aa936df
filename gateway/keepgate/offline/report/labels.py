"""Figures for each label, where an answer has several."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from keepgate.offline.records.records import Records
from keepgate.offline.report.figures import Answers
from keepgate_calibrators.contrast import Tally

MOST_LABELS = 200


@dataclass(frozen=True, slots=True)
class LabelFigures:
    true_rows: int
    """The rows to which it applies."""
    given_rows: int
    """The rows whose answer has it."""
    recall: float
    recall_low: float
    recall_high: float
    precision: float
    precision_low: float
    precision_high: float


def _rows_by_name(rows: Iterable[Sequence[str] | None]) -> defaultdict[str, list[int]]:
    found = defaultdict(list)
    for row, names in enumerate(rows):
        for name in names or ():
            found[name].append(row)
    return found


def _share(answers: Answers, rows: list[int], others: list[int]) -> tuple[float, float, float]:
    """How much of `rows` is also among `others`, with its interval."""
    if not rows:
        return math.nan, math.nan, math.nan
    part, found = answers.take(np.array(rows, np.intp)), np.isin(rows, others)
    low, high = Tally.of(found, part.weight, part.episode).interval
    return float(np.average(found, weights=part.weight)), 1 - high, 1 - low


def by_label(records: Records, answers: Answers) -> dict[str, LabelFigures] | None:
    """The labels that are missed or added most often come first."""
    if not records.kind.scores_each_name or records.predictions is None:
        return None
    truths = records.true_names()
    if unexplained := truths.count(None):
        # Leaving these out would flatter every label.
        records.notes.append(
            f"{unexplained:,} answers were called wrong with no label, so there are no figures "
            "for each label"
        )
        return None
    true, given = _rows_by_name(truths), _rows_by_name(records.answer_names())
    names = sorted({*true, *given, *records.kind.known_names})
    names.sort(key=lambda name: -len({*true[name]} ^ {*given[name]}))
    if len(names) > MOST_LABELS:
        records.notes.append(f"only the {MOST_LABELS} labels with the most mistakes have figures")
    return {
        name: LabelFigures(
            len(true[name]),
            len(given[name]),
            *_share(answers, true[name], given[name]),
            *_share(answers, given[name], true[name]),
        )
        for name in names[:MOST_LABELS]
    }
