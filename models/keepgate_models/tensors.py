"""One example's values, checked and packed into the tensor that a model declares."""

import math
import reprlib
import struct
from itertools import chain
from types import GenericAlias
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from keepgate_models.protocol import InputError

Array = NDArray[Any]
JsonText = bytes | msgspec.Raw
FREE = -1
"""In a shape: a dimension of any size."""

_FLOATS = list[float]
_MAX_FAST_JSON_BYTES = 2**19
"""Longer JSON must have its memory cost checked before it is parsed."""
_MAX_FAST_JSON_VALUES = 2**16
"""The decoder takes memory for each value."""
_MAX_RANK = 16
_WANTED = {"f": "a number", "i": "a whole number", "b": "true or false", "O": "text"}
_ACCEPTED = {"f": (int, float), "i": (int, float), "b": (bool, int), "O": (str, bytes)}


class TensorReader:
    """Reads flat or nested values. The result has a leading batch dimension of one."""

    def __init__(self, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.name, self.dtype, self.shape = name, dtype, shape
        self.kind = "i" if dtype.kind == "u" else dtype.kind
        self.size = None if FREE in shape else math.prod(shape)
        self._batched_shape = (1, *shape)
        # `struct` packs a list in a third of the time that numpy takes.
        packable = self.size and self.kind == "f"
        self._packer = struct.Struct(f"<{self.size}{dtype.char}") if packable else None
        self._decoder: msgspec.json.Decoder[tuple[float, ...]] | None = None
        if self.size and packable and self.size <= _MAX_FAST_JSON_VALUES:
            # A tuple of known length is never resized, and reaches `pack` without a copy.
            self._decoder = msgspec.json.Decoder(GenericAlias(tuple, (float,) * self.size))

    def read_json(self, text: JsonText) -> Array | None:
        """The fast path, for a flat list of floats. On None, parse the JSON and call `read`."""
        if self._packer is None or self._decoder is None or len(text) > _MAX_FAST_JSON_BYTES:
            return None
        try:
            # JSON has no NaN, and `pack` refuses a value too large for the type.
            packed = self._packer.pack(*self._decoder.decode(text))
        except (msgspec.DecodeError, OverflowError):
            return None
        return np.ndarray(self._batched_shape, self.dtype, packed)

    def read(self, value: Any) -> Array:
        if self._packer and type(value) is list and len(value) == self.size:
            # The usual request. Anything odd falls through to the checks that explain it.
            try:
                packed = self._packer.pack(*msgspec.convert(value, _FLOATS))
                tensor: Array = np.ndarray(self._batched_shape, self.dtype, packed)
                if _surely_finite(tensor):
                    return tensor
            except (msgspec.ValidationError, OverflowError, struct.error):
                pass
        if isinstance(value, np.ndarray | np.generic):
            as_wanted = self._packer and value.shape == self.shape and value.dtype == self.dtype
            if as_wanted and _surely_finite(array := np.asarray(value)):
                # The usual binary tensor. Copied, as the caller may reuse its buffer.
                return array[None].copy()
            if value.dtype.kind in "fiu" and self.kind in "fi":
                shape = self._target_shape(value.shape)
                return self._cast(np.asarray(value)).reshape(shape)
            value = value.tolist()
        values, given = self._flatten(value)
        self._check_types(values)
        shape = self._target_shape(given)
        return self._convert(values).reshape(shape)

    def _flatten(self, value: Any) -> tuple[list[Any], tuple[int, ...]]:
        values, shape = [value], list[int]()
        while values and isinstance(values[0], list | tuple) and len(shape) < _MAX_RANK:
            length = len(values[0])
            if not all(isinstance(row, list | tuple) and len(row) == length for row in values):
                raise InputError(
                    f"{self.name} is ragged; every list at one depth must have the same length"
                )
            shape.append(length)
            values = list(chain.from_iterable(values))
        return values, tuple(shape)

    def _check_types(self, values: list[Any]) -> None:
        accepted = _ACCEPTED[self.kind]
        if set(map(type, values)).issubset(accepted):
            return
        for position, value in enumerate(values):
            if type(value.item() if isinstance(value, np.generic) else value) not in accepted:
                where = f" at position {position}" if len(values) > 1 else ""
                raise InputError(
                    f"{self.name} has {_shown(value)}{where}, where {_WANTED[self.kind]} "
                    f"belongs; {self._remedy()}"
                )

    def _convert(self, values: list[Any]) -> Array:
        if self.kind == "O":
            return np.array([as_text(value, self.name) for value in values], dtype=object)
        try:
            array = np.array(values, dtype=np.float64)
        except OverflowError:
            raise self._out_of_range("a huge number") from None
        if self.kind == "i" and set(map(type, values)) == {int}:
            # Floats would round integers beyond 2⁵³.
            array = np.array(values, dtype=object)
        return self._cast(array)

    def _cast(self, array: Array) -> Array:
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(f"{self.name} holds NaN or infinity; send finite numbers only")
        if array.dtype == self.dtype:
            # The caller may reuse its buffer while this example waits for its batch.
            return array.copy()
        if self.kind != "f" and array.dtype.kind == "f" and (array != np.rint(array)).any():
            raise InputError(f"{self.name} holds a fraction; the model takes whole numbers")
        low, high = self._range()
        for extreme in np.array([array.min(), array.max()], dtype=array.dtype).tolist():
            if not low <= extreme <= high:
                raise self._out_of_range(reprlib.repr(extreme))
        return array.astype(self.dtype)

    def _range(self) -> tuple[float, float]:
        if self.kind == "f":
            return float(np.finfo(self.dtype).min), float(np.finfo(self.dtype).max)
        return (0, 1) if self.kind == "b" else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)

    def _out_of_range(self, shown: str) -> InputError:
        low, high = self._range()
        return InputError(
            f"{self.name} holds {shown}, which does not fit the model's {self.dtype}; "
            f"send values from {low:g} to {high:g}"
        )

    def _target_shape(self, given: tuple[int, ...]) -> tuple[int, ...]:
        """The batched shape for values that came in the `given` shape, or an InputError."""
        count = math.prod(given)
        if count and (shape := self._match(given, count)) is not None:
            return (1, *shape)
        raise InputError(
            f"{self.name} has {count} value{'s' * (count != 1)} in shape {list(given)}; "
            f"{self._remedy()}"
        )

    def _match(self, given: tuple[int, ...], count: int) -> tuple[int, ...] | None:
        sent, wanted = _without_ones(given), _without_ones(self.shape)
        if self.size is not None:
            # Equal sizes are not enough: a transposed image would be scrambled in silence.
            fits = count == self.size and (len(sent) <= 1 or len(wanted) <= 1 or sent == wanted)
            return self.shape if fits else None
        spare = len(given) - len(self.shape)
        padded = (1,) * -spare + given[max(spare, 0) :]
        agrees = all(want in (FREE, size) for want, size in zip(self.shape, padded, strict=True))
        if len(given) > 1 and agrees and math.prod(padded) == count:
            return padded
        length, rest = divmod(count, abs(math.prod(self.shape)))
        if len(given) <= 1 and self.shape.count(FREE) == 1 and not rest:
            return tuple(length if size == FREE else size for size in self.shape)
        return None

    def _remedy(self) -> str:
        if self.size == 1:
            return f"send {_WANTED[self.kind]}"
        shape = ", ".join("any" if size == FREE else str(size) for size in self.shape)
        count = f"{self.size} values, flat or " if self.size else "values "
        return f"send one example: {count}in shape [{shape}], without the batch dimension"


def as_text(value: str | bytes, name: str) -> str:
    try:
        return (value if isinstance(value, bytes) else value.encode()).decode()
    except UnicodeError:
        raise InputError(f"{name} is not valid Unicode; send UTF-8 text") from None


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return msgspec.json.encode(value).decode()
    kinds: dict[type, str] = {dict: "an object", list: "a list", bytes: "a file's bytes"}
    return kinds.get(type(value)) or reprlib.repr(value)


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _surely_finite(values: Array) -> bool:
    """One cheap call. Huge finite values fail it too, and then get the full checks."""
    return math.isfinite(np.vdot(values, values))
