"""Noticing that a person has mistyped a name."""

import difflib
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

_SHOWN = 100


@runtime_checkable
class NoticesSlips(Protocol):
    def slip(self, label: Any, seen: Sequence[Any]) -> str | None:
        """Why a reviewer's label may be a typo, given the recent answers and labels."""


def slip_in(kind: object, label: Any, seen: Sequence[Any]) -> str | None:
    return kind.slip(label, seen) if isinstance(kind, NoticesSlips) else None


def unknown_name(names: Iterable[str], known: Collection[str], complaint: str) -> str | None:
    """The complaint about the first name that is not known, with the nearest one that is."""
    name = next((name[:_SHOWN] for name in names if name not in known), None)
    if name is None:
        return None
    spellings = {each[:_SHOWN].casefold(): each[:_SHOWN] for each in known}
    near = difflib.get_close_matches(name.casefold(), spellings, n=1)
    return f"{complaint} {name!r}." + (f" Did you mean {spellings[near[0]]!r}?" if near else "")
