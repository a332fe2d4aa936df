"""The time that keepgate stores and counts by: the system's, less any jump that is still new."""

import logging
import math
import sys
import time
from functools import partial

log = logging.getLogger(__name__)

SMALLEST_JUMP = 300.0
"""A smaller step is followed at once."""
SETTLING_TIME = 3600.0

# Linux's monotonic clock stands still in a suspend, which would then look like a jump.
uptime = (
    partial(time.clock_gettime, time.CLOCK_BOOTTIME) if sys.platform == "linux" else time.monotonic
)


def is_correction(shown: float, jumped_to: float, reached: float) -> bool:
    """Whether a jump fits better with `reached`, a time that is known to have come."""
    earliest = reached - SMALLEST_JUMP
    return jumped_to >= earliest and (shown < earliest or jumped_to < shown)


class Clock:
    """Safe from any thread: callers that race write the same values."""

    def __init__(self) -> None:
        self.jumps = 0
        self._offset = time.time() - uptime()
        self._reached_offset = math.inf
        self._doubt: tuple[float, float] | None = None
        """The system clock's new offset, and the uptime at which it was first seen."""

    def now(self) -> float:
        wall, up = time.time(), uptime()
        offset = wall - up
        if abs(offset - self._offset) > SMALLEST_JUMP and not self._accepts(offset, up):
            return up + self._offset
        if self._doubt is not None:
            log.warning("keepgate follows the system clock again")
            self._doubt = None
        self._offset = offset
        return wall

    def has_reached(self, moment: float) -> None:
        """Lets a clock that was wrong at the start be put right at once."""
        self._reached_offset = moment - uptime()

    @property
    def ignored_jump(self) -> float:
        """Seconds by which the system clock is ahead of this one."""
        self.now()
        doubt = self._doubt
        return 0.0 if doubt is None else doubt[0] - self._offset

    def _accepts(self, offset: float, up: float) -> bool:
        if is_correction(self._offset, offset, self._reached_offset):
            self.jumps += 1
            log.warning("the system clock was corrected: %s", describe(offset - self._offset))
            return True
        doubt = self._doubt
        if doubt is None or abs(offset - doubt[0]) > SMALLEST_JUMP:
            self._doubt = doubt = (offset, up)
            self.jumps += 1
            log.warning(
                "the system clock jumped %s; keepgate keeps its own time for an hour",
                describe(offset - self._offset),
            )
        return up - doubt[1] >= SETTLING_TIME


def describe(jump: float) -> str:
    hours = abs(jump) / 3600
    size = f"{hours / 24:,.0f} days" if hours >= 48 else f"{hours:.1f} hours"
    return f"{size} {'ahead' if jump > 0 else 'back'}"


CLOCK = Clock()


def now() -> float:
    return CLOCK.now()
