"""The routes of the Open Inference Protocol that only read."""

from importlib.metadata import version
from typing import Any

from keepgate.app.service import Service
from keepgate.core.errors import Unavailable
from keepgate.core.oip.messages import TensorMetadata
from keepgate.http.oip import served
from keepgate.http.wire.calls import Answer, Call, json_answer


async def server(service: Service, call: Call) -> Answer:
    extensions = ["binary_tensor_data", "model_configuration"]
    return json_answer(
        {"name": "keepgate", "version": version("keepgate"), "extensions": extensions}
    )


async def live(service: Service, call: Call) -> Answer:
    return json_answer({"live": True})


def require_running(service: Service) -> None:
    # Anyone may ask, so the refusal names no cascade and no cause.
    if not service.running:
        raise Unavailable("no cascade is running; the gateway's log says why")


async def ready(service: Service, call: Call) -> Answer:
    require_running(service)
    return json_answer({"ready": True, "live": True})


async def model(service: Service, call: Call) -> Answer:
    setup, edge_model = served.find_model(service, name := call.path["name"])
    return json_answer(
        {
            "name": name,
            "platform": "keepgate" if setup.config.edge.plugin else "onnx_onnxv1",
            "inputs": served.describe_inputs(edge_model),
            "outputs": served.describe_outputs(edge_model),
        }
    )


async def model_ready(service: Service, call: Call) -> Answer:
    served.find_model(service, name := call.path["name"])
    return json_answer({"name": name, "ready": True})


async def model_config(service: Service, call: Call) -> Answer:
    """The metadata again, in the form that Triton's clients read."""
    setup, edge_model = served.find_model(service, name := call.path["name"])
    inputs, outputs = served.describe_inputs(edge_model), served.describe_outputs(edge_model)
    return json_answer(
        {
            "name": name,
            "platform": "keepgate" if setup.config.edge.plugin else "onnxruntime_onnx",
            "max_batch_size": setup.config.server.max_batch,
            "input": [_for_triton(tensor) | {"format": "FORMAT_NONE"} for tensor in inputs],
            "output": [_for_triton(tensor) for tensor in outputs],
        }
    )


def _for_triton(tensor: TensorMetadata) -> dict[str, Any]:
    datatype = tensor.datatype.replace("BYTES", "STRING")
    return {"name": tensor.name, "data_type": f"TYPE_{datatype}", "dims": tensor.shape[1:]}
