"""Real examples to send."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FOREIGN_LABEL = "none of these"
"""The true label of a generated image, for which every class is wrong."""


def fashion_input(image: NDArray[Any]) -> list[float]:
    """Pixels from 0 to 1. Six decimals halve the JSON and move no pixel by more than 5e-7."""
    pixels: list[float] = np.round(image.ravel() / 255, 6).tolist()
    return pixels
