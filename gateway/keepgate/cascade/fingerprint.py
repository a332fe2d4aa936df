"""A short checksum of an input, by which repeats are noticed without storing inputs."""

from typing import Any
from zlib import crc32

import msgspec
import numpy as np

from keepgate.core.errors import RequestError
from keepgate.core.messages import PredictRequest
from keepgate.core.parsing import to_body

_BYTES_READ, _ITEMS_READ = 4096, 32
"""Over 5 KiB, zlib would give up the GIL in the middle of a batch."""
_MASK = 0xFFFF
"""So few bits that countless inputs share each value."""


def fingerprint(request: PredictRequest) -> int | None:
    """Equal for equal inputs sent in the same way. Of a large input, only a part is read."""
    value = request.messages if request.input is None else request.input
    if value is None or request.local_only:
        return None
    if not isinstance(value, msgspec.Raw | bytes):
        try:
            value = _as_bytes(value)
        except RequestError:
            return None
    start = max(len(value) - _BYTES_READ, 0) // 2
    return crc32(memoryview(value)[start : start + _BYTES_READ], len(value)) & _MASK


def _as_bytes(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        # A view takes longer to make than a small copy.
        small = value.nbytes <= _BYTES_READ
        return value.tobytes() if small else value.ravel().view(np.uint8).data
    while isinstance(value, list) and value and isinstance(value[0], list):
        value = value[len(value) // 2]
    if isinstance(value, list) and len(value) > _ITEMS_READ:
        # From the end, where a conversation has its newest message.
        value = value[:: -(len(value) // _ITEMS_READ)]
    return to_body(value)
