"""The config values that make up a release: model, head, calibrator, thresholds, goals and
certificate. Stored and JSON fields name a release `set`.
"""

import hashlib
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from keepgate.config.changes import describe_changes, redacted
from keepgate.config.rewrite import edit_config, written_values
from keepgate.config.schema import Config
from keepgate.core.errors import ConfigError
from keepgate.core.policy import NEVER
from keepgate.releases.history import PreviousRelease, Values

_MACHINE_KEYS = ("edge.name", "edge.threads", "edge.providers", "edge.max_batch")
_THRESHOLD_KEYS = ("calibrator", "certificate", "policy.low", "policy.high", "policy.high_by_class")
_GOAL_KEYS = ("guard.limit", "guard.source", "guard.correctness", "guard.fallback_limit")

FILE_KEYS = ("edge.model", "edge.head", "edge.labels_file", "edge.catalog", "calibrator")
_EDGE_KEYS = (
    *("version", "scores", "labels", "output", "confidence_output", "features", "allow_missing"),
    *("image", "text", "embedding", "boxes", "cutoff"),
)
_POLICY_KEYS = ("low", "high", "high_by_class", "raw_ceiling", "min_margin")
BUNDLE_KEYS = frozenset(
    [
        *FILE_KEYS,
        *(f"edge.{key}" for key in _EDGE_KEYS),
        *(f"policy.{key}" for key in _POLICY_KEYS),
    ]
)
"""What a bundle may set, beside the certificate. None of these keys names code or an address."""


def _in_release(key: str) -> bool:
    if key.startswith(("edge.", "policy.")):
        return key not in _MACHINE_KEYS
    return key in ("calibrator", "certificate", "monitor.max_miss", *_GOAL_KEYS)


def values_of(content: bytes, config: Config) -> Values:
    sections = written_values(content)
    for key in config.where:
        sections = sections[key]
    flat = {name: sections.get(name) for name in ("calibrator", "certificate")}
    for name in ("edge", "policy", "guard", "monitor"):
        flat |= {f"{name}.{key}": value for key, value in sections.get(name, {}).items()}
    return storable({k: value for k, value in flat.items() if _in_release(k) and value is not None})


def storable(values: Values) -> Values:
    """Writes an infinite threshold as `never`, and a time as text, since JSON has neither."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return storable(value)
        if isinstance(value, datetime):
            return value.isoformat()
        return "never" if value == NEVER else value

    return {key: plain(value) for key, value in values.items()}


def bundle_values(values: Values) -> Values:
    return {key: value for key, value in values.items() if key in BUNDLE_KEYS}


def name_of(values: Values) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]


def difference(old: Values, new: Values) -> Values:
    return {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}


def changes_in_words(old: Values, new: Values) -> list[str]:
    return describe_changes(redacted(old), redacted(new))


def rollback_changes(current: Values, previous: PreviousRelease) -> Values:
    """Vetoes and goals that were added by hand since then stay, and so does a first budget."""
    return {
        key: value
        for key, value in difference(current, previous.values).items()
        if key.startswith("edge.") or key in (*_THRESHOLD_KEYS, *previous.changed)
        if key not in _GOAL_KEYS or "guard.limit" in previous.values
    }


def with_changes(content: bytes, path: Path, config: Config, changes: Values) -> bytes:
    # A release that the cloud judges may switch audits on. They stay on after a rollback.
    if foreign := [key for key in changes if not _in_release(key) and key != "audit.rate"]:
        raise ConfigError(f"{foreign[0]} is not part of a release; change it in {path} by hand")
    keyed = {(*config.where, *key.split(".")): value for key, value in changes.items()}
    return edit_config(content, path, keyed)
