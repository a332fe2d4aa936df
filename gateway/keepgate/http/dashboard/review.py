"""The decisions offered to a person for a true label."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from keepgate.cascade.setup import Setup
from keepgate.core import clock
from keepgate.core.decision import Decision, Scope
from keepgate.core.errors import RequestError
from keepgate.core.messages import Key
from keepgate.core.parsing import Parser
from keepgate.http.dashboard.preview import conversation, preview
from keepgate.kinds.base import AnswerKind
from keepgate.ledger.protocol import Decisions, ReviewLease

LEASE_SECONDS = 600
"""Long enough for a hard case. A page that is closed gives up its decision at once."""


class Turn(Struct, forbid_unknown_fields=True):
    """A reviewer is done with one decision, and asks for the next."""

    reviewer: Key
    skipped: Annotated[list[str], Meta(max_length=200)] = []
    leaving: bool = False


TURN = Parser[Turn](Turn, '{"reviewer": "…"}')


def next_item(setup: Setup, ledger: Decisions, turn: Turn) -> dict[str, Any]:
    config = setup.config
    found = lease_next(ledger, setup.scope, config.monitor.window, turn)
    return {"item": found and item_of(found, setup.edge.kind, config.ledger.store_inputs)}


def lease_next(ledger: Decisions, scope: Scope, window: float, turn: Turn) -> Decision | None:
    """One of the drawn decisions that nobody has judged or is judging, at random. Blocks."""
    lease = ReviewLease(turn.reviewer, LEASE_SECONDS, turn.skipped)
    leased = ledger.awaiting_review(scope, clock.now() - window, 0 if turn.leaving else 1, lease)
    return leased[0] if leased else None


def item_of(decision: Decision, kind: AnswerKind, stores_inputs: bool) -> dict[str, Any]:
    # Confidence and outcome are never sent, because they would sway the label.
    try:
        form = kind.review(decision.edge_prediction)
    except RequestError:
        # An answer that a user's kind cannot describe is shown as JSON.
        form = AnswerKind().review(decision.edge_prediction)
    return {
        "id": decision.id,
        "key": decision.key,
        "slice": decision.slice,
        "time": decision.time,
        "stores_inputs": stores_inputs,
        "input": None if decision.input is None else preview(decision.input),
        "conversation": None if decision.messages is None else conversation(decision.messages),
        **form,
    }
