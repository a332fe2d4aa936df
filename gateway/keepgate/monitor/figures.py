"""The figures of /v1/stats, for all traffic or for one slice."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from keepgate.core.decision import OUTCOMES, Grade
from keepgate.monitor import estimator
from keepgate.monitor.estimator import (
    MIN_COVERAGE,
    STRICT_COVERAGE,
    LabelDependence,
    Rate,
    Stratum,
    round_figure,
)
from keepgate.monitor.settings import MonitorSettings
from keepgate.monitor.totals import (
    EVERY_SLICE,
    LEVELS,
    Blocks,
    DrawColumn,
    ExcludedFeedback,
    Level,
    PeakColumn,
    SumColumn,
    TrafficColumn,
)
from keepgate_calibrators.intervals import noise_floor
from keepgate_calibrators.scores import Floats

LABEL_SOURCES = ("truth", "cloud")
SERVED = ("kept", "fallback")
_RESULT_NAMES = {
    Grade.RIGHT: "right_call",
    Grade.WRONG_ARGUMENTS: "wrong_arguments",
    Grade.WRONG: "wrong_tool",
    Grade.RIGHT_NO_TOOL: "right_no_tool",
    Grade.MISSED_CALL: "missed_call",
}


def rate_fields(name: str, rate: Rate) -> dict[str, Any]:
    return {name: rate.value, f"{name}_low": rate.low, f"{name}_high": rate.high}


class Population:
    """Reads the figures of all traffic, or of one slice, from the totals' blocks."""

    def __init__(
        self, blocks: Blocks, settings: MonitorSettings, slice: str | None = EVERY_SLICE
    ) -> None:
        self.settings, self._blocks, self._slice = settings, blocks, slice
        self.traffic: dict[str, list[float]] = {
            outcome: self.row("traffic", outcome, len(TrafficColumn)) for outcome in OUTCOMES
        }
        self.counts = {
            outcome: round(row[TrafficColumn.COUNT]) for outcome, row in self.traffic.items()
        }
        self.samples = {source: LabelSample(self, source) for source in LABEL_SOURCES}

    def block(self, table: str, outcome: str, bins: int, columns: int) -> Floats:
        block = self._blocks.get((table, self._slice, outcome))
        return np.zeros((bins, columns)) if block is None else block

    def row(self, table: str, outcome: str, columns: int) -> list[float]:
        block = self._blocks.get((table, self._slice, outcome))
        return [0.0] * columns if block is None else block[0].tolist()

    def optional(self, table: str, outcome: str) -> Floats | None:
        return self._blocks.get((table, self._slice, outcome))

    def dependence(self, table: str, outcome: str) -> LabelDependence:
        tables = (
            self.optional(f"{table}/{each}", outcome) for each in ("groups", "own", "control")
        )
        return LabelDependence(self.block(table, outcome, 1, len(SumColumn)).sum(axis=0), *tables)

    def by_name(self, field: str) -> dict[str, int]:
        counts: dict[str, int] = {}
        for (table, _, _), block in self._blocks.items():
            kind, _, name = table.partition("/")
            if kind == field:
                counts[name] = counts.get(name, 0) + round(block[0, 0])
        return dict(sorted(counts.items()))

    def excluded_feedback(self) -> dict[str, int]:
        rows = [self.row("apart", outcome, len(ExcludedFeedback)) for outcome in OUTCOMES]
        return {
            kind.name.lower(): round(sum(row[kind] for row in rows)) for kind in ExcludedFeedback
        }

    def expected_error(self, outcomes: Sequence[str]) -> float | None:
        """1 − confidence, if nearly all of these decisions have a confidence."""
        count, rated, confidence = map(sum, zip(*(self.traffic[o] for o in outcomes), strict=True))
        return (
            round_figure(1 - confidence / rated)
            if rated and rated / count >= MIN_COVERAGE
            else None
        )

    def estimate(self) -> dict[str, Any]:
        count, rated, _ = map(sum, zip(*self.traffic.values(), strict=True))
        return {
            "labels": 0,
            "coverage": round_figure(rated / count) if count else 0.0,
            "ece": None,
            "ece_noise_floor": None,
            **rate_fields("edge_error", Rate(self.expected_error(OUTCOMES))),
            **rate_fields("served_error", Rate(self.expected_error(SERVED))),
            **rate_fields("kept_error", Rate(self.expected_error(["kept"]))),
        }

    def summary(self, level: Level) -> dict[str, Any]:
        sources = {source: sample.summary(level) for source, sample in self.samples.items()}
        sources["truth"] |= self._truth_only_figures(level)
        return {
            "decisions": dict(self.counts),
            "sources": sources | {"estimate": self.estimate()},
            "feedback_apart": self.excluded_feedback(),
        }

    def _truth_only_figures(self, level: Level) -> dict[str, Any]:
        labels = self.samples["truth"].labels
        delay = sum(self.row("truth/delay", outcome, 1)[0] for outcome in OUTCOMES)
        both = LabelSample(self, "both")
        answers = [*(self.samples["truth"].strata[o] for o in SERVED), both.strata["escalated"]]
        return {
            **rate_fields("overall_error", estimator.error_rate(answers, level)),
            "mean_label_delay": round(delay / labels, 3) if labels else None,
            "cloud_labels": both.labels,
            **rate_fields("cloud_error", both.error(OUTCOMES, level, MIN_COVERAGE)),
            **rate_fields("escalated_error", both.error(["escalated"], level)),
        }


class LabelSample:
    """One source's labels on a population."""

    def __init__(self, population: Population, source: str) -> None:
        self._population, self._source = population, source
        self._bins = population.settings.bins + 1
        self.draws = {o: population.row(f"{source}/draw", o, len(DrawColumn)) for o in OUTCOMES}
        self._peaks = {o: population.row(f"{source}/peak", o, len(PeakColumn)) for o in OUTCOMES}
        self.strata: dict[str, Stratum] = {outcome: self._stratum(outcome) for outcome in OUTCOMES}
        self.labels = sum(stratum.labels for stratum in self.strata.values())
        self.labels -= round(self.counted_twice("", self._bins).sum())
        self.coverage = estimator.coverage(list(self.strata.values()))

    def _stratum(self, outcome: Any) -> Stratum:
        dependence = self._population.dependence(self._source, outcome)
        draw = self.draws[outcome]
        # The mean covers a period of traffic that was sampled so thinly that it has no label.
        mean_weight = draw[DrawColumn.INVERSE_PROBABILITY] / max(draw[DrawColumn.REACHABLE], 1)
        undrawn = draw[DrawColumn.REACHABLE] - draw[DrawColumn.DRAWN]
        heaviest = max(
            self._peaks[outcome][PeakColumn.WEIGHT], min(mean_weight, undrawn), dependence.heaviest
        )
        unjudged = self._population.block(f"{self._source}/unjudged", outcome, 1, 2)
        count = self._population.counts[outcome]
        weight = estimator.unjudged_weight(unjudged)
        return Stratum(count, dependence.sums, heaviest, weight, dependence.inflation, dependence)

    @property
    def last_label_time(self) -> float | None:
        return max(peak[PeakColumn.TIME] for peak in self._peaks.values()) if self.labels else None

    @property
    def last_kept_label_time(self) -> float | None:
        return self._peaks["kept"][PeakColumn.TIME] if self.strata["kept"].labels else None

    def error(self, outcomes: Sequence[str], level: Level, needed: float = STRICT_COVERAGE) -> Rate:
        return estimator.error_rate([self.strata[outcome] for outcome in outcomes], level, needed)

    def scaled(self, table: str, bins: int) -> Floats:
        """A table of this source's labels, as sums over all the decisions they stand for."""
        total = np.zeros((bins, len(SumColumn)))
        for outcome, stratum in self.strata.items():
            if stratum.labels:
                block = self._population.block(self._source + table, outcome, bins, len(SumColumn))
                total += stratum.scaled(block)
        return total

    def counted_twice(self, table: str, bins: int) -> Floats:
        """In each bin of a table, the served audits. They are labels of two outcomes."""
        return self._population.block(f"{self._source}/twice{table}", "kept", bins, 1)[:, 0]

    def strata_in(self, table: str, bin: int) -> list[Stratum]:
        """The strata that have a label in one bin of a table."""
        shape = (self._bins, len(SumColumn))
        return [
            stratum
            for outcome, stratum in self.strata.items()
            if self._population.block(self._source + table, outcome, *shape)[bin, SumColumn.COUNT]
            > 0
        ]

    @cached_property
    def calibration_bins(self) -> Floats:
        """All zero where too little traffic is covered to estimate its calibration."""
        return self.scaled("", self._bins)[:-1] * (self.coverage >= MIN_COVERAGE)

    def response_rate(self, outcome: Any) -> float | None:
        drawn = self.draws[outcome][DrawColumn.DRAWN]
        return round_figure(self.strata[outcome].labels / drawn) if drawn else None

    def maybe_missed(self, name: str) -> list[float]:
        """Each `SumColumn` for answers called wrong with no label, which may be this class."""
        sums: list[float] = self.scaled(f"/miss/{name}/maybe", 1)[0].tolist()
        return sums

    def miss_rate(self, name: str) -> tuple[int, Rate]:
        """Of the decisions whose label names a class, the share kept as something else."""
        [sums] = self.scaled(f"/miss/{name}/sums", 1)
        strata = list(self.strata.values())
        labels = round(sums[SumColumn.COUNT])
        unlabelled = estimator.unlabelled(strata) + self.maybe_missed(name)[SumColumn.W]
        # A rare class may sit mostly in a small outcome, so coverage counts against its own size.
        if not labels or sums[SumColumn.W] < STRICT_COVERAGE * (sums[SumColumn.W] + unlabelled):
            return labels, Rate()
        parts = [
            (
                stratum.scale,
                self._population.dependence(f"{self._source}/miss/{name}/sums", outcome),
            )
            for outcome, stratum in self.strata.items()
        ]
        heaviest = estimator.heaviest(strata)
        return labels, estimator.bounded_rate(sums, "call", heaviest, unlabelled, parts)

    def at_level(self, level: Level) -> dict[str, Any]:
        return {
            **calibration_error(self.calibration_bins, level),
            **rate_fields("edge_error", self.error(OUTCOMES, level, MIN_COVERAGE)),
            **rate_fields("served_error", self.error(SERVED, level)),
            **rate_fields("kept_error", self.error(["kept"], level)),
        }

    def summary(self, level: Level) -> dict[str, Any]:
        summary = {
            "labels": self.labels,
            "coverage": round_figure(self.coverage),
            **self.at_level(level),
            "last_label_time": self.last_label_time,
            "outcomes": {
                outcome: {
                    "drawn": round(self.draws[outcome][DrawColumn.DRAWN]),
                    "labels": self.strata[outcome].labels,
                    "response_rate": self.response_rate(outcome),
                }
                for outcome in OUTCOMES
            },
            "misses": {},
        }
        for name, goal in self._population.settings.max_miss.items():
            labels, rate = self.miss_rate(name)
            summary["misses"][name] = {"goal": goal, "labels": labels, **rate_fields("rate", rate)}
        if results := self.results():
            summary["levels"] = {each: self.at_level(each) for each in LEVELS}
            summary["results"] = results
        return summary

    def results(self) -> dict[str, dict[str, Any]]:
        """The share of each grade; empty unless the judgements tell all five apart."""
        table, shape = f"{self._source}/results", (len(Grade), 2)
        blocks = {
            outcome: self._population.block(table, outcome, *shape) for outcome in self.strata
        }
        labels = sum(block[:, 0] for block in blocks.values())
        if not np.any(labels):
            return {}
        mass = {
            outcome: block[:, 1] * self.strata[outcome].scale for outcome, block in blocks.items()
        }
        overall = _shares(np.sum(list(mass.values()), axis=0) * (self.coverage >= MIN_COVERAGE))
        kept = _shares(mass["kept"])
        return {
            name: {"labels": round(count), "share": overall[grade], "kept_share": kept[grade]}
            for (grade, name), count in zip(_RESULT_NAMES.items(), np.ravel(labels), strict=True)
        }


def _shares(mass: Floats) -> list[float | None]:
    total = mass.sum()
    return [round_figure(part / total) if total > 0 else None for part in mass]


def calibration_error(bins: Floats, level: Level) -> dict[str, float | None]:
    mass, confidence = bins[:, SumColumn.W], bins[:, SumColumn.W_CONFIDENCE]
    if not mass.any():
        return {"ece": None, "ece_noise_floor": None}
    right = mass - bins[:, estimator.wrong_columns(level)[0]]
    return {
        "ece": round_figure(np.abs(right - confidence).sum() / mass.sum()),
        "ece_noise_floor": round(noise_floor(mass, bins[:, SumColumn.W2], confidence), 9),
    }
