"""Checks on the arrays that callers hand in, and the errors of this package."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from keepgate_calibrators.scores import Floats

Bools = NDArray[np.bool_]

ROUNDING_SLACK = 1e-3
"""Saved probabilities often overshoot 0 or 1 by a rounding error."""


class CalibrationError(ValueError):
    """A calibrator cannot be fitted, loaded or applied. The message names the remedy."""


def check_fraction(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise ValueError(f"{name} is {value!r}; use a number above 0 and below 1")


def check_rows(
    confidence: ArrayLike, correct: ArrayLike, weight: ArrayLike | None = None
) -> tuple[Floats, Bools, Floats]:
    """Confidence, correctness and weight as three clean arrays of one length."""
    values = _column("confidence", confidence, None)
    inside = (values >= -ROUNDING_SLACK) & (values <= 1 + ROUNDING_SLACK)
    _require("confidence", values, inside, "a fraction from 0 to 1")
    right = _column("correct", correct, len(values))
    _require("correct", right, (right == 0) | (right == 1), "true, false, 1 or 0")
    weights = np.ones(len(values))
    if weight is not None:
        weights = _column("weight", weight, len(values))
        _require("weight", weights, np.isfinite(weights) & (weights > 0), "a positive number")
    return np.clip(values, 0, 1), right == 1, weights


def _column(name: str, values: Any, rows: int | None) -> Floats:
    try:
        column = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from error
    if column.ndim != 1:
        raise ValueError(f"{name} has shape {column.shape}; give one value for each row")
    if rows is not None and len(column) != rows:
        raise ValueError(f"{name} has {len(column)} rows but confidence has {rows}")
    return column


def _require(name: str, values: Floats, valid: Bools, expected: str) -> None:
    if not valid.all():
        row = int(np.argmin(valid))
        raise ValueError(f"{name}[{row}] is {values[row]}; it must be {expected}")
