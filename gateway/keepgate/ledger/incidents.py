"""What has befallen the ledger. It carries on by itself, but someone should know."""

import logging
from collections.abc import Iterator
from typing import Literal, get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from keepgate.core.clock import uptime

log = logging.getLogger(__name__)

Kind = Literal["deleted", "log_deleted", "damaged", "disk_full", "made_room", "stranded_audits"]
_SHOWN_FOR = 86400.0


class Incidents:
    def __init__(self) -> None:
        self.counts: dict[str, int] = dict.fromkeys(get_args(Kind), 0)
        self._latest: dict[str, tuple[float, str]] = {}

    def note(self, kind: Kind, message: str) -> None:
        log.error("%s", message)
        self.counts[kind] += 1
        self._latest[kind] = (uptime(), message)

    def recent(self) -> list[str]:
        since = uptime() - _SHOWN_FOR
        return [message for when, message in sorted(self._latest.copy().values()) if when > since]

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(
            "keepgate_ledger_incidents", "Faults that the ledger met and handled.", labels=["kind"]
        )
        for kind, count in self.counts.items():
            family.add_metric([kind], count)
        yield family
