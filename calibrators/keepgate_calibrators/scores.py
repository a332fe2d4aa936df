"""What a calibrator or a novelty score may look at."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Scores:
    """A model's raw view of n examples."""

    confidence: Floats
    """(n,) raw confidence in the prediction; NaN where there is none."""
    logits: Floats | None = None
    """(n, classes) logits, or the logarithms of a model's probabilities."""
    predictions: Sequence[Any] | None = None
    slices: Sequence[str | None] | None = None
    features: NDArray[Any] | None = None
    """(n, d) the model's numeric input, flattened."""
    outputs: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """The model's outputs by name, batch first."""


class Calibrator(Protocol):
    """Turns raw scores into the chance that each prediction is right."""

    def confidence(self, scores: Scores) -> Floats:
        """(n,) values within [0, 1]; NaN where the raw confidence is NaN."""
        ...
