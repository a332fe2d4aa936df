"""Keeps background threads out of the event loop's way."""

import os
import sys
import threading
import time
from contextlib import suppress

_TURN_SECONDS = 0.0005
_STEP_SECONDS, _PAUSE_SECONDS = 0.00025, 0.00005
_own = threading.local()


def give_way() -> None:
    """When woken, this thread lets the running one finish its turn, and does not cut in."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def work_in_steps() -> None:
    """Makes `pause` count on this thread."""
    give_way()
    _own.step_began = time.monotonic()


def pause() -> None:
    """Ends a step of background work. On one core, a request would wait for the system's tick."""
    began = getattr(_own, "step_began", None)
    if began is not None and time.monotonic() - began > _STEP_SECONDS:
        time.sleep(_PAUSE_SECONDS)
        _own.step_began = time.monotonic()


def shorten_turns() -> None:
    """By default, a request waits up to 5 ms whenever another thread has the interpreter."""
    sys.setswitchinterval(_TURN_SECONDS)
