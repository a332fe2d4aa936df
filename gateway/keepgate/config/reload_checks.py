"""Refuses a reload that drops every API key, or whose file looks truncated."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from keepgate.config.server import ServerSettings
from keepgate.core.errors import ConfigError
from keepgate_models.text_encoding import decode_text

END_MARK = "# end"
"""As a file's last line, it shows that nothing was cut off."""
_END_AS_TYPED = re.compile(r"(^|\n)[ \t]*#[ \t]*end$", re.IGNORECASE)

_PROTECTIONS = frozenset(
    (
        *("allowed_hosts", "ca"),
        *("spend", "max_share", "max_per_second"),
        *("autopilot", "limit", "fallback_limit", "max_miss"),
        *("calibrator", "certificate", "head", "high_by_class"),
        *("always_escalate", "raw_ceiling", "min_margin"),
        *("max_age_labelled", "max_size"),
    )
)
"""Without one of these, a gateway is more open, spends more, keeps more, or deletes sooner."""

Keys = tuple[str, ...]


class ValidConfig(NamedTuple):
    """A config file that has been found valid."""

    content: bytes
    server: ServerSettings


def check_reload(old: ValidConfig, new: ValidConfig) -> None:
    """Raises ConfigError unless `new` may take the place of `old`, which is in force."""
    if old.server.keys and not (new.server.keys or new.server.allow_unauthenticated):
        raise ConfigError(
            "it has no server.keys, so every API key would be switched off; put them back, or "
            "set server.allow_unauthenticated: true"
        )
    if old.content != new.content and (lost := truncated_at(old, new)):
        raise ConfigError(
            f"the file looks cut short, at {lost:.200}; restore the rest or, if you meant it, "
            f"add `{END_MARK}` as its last line"
        )


def truncated_at(old: ValidConfig, new: ValidConfig) -> str | None:
    """The key at which the file looks cut off, or None. Half a config is often a valid config.

    A cut counts if it is within a line, or if it loses one of `_PROTECTIONS`.
    """
    old_text, new_text = decode_text(old.content), decode_text(new.content)
    text = new_text.strip()
    if _END_AS_TYPED.search(text) or (text.startswith("{") and text.endswith("}")):
        return None
    old_values, new_values = map(YAML(typ="safe", pure=True).load, (old_text, new_text))
    before, after = list(_settings(old_values)), list(_settings(new_values))
    kept = set(after)
    lost = [keys for keys in before if keys not in kept]
    # Revoking one API key of several only restricts access, so it must not be refused.
    if new.server.keys:
        lost = [keys for keys in lost if keys[:2] != ("server", "keys")]
    if old_text.startswith(new_text) and old_values != new_values:
        rest_of_line = old_text[len(new_text) :].partition("\n")[0].partition(" #")[0]
        in_a_line = rest_of_line.strip() and new_text.rpartition("\n")[2].strip()
        if in_a_line and (lost or old_text.endswith("\n")):
            return _dotted((lost or after[-1:])[0])
    # A file may be both edited and truncated: its last settings are gone, and none replace them.
    if lost and before[-1] == lost[-1] and _count_protections(after) < _count_protections(before):
        at = len(before) - 1
        while at and before[at - 1] not in kept:
            at -= 1
        return _dotted(before[at])
    return None


def _settings(value: Any, keys: Keys = ()) -> Iterator[Keys]:
    """Every section, key and place in a list, in the file's order."""
    if isinstance(value, Mapping | list):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield (*keys, str(key))
            yield from _settings(child, (*keys, str(key)))


def _count_protections(settings: list[Keys]) -> int:
    """Counts the settings that are harmful to lose. A lost cascade's callers would get 404."""
    return sum(
        not _PROTECTIONS.isdisjoint(keys) or (len(keys) == 2 and keys[0] == "cascades")
        for keys in settings
    )


def _dotted(keys: Keys) -> str:
    return ".".join(keys)
