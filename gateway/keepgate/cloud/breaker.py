"""Stops calling a cloud that keeps failing or asks for a pause, and notices when it is back."""

from typing import Literal

from keepgate.cloud.protocol import CloudFailure

# One wrong header must not switch the cloud off for days.
LONGEST_PAUSE = 3600.0


class Breaker:
    def __init__(self, failures: int, cooldown: float) -> None:
        self.failures = failures
        self.cooldown = cooldown
        self._failed_in_a_row = 0
        self._open_until = 0.0
        self._paused_until = 0.0
        self._probing = False

    @property
    def tripped(self) -> bool:
        return self._failed_in_a_row >= self.failures

    def state(self, now: float) -> Literal["closed", "open", "half_open", "paused"]:
        if now < self._paused_until:
            return "paused"
        if not self.tripped:
            return "closed"
        return "open" if now < self._open_until or self._probing else "half_open"

    def check(self, now: float) -> None:
        """Raise CloudFailure unless a call may go now."""
        state = self.state(now)
        if state == "paused":
            left = self._paused_until - now
            raise CloudFailure("cloud_rate_limited", f"paused by Retry-After for {left:.0f} s more")
        if state == "open":
            raise CloudFailure("cloud_breaker_open", "the last calls all failed")

    def enter(self, now: float) -> bool:
        """As `check`. True makes this call the one probe, which must end with `end_probe`."""
        self.check(now)
        self._probing = self.tripped
        return self._probing

    def end_probe(self) -> None:
        self._probing = False

    def succeeded(self) -> None:
        self._failed_in_a_row = 0

    def failed(self, now: float) -> None:
        self._failed_in_a_row += 1
        self._open_until = now + self.cooldown

    def pause(self, now: float, seconds: float) -> None:
        self._paused_until = max(self._paused_until, now + min(seconds, LONGEST_PAUSE))
