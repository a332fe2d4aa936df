"""The JSON part of an inference request and of its response."""

from typing import Annotated, Any

from msgspec import Meta, Raw, Struct

MAX_RANK = 16
JSON_LENGTH_HEADER = "inference-header-content-length"

Shape = Annotated[list[Annotated[int, Meta(ge=0, lt=2**63 - 1)]], Meta(max_length=MAX_RANK)]


class Tensor(Struct, omit_defaults=True, gc=False):
    name: str
    datatype: str
    shape: Shape
    parameters: dict[str, Any] | None = None
    data: Raw = Raw()
    """JSON text, parsed only once its datatype is known. Empty for a binary tensor."""


class RequestedOutput(Struct, omit_defaults=True, gc=False):
    name: str
    parameters: dict[str, Any] | None = None


class InferRequest(Struct, omit_defaults=True, gc=False):
    inputs: list[Tensor]
    id: str | None = None
    parameters: dict[str, Any] | None = None
    outputs: list[RequestedOutput] | None = None


class InferResponse(Struct, omit_defaults=True, gc=False):
    outputs: list[Tensor]
    model_name: str | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


class TensorMetadata(Struct):
    name: str
    datatype: str
    shape: list[int]
    """With the batch; -1 where a size is free."""
