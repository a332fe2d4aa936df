"""Whether an ONNX file is a detector, from what it declares."""

from pathlib import Path
from typing import NamedTuple

from keepgate_models.files import ModelFiles, open_onnx
from keepgate_models.protocol import ModelError
from keepgate_models.settings import ModelSettings
from keepgate_models.signature import read_inputs, read_outputs
from keepgate_models.tensors import FREE


class Signs(NamedTuple):
    likely: bool = False
    any_size: bool = False
    """It takes pictures of any height and width."""


def detector_signs(path: Path) -> Signs:
    """A file that does not open shows none; loading it says why."""
    try:
        session, graph = open_onnx(path, ModelSettings(), ModelFiles())
        picture, outputs = read_inputs(session, graph)[0].shape, read_outputs(session, graph)
    except ModelError:
        return Signs()
    if len(picture) not in (3, 4) or 3 not in picture:
        return Signs()
    names, first = [output.name for output in outputs], outputs[0].shape
    table = len(first) == 3 and 1 not in first[1:] and "hidden" not in names[0]
    rows_of_yolov7 = first == (FREE, 7) and picture[0] == 1
    likely = any("boxes" in name for name in names) or (
        len(picture) == 4 and (table or rows_of_yolov7)
    )
    return Signs(likely, picture[-3:].count(FREE) >= 2)
