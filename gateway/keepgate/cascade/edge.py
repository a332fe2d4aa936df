"""The edge model with its calibrator: from an input to the evidence that the policy weighs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from keepgate.config.schema import Config
from keepgate.core.errors import ConfigError
from keepgate.core.parsing import to_json
from keepgate.core.policy import Evidence, top_two_gap
from keepgate_calibrators import Calibration, CalibrationError, Scores, load_calibration
from keepgate_models import Model, ModelError, ModelOutput, load_model

UNVERSIONED = "unversioned"


@dataclass(frozen=True, slots=True)
class Edge:
    model: Model | None
    """None where requests carry their own engine's answer."""
    calibration: Calibration | None
    fingerprint: str
    """The model's hash, or `edge.version`."""
    version: str
    """Names the model, then a dash and the calibrator. Ledgers store it: never derive it anew."""

    def evidence(
        self, scores: Scores, flagged: NDArray[np.bool_] | None = None, margin: bool = True
    ) -> Evidence:
        confidence, novelty, novel = scores.confidence, None, None
        if self.calibration is not None:
            confidence = self.calibration.calibrator.confidence(scores)
            if (detector := self.calibration.novelty) is not None:
                novelty = detector.score(scores)
                # An input that has no score cannot be called familiar.
                novel = ~(novelty <= detector.threshold)
        return Evidence(
            confidence=confidence,
            raw_confidence=scores.confidence,
            predictions=scores.predictions,
            margin=top_two_gap(scores.logits) if margin and scores.logits is not None else None,
            novelty=novelty,
            novel=novel,
            flagged=flagged,
        )


def scores_of(output: ModelOutput, slices: Sequence[str | None] | None = None) -> Scores:
    return Scores(
        output.confidence,
        output.logits,
        output.predictions,
        slices,
        output.features,
        output.outputs,
    )


def load_edge(config: Config, calibrated: bool = True, model: Model | None = None) -> Edge:
    """Load what the config names. A `model` given here is used in place of `edge.model`."""
    settings = config.edge
    if model is None and (settings.model is not None or settings.plugin is not None):
        try:
            model = load_model(settings)
        except ModelError as error:
            raise ConfigError(str(error)) from error
    fingerprint = model.fingerprint if model else settings.version or UNVERSIONED

    # These change what a confidence or a prediction means without changing the model's file.
    version = _digest(to_json([fingerprint, _reading(config, model)]))
    calibration = None
    if calibrated and (path := config.calibrator) is not None:
        try:
            calibration = load_calibration(path)
        except CalibrationError as error:
            raise ConfigError(str(error)) from error
        if calibration.model_hash not in (None, fingerprint):
            current = settings.model or f"edge.version {fingerprint}"
            raise ConfigError(
                f"the calibrator {path} was fitted on model {calibration.model_hash}, but "
                f"{current} is {fingerprint}; run `keepgate score` and `keepgate tune --write` "
                "for this model, or restore the old one"
            )
        version += f"-{calibration.digest[:8]}"
    return Edge(model, calibration, fingerprint, version)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _reading(config: Config, model: Model | None) -> list[object]:
    return [] if model is None else [config.edge.scores, list(model.labels or ())]
