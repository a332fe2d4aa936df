"""Records as the served policy sees them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from keepgate.core.policy import Evidence, Policy, Reason, decide
from keepgate.offline.records.records import Records
from keepgate_calibrators.checks import Bools
from keepgate_calibrators.episodes import Codes, Draws
from keepgate_calibrators.scores import Floats


@dataclass(frozen=True)
class Rows:
    """Answers with their calibrated confidence, and what the thresholds could do with each."""

    records: Records
    evidence: Evidence
    wrong: Bools
    keepable: Bools
    """Kept if `high` is low enough."""
    servable: Bools
    """Served in an outage if `low` is low enough."""
    cases: dict[str, Bools]
    """For each class with a miss goal: the rows that truly are of it."""
    misses: dict[str, Bools]
    """Of those, the rows whose answer does not name it, or names too few of it.

    A wrong answer with no label may hide any class that it does not name. It is a miss of each and
    a case of none, which is the worst that it could be wherever the thresholds fall.
    """
    draws: Draws | None

    @classmethod
    def of(
        cls,
        records: Records,
        evidence: Evidence,
        vetoes: Policy,
        watched: Collection[str],
        draws: Draws | None,
    ) -> "Rows":
        reasons = decide(vetoes.model_copy(update={"low": 0.0, "high": 0.0}), evidence)
        cases, misses = {}, {}
        true, said = (records.true_names(), records.found_names()) if watched else ([], [])
        unknown = np.array([names is None for names in true], dtype=bool)
        for name in watched:
            cases[name] = np.array([name in (names or ()) for names in true], dtype=bool)
            silent = np.array([name not in names for names in said], dtype=bool)
            misses[name] = (cases[name] | unknown) & silent
        keepable, servable = reasons == Reason.CONFIDENT, reasons <= Reason.UNCERTAIN
        return cls(records, evidence, ~records.correct, keepable, servable, cases, misses, draws)

    def __len__(self) -> int:
        return len(self.wrong)

    @property
    def confidence(self) -> Floats:
        return self.evidence.confidence

    @property
    def weight(self) -> Floats:
        return np.ones(len(self)) if self.draws is None else self.draws.weight

    def draws_of(self, rows: Bools | Codes) -> Draws | None:
        return None if self.draws is None else self.draws.take(rows)

    @cached_property
    def names(self) -> list[tuple[str, ...]]:
        """The class or tools that each answer names."""
        return self.records.answer_names()
