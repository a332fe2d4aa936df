"""Comparing the confidence methods for a chat server's answers, and what each costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from keepgate.data.records import ANSWER_COST_COLUMNS, COMPARISON_COLUMNS, METHODS, method_columns
from keepgate_calibrators.metrics import MIN_RIGHT_AND_WRONG, auroc_test
from keepgate_calibrators.scores import Bools, Floats

SIGNIFICANCE = 0.05
"""The significance level of the test that a confidence ranks better than chance."""


@dataclass(frozen=True, slots=True)
class MethodFigures:
    rows: int
    """The rows on which the method gave a confidence."""
    auroc: float
    auroc_low: float
    auroc_high: float
    beats_chance: bool | None
    seconds: float
    """Added to an answer, on average."""
    tokens: float


@dataclass(frozen=True, slots=True)
class Confidences:
    rows: int
    answer_seconds: float
    answer_tokens: float
    methods: dict[str, MethodFigures]
    best: str | None
    """The method with the highest AUROC, among those that beat chance."""


def compare_confidences(
    columns: Mapping[str, Floats], correct: Bools, weight: Floats
) -> Confidences | None:
    """For independent, judged rows. None unless `score` compared the methods on some."""
    if not columns.keys() >= set(COMPARISON_COLUMNS):
        return None
    tried = ~np.isnan(columns[ANSWER_COST_COLUMNS[0]])
    if not tried.any():
        return None
    correct, weight = correct[tried], weight[tried]

    def mean(name: str) -> float:
        return float(np.average(columns[name][tried], weights=weight))

    def figures(method: str) -> MethodFigures:
        name, *costs = method_columns(method)
        score = columns[name][tried]
        if not (rows := int(np.isfinite(score).sum())):
            return MethodFigures(0, math.nan, math.nan, math.nan, False, *map(mean, costs))
        auroc, low, high, p_value = auroc_test(score, correct, weight)
        beats = None if math.isnan(p_value) else p_value < SIGNIFICANCE / len(METHODS)
        seconds, tokens = map(mean, costs)
        return MethodFigures(rows, auroc, low, high, beats, seconds, tokens)

    methods = {method: figures(method) for method in METHODS}
    good = {name: each.auroc for name, each in methods.items() if each.beats_chance}
    seconds, tokens = map(mean, ANSWER_COST_COLUMNS)
    best = max(good, key=good.__getitem__, default=None)
    return Confidences(len(correct), seconds, tokens, methods, best)


def finding(found: Confidences) -> str:
    methods, rows = found.methods, f"{found.rows:,} rows"
    if any(each.beats_chance is None for each in methods.values()):
        return (
            f"Whether any confidence beats chance is unknown: the {rows} that were compared need "
            f"at least {MIN_RIGHT_AND_WRONG} good answers and {MIN_RIGHT_AND_WRONG} bad ones."
        )
    if found.best is None:
        return (
            f"None of the ways to a confidence beats chance on the {rows} that were compared, so "
            "no threshold can be shown to pick out the good answers. Try a larger model."
        )
    best = methods[found.best]
    text = f"Of the ways to a confidence, `{found.best}` ranks best (AUROC {best.auroc:.3f})."
    cheaper = (name for name, each in methods.items() if each.seconds < best.seconds)
    for name in cheaper:
        if methods[name].beats_chance and methods[name].auroc >= best.auroc_low:
            return f"{text} `{name}` costs less, and these {rows} cannot tell the two apart."
    return text
