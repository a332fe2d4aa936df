"""Build the model that the config describes."""

from keepgate_models.loaded_model import LoadedModel
from keepgate_models.onnx_model import OnnxModel
from keepgate_models.plugins import load_plugin
from keepgate_models.protocol import ModelError
from keepgate_models.settings import ModelSettings


def load_model(settings: ModelSettings) -> LoadedModel:
    """Load and try out a model. Raises ModelError, with the remedy, if it cannot be served."""
    model = _build(settings)
    model.loaded_with = settings
    return model


def _build(settings: ModelSettings) -> LoadedModel:
    if settings.plugin:
        return load_plugin(settings.plugin, settings)
    if settings.model is None:
        raise ModelError("there is no model to load; set edge.model or edge.plugin")
    if settings.task == "tools":
        from keepgate_models import toolcaller

        return toolcaller.load(settings)
    return OnnxModel(settings.model, settings)
