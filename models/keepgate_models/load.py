"""Build the model that the config describes."""

from keepgate_models.onnx_model import OnnxModel
from keepgate_models.plugins import load_plugin
from keepgate_models.protocol import Model, ModelError
from keepgate_models.settings import ModelSettings


def load_model(settings: ModelSettings) -> Model:
    """Load and try out a model. Raises ModelError, with the remedy, if it cannot be served."""
    if settings.plugin:
        return load_plugin(settings.plugin, settings)
    if settings.model is None:
        raise ModelError("there is no model to load; set edge.model or edge.plugin")
    if settings.task == "tools":
        from keepgate_models import toolcaller

        return toolcaller.load(settings)
    return OnnxModel(settings.model, settings)
