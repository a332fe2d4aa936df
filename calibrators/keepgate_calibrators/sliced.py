"""Calibration for each slice, as a correction to a global fit."""

from collections import defaultdict
from typing import Self

import numpy as np

from keepgate_calibrators.binned import Histogram, Isotonic
from keepgate_calibrators.examples import Examples
from keepgate_calibrators.learned import Learned
from keepgate_calibrators.numerics import Stored, fit_logistic, log_odds, sigmoid
from keepgate_calibrators.parametric import Beta, Identity, Platt, Temperature
from keepgate_calibrators.plugin import Plugin
from keepgate_calibrators.scores import Floats, Scores

Global = Identity | Temperature | Platt | Beta | Isotonic | Histogram | Learned | Plugin

_PENALTY = np.array([16.0, 2.0])
"""A prior that a slice changes the slope by about 0.25 and the log odds by about 0.7."""
_MOST_SLICES = 1000


class Sliced(Stored, frozen=True, tag="sliced"):
    """Tilts and shifts the global log odds in each slice, as far as its rows justify.

    A thin slice stays close to the global fit, and an unknown one gets exactly that.
    """

    base: Global
    slices: dict[str, tuple[float, float]]
    """The slope and the shift of each slice."""

    @classmethod
    def fit(cls, base: Global, examples: Examples) -> Self:
        members = defaultdict(list)
        names = examples.scores.slices
        for row, name in enumerate([] if names is None else names):
            if name is not None:
                members[name].append(row)
        odds, weight = log_odds(base.confidence(examples.scores)), examples.evidence
        slices = {}
        for name in sorted(members, key=lambda name: (-len(members[name]), name))[:_MOST_SLICES]:
            rows = members[name]
            tilt, shift = fit_logistic(
                np.column_stack([odds[rows], np.ones(len(rows))]),
                examples.correct[rows].astype(np.float64),
                weight[rows],
                lowest=[-0.99, None],
                penalty=_PENALTY,
                offset=odds[rows],
            ).tolist()
            slices[str(name)] = (1 + tilt, shift)
        return cls(base, slices)

    def confidence(self, scores: Scores) -> Floats:
        confidence = self.base.confidence(scores)
        if scores.slices is None or not len(confidence):
            return confidence
        known = [name in self.slices for name in scores.slices]
        slope, shift = np.array([self.slices.get(name or "", (1, 0)) for name in scores.slices]).T
        return np.where(known, sigmoid(slope * log_odds(confidence) + shift), confidence)
