"""The decisions offered to a person for a true label."""

import time
from typing import Any

from keepgate.cascade.setup import Setup
from keepgate.core.decision import Decision
from keepgate.core.errors import RequestError
from keepgate.http.dashboard.preview import preview
from keepgate.kinds.base import AnswerKind
from keepgate.ledger.protocol import Decisions

BATCH = 5
"""Few, so that each is fresh and two people seldom get the same one."""


def review_queue(setup: Setup, ledger: Decisions) -> dict[str, Any]:
    """A random few of the drawn decisions that nobody has judged. Blocks."""
    since = time.time() - setup.config.monitor.window
    waiting = ledger.awaiting_review(setup.scope, since, BATCH)
    return {
        "stores_inputs": setup.config.ledger.store_inputs,
        "items": [_item(decision, setup.edge.kind) for decision in waiting],
    }


def _item(decision: Decision, kind: AnswerKind) -> dict[str, Any]:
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
        "input": None if decision.input is None else preview(decision.input),
        **form,
    }
