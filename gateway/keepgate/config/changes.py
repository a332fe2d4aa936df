"""How two configs differ, in words that give away no secret."""

import json
import zlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from keepgate.config.schema import Config
from keepgate.core.policy import NEVER

_QUOTED = (
    *("policy.", "guard.", "audit.", "review.", "autopilot.", "monitor.", "learn."),
    *("cloud.spend", "edge.version"),
)
_FILES = ("edge.model", "edge.head", "calibrator")
_HIDDEN = "#"
_MAX_LENGTH = 80


def summarise(config: Config) -> dict[str, str]:
    """The keys that the config sets, as `redacted` gives them."""
    values: dict[str, Any] = {}
    for name, section in config.model_dump(exclude_unset=True, warnings=False).items():
        nested = isinstance(section, dict) and name != "certificate"
        values |= {f"{name}.{k}": v for k, v in section.items()} if nested else {name: section}
    return redacted(values)


def redacted(values: Mapping[str, Any]) -> dict[str, str]:
    """A value that may be a secret, or is long, becomes a short checksum."""

    def plain(value: Any) -> Any:
        return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)

    def text(key: str, value: Any) -> str:
        if key in _FILES:
            return PurePath(value).name
        found = "never" if value == NEVER else json.dumps(value, default=plain, ensure_ascii=False)
        if key.startswith(_QUOTED) and len(found) <= _MAX_LENGTH:
            return found.strip('"')
        return f"{_HIDDEN}{zlib.crc32(found.encode(errors='replace')) & 0xFFFF:04x}"

    return {key: text(key, value) for key, value in values.items() if value is not None}


def describe_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Each is `key: what happened`."""

    def change(before: str, after: str) -> str:
        if _HIDDEN not in (before[:1], after[:1]):
            return f"{before} → {after}"
        return "added" if before == "unset" else "removed" if after == "unset" else "changed"

    return [
        f"{key}: {change(old.get(key, 'unset'), new.get(key, 'unset'))}"
        for key in sorted({*old, *new})
        if old.get(key) != new.get(key)
    ]
