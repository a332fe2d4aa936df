"""Load the user's own model from `edge.plugin`."""

import sys
from pathlib import Path

from keepgate_models.checked_model import MEMBERS, CheckedModel
from keepgate_models.files import ModelFiles, read_labels
from keepgate_models.loaded_model import LoadedModel
from keepgate_models.loader import factory_failed, load_factory
from keepgate_models.probability_model import ProbabilityModel
from keepgate_models.protocol import ModelError
from keepgate_models.settings import ModelSettings


def load_plugin(plugin: str, settings: ModelSettings) -> LoadedModel:
    """Call the factory with the settings. It returns a Model, or anything with `predict_proba`."""
    source, _, factory = plugin.rpartition(":")
    files = ModelFiles()
    if settings.model:
        files.read(settings.model, "edge.model")
    labels = read_labels(settings, files)
    build = load_factory(plugin, "edge.plugin", files)
    try:
        built = build(settings)
    except ModelError:
        raise
    except Exception as error:
        raise factory_failed(plugin, "edge.plugin", error) from error
    missing = [name for name in MEMBERS if not hasattr(built, name)]
    if not missing:
        return CheckedModel(built, files.paths)
    if not hasattr(built, "predict_proba"):
        raise ModelError(
            f"edge.plugin {plugin} returned a {type(built).__name__}, which lacks "
            f"{', '.join(missing)}; return a Model, or an object with predict_proba"
        )
    if not source.endswith(".py") and (file := getattr(sys.modules[source], "__file__", None)):
        files.read(Path(file), "edge.plugin")
    fingerprint = files.fingerprint({"factory": factory})
    model = ProbabilityModel(built, fingerprint, labels, multi_label=settings.task == "labels")
    model.files = tuple(files.paths)
    return model
