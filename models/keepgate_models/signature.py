"""The inputs and outputs that an ONNX model declares."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keepgate_models.graph import Graph
from keepgate_models.protocol import ModelError
from keepgate_models.tensors import FREE

_DTYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(float16)": "float16",
    "tensor(bool)": "bool",
    "tensor(string)": "object",
    **{f"tensor({u}int{bits})": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_SEQUENCE = "seq(tensor(float))"
_ZIPMAPS = ("seq(map(int64,tensor(float)))", "seq(map(string,tensor(float)))")


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """As declared, with the batch dimension; -1 where a size is free."""
    keys: tuple[Any, ...] = ()
    """The classes of a ZipMap output, which is served as a matrix with these columns."""
    in_pairs: bool = False
    """The model gives a pair of probabilities for each label; the second of each is served."""

    @property
    def datatype(self) -> str:
        """The element type, as the Open Inference Protocol names it."""
        name = self.dtype.name.upper()
        return "BYTES" if name == "OBJECT" else name.replace("FLOAT", "FP")


def read_inputs(session: Any, graph: Graph) -> list[TensorInfo]:
    for node in session.get_inputs():
        if node.type not in _DTYPES:
            raise ModelError(
                f"input {node.name!r} has the type {node.type}, which cannot be sent; "
                "export the model with tensors of float32, float16, integers or strings"
            )
        if node.name in graph.shapeless_inputs:
            raise ModelError(
                f"input {node.name!r} declares no shape, so no example can be checked; "
                "export the model with one, in which any size may be free"
            )
    if not session.get_inputs():
        raise ModelError("it has no inputs; export it with an example input")
    return [_tensor(node) for node in session.get_inputs()]


def read_outputs(session: Any, graph: Graph) -> list[TensorInfo]:
    """Those that are tensors or ZipMaps; the others are never computed."""
    outputs, labels = [], _count_marks(session)
    for node in session.get_outputs():
        stacked = node.type == "tensor(float)" and node.shape[::2] == [labels, 2]
        if labels and node.name == "probabilities" and (stacked or node.type == _SEQUENCE):
            outputs.append(TensorInfo(node.name, np.dtype("float32"), (FREE, labels), (), True))
        elif node.type in _DTYPES:
            outputs.append(_tensor(node))
        elif node.type in _ZIPMAPS and (keys := graph.classes(node.name)):
            outputs.append(TensorInfo(node.name, np.dtype("float32"), (FREE, len(keys)), (*keys,)))
    if not outputs:
        raise ModelError("no output is a tensor of a known type; export its scores as float32")
    return outputs


def _count_marks(session: Any) -> int | None:
    """A scikit-learn model of several labels states a 0 or a 1 for each."""
    shapes = (node.shape for node in session.get_outputs() if node.name == "label")
    return next((shape[1] for shape in shapes if len(shape) == 2), None)


def _tensor(node: Any) -> TensorInfo:
    shape = tuple(size if isinstance(size, int) and size > 0 else FREE for size in node.shape)
    return TensorInfo(node.name, np.dtype(_DTYPES[node.type]), shape)
