"""An ONNX detector as a Model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keepgate_models.batch_failures import answer_safely
from keepgate_models.class_names import NAME_KEYS, class_names, disambiguated
from keepgate_models.detection.outputs import Layout, decode_boxes, recognise_layout, weakest_score
from keepgate_models.files import ModelFiles, errors_naming, open_onnx, read_labels
from keepgate_models.graph import with_lower_cutoff
from keepgate_models.inputs.choose import choose_input
from keepgate_models.inputs.framing import Placement
from keepgate_models.inputs.numeric import Feed, NumericInput
from keepgate_models.loaded_model import LoadedModel, keys_that_shape_scores
from keepgate_models.protocol import ModelError, ModelOutput
from keepgate_models.runner import Runner
from keepgate_models.runtime import brief_error
from keepgate_models.settings import BoxSettings, ImageSettings, ModelSettings
from keepgate_models.tensors import FREE, Array

_MASK = "pixel_mask"
_DEFAULT_SIDE = 640
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_FRAMING = {"letterbox", "resize", "longest"}


@dataclass(frozen=True, slots=True)
class _Prepared:
    feed: Feed
    placement: Placement | None

    @property
    def nbytes(self) -> int:
        """The batcher reads this to keep a batch within its memory limit."""
        return sum(tensor.nbytes for tensor in self.feed.values())


class OnnxDetector(LoadedModel):
    """Gives low-scoring boxes too, and leaves the confidence to the answer kind. Thread-safe."""

    def __init__(self, path: Path, settings: ModelSettings) -> None:
        files = ModelFiles()
        self._boxes = settings.boxes or BoxSettings()
        self.lowered_cutoff: float | None = None
        """What the cut-off of its built-in suppression was lowered to, if it was higher."""
        session, graph = open_onnx(path, settings, files, self._with_weak_boxes)
        self.metadata: Mapping[str, str] = session.get_modelmeta().custom_metadata_map
        with errors_naming(path):
            self._runner = Runner(session, graph)
            self._set_up(settings, files)
        self.inputs, self.batched = self._runner.inputs, self._runner.batched
        self.files = tuple(files.paths)
        keys = keys_that_shape_scores(settings.model_copy(update={"image": self.image}))
        reading = {"format": self.layout.format, "nms_iou": self._boxes.nms_iou}
        if self.lowered_cutoff:
            reading["cutoff"] = self.lowered_cutoff
        self.fingerprint = files.fingerprint(keys | reading)

    def _with_weak_boxes(self, model: bytes) -> bytes:
        """Lower the built-in cut-off. Without weak boxes, a doubtful frame would look sure."""
        cutoff = weakest_score(self._boxes.min_score)
        if (edited := with_lower_cutoff(model, cutoff)) is not model:
            self.lowered_cutoff = cutoff
        return edited

    def _set_up(self, settings: ModelSettings, files: ModelFiles) -> None:
        # Other tasks' outputs can have the shape of a detector's, but another meaning.
        if "detect" not in (task := self.metadata.get("task", "detect")).lower():
            raise ModelError(f"it was exported for the task {task}; export a plain detector")
        readers = self._runner.tensor_readers()
        self._mask = readers.pop(_MASK, None)
        if len(readers) != 1 or len((reader := next(iter(readers.values()))).shape) != 3:
            raise ModelError("a detector must take one image; wrap this one in edge.plugin")
        given = settings.image or ImageSettings()
        free = reader.shape.count(FREE) >= 2
        size = {"size": given.size or self._size_in_metadata()} if free else {}

        def reader_for(image: ImageSettings) -> NumericInput:
            return choose_input(readers, settings.model_copy(update={"image": image}), files)

        # How to prepare a picture depends on the family, which only a trial shows.
        trial_input = reader_for(given.model_copy(update=size | dict.fromkeys(_FRAMING)))
        feed, placement = trial_input.read_placed(trial_input.example())
        try:
            outputs = self._outputs(feed)
        except Exception as error:
            raise ModelError(
                f"it fails on a blank picture ({brief_error(error)}); check edge.image"
            ) from error
        named = read_labels(settings, files) or self._names_in_metadata()
        self.layout = recognise_layout(outputs, named, self._boxes.format)
        self.labels = named or list(range(self.layout.classes or 0)) or None
        self.image = _with_defaults(given, self.layout, size)
        self._input = reader_for(self.image)
        self._detect(outputs, placement)
        if not given.model_dump(exclude_unset=True, exclude_none=True):
            _require_known_family(self.layout, outputs, placement)

    def _size_in_metadata(self) -> Any:
        size = class_names(self.metadata.get("imgsz")) or ()
        stated = len(size) == 2 and all(isinstance(side, int) and side > 0 for side in size)
        return tuple(size) if stated else _DEFAULT_SIDE

    def _names_in_metadata(self) -> list[Any] | None:
        found = (class_names(self.metadata.get(key)) for key in NAME_KEYS)
        return disambiguated(next(filter(None, found), ())) or None

    def example(self) -> Any:
        return self._input.example()

    def prepare(self, example: Any) -> _Prepared:
        return _Prepared(*self._input.read_placed(example))

    def run(self, prepared: Sequence[_Prepared]) -> ModelOutput:
        # One at a time: on a CPU a batch is no faster, and outputs often lack a batch dimension.
        return answer_safely(self._answer, prepared, group_by=id)

    def _answer(self, rows: Sequence[_Prepared]) -> ModelOutput:
        found = [self._detect(self._outputs(row.feed), row.placement) for row in rows]
        return ModelOutput(found, np.full(len(rows), np.nan))

    def _outputs(self, feed: Feed) -> dict[str, Array]:
        if self._mask is not None:
            # The mask is all ones, because a single picture needs no padding for a batch.
            sides = zip(self._mask.shape, next(iter(feed.values())).shape[2:], strict=True)
            shape = [side if fixed == FREE else fixed for fixed, side in sides]
            feed = feed | {_MASK: np.ones((1, *shape), self._mask.dtype)}
        return self._runner.run(feed, 1)

    def _detect(
        self, outputs: Mapping[str, Array], placement: Placement | None
    ) -> list[dict[str, Any]]:
        boxes = self._boxes
        return decode_boxes(
            self.layout, outputs, self.labels, placement, boxes.min_score, boxes.nms_iou
        )


def _require_known_family(
    layout: Layout, outputs: Mapping[str, Array], placement: Placement | None
) -> None:
    """Wrongly scaled pixels give no error: the model finds nothing, and looks sure of it."""
    if layout.format == "detr_sigmoid" or layout.outputs[0] in ("boxes", "bboxes"):
        raise ModelError(
            f"detectors with the outputs {', '.join(layout.outputs)} differ in their "
            "preprocessing; set edge.image as in its training, such as {letterbox: false} for a "
            "stretched photo with values from 0 to 1"
        )
    width, height = placement.frame if placement else (0, 0)
    cells = sum((width // stride) * (height // stride) for stride in (8, 16, 32))
    # YOLOv5 and v7 have three rows for each cell.
    if layout.format == "yolov5" and outputs[layout.outputs[0]].shape[-2] == cells:
        raise ModelError(
            "it could be YOLOX or YOLOv6, which scale pixels differently; set edge.image to "
            "{divide_by: 1, channels: bgr} for YOLOX, or {divide_by: 255} for YOLOv6"
        )


def _with_defaults(
    given: ImageSettings, layout: Layout, free_size: dict[str, Any]
) -> ImageSettings:
    """The family's usual preprocessing, wherever the config is silent."""
    stated = given.model_dump(exclude_unset=True, exclude_none=True)
    defaults: dict[str, Any] = dict(_IMAGENET) if layout.format == "detr" else {}
    if not stated.keys() & _FRAMING:
        if not layout.format.startswith("detr"):
            defaults["letterbox"] = True
        elif layout.format == "detr" and free_size and "size" not in stated:
            defaults |= {"resize": 800, "longest": 1333}
    keys = defaults | stated
    return ImageSettings(**(keys if "longest" in keys else free_size | keys))
