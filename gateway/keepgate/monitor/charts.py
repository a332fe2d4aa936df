"""The data behind the dashboard's charts."""

import math
from typing import Any

import numpy as np

from keepgate.core.decision import OUTCOMES
from keepgate.core.policy import NEVER, finite_or_none
from keepgate.monitor import estimator
from keepgate.monitor.estimator import MIN_COVERAGE, Rate, Stratum, round_figure
from keepgate.monitor.figures import SERVED, LabelSample, Population, calibration_error, rate_fields
from keepgate.monitor.rows import THRESHOLDS
from keepgate.monitor.settings import MonitorSettings
from keepgate.monitor.totals import (
    BUCKETS,
    EVERY_SLICE,
    Blocks,
    Level,
    SumColumn,
    TrafficColumn,
    merge,
    merged,
)
from keepgate.monitor.totals_update import HISTOGRAM_EDGES
from keepgate_calibrators.intervals import noise_limit
from keepgate_calibrators.metrics import width_edges
from keepgate_calibrators.scores import Floats

LATEST_LABELS = 100
_HISTORY_TABLES = {"traffic"} | {
    source + table
    for source in ("truth", "cloud")
    for table in ("", "/draw", "/peak", "/unjudged", "/groups", "/own", "/control")
}


def for_history(blocks: Blocks) -> Blocks:
    return {k: v for k, v in blocks.items() if k[0] in _HISTORY_TABLES and k[1] == EVERY_SLICE}


def latest(
    buckets: dict[int, Blocks], width: float, settings: MonitorSettings, level: Level, source: str
) -> dict[str, Any] | None:
    """Kept error in the shortest latest stretch that has enough labels, unless that is all."""
    blocks: Blocks = {}
    for number in sorted(buckets, reverse=True)[:-1]:
        merge(blocks, for_history(buckets[number]))
        sums = blocks.get((source, EVERY_SLICE, "kept"))
        if sums is not None and (labels := round(sums[:, SumColumn.COUNT].sum())) >= LATEST_LABELS:
            error = Population(blocks, settings).samples[source].error(["kept"], level)
            return {"start": number * width, "labels": labels, **rate_fields("kept_error", error)}
    return None


def history(
    buckets: dict[int, Blocks], width: float, settings: MonitorSettings, level: Level, points: int
) -> list[dict[str, Any]]:
    """Each point stands alone: its figures use only the decisions between its start and end."""
    if not buckets:
        return []
    # A clock that was once far ahead must not stretch the chart.
    oldest = min(buckets)
    newest = min(max(buckets), oldest + 2 * BUCKETS)
    step = math.ceil((newest - oldest + 1) / points)
    series = []
    for start in range(oldest - oldest % step, newest + 1, step):
        blocks = merged(
            for_history(each)
            for number in range(start, start + step)
            if (each := buckets.get(number))
        )
        population = Population(blocks, settings)
        sources = {name: _point(sample, level) for name, sample in population.samples.items()}
        sources["estimate"] = {
            "kept_error": population.expected_error(["kept"]),
            "served_error": population.expected_error(SERVED),
        }
        span = {"start": start * width, "end": (start + step) * width}
        series.append({**span, "decisions": population.counts, "sources": sources})
    return series


def _point(sample: LabelSample, level: Level) -> dict[str, Any]:
    return {
        "labels": sample.labels,
        **rate_fields("kept_error", sample.error(["kept"], level)),
        **rate_fields("served_error", sample.error(SERVED, level)),
        **_calibration(sample.calibration_bins, level),
    }


def _calibration(bins: Floats, level: Level) -> dict[str, float | None]:
    figures = calibration_error(bins, level)
    sums = bins[:, SumColumn.W], bins[:, SumColumn.W2], bins[:, SumColumn.W_CONFIDENCE]
    limit = None if figures["ece"] is None else round_figure(noise_limit(*sums, level=0.95))
    return {**figures, "ece_noise_limit": limit}


def reliability(population: Population, level: Level) -> dict[str, Any]:
    edges = width_edges(population.settings.bins).tolist()
    return {
        source: {
            "raw": _diagram(sample, "/raw", edges, level),
            "calibrated": _diagram(sample, "", edges, level),
        }
        for source, sample in population.samples.items()
    }


def _diagram(sample: LabelSample, table: str, edges: list[float], level: Level) -> dict[str, Any]:
    sums = sample.scaled(table, len(edges))[:-1] * (sample.coverage >= MIN_COVERAGE)
    bins, twice = [], sample.counted_twice(table, len(edges))
    for number, row in enumerate(sums):
        if labels := round(row[SumColumn.COUNT]):
            labels -= round(twice[number])
            # A bin that only escalations reach is not widened by the weight of a kept answer.
            strata = sample.strata_in(table, number)
            error = estimator.bounded_rate(row, level, estimator.heaviest(strata))
            value, high, low = (round_figure(1 - (bound or 0.0)) for bound in error)
            bins.append(
                {
                    "start": edges[number],
                    "end": edges[number + 1],
                    "labels": labels,
                    "share": round_figure(row[SumColumn.W] / sums[:, SumColumn.W].sum()),
                    "confidence": round_figure(row[SumColumn.W_CONFIDENCE] / row[SumColumn.W]),
                    **rate_fields("accuracy", Rate(value, low, high)),
                }
            )
    return {**_calibration(sums, level), "bins": bins}


def histogram(population: Population) -> dict[str, Any]:
    counts = {
        outcome: population.block("histogram", outcome, len(HISTOGRAM_EDGES), 1)[:, 0].astype(int)
        for outcome in OUTCOMES
    }
    return {
        "edges": HISTOGRAM_EDGES.tolist(),
        "counts": {outcome: column[:-1].tolist() for outcome, column in counts.items()},
        "no_confidence": sum(int(column[-1]) for column in counts.values()),
    }


def what_if(population: Population, low: float, high: float, level: Level) -> dict[str, Any]:
    """The window's decisions under other thresholds, each raised to the next of `THRESHOLDS`."""
    vetoed = len(THRESHOLDS)
    from_high = int(np.searchsorted(THRESHOLDS, high))
    from_low = min(int(np.searchsorted(THRESHOLDS, low)), from_high)
    kept, served = slice(from_high, vetoed), slice(from_low, vetoed)
    traffic = {
        o: population.block("thresholds", o, vetoed + 1, len(TrafficColumn)) for o in OUTCOMES
    }
    everything = np.sum(list(traffic.values()), axis=0)
    total = everything[:, TrafficColumn.COUNT].sum()

    def share(part: slice) -> float | None:
        return round_figure(everything[part, TrafficColumn.COUNT].sum() / total) if total else None

    def expected_error(part: slice) -> Rate:
        count, _, confidence = everything[part].sum(axis=0)
        return Rate(round_figure(1 - confidence / count) if count else None)

    def strata(source: str, part: slice) -> list[Stratum]:
        def rows(table: str, outcome: str, columns: int) -> Floats:
            return population.block(f"{source}/{table}", outcome, vetoed + 1, columns)[part]

        return [
            Stratum(
                float(traffic[outcome][part, TrafficColumn.COUNT].sum()),
                rows("thresholds", outcome, len(SumColumn)).sum(axis=0),
                population.samples[source].strata[outcome].heaviest,
                estimator.unjudged_weight(rows("unjudged/thresholds", outcome, 2)),
                population.samples[source].strata[outcome].inflation,
            )
            for outcome in OUTCOMES
        ]

    sources: dict[str, dict[str, Any]] = {}
    for source in population.samples:
        in_kept = strata(source, kept)
        twice = population.samples[source].counted_twice("/thresholds", vetoed + 1)[kept]
        sources[source] = {
            "labels": sum(stratum.labels for stratum in in_kept) - round(twice.sum()),
            "coverage": round_figure(estimator.coverage(in_kept)),
            **rate_fields("kept_error", estimator.error_rate(in_kept, level)),
            **rate_fields("outage_error", estimator.error_rate(strata(source, served), level)),
        }
    sources["estimate"] = {
        **rate_fields("kept_error", expected_error(kept)),
        **rate_fields("outage_error", expected_error(served)),
    }
    used = [*THRESHOLDS.tolist(), NEVER]
    return {
        "low": finite_or_none(used[from_low]),
        "high": finite_or_none(used[from_high]),
        "decisions": round(total),
        "kept_share": share(kept),
        "outage_served_share": share(served),
        "vetoed_share": share(slice(vetoed, None)),
        "sources": sources,
    }
