"""Build the model that the config describes."""

import sys
from pathlib import Path

from keepgate_models.cutoff import with_cutoff
from keepgate_models.detection.model import OnnxDetector
from keepgate_models.embedder import Embedder
from keepgate_models.files import ModelFiles, read_labels
from keepgate_models.heads.file import HeadFile, parse_head
from keepgate_models.heads.model import INNER, HeadedModel
from keepgate_models.loaded_model import LoadedModel
from keepgate_models.onnx_model import OnnxModel
from keepgate_models.plugin_loader import factory_failed, load_factory
from keepgate_models.protocol import ModelError
from keepgate_models.settings import ModelSettings
from keepgate_models.toolcaller.model import load_tool_caller
from keepgate_models.user_models import MEMBERS, CheckedModel, ProbabilityModel


def load_model(settings: ModelSettings, inner: bool = False) -> LoadedModel:
    """Load and try out a model. Raises ModelError, with the remedy, if it cannot be served.

    With `inner`, a classifier that has no head also outputs its inner values.
    """
    if settings.head is None:
        return with_cutoff(load_base(settings, inner), settings)
    head = read_head(settings.head)
    model = HeadedModel(load_base(settings, inner=head.features == INNER), head)
    model.files = (*model.files, settings.head)
    return model


def read_head(path: Path) -> HeadFile:
    return parse_head(ModelFiles().read(path, "edge.head"), str(path))


def load_base(settings: ModelSettings, inner: bool = False) -> LoadedModel:
    """The model without its head. With `inner`, a classifier also outputs its inner values."""
    model = _build(settings, inner)
    model.loaded_with = settings
    return model


def _build(settings: ModelSettings, inner: bool) -> LoadedModel:
    if settings.plugin:
        return _load_plugin(settings.plugin, settings)
    if settings.model is None:
        raise ModelError("there is no model to load; set edge.model or edge.plugin")
    if settings.task_needs.model_type == "detector":
        return OnnxDetector(settings.model, settings)
    if settings.task_needs.model_type == "tool_caller":
        return load_tool_caller(settings.model, settings)
    if settings.embedding:
        return Embedder(settings.model, settings, settings.embedding)
    return OnnxModel(settings.model, settings, inner)


def _load_plugin(plugin: str, settings: ModelSettings) -> LoadedModel:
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
    multi_label = settings.task_needs.multi_label
    model = ProbabilityModel(built, fingerprint, labels, multi_label=multi_label)
    model.files = tuple(files.paths)
    return model
