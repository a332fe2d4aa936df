"""The caller's original input, as the tensors that the cloud's model takes."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from keepgate.cloud.oip_settings import OipInput, OipSettings
from keepgate.core.oip.tensors import DTYPES, Array
from keepgate_models import InputError, ModelError, ModelSettings
from keepgate_models.files import ModelFiles
from keepgate_models.inputs.choose import choose_input
from keepgate_models.inputs.framing import Placement
from keepgate_models.tensors import FREE, TensorReader


def in_cloud_terms(error: Exception) -> str:
    """The edge model's readers are used here too, and their messages name its keys."""
    return str(error).replace("edge.", "cloud.oip.")


class InputConverter:
    """Raises ModelError when built, and InputError for an input that does not fit."""

    def __init__(self, inputs: Sequence[OipInput], settings: OipSettings) -> None:
        self.inputs = inputs
        self._send_file = settings.send_file
        self._reader = None
        self._unbatched = {tensor.name for tensor in inputs if tensor.shape[0] not in (FREE, 1)}
        if not inputs and (settings.image or settings.text or settings.features):
            raise ModelError("the server does not describe its inputs; list them in edge.inputs")
        if inputs and not settings.send_file:
            readers = {
                tensor.name: TensorReader(
                    f"the cloud's input {tensor.name!r}",
                    DTYPES[tensor.datatype],
                    tuple(tensor.shape[tensor.name not in self._unbatched :]),
                )
                for tensor in inputs
            }
            steps = ModelSettings.model_construct(
                features=settings.features, image=settings.image, text=settings.text
            )
            self._reader = choose_input(readers, steps, ModelFiles())

    def tensors(self, example: Any) -> tuple[dict[str, Array], Placement | None]:
        """Also where the picture lies in them, if one was framed here."""
        if self._send_file:
            return self._file(example), None
        if self._reader is None:
            named = example if isinstance(example, dict) else {"input": example}
            return {name: _in_its_own_shape(name, value) for name, value in named.items()}, None
        feed, placement = self._reader.read_placed(example)
        return {n: rows[0] if n in self._unbatched else rows for n, rows in feed.items()}, placement

    def _file(self, example: Any) -> dict[str, Array]:
        try:
            file = base64.b64decode(example.rpartition(",")[2])
        except (AttributeError, ValueError):
            raise InputError("edge.send_file needs an input that is base64 text") from None
        first = (
            self.inputs[0] if self.inputs else OipInput(name="input", datatype="BYTES", shape=[1])
        )
        ones = [1] * len(first.shape)
        if first.datatype == "UINT8":
            return {first.name: np.frombuffer(file, np.uint8).reshape(*ones[1:], -1)}
        return {first.name: np.array([file], dtype=object).reshape(ones)}


def _in_its_own_shape(name: str, value: Any) -> Array:
    """For a server that does not describe its inputs: text is BYTES, and numbers are FP32."""
    shape, first = [], value
    while isinstance(first, list) and first:
        shape.append(len(first))
        first = first[0]
    dtype = DTYPES["BYTES" if isinstance(first, str) else "FP32"]
    return TensorReader(name, dtype, tuple(shape)).read(value)
