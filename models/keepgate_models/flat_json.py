"""The usual tensor in JSON, a flat list of numbers, read in half the time of any other."""

import struct
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

_LONGEST = 2**19
"""Longer JSON must be weighed before it is parsed."""


def flat_floats(text: bytes, dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """Finite values, or None: the caller then reads it the long way, which finds the words."""
    # `true` and `false` would pass for numbers.
    if len(text) > _LONGEST or text.rfind(b"[") != 0 or b"t" in text or b"f" in text:
        return None
    try:
        values = orjson.loads(text)
        return np.frombuffer(struct.pack(f"<{len(values)}{dtype.char}", *values), dtype)
    except (orjson.JSONDecodeError, struct.error, OverflowError):
        return None
