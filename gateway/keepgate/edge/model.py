"""The edge backend for a model that is loaded in this process."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from keepgate.core.errors import RequestError
from keepgate.core.logs import Throttle
from keepgate.core.messages import PredictRequest
from keepgate.core.parsing import check_nesting, input_of
from keepgate.core.policy import Reason
from keepgate.edge.backend import Assessment
from keepgate.edge.batcher import BatchedBackend
from keepgate.kinds.base import AnswerKind
from keepgate_calibrators import Scores
from keepgate_models import InputError, ModelOutput, ModelSettings
from keepgate_models.batch_failures import TOO_LONG
from keepgate_models.heads.model import INNER_OUTPUT
from keepgate_models.loaded_model import LoadedModel
from keepgate_models.photo_formats import format_in_base64, photo_format

log = logging.getLogger(__name__)
_fault_logs = Throttle()


@dataclass(eq=False)
class ModelBackend(BatchedBackend):
    model: LoadedModel
    settings: ModelSettings
    learning: bool = False
    """A head is being learned, so even a model that has no answers of its own is run."""

    def __post_init__(self) -> None:
        self.steady, self.sizes_vary = self.model.steady, not self.model.steady
        self._needs_reading = needs_answer_validation(self.model, self.kind)

    def prepare(self, request: PredictRequest) -> Any:
        if request.edge is not None:
            raise RequestError(
                "this gateway runs its own model, and its thresholds hold for that model alone; "
                "leave out `edge`, or use a config without `edge.model`"
            )
        if request.input is None:
            raise RequestError('`input` is missing; send {"input": <one example>}')
        if request.messages is not None or request.tools is not None:
            check_nesting(request.messages, request.tools)
            self.kind.with_tools(request.tools)
        if type(request.input) is msgspec.Raw and (ready := self.model.prepare_json(request.input)):
            return ready
        example = input_of(request)
        try:
            return self.model.prepare(example)
        except InputError as error:
            check_nesting(example)
            settings = self.settings
            is_photo = (isinstance(example, bytes) and photo_format(example)) or (
                isinstance(example, str) and format_in_base64(example)
            )
            if is_photo and settings.model and not (settings.image or settings.plugin):
                raise RequestError(
                    "this is a photo, and the config does not say how one becomes the model's "
                    "input; set edge.image"
                ) from None
            raise RequestError(str(error)) from None
        except Exception as error:
            check_nesting(example)
            raise RequestError(
                f"the model cannot read this input ({error}); check its form"
            ) from None

    def run(
        self, requests: Sequence[PredictRequest], prepared: list[Any], keep_outputs: bool
    ) -> list[Assessment]:
        """If the batch fails, each row runs alone, so that one bad row fails no other."""
        if not (self.model.can_answer or self.learning):
            return [Assessment(Reason.NOT_LEARNED) for _ in requests]
        try:
            output, flagged = self.model.run(prepared), None
            if self._needs_reading:
                output = read_predictions(self.kind, output)
                flagged = self._flagged(requests, output.predictions)
            if output.fault:
                _log_fault(output.fault, requests)
            slices = [request.slice_name for request in requests]
            rows = self.apply_policy(scores_of(output, slices), flagged)
            if len(rows) != len(requests):
                raise ValueError(f"it gave {len(rows)} answers to {len(requests)} examples")
            if keep_outputs:
                for index, row in enumerate(rows):
                    row.outputs = {name: values[index] for name, values in output.outputs.items()}
                    row.outputs.pop(INNER_OUTPUT, None)
        except Exception as error:
            if len(requests) > 1:
                return [
                    self.run([request], [example], keep_outputs)[0]
                    for request, example in zip(requests, prepared, strict=True)
                ]
            _log_fault(error, requests)
            return [Assessment(Reason.EDGE_FAILED)]
        return rows

    def _flagged(
        self, requests: Sequence[PredictRequest], answers: Sequence[Any]
    ) -> NDArray[np.bool_]:
        kinds = [self.kind.with_tools(request.tools) for request in requests]
        pairs = zip(kinds, answers, strict=True)
        return np.array(
            [answer is not None and bool(kind.problem(answer)) for kind, answer in pairs]
        )


def needs_answer_validation(model: LoadedModel, kind: AnswerKind) -> bool:
    """False for a built-in classifier, whose predictions are valid answers as they are."""
    return not model.gives_classes or bool(kind.identity)


def _log_fault(fault: object, requests: Sequence[PredictRequest]) -> None:
    if not _fault_logs.allows():
        return
    has_text = any(request.messages or _holds_text(request.input) for request in requests)
    if has_text and fault is not TOO_LONG:
        fault = "its error may quote the input; `keepgate score` on that input shows it"
    log.warning("the edge model failed: %s", fault)


def _holds_text(value: Any) -> bool:
    if isinstance(value, msgspec.Raw):
        return b'"' in bytes(value)
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OSU"
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def read_predictions(kind: AnswerKind, output: ModelOutput) -> ModelOutput:
    """The output with each prediction read by the kind. An invalid prediction becomes None."""
    answers, confidence, fault = [], output.confidence.copy(), output.fault
    for row, value in enumerate(output.predictions):
        answer = None
        try:
            if value is not None:
                if math.isnan(confidence[row]):
                    confidence[row] = kind.confidence(value)
                answer = kind.read(value)
        except RequestError as error:
            confidence[row], fault = math.nan, f"its prediction cannot be used: {error}"
        answers.append(answer)
    return replace(output, predictions=answers, confidence=confidence, fault=fault)


def scores_of(output: ModelOutput, slices: Sequence[str | None] | None = None) -> Scores:
    return Scores(
        output.confidence,
        output.logits,
        output.predictions,
        slices,
        output.features,
        output.outputs,
    )
