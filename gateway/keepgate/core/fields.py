"""Value types shared by the config's sections."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
)

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_QUANTITY = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-zA-Z]+)\s*")


class Section(BaseModel):
    """A block of the config. A field's docstring becomes its help text in the JSON Schema."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def _quantity(value: Any, units: dict[str, Any], examples: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    if match is None or match[2].lower() not in units:
        raise ValueError(f"{value!r} is not understood; write it like {examples}")
    return float(match[1]) * float(units[match[2].lower()])


def parse_duration(value: Any) -> float:
    """Seconds, from a number or from text such as `500ms` or `7d`."""
    return _quantity(value, _SECONDS, "500ms, 2s, 10m, 12h or 7d")


def parse_size(value: Any) -> int:
    """Bytes, from a number or from text such as `10MB`."""
    size = _quantity(value, _BYTES, "64KB, 10MB or 1GB")
    if not size < float("inf"):
        raise ValueError(f"{value!r} is not a size; write it like 64KB, 10MB or 1GB")
    return round(size)


def parse_fraction(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"{value!r} is not a fraction; use a number from 0 to 1, such as 0.9")
    return float(value)


def config_folder(info: ValidationInfo) -> Path:
    """The folder that the config's relative paths start from."""
    return Path((info.context or {}).get("folder", "."))


def _beside_config(path: Path, info: ValidationInfo) -> Path:
    return config_folder(info) / path.expanduser()


_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})

Fraction = Annotated[
    float,
    BeforeValidator(parse_fraction),
    WithJsonSchema({"type": "number", "minimum": 0, "maximum": 1}),
]
Duration = Annotated[float, Field(ge=0), BeforeValidator(parse_duration), _NUMBER_OR_TEXT]
PositiveDuration = Annotated[float, Field(gt=0), BeforeValidator(parse_duration), _NUMBER_OR_TEXT]
Size = Annotated[int, Field(ge=0), BeforeValidator(parse_size), _NUMBER_OR_TEXT]
RelativePath = Annotated[Path, AfterValidator(_beside_config)]
