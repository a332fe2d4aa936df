"""A cascade seen as a model: its name, its inputs and its outputs."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from keepgate.app.service import Service
from keepgate.cascade.setup import Setup
from keepgate.core.messages import Reply
from keepgate.core.names import class_name
from keepgate.core.oip.messages import TensorMetadata
from keepgate.http.wire.calls import Refusal
from keepgate_models.loaded_model import LoadedModel
from keepgate_models.signature import TensorInfo

PREFIX = "keepgate_"
"""Names a gateway's output even where the model has one of the same name."""


class GatewayOutput(NamedTuple):
    datatype: str
    value_of: Callable[[Reply], Any]


def _prediction(reply: Reply) -> str:
    return "" if reply.prediction is None else class_name(reply.prediction)


def _confidence(reply: Reply) -> float:
    return math.nan if reply.confidence is None else reply.confidence


GATEWAY_OUTPUTS = {
    "prediction": GatewayOutput("BYTES", _prediction),
    "confidence": GatewayOutput("FP64", _confidence),
    "outcome": GatewayOutput("BYTES", attrgetter("outcome")),
    "reason": GatewayOutput("BYTES", attrgetter("reason")),
    "decision_id": GatewayOutput("BYTES", attrgetter("id")),
    "review": GatewayOutput("BOOL", attrgetter("review")),
}


def find_model(service: Service, name: str) -> tuple[Setup, LoadedModel]:
    setup = service.cascade(name).setup
    if setup.edge.model is None:
        raise Refusal(404, f"{name!r} has no edge.model to serve; use /v1/predict")
    return setup, setup.edge.model


def gateway_output_names(own_names: Sequence[str]) -> list[str]:
    return [PREFIX + name if name in own_names else name for name in GATEWAY_OUTPUTS]


def _batched(model: LoadedModel, info: TensorInfo) -> TensorMetadata:
    # The gateway takes any number of rows, even for a model whose batch is fixed or absent.
    row = info.shape[1:] if model.batched or info.shape[:1] == (1,) else info.shape
    return TensorMetadata(info.name, info.datatype, [-1, *row])


def describe_inputs(model: LoadedModel) -> list[TensorMetadata]:
    """Empty for a plugin that declares none."""
    declared = [_batched(model, info) for info in model.inputs]
    encodes_text = model.takes_text and [each.datatype for each in declared] != ["BYTES"]
    if encodes_text or model.loaded_with.image:
        return [TensorMetadata("input", "BYTES", [-1, 1])]
    return declared


def describe_outputs(model: LoadedModel) -> list[TensorMetadata]:
    own = [_batched(model, info) for info in model.outputs]
    names = gateway_output_names([tensor.name for tensor in own])
    return own + [
        TensorMetadata(name, output.datatype, [-1])
        for name, output in zip(names, GATEWAY_OUTPUTS.values(), strict=True)
    ]
