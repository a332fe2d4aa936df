"""The edge model with its calibrator: from an input to the evidence that the policy weighs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from keepgate.config.schema import Config
from keepgate.errors import ConfigError
from keepgate.policy import Evidence, top_two_gap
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
    """Names the model and the calibrator together."""

    def evidence(self, scores: Scores, flagged: NDArray[np.bool_] | None = None) -> Evidence:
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
            margin=None if scores.logits is None else top_two_gap(scores.logits),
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
    identity = hashlib.sha256(repr((fingerprint, model and _reading(config, model))).encode())
    calibration = None
    if calibrated and (path := config.calibrator) is not None:
        try:
            identity.update(path.read_bytes())
            calibration = load_calibration(path)
        except OSError as error:
            raise ConfigError(
                f"the calibrator {path} cannot be read ({error.strerror}); "
                "fit one with `keepgate tune --write`, or remove `calibrator`"
            ) from error
        except CalibrationError as error:
            raise ConfigError(str(error)) from error
        if calibration.model_hash not in (None, fingerprint):
            current = settings.model or f"edge.version {fingerprint}"
            raise ConfigError(
                f"the calibrator {path} was fitted on model {calibration.model_hash}, but "
                f"{current} is {fingerprint}; run `keepgate score` and `keepgate tune --write` "
                "for this model, or restore the old one"
            )
    return Edge(model, calibration, fingerprint, identity.hexdigest()[:16])


def _reading(config: Config, model: Model) -> tuple[object, ...]:
    return config.edge.scores, list(model.labels or ())
