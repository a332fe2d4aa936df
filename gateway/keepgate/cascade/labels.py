"""Checks feedback before it is stored: a misspelt label would count as a wrong answer."""

import re
import time
from collections.abc import Sequence

from keepgate.cascade.setup import Setup
from keepgate.core.decision import Decision, Label
from keepgate.core.errors import BadItem, RequestError
from keepgate.core.messages import FeedbackReply, FeedbackRequest
from keepgate.core.parsing import check_nesting
from keepgate.kinds.compare import class_name
from keepgate.kinds.read import is_blank, read_answer
from keepgate.ledger.protocol import Ledger

MAX_LABELS = 10_000
MAX_CLASS_LENGTH = 4096

_SAME_BIT = {"true": "1", "false": "0", "1": "true", "0": "false"}


def store_labels(setup: Setup, ledger: Ledger, items: Sequence[FeedbackRequest]) -> FeedbackReply:
    """Commit every label or none. Blocks."""
    if len(items) > MAX_LABELS:
        raise RequestError(f"{len(items)} labels are too many; send at most {MAX_LABELS} at once")
    labels = [_read(index, item) for index, item in enumerate(items)]
    classes = [class_name(label) for label in setup.labels or ()]
    known = set(classes)
    strangers: set[str] = set()

    def check(index: int, decision: Decision, label: Label) -> None:
        answer = decision.edge_prediction
        if answer is not None and isinstance(answer, list) != isinstance(label.label, list):
            wanted = "a list of calls ([] for no tool)" if isinstance(answer, list) else "one class"
            raise BadItem(index, f"the label does not fit this decision's answer; send {wanted}")
        if (
            known
            and decision.edge_version == setup.edge.version
            and not isinstance(label.label, list)
        ):
            name = class_name(label.label)
            if name not in known:
                _refuse_near_miss(index, name, classes)
                strangers.add(name[:40])

    decisions = ledger.add_labels(labels, check) if labels else []
    return FeedbackReply(len(labels), _warnings(setup, decisions, strangers))


def _read(index: int, item: FeedbackRequest) -> Label:
    if (item.id is None) == (item.key is None):
        raise BadItem(index, "name the decision by exactly one of `id` and `key`")
    if is_blank(item.label):
        raise BadItem(index, "`label` is null or blank; send the true answer, or no feedback")
    if isinstance(item.label, str) and len(item.label) > MAX_CLASS_LENGTH:
        raise BadItem(index, f"`label` is over {MAX_CLASS_LENGTH} characters; send one class")
    try:
        check_nesting(item.label)
        label = read_answer(item.label)
    except RequestError as error:
        raise BadItem(index, str(error)) from None
    key = None if item.key is None else str(item.key)
    return Label(label=label, id=item.id, key=key, complaint=item.complaint)


def _refuse_near_miss(index: int, name: str, classes: list[str]) -> None:
    loose = _loose(name)
    meant = [known for known in classes if _loose(known) == loose]
    if len(classes) == 2:
        meant += [known for known in classes if _loose(known) == _SAME_BIT.get(loose)]
    numbered = not any(known.isdecimal() for known in classes)
    if numbered and name.isdecimal() and len(name) < 9 and int(name) < len(classes):
        meant.append(classes[int(name)])
    if meant:
        raise BadItem(
            index, f"{name!r} is not one of the model's labels; did you mean {meant[0]!r}?"
        )


def _loose(name: str) -> str:
    """Without case, outer spaces, or the zeros that a spreadsheet adds to a whole number."""
    return re.sub(r"^0*(\d+)(?:\.0+)?$", r"\1", name.strip().casefold())


def _warnings(setup: Setup, decisions: list[Decision], strangers: set[str]) -> list[str]:
    warnings = []
    if strangers:
        names = ", ".join(repr(name) for name in sorted(strangers)[:5])
        warnings.append(f"the model has no class {names}, so its answer counts as wrong")
    window_start = time.time() - setup.config.monitor.window
    if late := sum(decision.time < window_start for decision in decisions):
        warnings.append(
            f"{late} of these decisions are older than monitor.window; "
            "their labels are stored but enter no live figure"
        )
    return warnings
