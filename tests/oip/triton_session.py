"""Run by test_server.py in tritonclient's own environment; prints what the client saw."""

import json
import sys

import numpy as np
import tritonclient.http as triton

client = triton.InferenceServerClient(sys.argv[1])
rows = np.array(json.loads(sys.argv[2]), np.float32)


def infer(binary=True, model="pets", **options):
    tensor = triton.InferInput("x", list(rows.shape), "FP32")
    tensor.set_data_from_numpy(rows, binary_data=binary)
    result = client.infer(model, [tensor], **options)
    names = [output["name"] for output in result.get_response()["outputs"]]
    return {name: result.as_numpy(name).tolist() for name in names}


def refusal():
    try:
        infer(model="other")
    except triton.InferenceServerException as error:
        return error.message()


seen = {
    "healthy": [client.is_server_live(), client.is_server_ready(), client.is_model_ready("pets")],
    "other_ready": client.is_model_ready("other"),
    "server": client.get_server_metadata(),
    "metadata": client.get_model_metadata("pets"),
    "config": client.get_model_config("pets"),
    "defaults": infer(),
    "gzip": infer(request_compression_algorithm="gzip", response_compression_algorithm="gzip"),
    "deflate": infer(request_compression_algorithm="deflate", model_version="1", request_id="a"),
    "json": infer(False, outputs=[triton.InferRequestedOutput("prediction", binary_data=False)]),
    "own": infer(outputs=[triton.InferRequestedOutput("y")]),
    "refusal": refusal(),
}
print(json.dumps(seen, default=bytes.decode))
