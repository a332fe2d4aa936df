"""The decisions offered to a person for a true label."""

import time
from typing import Any

from keepgate.cascade.setup import Setup
from keepgate.core.decision import Decision
from keepgate.core.parsing import to_json
from keepgate.http.dashboard.preview import preview
from keepgate.kinds.compare import class_name
from keepgate.ledger.protocol import Decisions

BATCH = 5
"""Few, so that each is fresh and two people seldom get the same one."""


def review_queue(setup: Setup, ledger: Decisions) -> dict[str, Any]:
    """A random few of the drawn decisions that have no label. Blocks.

    Labels travel as JSON text, because a browser would round a long number in a call.
    """
    since = time.time() - setup.config.monitor.window
    classes = [{"name": class_name(each), "json": _text(each)} for each in setup.labels or ()]
    return {
        "classes": classes,
        "tools": sorted(setup.catalog.names) if setup.catalog else [],
        "stores_inputs": setup.config.ledger.store_inputs,
        "items": [
            _item(decision, setup, blind=bool(classes))
            for decision in ledger.awaiting_review(
                setup.config.scope(setup.edge.version), since, BATCH
            )
        ],
    }


def _item(decision: Decision, setup: Setup, blind: bool) -> dict[str, Any]:
    # Seeing an answer sways a label toward it. Confidence and outcome are never sent, and the
    # answer only where a label could not be spelt without it.
    answer = decision.edge_prediction
    calls = isinstance(answer, list) or setup.config.edge.task == "tools"
    return {
        "id": decision.id,
        "key": decision.key,
        "slice": decision.slice,
        "time": decision.time,
        "calls": calls,
        "answer": None if answer is None or (blind and not calls) else _text(answer),
        "input": None if decision.input is None else preview(decision.input),
    }


def _text(value: Any) -> str:
    return to_json(value).decode()
