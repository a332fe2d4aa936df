"""Keeps background threads out of the event loop's way."""

import os
import sys
from contextlib import suppress

_TURN_SECONDS = 0.0005


def give_way() -> None:
    """When woken, this thread lets the running one finish its turn, and does not cut in."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def shorten_turns() -> None:
    """By default, a request waits up to 5 ms whenever another thread has the interpreter."""
    sys.setswitchinterval(_TURN_SECONDS)
