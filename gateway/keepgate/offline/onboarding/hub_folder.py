"""The files that Hugging Face keeps beside a model."""

import json
from pathlib import Path
from typing import Any

from keepgate.core.errors import ConfigError
from keepgate_models.text import decode_text

_USUAL_FILES = ("model.onnx", "onnx/model.onnx")


def model_in(path: Path) -> Path:
    """The ONNX file of a folder. A file is itself."""
    if not path.is_dir():
        return path
    found = sorted([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")])
    usual = [path / name for name in _USUAL_FILES if path / name in found]
    if usual or len(found) == 1:
        return (usual or found)[0]
    if found:
        raise ConfigError(
            f"{path} has several models; name one, as in `keepgate init {found[0]}`. The others "
            f"are {', '.join(each.name for each in found[1:]):.300}"
        )
    raise ConfigError(
        f"{path} has no .onnx file; export the model into that folder first, with "
        "torch.onnx.export or `optimum-cli export onnx`"
    )


def beside(model: Path, name: str) -> Path | None:
    """A repository may keep the model in onnx/, one level under its other files."""
    above = [model.parent.parent] if model.parent.name == "onnx" else []
    if not model.parent.name and Path.cwd().name == "onnx":
        above = [Path("..")]
    return next((each / name for each in (model.parent, *above) if (each / name).is_file()), None)


def read_json(path: Path | None) -> dict[str, Any]:
    try:
        values = json.loads(decode_text(path.read_bytes())) if path else None
    except (OSError, ValueError):
        return {}
    return values if isinstance(values, dict) else {}


def declares_several_labels(model: Path) -> bool:
    config = read_json(beside(model, "config.json"))
    return config.get("problem_type") == "multi_label_classification"
