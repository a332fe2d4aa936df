"""The head file: JSON with a version, tied to the model whose features it was fitted on."""

import math
from typing import Annotated, Self

import msgspec
import numpy as np

from keepgate_models.heads.kernel import FeatureSpace, KernelRidge
from keepgate_models.protocol import ModelError
from keepgate_models.settings import require_distinct
from keepgate_models.tensors import Array
from keepgate_models.text_encoding import decode_text

_FORMAT_VERSION = 1
_REMEDY = "restore the file, or write a new head with `keepgate learn --write`"

ClassValue = str | int | float | bool


class _Matrix(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    shape: list[Annotated[int, msgspec.Meta(gt=0)]]
    float32: bytes
    """Little-endian, row by row; base64 in the file."""

    def __post_init__(self) -> None:
        if len(self.float32) != 4 * math.prod(self.shape) or not np.isfinite(self.values).all():
            raise ValueError("an array is cut short, or is not finite")

    @classmethod
    def of(cls, values: Array) -> Self:
        return cls(list(values.shape), values.astype("<f4").tobytes())

    @property
    def values(self) -> Array:
        return np.frombuffer(self.float32, "<f4").reshape(self.shape)


class HeadFile(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    version: int = _FORMAT_VERSION
    model_hash: str
    features: str
    """Which of the model's values the head reads; see `read_features` in `model.py`."""
    source: str
    """Whose answers the head was certified against: `truth` or `cloud`."""
    classes: list[ClassValue]
    sharpness: float
    root: bool
    centre: _Matrix
    scale: _Matrix
    axes: _Matrix
    landmarks: _Matrix
    weights: _Matrix
    used_rows: bytes = b""
    """Checksums of the training rows, on which nothing may be certified."""

    def __post_init__(self) -> None:
        require_distinct(self.classes)
        (width, axes), count = self.axes.shape, len(self.landmarks.values)
        found = [each.shape for each in (self.centre, self.scale, self.landmarks, self.weights)]
        if found != [[width], [width], [count, axes], [count, len(self.classes)]]:
            raise ValueError("its arrays do not fit each other")
        if len(self.used_rows) % 8 or self.sharpness <= 0:
            raise ValueError("`used_rows` or `sharpness` is damaged")

    @classmethod
    def of(
        cls,
        kernel: KernelRidge,
        classes: list[ClassValue],
        *,
        model_hash: str,
        features: str,
        source: str,
    ) -> Self:
        space = kernel.space
        return cls(
            model_hash=model_hash,
            features=features,
            source=source,
            classes=classes,
            sharpness=kernel.sharpness,
            root=space.root,
            centre=_Matrix.of(space.centre),
            scale=_Matrix.of(space.scale),
            axes=_Matrix.of(space.axes),
            landmarks=_Matrix.of(space.landmarks),
            weights=_Matrix.of(kernel.weights),
        )

    def kernel(self) -> KernelRidge:
        parts = (self.centre, self.scale, self.axes, self.landmarks)
        space = FeatureSpace(self.root, *(part.values for part in parts))
        return KernelRidge(space, self.weights.values, self.sharpness)

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class _Header(msgspec.Struct):
    version: int


def parse_head(data: bytes, name: str) -> HeadFile:
    try:
        content = decode_text(data)
        version = msgspec.json.decode(content, type=_Header).version
        if version == _FORMAT_VERSION:
            return msgspec.json.decode(content, type=HeadFile)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ModelError(f"{name} is not a usable head: {error}; {_REMEDY}") from error
    raise ModelError(
        f"{name} has format version {version}, and this keepgate reads {_FORMAT_VERSION}; "
        f"upgrade keepgate, or {_REMEDY}"
    )
