"""Records as the served policy sees them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from keepgate.core.policy import Evidence, Policy, Reason, decide
from keepgate.kinds.compare import answer_names
from keepgate.offline.records.records import Records
from keepgate_calibrators.checks import Bools
from keepgate_calibrators.scores import Floats


@dataclass(frozen=True)
class Rows:
    """Answers with their calibrated confidence, and what the thresholds could do with each."""

    evidence: Evidence
    wrong: Bools
    keepable: Bools
    """Kept if `high` is low enough."""
    servable: Bools
    """Served in an outage if `low` is low enough."""
    cases: dict[str, Bools]
    """For each class with a miss goal: the rows that truly are of it."""
    misses: dict[str, Bools]
    """Of those, the rows whose answer does not name it."""

    @classmethod
    def of(
        cls, records: Records, evidence: Evidence, vetoes: Policy, watched: Iterable[str]
    ) -> "Rows":
        reasons = decide(vetoes.model_copy(update={"low": 0.0, "high": 0.0}), evidence)
        cases, misses = {}, {}
        for name in watched:
            cases[name] = _naming(records.labels or (), name)
            misses[name] = cases[name] & ~_naming(records.predictions or (), name)
        keepable, servable = reasons == Reason.CONFIDENT, reasons <= Reason.UNCERTAIN
        return cls(evidence, ~records.correct, keepable, servable, cases, misses)

    def __len__(self) -> int:
        return len(self.wrong)

    @property
    def confidence(self) -> Floats:
        return self.evidence.confidence

    @cached_property
    def names(self) -> list[tuple[str, ...]]:
        """The class or tools that each answer names."""
        return [answer_names(answer) for answer in self.evidence.predictions or [None] * len(self)]


def _naming(answers: Iterable[object], name: str) -> Bools:
    return np.array([name in answer_names(answer) for answer in answers], dtype=bool)
