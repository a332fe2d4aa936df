"""The window's figures as Prometheus gauges. Unknown is NaN."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from keepgate.monitor.estimator import wrong_columns
from keepgate.monitor.figures import LABEL_SOURCES, Population
from keepgate.monitor.totals import Level, SumColumn
from keepgate_calibrators.metrics import width_edges

_BY_SOURCE = (
    ("ece", "ece_ratio", "Expected calibration error over the window."),
    ("ece_noise_floor", "ece_noise_floor_ratio", "The ECE that perfect calibration would show."),
    ("kept_error", "kept_error_ratio", "The share of kept answers that are wrong."),
    ("kept_error_low", "kept_error_low_ratio", "Lower end of kept error's 95% interval."),
    ("kept_error_high", "kept_error_high_ratio", "Upper end of kept error's 95% interval."),
    ("served_error", "served_error_ratio", "Error of kept and fallback answers together."),
    ("edge_error", "edge_error_ratio", "Error of the edge model over all traffic."),
    ("coverage", "label_coverage_ratio", "The share of traffic in outcomes that have a label."),
    ("labels", "labels", "Labels that enter the window's figures."),
    ("last_label_time", "last_label_timestamp_seconds", "When the newest label arrived."),
    ("cloud_error", "cloud_error_ratio", "The cloud's own error, where true labels exist."),
)
_NOT_TRUTH = " With source=cloud this is by agreement with the cloud, which is not truth."
_BY_SLICE = ("kept_error", "kept_error_low", "kept_error_high", "ece")
_WITHIN_SOURCE = (
    ("outcomes", "response_rate", "label_response_ratio", "outcome", "Drawn labels that came."),
    ("misses", "rate", "miss_ratio", "class", "A class's true cases kept as something else."),
    ("results", "share", "tool_result_ratio", "result", "Edge answers by kind of result."),
    ("levels", "kept_error", "level_kept_error_ratio", "level", "Kept error of tool calls."),
    ("levels", "ece", "level_ece_ratio", "level", "ECE of tool calls."),
)

_Samples = Iterable[tuple[Sequence[str], float | None]]


def _gauge(name: str, text: str, labels: Sequence[str], samples: _Samples) -> Metric:
    family = GaugeMetricFamily(f"keepgate_{name}", text, labels=labels)
    for values, figure in samples:
        family.add_metric(values, math.nan if figure is None else figure)
    return family


def figure_metrics(stats: dict[str, Any]) -> list[Metric]:
    sources = stats["sources"]
    metrics = [
        _gauge(
            name,
            text + _NOT_TRUTH * key.startswith(("ece", "kept_error", "served_error", "edge_error")),
            ["source"],
            [([s], each[key]) for s, each in sources.items() if key in each],
        )
        for key, name, text in _BY_SOURCE
    ]
    for group, key, name, label, text in _WITHIN_SOURCE:
        samples = [
            ([source, part], figures[key])
            for source in LABEL_SOURCES
            for part, figures in sources[source].get(group, {}).items()
        ]
        metrics.append(_gauge(name, text, ["source", label], samples))
    goals = [([name], miss["goal"]) for name, miss in sources["truth"]["misses"].items()]
    metrics.append(_gauge("miss_goal_ratio", "The goal in monitor.max_miss.", ["class"], goals))
    current = stats["window"]["status"] == "current"
    text = "0 while the figures are being rebuilt or are behind, or the ledger cannot be read."
    metrics.append(_gauge("monitor_current", text, [], [([], current)]))
    for key in _BY_SLICE:
        samples = [
            ([source, name], part["sources"][source][key])
            for name, part in stats["slices"].items()
            for source in LABEL_SOURCES
        ]
        text = f"keepgate_{key}_ratio for one slice."
        metrics.append(_gauge(f"slice_{key}_ratio", text, ["source", "slice"], samples))
    return [metric for metric in metrics if metric.samples]


def window_sum_metrics(
    population: Population, level: Level, ledger: str, edge_version: str
) -> list[Metric]:
    """Sums that add up across gateways. A ledger whose figure is unknown adds zeros."""
    wrong = wrong_columns(level)[0]
    names, identity = ["ledger", "edge_version"], [ledger, edge_version]
    starts = [f"{edge:.4g}" for edge in width_edges(population.settings.bins)[:-1]]
    metrics = [
        _gauge(
            "window_decisions",
            "Decisions in the window.",
            [*names, "outcome"],
            [([*identity, outcome], count) for outcome, count in population.counts.items()],
        )
    ]
    for name, column, text in (
        ("weight", SumColumn.W, "Decisions that the labels stand for"),
        ("wrong", wrong, "Wrong answers that the labels stand for"),
    ):
        samples = [
            ([*identity, source], float(kept.sums[column]) * kept.scale)
            for source, sample in population.samples.items()
            for kept in [sample.strata["kept"]]
        ]
        metrics.append(
            _gauge(f"window_kept_{name}", f"{text}, if kept.", [*names, "source"], samples)
        )
    for name, column, text in (
        ("weight", SumColumn.W, "Decisions that the labels stand for"),
        ("wrong", wrong, "Wrong answers that the labels stand for"),
        ("confidence", SumColumn.W_CONFIDENCE, "Summed confidence that the labels stand for"),
    ):
        samples = [
            ([*identity, source, start], value)
            for source, sample in population.samples.items()
            for start, value in zip(
                starts, sample.calibration_bins[:, column].tolist(), strict=True
            )
        ]
        text += ", by the start of their confidence bin."
        metrics.append(_gauge(f"window_bin_{name}", text, [*names, "source", "bin"], samples))
    return metrics
