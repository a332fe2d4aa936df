"""The config's `learn` section."""

from typing import Literal

from pydantic import Field

from keepgate.core.fields import Duration, Fraction, PositiveDuration, Section


class LearnSettings(Section):
    """Learn a head, try it in shadow, promote it, and roll back on an alarm, with no command."""

    target: Fraction | None = Field(default=None, gt=0, lt=1)
    """The error budget that a new head must be certified for. Defaults to `guard.limit`."""
    source: Literal["truth", "cloud"] | None = None
    """What it learns from, and is judged against. Defaults to `guard.source`."""
    answers: int = Field(default=1000, ge=1, strict=True)
    """New answers to wait for before a round. Each round that finds nothing better doubles it."""
    every: Duration = 600.0
    """The least time from one round to the next."""
    since: PositiveDuration | None = None
    """Learn only from decisions this recent. Default: all that the ledger holds."""
    timeout: PositiveDuration = 6 * 3600.0
    """A round that takes longer is stopped."""
    promote: bool = True
    """Promote a candidate once it is proved better. With `false`, that is left to you."""
