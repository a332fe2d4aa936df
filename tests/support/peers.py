"""Other projects' programs, from the environments that .ci/install-peers builds."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

import httpx
import pytest

from support.gateway import eventually

_RUNTIME = """
import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Onnx(MLModel):
    async def load(self):
        self.session = onnxruntime.InferenceSession(self.settings.parameters.uri)
        return True

    async def predict(self, payload):
        pixels = NumpyCodec.decode_input(payload.inputs[0])
        (logits,) = self.session.run(["logits"], {"pixels": pixels})
        outputs = [NumpyCodec.encode_output("logits", logits)]
        return InferenceResponse(model_name=self.name, outputs=outputs)
"""


def peer(name, program):
    path = Path(os.environ.get("KEEPGATE_PEERS", ""), name, "bin", program)
    if "KEEPGATE_PEERS" not in os.environ or not path.exists():
        pytest.skip(f"needs {name}; set KEEPGATE_PEERS and run .ci/install-peers")
    return path


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


@contextlib.contextmanager
def mlserver(folder, onnx_file, models):
    """Serves one ONNX file under each name in `models`, with that name's extra settings."""
    program = peer("mlserver", "mlserver")
    ports = dict(zip(("http_port", "grpc_port", "metrics_port"), _free_ports(3), strict=True))
    # One host setting binds HTTP, gRPC and metrics alike; its default is every interface.
    settings = {"host": "127.0.0.1", "parallel_workers": 0, "debug": False, **ports}
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "runtime.py").write_text(_RUNTIME)
    for name, extra in models.items():
        (folder / name).mkdir()
        model = {"name": name, "implementation": "runtime.Onnx", **extra}
        model["parameters"] = {"uri": str(onnx_file)}
        (folder / name / "model-settings.json").write_text(json.dumps(model))
    url, log_path = f"http://127.0.0.1:{ports['http_port']}", folder / "mlserver.log"

    def ready():
        assert process.poll() is None, log_path.read_text()
        with contextlib.suppress(httpx.TransportError):
            checks = (f"{url}/v2/models/{name}/ready" for name in models)
            return all(httpx.get(check, trust_env=False).is_success for check in checks)

    env = os.environ | {"PYTHONPATH": str(folder), "ORT_DISABLE_TELEMETRY": "1"}
    with (
        log_path.open("wb") as log,
        subprocess.Popen(
            [program, "start", "."], cwd=folder, env=env, stdout=log, stderr=log
        ) as process,
    ):
        try:
            eventually(ready, 180)
            yield url
        finally:
            process.kill()
