"""Adds request examples to the OpenAPI document, each of which works on this gateway."""

import contextlib
import math
from collections.abc import Callable
from copy import deepcopy

import numpy as np

from keepgate.api.oip_metadata import describe_inputs
from keepgate.cascade.edge import Edge
from keepgate.dialects.base import Json
from keepgate.service import Service
from keepgate_calibrators import CalibrationError, Scores
from keepgate_models.loaded_model import LoadedModel

_KEY = "ticket-4711"
_MAX_LOGITS = 1000
_INFER = "/v2/models/{name}/infer"


def with_examples(document: Json, service: Service) -> Json:
    """A copy, since the cascades change with each reload."""
    document = deepcopy(document)
    paths = document["paths"]
    for path, make in (
        ("/v1/predict", _requests),
        ("/v1/predict/batch", _batches),
        ("/v1/feedback", _labels),
        ("/v1/chat/completions", _conversations),
    ):
        _set_examples(paths[path]["post"], _examples(service, make))
    # One path for each model, so that its example can be sent as it stands.
    infer = paths.pop(_INFER)["post"]
    for cascade in service.running:
        if (model := cascade.setup.edge.model) is not None:
            operation = deepcopy(infer) | {"operationId": f"infer_{cascade.name}", "parameters": []}
            _set_examples(operation, {"one row": row} if (row := _tensors(model)) else {})
            paths[_INFER.format(name=cascade.name)] = {"post": operation}
    return document


def _set_examples(operation: Json, examples: Json) -> None:
    if examples:
        named = {name: {"value": value} for name, value in examples.items()}
        operation["requestBody"]["content"]["application/json"]["examples"] = named


def _examples(service: Service, make: Callable[[Edge, Json], Json]) -> Json:
    """`make`'s examples for each cascade. It is given the field that chooses the cascade."""
    examples: Json = {}
    for cascade in service.running:
        chosen, prefix = (
            ({"model": cascade.name}, f"{cascade.name}: ") if service.named else ({}, "")
        )
        examples |= {prefix + name: each for name, each in make(cascade.setup.edge, chosen).items()}
    return examples


def _requests(edge: Edge, chosen: Json) -> Json:
    tags = {"key": _KEY, "slice": "camera-3"}
    if edge.server is not None:
        return {"for the edge's server": {**chosen, "input": "some text", **tags}}
    if edge.model is None:
        own = {"prediction": edge.kind.example, "confidence": 0.93, **_logits(edge)}
        return {"with your own engine": {**chosen, "input": "an input", "edge": own, **tags}}
    example = edge.model.example() or ("some text" if edge.model.takes_text else [0.1, 0.9])
    return {"for the edge model": {**chosen, "input": example, **tags}}


def _logits(edge: Edge) -> Json:
    """Logits, if the calibrator needs them. Its number of classes is found by trial."""
    for count in (0, len(edge.labels or ()), *range(2, _MAX_LOGITS + 1)):
        logits = 4.0 * np.eye(1, count) if count else None
        with contextlib.suppress(CalibrationError):
            edge.evidence(Scores(np.array([0.93]), logits, [edge.kind.example], [None]))
            return {} if logits is None else {"logits": logits[0].tolist()}
    return {}


def _tensors(model: LoadedModel) -> Json | None:
    """One row for a model that declares its inputs."""
    example = model.example() or "some text"
    tensors = []
    for tensor in describe_inputs(model):
        shape = [1 if size < 0 else size for size in tensor.shape]
        blank = {"BYTES": example if isinstance(example, str) else "a", "BOOL": False}
        data = [blank.get(tensor.datatype, 0)] * math.prod(shape)
        tensors.append(
            {"name": tensor.name, "datatype": tensor.datatype, "shape": shape, "data": data}
        )
    return {"inputs": tensors} if tensors else None


def _batches(edge: Edge, chosen: Json) -> Json:
    return {"one item": {**chosen, "items": list(_requests(edge, {}).values())}}


def _labels(edge: Edge, chosen: Json) -> Json:
    without_label = {"right or wrong": {**chosen, "key": _KEY, "correct": False}}
    if (label := edge.kind.example) is None:
        return without_label
    by_key = {**chosen, "key": _KEY, "label": label}
    return {"by key": by_key, "a list": [by_key], **without_label}


def _conversations(edge: Edge, chosen: Json) -> Json:
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    return {"a question": {**chosen, "messages": messages}} if edge.chats else {}
