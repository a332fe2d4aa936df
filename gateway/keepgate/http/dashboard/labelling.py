"""A reviewer's label on its way to the ledger. A person can be asked first; a program cannot."""

import asyncio
from typing import Any, NamedTuple

from msgspec import structs

from keepgate.app.served import Served
from keepgate.core.decision import Decision, Scope
from keepgate.core.errors import RequestError, UnknownDecision, single_item
from keepgate.core.judgement import Grade
from keepgate.core.messages import FeedbackRequest
from keepgate.core.parsing import check_nesting
from keepgate.kinds.base import AnswerKind
from keepgate.kinds.slips import slip_in
from keepgate.ledger.protocol import Decisions

_RECENT = 1000
"""The decisions whose answers and labels show which names are in use."""


class Desk(NamedTuple):
    """Where a label goes, and what judges it."""

    service: Served
    ledger: Decisions
    kind: AnswerKind
    scope: Scope


async def save(
    desk: Desk, feedback: FeedbackRequest, replaces: str | None, sure: bool
) -> dict[str, Any]:
    """Store the label, or give the `doubts` that the reviewer must first be `sure` about.

    `replaces` is the `mark` of the label that the reviewer knows the decision to have.
    """
    service, ledger, kind, _ = desk
    before = await asyncio.to_thread(find, ledger, feedback.id)
    held = _saved(before, kind)
    doubts = [] if sure else await asyncio.to_thread(_slips, desk, before, feedback.label)
    same = feedback.label is not None and repr(feedback.label) == repr(before.label)
    if held and held["mark"] != replaces and not same:
        doubts.append(f"Someone else has labelled this one meanwhile: {held['text']}.")
    if doubts:
        return {"doubts": doubts, "saved": held}
    steps = [feedback]
    if feedback.correct is False and before.label is not None:
        # "Wrong" alone leaves a label that agrees with it in place. Both commit together.
        steps.insert(0, structs.replace(feedback, correct=True, correct_tool=False))
    with single_item():
        reply = await service.feedback(steps)
    saved = _saved(await asyncio.to_thread(find, ledger, feedback.id), kind)
    was = held["text"] if held and saved and held["text"] != saved["text"] else None
    return {"doubts": [], "saved": saved, "was": was, "warnings": reply.warnings}


def find(ledger: Decisions, id: str | None) -> Decision:
    if (decision := ledger.get(id or "")) is None:
        raise UnknownDecision("this decision is no longer in the ledger; skip it")
    return decision


def _slips(desk: Desk, decision: Decision, label: Any) -> list[str]:
    kind, answer = desk.kind, decision.edge_prediction
    if label is None or label == answer:
        return []
    check_nesting(label)
    label = kind.read(label)
    # What would be refused anyway is not worth a question.
    kind.check_label(label, answer, desk.scope.holds(decision))
    recent = [decision, *desk.ledger.latest(desk.scope, _RECENT)]
    seen = [v for each in recent for v in (each.edge_prediction, each.label) if v is not None]
    return [slip] if (slip := slip_in(kind, label, seen)) else []


def _saved(decision: Decision, kind: AnswerKind) -> dict[str, str] | None:
    if decision.label is not None:
        try:
            text = kind.describe(decision.label)
        except RequestError:
            text = AnswerKind().describe(decision.label)
    elif (judgement := decision.judgement) is None:
        return None
    elif judgement.grade is Grade.WRONG and judgement.detailed:
        text = "wrong tool"
    else:
        text = judgement.grade.name.lower().replace("_", " ")
    return {"text": text, "mark": repr(decision.label_time)}
