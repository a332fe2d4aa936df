"""The gateway seen as one model: its name, its inputs and its outputs."""

import math
from collections.abc import Sequence
from typing import Any

from keepgate.app.service import Service
from keepgate.cascade.setup import Setup
from keepgate.core.messages import Reply
from keepgate.core.oip.messages import TensorMetadata
from keepgate.core.parsing import to_json
from keepgate.http.wire.calls import Refusal
from keepgate.kinds.compare import class_name

PREFIX = "keepgate_"
"""Names a gateway's output even where the model has one of the same name."""


def _text(prediction: Any) -> str:
    if prediction is None:
        return ""
    return to_json(prediction).decode() if isinstance(prediction, list) else class_name(prediction)


GATEWAY_OUTPUTS = {
    "prediction": "BYTES",
    "confidence": "FP64",
    "outcome": "BYTES",
    "reason": "BYTES",
    "decision_id": "BYTES",
    "review": "BOOL",
}


def gateway_values(reply: Reply) -> tuple[Any, ...]:
    """In the order of GATEWAY_OUTPUTS."""
    confidence = math.nan if reply.confidence is None else reply.confidence
    return _text(reply.prediction), confidence, reply.outcome, reply.reason, reply.id, reply.review


def find_model(service: Service, name: str) -> Setup:
    setup = service.setup
    if setup.edge.model is None:
        raise Refusal(404, "this gateway has no edge.model to serve; use /v1/predict")
    if name != setup.config.edge.name:
        raise Refusal(
            404,
            f"there is no model {name[:100]!r}; use {setup.config.edge.name!r}, or set edge.name",
        )
    return setup


def model_outputs(setup: Setup) -> Sequence[Any]:
    return getattr(setup.edge.model, "outputs", ())


def gateway_output_names(own_names: Sequence[str]) -> list[str]:
    return [PREFIX + name if name in own_names else name for name in GATEWAY_OUTPUTS]


def has_batch(setup: Setup) -> bool:
    return getattr(setup.edge.model, "batched", True)


def _batched(setup: Setup, info: Any) -> TensorMetadata:
    # The gateway takes any number of rows, even for a model whose batch is fixed or absent.
    row = info.shape[1:] if has_batch(setup) or info.shape[:1] == (1,) else info.shape
    return TensorMetadata(info.name, info.datatype, [-1, *row])


def describe_inputs(setup: Setup) -> list[TensorMetadata]:
    """Empty for a plugin that declares none."""
    edge = setup.config.edge
    if edge.image or edge.text or edge.task == "tools":
        return [TensorMetadata("input", "BYTES", [-1, 1])]
    return [_batched(setup, info) for info in getattr(setup.edge.model, "inputs", ())]


def describe_outputs(setup: Setup) -> list[TensorMetadata]:
    own = [_batched(setup, info) for info in model_outputs(setup)]
    names = gateway_output_names([tensor.name for tensor in own])
    return own + [
        TensorMetadata(name, datatype, [-1])
        for name, datatype in zip(names, GATEWAY_OUTPUTS.values(), strict=True)
    ]
