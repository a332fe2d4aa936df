"""Noticing that a person has mistyped a name."""

import difflib
from collections.abc import Collection, Iterable

_SHOWN = 100


def unknown_name(names: Iterable[str], known: Collection[str], complaint: str) -> str | None:
    """The complaint about the first name that is not known, with the nearest one that is."""
    name = next((name[:_SHOWN] for name in names if name not in known), None)
    if name is None:
        return None
    spellings = {each[:_SHOWN].casefold(): each[:_SHOWN] for each in known}
    near = difflib.get_close_matches(name.casefold(), spellings, n=1)
    return f"{complaint} {name!r}." + (f" Did you mean {spellings[near[0]]!r}?" if near else "")
