"""A gateway's guard as a hub shows it: its kept-error alarm is the fleet guard's."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from prometheus_client import Metric

from keepgate.core.policy import Policy
from keepgate.guard.guard import Guard
from keepgate.guard.settings import GuardSettings
from keepgate.guard.status import metrics
from keepgate.hub.ledger import FleetScope, HubLedger
from keepgate_calibrators.fleet import YEARS_BETWEEN_FALSE_ALARMS

NO_THRESHOLDS = Policy(low=0.0, high=0.0)
"""A hub goes by each decision's outcome, and moves nothing."""


class Reading(NamedTuple):
    """The fleet guard's word on a cascade, or on one of its devices."""

    since: float | None = None
    detail: str | None = None
    evidence: float = 0.0


class ViewGuard(Guard):
    """One of its own would be a second false-alarm budget, and one more for each device."""

    def __init__(
        self,
        ledger: HubLedger,
        settings: GuardSettings,
        scope: FleetScope,
        reading: Callable[[], Reading],
    ) -> None:
        self._limit, self._reading, self._pooled = settings.limit, reading, scope.device is None
        unlimited = settings.model_copy(update={"limit": None, "fallback_limit": None})
        super().__init__(ledger, unlimited, NO_THRESHOLDS, scope)

    def status(self) -> dict[str, Any]:
        status = super().status()
        if self._pooled:
            # Devices differ and report in turns, which would look like a change of traffic.
            off = {"state": "off", "since": None, "detail": None, "evidence": 0.0}
            status["alarms"] = status["alarms"] | {"traffic": status["alarms"]["traffic"] | off}
        if self._limit is None:
            return status
        reading = self._reading()
        firing = reading.since is not None
        quiet = "No sign that kept error is above the limit."
        if not status["labels"]:
            quiet = "No kept answer has a label yet, so the error budget is not being checked."
        kept_error = {
            "state": "firing" if firing else "quiet",
            **reading._asdict(),
            "mean_between_false_alarms": YEARS_BETWEEN_FALSE_ALARMS,
            "unit": "years",
        }
        return status | {
            "alarm": firing,
            "message": reading.detail or quiet,
            "limit": self._limit,
            "alarms": status["alarms"] | {"kept_error": kept_error},
        }

    def collect(self) -> Iterable[Metric]:
        return metrics(self.status())
