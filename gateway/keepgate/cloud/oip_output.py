"""The cloud model's output tensors, as an answer."""

from collections.abc import Mapping
from typing import Any

from keepgate.cloud.oip_input import in_cloud_terms
from keepgate.cloud.oip_settings import OipSettings
from keepgate.cloud.protocol import CloudAnswer, CloudFailure
from keepgate.core.names import class_name
from keepgate.core.oip.tensors import Array
from keepgate.kinds.base import AnswerKind
from keepgate_models import ModelError, ModelSettings
from keepgate_models.files import ModelFiles, read_labels
from keepgate_models.inputs.framing import Placement
from keepgate_models.scoring import Head
from keepgate_models.settings import ScoreKind

# Another keepgate's answer comes first: its model's own scores know nothing of its cloud.
_USUAL_OUTPUTS = (
    *("keepgate_prediction", "prediction", "predict"),
    *("probabilities", "logits", "label", "output_label"),
)
_SCORES: dict[str, ScoreKind] = {"logits": "logits", "probabilities": "probabilities"}


class AnswerReader:
    def __init__(self, settings: OipSettings, kind: AnswerKind) -> None:
        self._settings, self._kind, edge_labels = settings, kind, kind.classes
        own = read_labels(
            ModelSettings.model_construct(labels=settings.labels, labels_file=settings.labels_file),
            ModelFiles(),
        )
        self._labels = own or edge_labels
        self._as_the_edge_spells = {class_name(label): label for label in edge_labels or ()}
        # Where the edge's classes are numbers, a number from the cloud is a class, not a position.
        self._by_position = bool(own) or any(isinstance(name, str) for name in edge_labels or ())
        self._scored = kind.chosen_by_scores or bool(own or settings.scores)

    def read(self, outputs: Mapping[str, Array], placement: Placement | None = None) -> CloudAnswer:
        try:
            if (whole := self._kind.from_tensors(outputs, self._labels, placement)) is not None:
                return CloudAnswer(whole)
        except ModelError as error:
            raise _misread(in_cloud_terms(error)) from None
        name = self._choose(outputs)
        values = outputs[name]
        if self._kind.scores_each_name:
            return self._each_label(name, values)
        if self._scored and (values.size != 1 or values.dtype.kind == "f"):
            prediction, confidence = self._from_scores(name, values)
        else:
            prediction = self._from_one(values.item()) if values.size == 1 else _as_list(values)
            beside = outputs.get("keepgate_confidence", outputs.get("confidence"))
            confidence = beside.item() if beside is not None and beside.size == 1 else None
        if prediction is not None:
            prediction = self._as_the_edge_spells.get(class_name(prediction), prediction)
        return CloudAnswer(prediction, confidence)

    def _each_label(self, name: str, values: Array) -> CloudAnswer:
        labels = self._labels or self._kind.known_names
        if values.dtype.kind == "O":
            names = _decoded(values.ravel().tolist())
            return CloudAnswer(self._kind.from_text(names[0]) if len(names) == 1 else names)
        marks = values.dtype.kind != "f"
        scores = "probabilities" if marks else self._settings.scores or _SCORES.get(name)
        if scores is None or values.size != len(labels or values.ravel()):
            raise _misread(
                f"output {name!r:.100} must hold a score for each label; set cloud.oip.scores, "
                "and list the cloud's labels in cloud.oip.labels"
            )
        output = Head(name, scores, labels, several=True).read({name: values.reshape(1, -1)}, None)
        if output.fault:
            raise CloudFailure("cloud_bad_prediction", output.fault.replace("edge.", "cloud.oip."))
        [found] = output.predictions
        return CloudAnswer(found, None if marks else self._kind.confidence(found))

    def _choose(self, outputs: Mapping[str, Array]) -> str:
        named = self._settings.output
        choices = [named] if named else list(outputs) if len(outputs) == 1 else _USUAL_OUTPUTS
        for name in choices:
            if name in outputs:
                return name
        raise _misread(f"the outputs are {list(outputs)!s:.200}; name one in cloud.oip.output")

    def _from_one(self, value: Any) -> Any:
        if isinstance(value := _decoded(value), str):
            if value in self._as_the_edge_spells:
                return value
            return self._kind.from_text(value) if value else None
        if not (self._by_position and self._labels):
            return value
        if not 0 <= value < len(self._labels):
            raise _misread(f"class {value} has no label; list them all in cloud.oip.labels")
        return self._labels[value]

    def _from_scores(self, name: str, values: Array) -> tuple[Any, float | None]:
        scores, classes = self._settings.scores, max(values.size, 2)
        if (
            values.dtype.kind not in "fiu"
            or not values.size
            or values.size != max(values.shape, default=1)
        ):
            raise _misread(
                f"output {name!r:.100} has shape {list(values.shape)}, and is neither a class "
                "nor one row of scores; name another in cloud.oip.output"
            )
        if values.size == 1 and scores is None:
            raise _misread(f"output {name!r:.100} is a single score; set cloud.oip.scores")
        if self._labels and len(self._labels) != classes:
            raise _misread(
                f"the cloud scores {classes} classes, and there are {len(self._labels)} labels; "
                "list its classes in cloud.oip.labels"
            )
        output = Head(name, scores or "logits", self._labels).read(
            {name: values.reshape(1, -1)}, None
        )
        if output.fault:
            raise CloudFailure("cloud_bad_prediction", output.fault.replace("edge.", "cloud.oip."))
        return output.predictions[0], float(output.confidence[0]) if scores else None


def _as_list(values: Array) -> list[Any]:
    """Without the batch of one."""
    row = values[0] if values.ndim > 1 and len(values) == 1 else values
    return list(_decoded(row.tolist()))


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeError:
        raise CloudFailure("cloud_bad_prediction", "the class is not UTF-8") from None


def _misread(problem: str) -> CloudFailure:
    return CloudFailure("cloud_bad_reply", problem)
