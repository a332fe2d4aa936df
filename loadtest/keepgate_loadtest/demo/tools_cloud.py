"""The tools demo's cloud model, loaded by `edge.plugin`: a bundled head on a downloaded encoder."""

from keepgate_models import ModelSettings
from keepgate_models.bundled import model_path
from keepgate_models.toolcaller import ToolCaller
from keepgate_models.toolcaller.encoder import Encoder


def cloud_model(settings: ModelSettings | None = None) -> ToolCaller:
    return ToolCaller(model_path("home-tools-cloud-head"), settings, Encoder().word_vectors)
