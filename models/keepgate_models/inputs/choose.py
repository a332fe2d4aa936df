"""Build the input reader that the config asks for."""

from collections.abc import Mapping

from keepgate_models.files import ModelFiles
from keepgate_models.inputs.numeric import NumericInput
from keepgate_models.protocol import ModelError
from keepgate_models.settings import ModelSettings
from keepgate_models.tensors import TensorReader


def choose_input(
    tensors: Mapping[str, TensorReader], settings: ModelSettings, files: ModelFiles
) -> NumericInput:
    try:
        if settings.image:
            from keepgate_models.inputs.image import ImageInput

            return ImageInput(tensors, settings.image)
        if settings.text:
            from keepgate_models.inputs.text import TextInput

            tokenizer = files.read(settings.text.tokenizer, "edge.text.tokenizer")
            return TextInput(tensors, settings.text, tokenizer)
    except ImportError as error:
        extra = "image" if settings.image else "text"
        raise ModelError(
            f"edge.{extra} needs {error.name}, which is not installed; "
            f'run `pip install ".[{extra}]"` in the keepgate folder'
        ) from error
    return NumericInput(tensors, settings.features, settings.allow_missing)
