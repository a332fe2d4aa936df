"""Follows the ledger's labels and raises the kept-error alarm."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from keepgate.answers.compare import compare
from keepgate.guard.settings import GuardSettings
from keepgate.ledger.protocol import Ledger
from keepgate.policy import Policy
from keepgate_calibrators.sequential import ERROR_SHARES, advance, error_bets, mix


class Guard:
    def __init__(
        self, ledger: Ledger, settings: GuardSettings, policy: Policy, edge_version: str
    ) -> None:
        self.policy = policy
        self._ledger, self._settings, self._edge_version = ledger, settings, edge_version
        self._cursor = 0
        self._money: Any = None
        self._alarm = False

    def step(self, now: float) -> None:
        revisions = self._ledger.revisions_after(self._cursor, 5000)
        if not revisions or self._settings.limit is None:
            return
        self._cursor = revisions[-1].sequence
        wrong = [
            not compare(d.edge_prediction, d.label).correct
            for d in (r.after for r in revisions if r.before.label is None)
            if d.label is not None and d.review and d.outcome == "kept"
            if d.edge_version == self._edge_version
        ]
        if wrong:
            path = advance(self._money, error_bets(np.array(wrong), self._settings.limit))
            self._money = path[-1]
            level = self._settings.labels_between_false_alarms
            self._alarm |= bool(mix(path, ERROR_SHARES).max() >= level)

    def status(self) -> dict[str, Any]:
        return {"alarm": self._alarm}

    def history(self) -> list[dict[str, Any]]:
        return []

    def collect(self) -> Iterable[Metric]:
        alarm = GaugeMetricFamily("keepgate_guard_alarm", "1 while firing.", labels=["alarm"])
        alarm.add_metric(["kept_error"], self._alarm)
        yield alarm
