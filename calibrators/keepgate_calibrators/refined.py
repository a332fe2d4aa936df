"""A second, order-keeping fit on top of a calibrator that had few rows."""

from dataclasses import replace
from typing import Self

from keepgate_calibrators.examples import Examples
from keepgate_calibrators.numerics import Stored
from keepgate_calibrators.parametric import Beta
from keepgate_calibrators.scores import Floats, Scores
from keepgate_calibrators.sliced import Global, Sliced


class Refined(Stored, frozen=True, tag="refined"):
    """`base` decides the order of the answers, and `scale` what their confidence reads.

    Rows that certify may not influence the order, but they may set the scale.
    """

    base: Global | Sliced
    scale: Beta

    @classmethod
    def fit(cls, base: Global | Sliced, examples: Examples) -> Self:
        scores = Scores(base.confidence(examples.scores))
        return cls(base, Beta.fit(replace(examples, scores=scores)))

    def confidence(self, scores: Scores) -> Floats:
        return self.scale.confidence(Scores(self.base.confidence(scores)))


Fitted = Global | Sliced | Refined
"""Every calibrator that a calibration file can hold."""
