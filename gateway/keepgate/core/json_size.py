"""What JSON will take in memory, known before it is parsed: `[],` grows twenty-fold."""

from collections.abc import Sized

import msgspec
import numpy as np

from keepgate.core.errors import RequestError
from keepgate.core.memory import hold

MAX_PARSED_BYTES = 160 * 2**20
MAX_OBJECTS = 300_000
_BODY_FOR_THOSE = 16 * 2**20
"""Both limits grow in step with a body beyond this, which only a raised `max_body` lets in."""

SURELY_LIGHT = 2**19
"""Shorter JSON is parsed without being weighed first."""
_HEAVY = 32 * 2**20
_WORST_GROWTH = 32
_BYTES_FOR = {",": 20, "[": 64, "{": 160, '"': 24}
_STEP = 2**18


class _Part(msgspec.Struct, gc=False):
    input: msgspec.Raw = msgspec.Raw()
    data: msgspec.Raw = msgspec.Raw()


class _Outline(msgspec.Struct, gc=False):
    """Finds a request's inputs and tensors, and builds nothing else."""

    input: msgspec.Raw = msgspec.Raw()
    items: list[_Part] = []
    inputs: list[_Part] = []


def _measure(text: bytes) -> tuple[int, int]:
    """About how many bytes it takes once parsed, and how many objects it holds at most."""
    codes, counts = np.frombuffer(text, np.uint8), dict.fromkeys(_BYTES_FOR, 0)
    for at in range(0, len(text), _STEP):
        for mark in counts:
            counts[mark] += int(np.count_nonzero(codes[at : at + _STEP] == ord(mark)))
    return len(text) + sum(_BYTES_FOR[mark] * n for mark, n in counts.items()), counts["{"]


def check_weight(text: bytes, inputs_apart: bool = False) -> int:
    """Refuses JSON that would fill the memory. Returns what it takes, if that is much.

    With `inputs_apart`, a request's inputs are parsed one at a time, so only the largest counts.
    """
    size, objects = _measure(text)
    scale = max(1, len(text) / _BODY_FOR_THOSE)
    if objects > MAX_OBJECTS * scale:
        raise RequestError(f"the JSON holds over {MAX_OBJECTS} objects; send less at once")
    if size > _HEAVY and inputs_apart:
        size = min(size, _WORST_GROWTH * _parsed_at_once(text))
    if size > MAX_PARSED_BYTES * scale:
        raise RequestError(
            f"the JSON holds so many values that it would take over {MAX_PARSED_BYTES >> 20} MiB "
            "once parsed; send less at once, or send the tensor as binary"
        )
    return size if size > _HEAVY else 0


def _parsed_at_once(text: bytes) -> int:
    try:
        outline = msgspec.json.decode(text, type=_Outline)
    except msgspec.ValidationError:
        return len(text)
    parts = [*outline.items, *outline.inputs]
    lengths = [len(outline.input), *(len(part.input) + len(part.data) for part in parts)]
    return len(text) - sum(lengths) + max(lengths)


def hold_parsed(text: bytes, unparsed: list[Sized]) -> None:
    """Counts a request's parsed values against the gateway's memory, unless they are few."""
    parsed = len(text) - sum(map(len, unparsed))
    if parsed > 2048 and 16 * parsed > len(text):
        hold(min(_measure(text)[0], _WORST_GROWTH * parsed))
