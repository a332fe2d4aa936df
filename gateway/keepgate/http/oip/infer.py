"""POST /v2/models/NAME/infer. Each row of the batch is one decision."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from keepgate.cascade.service import Service
from keepgate.cascade.setup import Setup
from keepgate.errors import BadItem, RequestError
from keepgate.http.calls import Answer, Call
from keepgate.http.oip import served
from keepgate.messages import PredictRequest, Reply, reply_to
from keepgate.oip.messages import JSON_LENGTH_HEADER, InferRequest, InferResponse, Tensor
from keepgate.oip.tensors import DTYPES, Array, read_tensors, split_body, write_tensor
from keepgate.parsing import Parser

_JSON_LENGTH = JSON_LENGTH_HEADER.encode()
_BINARY_TYPE = (b"content-type", b"application/octet-stream")
_REQUEST = Parser[InferRequest](
    InferRequest,
    '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [0.1, 0.9]}]}',
)
_OPTIONS = Parser[PredictRequest](
    PredictRequest, '"parameters": {"slice": "a", "local_only": true}'
)
_OPTION_NAMES = ("key", "slice", "local_only")


async def infer(service: Service, name: str, call: Call) -> Answer:
    setup = service.setup
    served.require_model(setup, name)
    request, arrays = _read(setup, call)
    own_names = [info.name for info in served.model_outputs(setup)]
    wanted = _wanted_outputs(request, own_names)
    rows = _rows(arrays, request.parameters, setup.config.server.max_batch)

    own_rows: list[Any] | None = [] if any(name in wanted for name in own_names) else None
    try:
        replies = [reply_to(row) for row in await service.decide(rows, call.via, own_rows)]
    except BadItem as error:
        raise RequestError(
            f"row {error.index} (a shape's first dimension counts the rows): {error.problem}"
        ) from None

    response = InferResponse([], name, request.id)
    binary: list[bytes] = []
    for output, as_binary in wanted.items():
        values: Array | list[str] | None
        if own_rows is not None and output in own_names:
            values = _stack(own_rows, replies, output)
        else:
            values = served.GATEWAY_OUTPUTS[output.removeprefix(served.PREFIX)][1](replies)
        if values is None:
            response.parameters = {"warning": f"the edge model gave no {output} for these rows"}
        else:
            response.outputs.append(write_tensor(output, values, binary if as_binary else None))
    head = msgspec.json.encode(response)
    if not binary:
        return Answer(200, head)
    return Answer(200, b"".join([head, *binary]), (_BINARY_TYPE, (_JSON_LENGTH, b"%d" % len(head))))


def _read(setup: Setup, call: Call) -> tuple[InferRequest, dict[str, Array]]:
    json_length = call.headers.get(_JSON_LENGTH)
    head, binary = split_body(call.body, json_length)
    if json_length is not None and not head:
        return InferRequest([], parameters={"binary_data_output": True}), _bare(setup, call.body)
    request = _REQUEST.from_json(head)
    arrays = read_tensors(request.inputs, binary)
    if not served.has_batch(setup):
        # Such a model's own clients send one example, without the dimension for rows.
        ranks = {tensor.name: len(tensor.shape) for tensor in served.describe_inputs(setup)}
        arrays = {n: a[None] if a.ndim < ranks.get(n, 0) else a for n, a in arrays.items()}
    return request, arrays


def _bare(setup: Setup, body: bytes) -> dict[str, Array]:
    """A body with no JSON at all is one row of the model's only input."""
    inputs = served.describe_inputs(setup)
    if len(inputs) != 1 or inputs[0].shape[1:].count(-1) > 1:
        raise RequestError(
            "a body without JSON needs a model with one input and at most one free dimension; "
            "send the JSON header"
        )
    name, datatype, row = inputs[0].name, inputs[0].datatype, inputs[0].shape[1:]
    if datatype == "BYTES":
        return {name: np.array([body], dtype=object)}
    free = len(body) // (abs(math.prod(row)) * DTYPES[datatype].itemsize)
    shape = [1, *(free if size == -1 else size for size in row)]
    tensor = Tensor(name, datatype, shape, {"binary_data_size": len(body)})
    return read_tensors([tensor], memoryview(body))


def _wanted_outputs(request: InferRequest, own_names: Sequence[str]) -> dict[str, bool]:
    """Each output to send, and whether in binary."""
    binary = (request.parameters or {}).get("binary_data_output") is True
    if not request.outputs:
        return dict.fromkeys([*own_names, *served.gateway_output_names(own_names)], binary)
    wanted = {}
    for output in request.outputs:
        name, parameters = output.name, output.parameters or {}
        if name not in own_names and name.removeprefix(served.PREFIX) not in served.GATEWAY_OUTPUTS:
            known = ", ".join([*own_names, *served.gateway_output_names(own_names)])
            raise RequestError(f"there is no output {reprlib.repr(name)}; use any of {known}")
        if parameters.get("classification") or "shared_memory_region" in parameters:
            raise RequestError(
                "the classification and shared memory extensions are not supported; "
                "ask for the output `prediction`, in the reply"
            )
        wanted[name] = parameters.get("binary_data", binary) is True
    return wanted


def _rows(
    arrays: dict[str, Array], parameters: Mapping[str, Any] | None, most: int
) -> list[PredictRequest]:
    counts = {len(array) if array.ndim else 0 for array in arrays.values()}
    count = counts.pop() if len(counts) == 1 else 0
    if not count:
        raise RequestError(
            "every input needs the same first dimension, the number of rows, of at least 1"
        )
    if count > most:
        raise RequestError(
            f"{count} rows are too many; send at most {most} at once (server.max_batch), "
            "with the number of rows as each shape's first dimension"
        )
    columns = [_plain(array) if array.dtype.kind == "O" else array for array in arrays.values()]
    examples: Any = columns[0]
    if len(columns) > 1:
        examples = [dict(zip(arrays, row, strict=True)) for row in zip(*columns, strict=True)]

    given = parameters and {name: parameters[name] for name in _OPTION_NAMES if name in parameters}
    if not given:
        # By index, because iterating over an array ends in an exception that costs more.
        return [PredictRequest(input=examples[index]) for index in range(count)]
    options = _OPTIONS.from_values(given)
    if options.key is not None and count > 1:
        raise RequestError("a key names one row; send one row, or use the output decision_id")
    return [msgspec.structs.replace(options, input=example) for example in examples]


def _text_or_file(element: str | bytes) -> str | bytes:
    try:
        return element.decode() if isinstance(element, bytes) else element
    except UnicodeError:
        return element


def _plain(array: Array) -> list[Any]:
    """BYTES rows as a caller of /v1/predict would send them, so the cloud sees no difference."""
    elements = np.array([_text_or_file(element) for element in array.flat], dtype=object)
    rows: list[Any] = elements.reshape(-1 if array.size == len(array) else array.shape).tolist()
    return rows


def _stack(rows: Sequence[Mapping[str, Any]], replies: Sequence[Reply], name: str) -> Array | None:
    """The model's own output. Rows that it failed on are NaN; None if that cannot be written."""
    try:
        stacked = np.array([row[name] for row in rows])
    except (KeyError, ValueError):
        return None
    # A failed row's filler, such as class 0, would read as the model's answer.
    if stacked.dtype.kind != "f" and any(reply.edge.prediction is None for reply in replies):
        return None
    return stacked
