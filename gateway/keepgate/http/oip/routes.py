"""The routes of the Open Inference Protocol that only read, and the description of infer."""

from importlib import metadata
from typing import Any

import msgspec
from fastapi import APIRouter

from keepgate.app.service import Service
from keepgate.core.oip.messages import MAX_RANK, TensorMetadata
from keepgate.core.oip.tensors import DTYPES
from keepgate.http.oip import served

_NO_MODEL: dict[int | str, Any] = {404: {"description": "The name is not `edge.name`."}}


def oip_router(service: Service) -> APIRouter:
    router = APIRouter(tags=["Open Inference Protocol"])

    @router.get("/v2")
    @router.get("/v2/", include_in_schema=False)
    async def describe_server() -> dict[str, Any]:
        extensions = ["binary_tensor_data", "model_configuration"]
        version = metadata.version("keepgate")
        return {"name": "keepgate", "version": version, "extensions": extensions}

    @router.get("/v2/health/live")
    async def check_live() -> dict[str, bool]:
        return {"live": True}

    @router.get("/v2/health/ready")
    async def check_ready() -> dict[str, bool]:
        return {"ready": True, "live": True}

    # There is one model, so a client that names any version of it gets that one.
    @router.get("/v2/models/{name}", responses=_NO_MODEL)
    @router.get("/v2/models/{name}/versions/{version}", include_in_schema=False)
    async def describe_model(name: str) -> dict[str, Any]:
        served.require_model(setup := service.setup, name)
        return {
            "name": name,
            "platform": "keepgate" if setup.config.edge.plugin else "onnx_onnxv1",
            "inputs": msgspec.to_builtins(served.describe_inputs(setup)),
            "outputs": msgspec.to_builtins(served.describe_outputs(setup)),
        }

    @router.get("/v2/models/{name}/ready", responses=_NO_MODEL)
    @router.get("/v2/models/{name}/versions/{version}/ready", include_in_schema=False)
    async def check_model(name: str) -> dict[str, Any]:
        served.require_model(service.setup, name)
        return {"name": name, "ready": True}

    @router.get("/v2/models/{name}/config", responses=_NO_MODEL)
    @router.get("/v2/models/{name}/versions/{version}/config", include_in_schema=False)
    async def show_model_config(name: str) -> dict[str, Any]:
        """The metadata again, in the form that Triton's clients read."""
        served.require_model(setup := service.setup, name)
        return {
            "name": name,
            "platform": "keepgate" if setup.config.edge.plugin else "onnxruntime_onnx",
            "max_batch_size": setup.config.server.max_batch,
            "input": [
                _for_triton(t) | {"format": "FORMAT_NONE"} for t in served.describe_inputs(setup)
            ],
            "output": [_for_triton(tensor) for tensor in served.describe_outputs(setup)],
        }

    return router


def _for_triton(tensor: TensorMetadata) -> dict[str, Any]:
    datatype = tensor.datatype.replace("BYTES", "STRING")
    return {"name": tensor.name, "data_type": f"TYPE_{datatype}", "dims": tensor.shape[1:]}


def _object(*required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(required), "properties": properties}


def infer_path(name: str) -> dict[str, Any]:
    """The OpenAPI path item of infer, which is answered without FastAPI."""
    text, parameters = {"type": "string"}, {"type": "object"}
    tensor = _object(
        *("name", "datatype", "shape", "data"),
        name=text,
        datatype={"enum": list(DTYPES)},
        shape={"type": "array", "items": {"type": "integer", "minimum": 0}, "maxItems": MAX_RANK},
        data={"type": "array", "items": {}},
    )
    tensors = {"type": "array", "items": tensor}
    outputs = {"type": "array", "items": _object("name", name=text, parameters=parameters)}
    request = _object("inputs", inputs=tensors, id=text, parameters=parameters, outputs=outputs)
    response = _object("model_name", "outputs", model_name=text, id=text, outputs=tensors)
    error = {"application/json": {"schema": _object("error", error=text)}}
    answered = {"application/json": {"schema": response}, "application/octet-stream": {}}
    operation = {
        "tags": ["Open Inference Protocol"],
        "summary": "Answer a batch of tensors, one decision for each row",
        "description": "Tensors may also be sent and returned in the binary extension.",
        "requestBody": {"required": True, "content": {"application/json": {"schema": request}}},
        "responses": {
            "200": {"description": "Done.", "content": answered},
            "4XX": {"description": "Refused; nothing was stored.", "content": error},
            "503": {"description": "Overloaded. Retry.", "content": error},
        },
    }
    return {f"/v2/models/{name}/infer": {"post": operation}}
