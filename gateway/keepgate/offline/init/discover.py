"""Working out a model's `edge` keys, from the model and the files beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from keepgate.core.errors import ConfigError
from keepgate.offline.init.huggingface import (
    beside,
    declares_several_labels,
    read_json,
    saved_preprocessing,
    text_keys,
)
from keepgate_models import Model, ModelError, ModelSettings, load_model
from keepgate_models.class_names import NAME_KEYS, class_names, disambiguated
from keepgate_models.detection.outputs import UnknownFormat
from keepgate_models.inspection import UnknownOutput, UnknownScores
from keepgate_models.onnx_model import OnnxModel, ToolCallerModel

Ask = Callable[[str, str, Sequence[str]], str]
"""Given a key, a question and the choices, returns the user's choice."""

_MIN_EMBEDDING_WIDTH = 128


@dataclass(slots=True)
class DiscoveredModel:
    edge: dict[str, Any]
    """The keys to write, with paths as the user gave them."""
    model: Model
    notes: list[str] = field(default_factory=list)


def discover(path: Path, given: dict[str, Any], ask: Ask) -> DiscoveredModel:
    """`given` holds the keys that the user has already set."""
    edge = {"model": path, **given}
    notes: list[str] = []
    found = DiscoveredModel(edge, load_with_preprocessing(edge, ask, notes), notes)
    if not isinstance(model := found.model, OnnxModel):
        return found
    if "task" not in given:
        _notice_several_labels(found, path)
    edge["scores"] = model.score_kind
    if edge.get("task") == "labels":
        edge["cutoff"] = 0.5
    if sum(output.dtype.kind == "f" for output in model.outputs) > 1:
        edge["output"] = model.scores_output
    if "text" not in edge and any(tensor.name == "input_ids" for tensor in model.inputs):
        _add_tokenizer(found, path)
    if not given.keys() & {"labels", "labels_file"}:
        _add_labels(found, model, path)
    # Check that the keys to be written really load.
    found.model = load_checked(edge, ask)
    return found


def load_checked(edge: dict[str, Any], ask: Ask) -> Model:
    """Load the model, asking the user for any key that it needs and adding that to `edge`."""
    while True:
        try:
            return load_model(ModelSettings.model_validate(edge))
        except ToolCallerModel:
            edge["task"] = "tools"
        except UnknownOutput as error:
            edge["output"] = ask("output", "Which output holds the class scores?", error.choices)
        except UnknownFormat as error:
            question = "The detector does not show the layout of its output."
            edge["boxes"] = {"format": ask("format", question, error.choices)}
        except UnknownScores:
            question = "The model does not show whether it gives logits or probabilities."
            edge["scores"] = ask("scores", question, ["logits", "probabilities"])
        except ModelError as error:
            raise ConfigError(str(error)) from error
        except ValidationError as error:
            problem = error.errors()[0]
            where = "".join(f"{part}: " for part in problem["loc"][:1])
            raise ConfigError(where + problem["msg"].removeprefix("Value error, ")) from error


def load_with_preprocessing(edge: dict[str, Any], ask: Ask, notes: list[str]) -> Model:
    """Load the model with the `image` keys saved beside it, or without them if they fail."""
    try:
        if saved := saved_preprocessing(edge["model"]):
            edge["image"] = saved[0] | {"reduced_decode": True}
            model = load_checked(edge, ask)
            notes.append(f"The preprocessing comes from {saved[1]}.")
            return model
    except (ValueError, ConfigError) as error:
        edge.pop("image", None)
        notes.append(f"The saved preprocessing is left out: {error}.")
    return load_checked(edge, ask)


def _notice_several_labels(found: DiscoveredModel, path: Path) -> None:
    assert isinstance(found.model, OnnxModel)
    sign = found.model.multi_label_hint
    if declares_several_labels(path):
        sign = "its config.json says so"
    if sign:
        found.edge["task"] = "labels"
        found.notes.append(
            f"Several labels can apply at once: {sign}. If only one can, run this again with "
            "--task classification."
        )


def _add_tokenizer(found: DiscoveredModel, model: Path) -> None:
    if (tokenizer := beside(model, "tokenizer.json")) is None:
        found.notes.append("No tokenizer.json lies beside it; set edge.text to send text.")
        return
    limit = read_json(beside(model, "tokenizer_config.json")).get("model_max_length")
    free_length = isinstance(found.model, OnnxModel) and found.model.inputs[0].shape[-1] < 0
    found.edge["text"] = text_keys(tokenizer, limit, free_length)


def _add_labels(found: DiscoveredModel, model: OnnxModel, path: Path) -> None:
    own = list(model.labels or ())
    if own != list(range(len(own))):
        return
    config = beside(path, "config.json")
    sources = [("its metadata", model.metadata), (str(config), read_json(config))]
    for source, values in sources:
        for key in NAME_KEYS:
            names = class_names(values.get(key))
            if names and len(names) == len(own):
                found.edge["labels"] = unique = disambiguated(names)
                found.notes.append(f"The class names come from {source}.")
                if renamed := [new for new, old in zip(unique, names, strict=True) if new != old]:
                    shown = ", ".join(renamed)
                    found.notes.append(f"A name that comes again has its position: {shown:.200}.")
                return
            if names:
                found.notes.append(
                    f"{key!r} in {source} does not name {len(own)} classes; left out."
                )
    found.notes.append("Its classes have no names, so answers are ids; see edge.labels.")
    if len(own) >= _MIN_EMBEDDING_WIDTH:
        found.notes.append(f"If these are {len(own)} features, run this again with --embedding.")
