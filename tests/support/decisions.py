"""Decisions and ledgers for tests."""

import itertools
import time

from keepgate.core.decision import Decision
from keepgate.ledger.open import open_ledger
from keepgate.ledger.settings import LedgerSettings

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
    return Decision(**defaults | fields)


def sqlite_ledger(path=":memory:", clock=time.time, **settings):
    return open_ledger(LedgerSettings(url=f"sqlite:///{path}", **settings), clock=clock)
