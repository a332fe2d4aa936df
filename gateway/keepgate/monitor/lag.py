"""Whether the passes over the ledger keep up with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

BEHIND_SECONDS = 10.0
LEVEL_SECONDS = 3.0
"""Once behind, it takes a pass this quick to be level again, so that the state does not flicker."""


class Lag:
    """A pass reads the ledger as it stood when the pass began, so the figures are that old."""

    def __init__(self) -> None:
        self._read_until, self._slow = monotonic(), False

    @property
    def behind(self) -> bool:
        return self._slow or monotonic() - self._read_until > BEHIND_SECONDS

    @contextmanager
    def timing_a_pass(self) -> Iterator[None]:
        began = monotonic()
        yield
        self._slow = self.behind and monotonic() - began > LEVEL_SECONDS
        self._read_until = began
