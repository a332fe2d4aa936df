"""Reads a config file, and says by name what is wrong with it."""

import codecs
import difflib
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from keepgate.config.schema import CONFIG_FORMAT, Config
from keepgate.core.errors import ConfigError

_SMALLEST = "policy: {low: 0.5, high: 0.8}"


def load_config(path: str | os.PathLike[str]) -> Config:
    return parse_config(read_config(Path(path)), Path(path))


def read_config(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise ConfigError(f"{path} does not exist; `keepgate init` writes one") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None


def decode_config(content: bytes, path: Path) -> str:
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def parse_config(content: bytes, path: Path) -> Config:
    values = _parse_yaml(decode_config(content, path), path)
    if values is None:
        raise ConfigError(f"{path} is empty; it needs at least `{_SMALLEST}`")
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold sections, such as `{_SMALLEST}`")
    return validate_config(values, path.absolute().parent, origin=str(path))


def validate_config(values: Mapping[str, Any], folder: Path, origin: str = "the config") -> Config:
    version = values.get("version", CONFIG_FORMAT)
    if isinstance(version, int) and version > CONFIG_FORMAT:
        raise ConfigError(
            f"{origin} has version {version}, and this keepgate reads up to {CONFIG_FORMAT}; "
            "upgrade keepgate"
        )
    try:
        return Config.model_validate(values, context={"folder": folder})
    except ValidationError as error:
        problems = [
            _explain(problem)
            for problem in error.errors(include_input=False)
            if problem["type"] != "default_factory_not_called"
        ]
        raise ConfigError(f"{origin}: {'; '.join(problems)}") from None


def _parse_yaml(text: str, path: Path) -> Any:
    # The parser's own messages quote the file, which may hold a password.
    try:
        return YAML(typ="safe", pure=True).load(text)
    except DuplicateKeyError as error:
        key = str(error.problem).split(" with value")[0].removeprefix("found duplicate key ")
        line = error.problem_mark.line + 1
        raise ConfigError(f"{path}, line {line}: the key {key} appears twice; keep one") from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = str(error.problem)
        remedy = "indent with spaces" if "\\t" in problem else "check the indentation and brackets"
        raise ConfigError(f"{path}, line {line}: not valid YAML ({problem}); {remedy}") from None
    except (YAMLError, ValueError, TypeError, RecursionError):
        raise ConfigError(f"{path} is not valid YAML; save it as plain text") from None


def _explain(problem: Mapping[str, Any]) -> str:
    location = problem["loc"]
    name = ".".join(str(part) for part in location)
    if problem["type"] == "extra_forbidden":
        known = _keys_beside(location)
        close = difflib.get_close_matches(str(location[-1]).lower(), known, n=1)
        remedy = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
        return f"{name} is not a known key ({remedy})"
    if problem["type"] == "missing":
        return f"{name} is missing; add it"
    if problem["type"] == "model_type":
        return f"{name} must hold `key: value` pairs; fill it in or remove it"
    message = str(problem["msg"]).removeprefix("Value error, ")
    return f"{name}: {message}" if name else message


def section_class(annotation: Any) -> type[BaseModel] | None:
    """The section that a field holds, through any optional or list around it."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_class, typing.get_args(annotation))), None)


def _keys_beside(location: tuple[str | int, ...]) -> list[str]:
    section: type[BaseModel] = Config
    for part in location[:-1]:
        if isinstance(part, str) and part in section.model_fields:
            section = section_class(section.model_fields[part].annotation) or section
    return list(section.model_fields)
