"""The `monitor` and `review` sections of the config."""

from typing import Literal

from pydantic import Field

from keepgate.core.fields import Fraction, PositiveDuration, Section
from keepgate.core.policy import ClassName


class MonitorSettings(Section):
    """What the live figures cover."""

    window: PositiveDuration = Field(default=7 * 86400.0, ge=0.1)
    """Figures cover the decisions made within this time by the current model and calibrator."""
    bins: int = Field(default=15, ge=1, le=100, strict=True)
    """Equal-width confidence bins, for ECE and the reliability diagram."""
    max_slices: int = Field(default=20, ge=0, le=200, strict=True)
    """Slices with figures of their own. The rest are pooled."""
    max_miss: dict[ClassName, Fraction] = Field(default={}, max_length=20)
    """Classes or tools whose miss rate is shown, each with its goal."""


class ReviewSettings(Section):
    """Which decisions are drawn for a true label."""

    rate: Fraction = 1.0
    """The share of decisions for which you promise labels."""
    per_day: float | None = Field(default=None, gt=0, strict=True)
    """The labels you can give in a day. The draw follows the traffic, and never exceeds `rate`."""
    missing: Literal["unknown", "random"] = "unknown"
    """`random` vouches that drawn decisions with no label are like those that have one."""
