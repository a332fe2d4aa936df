"""Decisions and ledgers for tests."""

import itertools
import time

from keepgate.core.decision import Decision, Label
from keepgate.kinds import judging
from keepgate.kinds.class_or_calls import ClassOrCalls
from keepgate.ledger.open import open_ledger
from keepgate.ledger.settings import LedgerSettings

KIND = ClassOrCalls()
_numbers = itertools.count()


def decision(**fields):
    """A kept "cat" at 0.9, made now by edge version "v1", unless told otherwise."""
    confidence = fields.get("confidence", 0.9)
    defaults = {
        "id": f"{time.time_ns():016x}{next(_numbers):08x}",
        "time": time.time(),
        "edge_version": "v1",
        "config_version": "c1",
        "outcome": "kept",
        "reason": "confident" if fields.get("outcome", "kept") == "kept" else "uncertain",
        "edge_prediction": "cat",
        "raw_confidence": confidence,
        "confidence": confidence,
    }
    made = Decision(**defaults | fields)
    if made.label is not None and made.judgement is None:
        judging.add_feedback(KIND, made, Label(label=made.label), made.label_time)
    if made.cloud_prediction is not None and made.agreement is None:
        judging.add_cloud_answer(KIND, made, made.cloud_prediction, made.cloud_confidence)
    return made


def add_labels(ledger, labels):
    def apply(_, found, label, now):
        judging.add_feedback(KIND, found, label, now)

    return ledger.add_labels(labels, apply)


def finish_audits(ledger, answers):
    ledger.finish_audits(answers, lambda *answer: judging.add_cloud_answer(KIND, *answer))


def sqlite_ledger(path=":memory:", clock=time.time, **settings):
    return open_ledger(LedgerSettings(url=f"sqlite:///{path}", **settings), clock=clock)
