"""Work out a model's `edge` keys from the model and the files that its exporter left beside it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from keepgate.core.errors import ConfigError
from keepgate_models import Model, ModelError, ModelSettings, load_model
from keepgate_models.class_names import NAME_KEYS, class_names
from keepgate_models.detection.outputs import UnknownFormat
from keepgate_models.inspection import UnknownOutput, UnknownScores
from keepgate_models.onnx_model import OnnxModel, ToolCallerModel
from keepgate_models.text import decode_text

Ask = Callable[[str, str, Sequence[str]], str]
"""Given a key, a question and the choices, returns the user's choice."""

_WIDE = 128


@dataclass(slots=True)
class Discovery:
    edge: dict[str, Any]
    """The keys to write, with paths as the user gave them."""
    model: Model
    notes: list[str] = field(default_factory=list)


def discover(path: Path, given: dict[str, Any], ask: Ask) -> Discovery:
    """`given` holds the keys that the user has already set."""
    edge = {"model": path, **given}
    found = Discovery(edge, load_checked(edge, ask))
    if not isinstance(model := found.model, OnnxModel):
        return found
    edge["scores"] = model.head.kind
    if sum(output.dtype.kind == "f" for output in model.outputs) > 1:
        edge["output"] = model.head.output
    if "text" not in edge and any(tensor.name == "input_ids" for tensor in model.inputs):
        _add_tokenizer(found, path)
    if not given.keys() & {"labels", "labels_file"}:
        _add_labels(found, model, path)
    # What is written must be known to load.
    found.model = load_checked(edge, ask)
    return found


def load_checked(edge: dict[str, Any], ask: Ask) -> Model:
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


def beside(model: Path, name: str) -> Path | None:
    """Hugging Face repositories keep the model in onnx/, one level under its other files."""
    folders = [model.parent, *([model.parent.parent] if model.parent.name == "onnx" else [])]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def read_json(path: Path | None) -> dict[str, Any]:
    try:
        values = json.loads(decode_text(path.read_bytes())) if path else None
    except (OSError, ValueError):
        return {}
    return values if isinstance(values, dict) else {}


def _add_tokenizer(found: Discovery, model: Path) -> None:
    if (tokenizer := beside(model, "tokenizer.json")) is None:
        found.notes.append("No tokenizer.json lies beside it; set edge.text to send text.")
        return
    found.edge["text"] = {"tokenizer": tokenizer}
    limit = read_json(beside(model, "tokenizer_config.json")).get("model_max_length")
    free_length = isinstance(found.model, OnnxModel) and found.model.inputs[0].shape[-1] < 0
    # Transformers writes 10³⁰ for "no limit".
    if free_length and isinstance(limit, int) and 0 < limit < 10**6:
        found.edge["text"]["max_length"] = limit


def _add_labels(found: Discovery, model: OnnxModel, path: Path) -> None:
    own = list(model.labels or ())
    if own != list(range(len(own))):
        return
    config = beside(path, "config.json")
    sources = [("its metadata", model.metadata), (str(config), read_json(config))]
    for source, values in sources:
        for key in NAME_KEYS:
            names = class_names(values.get(key))
            if names and len(names) == len(own) == len(set(map(str, names))):
                found.edge["labels"] = names
                found.notes.append(f"The class names come from {source}.")
                return
            if names:
                found.notes.append(
                    f"{key!r} in {source} does not name {len(own)} different classes; left out."
                )
    found.notes.append("Its classes have no names, so answers are ids; see edge.labels.")
    if len(own) >= _WIDE:
        found.notes.append(f"If these are {len(own)} features, run this again with --embedding.")
