"""The monitor, with a few more sums for each device and model version.

They are added up in the same pass and saved in the same checkpoint as the fleet's own.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keepgate.core.decision import OUTCOMES, Decision
from keepgate.fleet.hub.ledger import FleetScope
from keepgate.ledger.protocol import Revision
from keepgate.monitor.estimator import Rate, bounded_rate
from keepgate.monitor.figures import LABEL_SOURCES, rate_fields
from keepgate.monitor.monitor import Monitor
from keepgate.monitor.rows import Entry
from keepgate.monitor.running_totals import RunningTotals
from keepgate.monitor.sources import PROBABILITY_FIELD, drawn_judgement
from keepgate.monitor.totals import EVERY_SLICE, Level, SumColumn, merge
from keepgate.monitor.totals_update import TotalsDelta, kept_samples
from keepgate_calibrators.scores import Floats

_TABLE = "census"
"""A stored name."""
_OUTCOME = {outcome: column for column, outcome in enumerate(OUTCOMES)}
FIGURE_NAMES = {
    "truth": ("kept_error", "kept_labels"),
    "cloud": ("kept_disagreement", "kept_audits"),
}
_WIDTH = len(SumColumn) + 3
"""For each source, after the counts of outcomes: `SumColumn`, then the three below."""
_IN_EPISODES, _INVERSE_PROBABILITY, _UNDRAWN = range(len(SumColumn), _WIDTH)
_COLUMNS = len(OUTCOMES) + len(LABEL_SOURCES) * _WIDTH
_STARTS = {source: len(OUTCOMES) + n * _WIDTH for n, source in enumerate(LABEL_SOURCES)}


class DeviceTotals(NamedTuple):
    device: str
    edge_version: str
    sums: Floats
    peaks: Floats
    """The largest weight of a label, for each source."""


class _DeviceDelta(TotalsDelta):
    def traffic(self, entries: Sequence[Entry]) -> None:
        super().traffic(entries)
        if not entries:
            return
        decisions = [entry[0] for entry in entries]
        values = np.zeros((len(decisions), _COLUMNS))
        values[np.arange(len(decisions)), [_OUTCOME[each.outcome] for each in decisions]] = 1
        kept = values[:, _OUTCOME["kept"]]
        for source, draws in (
            ("truth", [(each.review_chance, each.review) for each in decisions]),
            ("cloud", [(each.cloud_chance, each.cloud_drawn) for each in decisions]),
        ):
            probability, drawn = np.array(draws).T
            inverse = np.divide(kept, probability, out=np.zeros_like(kept), where=probability > 0)
            values[:, _STARTS[source] + _INVERSE_PROBABILITY] = inverse
            values[:, _STARTS[source] + _UNDRAWN] = kept * (1 - drawn)
        self._add(_TABLE, decisions, values)

    def labels(self, entries: Sequence[Entry]) -> None:
        super().labels(entries)
        kept = [e for e in entries if (e[0].judgement or e[0].agreement) and e[0].outcome == "kept"]
        kept += [entry for entry in kept_samples(entries) if entry[0].agreement]
        values, peaks = np.zeros((len(kept), _COLUMNS)), np.zeros((len(kept), len(LABEL_SOURCES)))
        for row, (each, _, sign) in enumerate(kept):
            for column, source in enumerate(LABEL_SOURCES):
                if (judgement := drawn_judgement(each, source)) is not None:
                    w = peaks[row, column] = 1 / getattr(each, PROBABILITY_FIELD[source])
                    call, tool = not judgement.grade.correct, not judgement.grade.correct_tool
                    sums = [1, w, w * w, 0, w * call, w * w * call, w * tool, w * w * tool]
                    sums.append(each.episode is not None)
                    start = _STARTS[source]
                    values[row, start : start + len(sums)] = np.multiply(sums, sign)
        if kept:
            decisions = [entry[0] for entry in kept]
            self._add(_TABLE, decisions, values)
            self._add(f"{_TABLE}/peak", decisions, peaks)

    def _add(self, table: str, decisions: Sequence[Decision], values: Floats) -> None:
        groups: dict[tuple[float, str, str], int] = {}
        keys = ((each.time // self._width, each.origin, each.edge_version) for each in decisions)
        index = [groups.setdefault(key, len(groups)) for key in keys]
        sums = np.zeros((len(groups), values.shape[1]))
        (np.add if table == _TABLE else np.maximum).at(sums, index, values)
        for (bucket, device, version), row in zip(groups, sums, strict=True):
            # The device and version replace the outcome, so the rest of the monitor skips this key.
            key = (table, EVERY_SLICE, f"{device} {version}")
            merge(self.buckets.setdefault(int(bucket), {}), {key: row[None].copy()})


class _DeviceRunningTotals(RunningTotals):
    delta_type = _DeviceDelta

    def _add_signs_of_bursts(
        self, delta: TotalsDelta, kept: list[tuple[int, Decision]], revised: list[Revision]
    ) -> None:
        """Only for one device: a fleet's log has runs of each device, which look like bursts."""
        if isinstance(self._scope, FleetScope) and self._scope.device is not None:
            super()._add_signs_of_bursts(delta, kept, revised)


class FleetMonitor(Monitor):
    totals_type = _DeviceRunningTotals

    def device_totals(self) -> list[DeviceTotals] | None:
        """None while the figures are being rebuilt."""
        snapshot, no_peaks = self._snapshot, np.zeros((1, len(LABEL_SOURCES)))
        if not snapshot.complete:
            return None
        total, totals = snapshot.total, []
        for (table, _, name), block in total.items():
            if table == _TABLE:
                device, _, version = name.partition(" ")
                peaks = total.get((f"{_TABLE}/peak", EVERY_SLICE, name), no_peaks)
                totals.append(DeviceTotals(device, version, block[0], peaks[0]))
        return totals


def figures(totals: Iterable[DeviceTotals] | None, level: Level) -> dict[str, Any]:
    """The figures of these totals together. With None, every figure is unknown."""
    sums, peaks = np.zeros(_COLUMNS), np.zeros(len(LABEL_SOURCES))
    for entry in totals or ():
        sums, peaks = sums + entry.sums, np.maximum(peaks, entry.peaks)
    counts = {name: None if totals is None else round(sums[n]) for name, n in _OUTCOME.items()}
    found: dict[str, Any] = {"decisions": counts}
    for source, peak in zip(LABEL_SOURCES, peaks.tolist(), strict=True):
        own, rate = sums[_STARTS[source] :][:_WIDTH], Rate()
        if labels := round(own[SumColumn.COUNT]):
            mean_weight = own[_INVERSE_PROBABILITY] / max(sums[_OUTCOME["kept"]], 1)
            rate = bounded_rate(
                own[: len(SumColumn)], level, max(peak, min(mean_weight, own[_UNDRAWN]))
            )
            if round(own[_IN_EPISODES]):
                # That interval takes the labels to be independent. /v1/stats has one that does not.
                rate = Rate(rate.value)
        found |= {**rate_fields(FIGURE_NAMES[source][0], rate), FIGURE_NAMES[source][1]: labels}
    return found
