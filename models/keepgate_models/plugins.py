"""Load the user's own model from `edge.plugin`."""

import sys
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from keepgate_models.checked_model import MEMBERS, CheckedModel
from keepgate_models.files import ModelFiles, read_labels
from keepgate_models.probability_model import ProbabilityModel
from keepgate_models.protocol import Model, ModelError
from keepgate_models.settings import ModelSettings


def load_plugin(plugin: str, settings: ModelSettings) -> Model:
    """Call the factory with the settings. It returns a Model, or anything with `predict_proba`."""
    source, _, factory = plugin.rpartition(":")
    files = ModelFiles()
    if settings.model:
        files.read(settings.model, "edge.model")
    labels = read_labels(settings, files)
    try:
        module = _run_file(Path(source), files) if source.endswith(".py") else import_module(source)
        build: Any = reduce(getattr, factory.split("."), module)
        built = build(settings)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(
            f"edge.plugin {plugin} failed: {type(error).__name__}: {error}; it must name an "
            "installed module or a .py file, and in it a function that takes the settings"
        ) from error
    missing = [name for name in MEMBERS if not hasattr(built, name)]
    if not missing:
        return CheckedModel(built, files.paths)
    if not hasattr(built, "predict_proba"):
        raise ModelError(
            f"edge.plugin {plugin} returned a {type(built).__name__}, which lacks "
            f"{', '.join(missing)}; return a Model, or an object with predict_proba"
        )
    if not source.endswith(".py") and (file := getattr(module, "__file__", None)):
        files.read(Path(file), "edge.plugin")
    model = ProbabilityModel(built, files.fingerprint({"factory": factory}), labels)
    model.files = tuple(files.paths)
    return model


def _run_file(path: Path, files: ModelFiles) -> ModuleType:
    """Runs the bytes that were hashed; an import could take stale ones from a cache."""
    module = ModuleType(f"keepgate_plugin_{path.stem}")
    module.__file__ = str(path)
    # Dataclasses and pickle look a class's module up by name.
    sys.modules[module.__name__] = module
    exec(compile(files.read(path, "edge.plugin"), path, "exec"), module.__dict__)
    return module
