"""Which rows may fit, and which may certify."""

from dataclasses import dataclass, replace

import numpy as np

from keepgate.offline.records.read import covered_rows
from keepgate.offline.records.records import Records
from keepgate_calibrators.certification import equal_chance_sample, repeatable_draws
from keepgate_calibrators.checks import Bools
from keepgate_calibrators.examples import Index
from keepgate_calibrators.scores import Floats

PILOT_SHARE = 0.25
_LARGEST_PILOT = 20_000


@dataclass(frozen=True, slots=True)
class Sample:
    """Rows that, with their weights, stand for all the traffic.

    A row without a label is here only if no labelled row stands for it. It counts as wrong, which
    keeps the bound valid whatever the reason that it has no label.
    """

    records: Records
    weight: Floats

    @classmethod
    def of(cls, records: Records) -> "Sample":
        rows = records.take(records.known | _unrepresented(records))
        rows = replace(
            rows,
            correct_call=rows.correct_call & rows.known,
            correct_tool=None if rows.correct_tool is None else rows.correct_tool & rows.known,
        )
        if rows.weight is None:
            return cls(rows, np.ones(len(rows)))
        return cls(rows, np.nan_to_num(rows.weight, nan=1.0))

    @property
    def effective_rows(self) -> float:
        """How many rows thinning would leave, on average."""
        return float(self.weight.sum() / self.weight.max())

    def divide(self, with_pilot: bool) -> tuple[Index, Index]:
        """The pilot rows, which fit and choose, and an equal-chance sample of the others."""
        confidence = self.records.confidence
        in_pilot = np.zeros(len(confidence), dtype=bool)
        if with_pilot:
            size = min(round(PILOT_SHARE * len(confidence)), _LARGEST_PILOT)
            # Another salt than thinning's, so that the two draws are independent.
            draws = repeatable_draws(confidence, np.zeros(1))
            in_pilot[np.argsort(draws)[:size]] = True
        thinned = equal_chance_sample(confidence, self.weight)
        return np.flatnonzero(in_pilot), np.flatnonzero(thinned & ~in_pilot)


def _unrepresented(records: Records) -> Bools:
    unknown = ~records.known
    if records.weight is None or not unknown.any():
        return unknown
    return records.in_unlabelled_stretch() | ~covered_rows(records.table, records.known)
