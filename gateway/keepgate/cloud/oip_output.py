"""The cloud model's output tensors, as an answer."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from keepgate.cloud.oip_settings import OipSettings
from keepgate.cloud.protocol import CloudAnswer, CloudFailure
from keepgate.core.oip.tensors import Array
from keepgate.kinds.compare import class_name
from keepgate_models import ModelSettings
from keepgate_models.files import ModelFiles, read_labels
from keepgate_models.scoring import Head

# Another keepgate's answer comes first: its model's own scores know nothing of its cloud.
_USUAL_OUTPUTS = (
    *("keepgate_prediction", "prediction", "predict"),
    *("probabilities", "logits", "label", "output_label"),
)


class AnswerReader:
    def __init__(self, settings: OipSettings, edge_labels: Sequence[Any] | None) -> None:
        self._settings = settings
        own = read_labels(
            ModelSettings.model_construct(labels=settings.labels, labels_file=settings.labels_file),
            ModelFiles(),
        )
        self._labels = own or edge_labels
        self._as_the_edge_spells = {class_name(label): label for label in edge_labels or ()}
        # Where the edge's classes are numbers, a number from the cloud is a class, not a position.
        self._by_position = bool(own) or any(isinstance(name, str) for name in edge_labels or ())

    def read(self, outputs: Mapping[str, Array]) -> CloudAnswer:
        name = self._choose(outputs)
        values = outputs[name]
        if values.size == 1 and values.dtype.kind != "f":
            prediction, confidence = self._class(values.item()), None
            beside = outputs.get("keepgate_confidence", outputs.get("confidence"))
            if beside is not None and beside.size == 1:
                confidence = beside.item()
        else:
            prediction, confidence = self._from_scores(name, values)
        if prediction is not None and not isinstance(prediction, list):
            prediction = self._as_the_edge_spells.get(class_name(prediction), prediction)
        return CloudAnswer(prediction, confidence)

    def _choose(self, outputs: Mapping[str, Array]) -> str:
        named = self._settings.output
        choices = [named] if named else list(outputs) if len(outputs) == 1 else _USUAL_OUTPUTS
        for name in choices:
            if name in outputs:
                return name
        raise _misread(f"the outputs are {list(outputs)!s:.200}; name one in cloud.oip.output")

    def _class(self, value: Any) -> Any:
        if isinstance(value, bytes):
            try:
                value = value.decode()
            except UnicodeError:
                raise CloudFailure("cloud_bad_prediction", "the class is not UTF-8") from None
        if isinstance(value, str):
            if value.startswith("[") and value not in self._as_the_edge_spells:
                with contextlib.suppress(msgspec.DecodeError, RecursionError):
                    return msgspec.json.decode(value)
            return value or None
        if not (self._by_position and self._labels):
            return value
        if not 0 <= value < len(self._labels):
            raise _misread(f"class {value} has no label; list them all in cloud.oip.labels")
        return self._labels[value]

    def _from_scores(self, name: str, values: Array) -> tuple[Any, float | None]:
        kind, classes = self._settings.scores, max(values.size, 2)
        if (
            values.dtype.kind not in "fiu"
            or not values.size
            or values.size != max(values.shape, default=1)
        ):
            raise _misread(
                f"output {name!r:.100} has shape {list(values.shape)}, and is neither a class "
                "nor one row of scores; name another in cloud.oip.output"
            )
        if values.size == 1 and kind is None:
            raise _misread(f"output {name!r:.100} is a single score; set cloud.oip.scores")
        if self._labels and len(self._labels) != classes:
            raise _misread(
                f"the cloud scores {classes} classes, and there are {len(self._labels)} labels; "
                "list its classes in cloud.oip.labels"
            )
        output = Head(name, kind or "logits", self._labels).read(
            {name: values.reshape(1, -1)}, None
        )
        if output.fault:
            raise CloudFailure("cloud_bad_prediction", output.fault.replace("edge.", "cloud.oip."))
        return output.predictions[0], float(output.confidence[0]) if kind else None


def _misread(problem: str) -> CloudFailure:
    return CloudFailure("cloud_bad_reply", problem)
