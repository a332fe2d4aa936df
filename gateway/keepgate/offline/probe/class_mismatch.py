"""Whether a cloud names and numbers its classes as the edge model does."""

import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from keepgate.cloud.settings import CloudSettings
from keepgate.core.class_names import class_name
from keepgate.core.parsing import to_json

_MIN_PAIRS = 8
_MAX_SHOWN = 30
_CASES: tuple[Callable[[str], str], ...] = (str, str.upper, str.lower, str.title, str.capitalize)


class Mismatch(NamedTuple):
    problem: str
    respelling: dict[str, Any] | None = None
    """A table for `cloud.json.labels`, where the names differ only in case or spacing."""


def find_mismatch(
    classes: Sequence[Any],
    given: Sequence[str],
    pairs: Sequence[tuple[str, str]],
    settings: CloudSettings,
    made_up: bool,
) -> Mismatch | None:
    """`given`: the names that the cloud gave. `pairs`: its class and the edge's, for each input."""
    known = {class_name(each): each for each in classes}
    strange = list(dict.fromkeys(name for name in given if name not in known))
    renamed = _renaming(pairs, known, made_up)
    if strange:
        problem = (
            f"the cloud answers {', '.join(map(reprlib.repr, strange[:5]))}, which is none of the "
            f"edge's labels {reprlib.repr(list(classes))}, so it counts as a disagreement"
        )
        if table := _respelling(known, given):
            return Mismatch(f"{problem}; {_remedy(settings, table)}", table)
        return Mismatch(f"{problem}; {_remedy_for_names(settings, known, strange, renamed)}")
    if renamed:
        shown = ", ".join(f"{theirs} for {ours}" for theirs, ours in list(renamed.items())[:5])
        return Mismatch(
            f"the cloud seems to order its classes differently: it answers {shown}; "
            f"if that is so, {_remedy(settings, renamed)}"
        )
    if len(pairs) >= _MIN_PAIRS:
        theirs, ours = ({*side} for side in zip(*pairs, strict=True))
        if made_up:
            # A good model may give all noise one class, so only a path of our own is doubted.
            if len(theirs) == 1 < len(ours) and settings.json_format:
                return Mismatch(
                    f"the cloud answers {reprlib.repr(pairs[0][0])} to every made-up input; check "
                    "that cloud.json.prediction is its answer, with --examples FILE"
                )
            return None
        if len(theirs) == 1 < len(ours):
            return Mismatch(
                f"the cloud answers {reprlib.repr(pairs[0][0])} to every example; "
                "check that it reads the field that the input is sent in"
            )
        if sum(a == b for a, b in pairs) < len(pairs) / 4:
            return Mismatch(
                "the two seldom agree, so little could be kept; check that they take the same "
                "input, and order their classes alike"
            )
    return None


def _renaming(
    pairs: Sequence[tuple[str, str]], known: dict[str, Any], made_up: bool
) -> dict[str, Any]:
    """A one-to-one table from the cloud's classes that would make most of the pairs agree."""
    table: dict[str, str] = {}
    agreeing = 0
    for (theirs, ours), count in Counter(pairs).most_common():
        # With many classes, any pairs that occur once would fit some table.
        if count > 1 and theirs not in table and ours not in table.values():
            table[theirs] = ours
            agreeing += count
    gain = agreeing - sum(theirs == ours for theirs, ours in pairs)
    # On made-up inputs, two good models may differ often, so the table must fit nearly all.
    enough = agreeing >= len(pairs) * (0.9 if made_up else 0.6) and gain >= 0.3 * len(pairs)
    if len(pairs) < _MIN_PAIRS or len(table) < 2 or not enough:
        return {}
    if all(theirs == str(list(known).index(ours) + 1) for theirs, ours in table.items()):
        return {str(at): each for at, each in enumerate(known.values(), 1)}
    return {theirs: known[ours] for theirs, ours in sorted(table.items()) if theirs != ours}


def _respellings(names: Sequence[str]) -> Iterator[list[str]]:
    for separator in (None, " ", "_", "-"):
        joined = [re.sub("[ _-]", separator, name) if separator else name for name in names]
        for case in _CASES:
            yield list(map(case, joined))


def _respelling(known: dict[str, Any], given: Sequence[str]) -> dict[str, Any]:
    for names in _respellings(list(known)):
        if len(set(names)) == len(names) and set(given) <= set(names):
            return dict(zip(names, known.values(), strict=True))
    return {}


def _remedy_for_names(
    settings: CloudSettings, known: dict[str, Any], strange: list[str], renamed: dict[str, Any]
) -> str:
    if renamed:
        rest = [name for name in strange if name not in renamed]
        also = f", and add {', '.join(map(reprlib.repr, rest[:10]))}" if rest else ""
        return f"going by the edge's answers, {_remedy(settings, renamed)}{also}"
    if list(known) == [str(at) for at in range(len(known))] and not strange[0].isdecimal():
        return "name the model's classes in edge.labels, in the order of its output"
    # The order is not guessed: a wrong table would give callers wrong classes.
    remedy = _remedy(settings, dict.fromkeys(strange[:2], "THE-EDGE'S-NAME"))
    return f"{remedy}, and so on; `keepgate check --cloud --examples FILE` can work that out"


def _remedy(settings: CloudSettings, table: dict[str, Any]) -> str:
    if settings.kind == "oip":
        return "list its classes in cloud.oip.labels, by the edge's names"
    if settings.kind != "json":
        return "make the cloud use the same names"
    # `table` maps names after `labels` has applied. Its replacement must map the cloud's own.
    labels = (settings.json_format and settings.json_format.labels) or {}
    now = labels.items() if isinstance(labels, dict) else enumerate(labels)
    mapped = {class_name(theirs): table.get(class_name(ours), ours) for theirs, ours in now}
    given = set(map(class_name, labels.values() if isinstance(labels, dict) else labels))
    table = mapped | {name: ours for name, ours in table.items() if name not in given}
    shown = [f"{to_json(k).decode()}: {to_json(v).decode()}" for k, v in table.items()]
    rest = ", ..." * (len(shown) > _MAX_SHOWN)
    return f"set cloud.json.labels to {{{', '.join(shown[:_MAX_SHOWN])}{rest}}}"
