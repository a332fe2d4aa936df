"""What came back, in memory that does not grow with the length of the run."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from keepgate.core.decision import OUTCOMES

_STEP = math.log(1.01)
_SHORTEST = 1e-6


class Latencies:
    """A histogram whose buckets are 1% wide."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def add(self, seconds: float) -> None:
        self._counts[math.ceil(math.log(max(seconds, _SHORTEST)) / _STEP)] += 1

    def quantile(self, share: float) -> float | None:
        """None until there are enough values for one to lie beyond it."""
        total = self._counts.total()
        if round(total * (1 - share), 9) < 1:
            return None
        seen = 0
        for bucket in sorted(self._counts):
            seen += self._counts[bucket]
            if seen >= round(share * total, 9):
                break
        return math.exp(bucket * _STEP)


@dataclass
class Tally:
    latencies: Latencies = field(default_factory=Latencies)
    """Of every request, failed ones too: leaving them out would hide a stall."""
    outcomes: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    kept_labelled: int = 0
    kept_wrong: int = 0

    def add(self, seconds: float, result: str, correct: bool | None) -> None:
        """`result` is an outcome, or what went wrong."""
        self.latencies.add(seconds)
        (self.outcomes if result in OUTCOMES else self.failures)[result] += 1
        if result == "kept" and correct is not None:
            self.kept_labelled += 1
            self.kept_wrong += not correct

    def summary(self, seconds: float) -> dict[str, Any]:
        quantiles = {"p50": 0.5, "p99": 0.99, "p99.9": 0.999}
        return {
            "answered": self.outcomes.total(),
            "throughput": self.outcomes.total() / seconds,
            "latency": {name: self.latencies.quantile(at) for name, at in quantiles.items()},
            "outcomes": {outcome: self.outcomes[outcome] for outcome in OUTCOMES},
            "failures": dict(self.failures),
            "true_kept_error": self.kept_wrong / self.kept_labelled if self.kept_labelled else None,
        }
