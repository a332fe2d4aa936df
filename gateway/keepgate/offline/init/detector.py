"""Working out a detector's `edge` keys: class names, preprocessing and a first question."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keepgate.offline.init.discover import Ask, DiscoveredModel, load_checked
from keepgate.offline.init.huggingface import beside, pixel_keys, read_json
from keepgate_models.class_names import class_names, disambiguated
from keepgate_models.detection.model import OnnxDetector
from keepgate_models.detection.outputs import detector_hints

_DETR_MIN_SCORE = 0.5
"""Transformers' own default. A softmax over queries runs higher than YOLO's scores."""


def discover_detector(path: Path, given: dict[str, Any], ask: Ask) -> DiscoveredModel | None:
    """None if the model is not a detector."""
    signs = detector_hints(path)
    if "boxes" not in given and (given.keys() & {"output", "scores", "task"} or not signs.likely):
        return None
    edge: dict[str, Any] = {"model": path, "task": "boxes", **given}
    notes, config = [], beside(path, "config.json")
    names = class_names(read_json(config).get("id2label"))
    if names and not given.keys() & {"labels", "labels_file"}:
        edge["labels"] = disambiguated(names)
        notes.append(f"The class names come from {config}.")
    processor = beside(path, "preprocessor_config.json")
    if keys := _image_keys(read_json(processor), signs.any_size):
        edge["image"] = keys
        notes.append(f"The preprocessing comes from {processor}.")
    model = load_checked(edge, ask)
    assert isinstance(model, OnnxDetector)
    edge["image"] = model.image.model_dump(mode="json", exclude_unset=True)
    edge["boxes"] = _first_question(model) | edge.pop("boxes", {})
    # The long list goes last, out of the way.
    edge["labels"] = edge.pop("labels", None)
    if all(isinstance(name, int) for name in model.labels or ()):
        notes.append("Its classes have no names, so boxes have ids; see edge.labels.")
    return DiscoveredModel(edge, model, [*notes, *_notes_on(model, edge["boxes"])])


def _image_keys(processor: Mapping[str, Any], free_size: bool) -> dict[str, Any]:
    """From a Hugging Face `preprocessor_config.json`."""
    keys: dict[str, Any] = {}
    size = processor.get("size")
    if isinstance(size, int):
        size = {"shortest_edge": size, "longest_edge": processor.get("max_size", 1333)}
    match size:
        case {"height": int(height), "width": int(width)} if free_size:
            keys["size"] = [height, width]
        case {"shortest_edge": int(shorter), "longest_edge": int(longer)} if free_size:
            keys |= {"resize": shorter, "longest": longer}
    return keys | pixel_keys(processor)


def _first_question(model: OnnxDetector) -> dict[str, Any]:
    """The keys of `edge.boxes` that the user is likeliest to change."""
    person = [name for name in model.labels or () if str(name).casefold() == "person"]
    min_score = _DETR_MIN_SCORE if model.layout.format.startswith("detr") else 0.25
    return {
        "question": "presence",
        **({"classes": person} if person else {}),
        "min_score": min_score,
    }


def _notes_on(model: OnnxDetector, boxes: Mapping[str, Any]) -> list[str]:
    asked = ", ".join(boxes.get("classes") or ["every class"])
    notes = [
        f"A detector, with {model.layout.format} output. It is judged on the "
        f"{boxes['question']} of {asked}; change that in edge.boxes before you score."
    ]
    if model.lowered_cutoff:
        notes.append(
            f"Its built-in suppression will run with a cut-off of {model.lowered_cutoff:g}, "
            "since the confidence needs weak boxes too."
        )
    return notes
