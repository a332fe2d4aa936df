"""The servers and the bodies of the serving benchmark."""

import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import keepgate
import keepgate_calibrators
import keepgate_loadtest
import keepgate_models
from keepgate.client import Client
from keepgate.core.errors import KeepgateError
from keepgate.core.parsing import to_json
from keepgate_loadtest.bench import footprint, peers
from keepgate_loadtest.bench.rig import Launcher, require_all_recorded
from keepgate_loadtest.bench.wrk import Load
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.demo import stage
from keepgate_loadtest.demo.images import write_gateway_config
from keepgate_loadtest.examples import fashion_input
from keepgate_models.bundled import fashion_test_sample, model_path

JSON = {"Content-Type": "application/json"}
INFER = "/v2/models/edge/infer"
BODIES = 64


class Arena:
    """Every server under test starts under `pinned`. The stand-in cloud stays with the load."""

    def __init__(
        self, stack: ExitStack, folder: Path, mlserver_home: Path, pinned: Launcher
    ) -> None:
        self._stack, self._folder, self._mlserver_home = stack, folder, mlserver_home
        self._pinned = pinned
        self.mlserver = stack.enter_context(
            peers.mlserver(
                mlserver_home, model_path("fashion-relu"), "edge", folder / "ml", self._pinned
            )
        )
        self.plain = stack.enter_context(peers.baseline("plain", folder, self._pinned))
        self.empty = stack.enter_context(peers.baseline("empty", folder, self._pinned))
        cloud = stack.enter_context(peers.baseline("empty", folder))
        self.gateway = self._gateway("healthy", f"{cloud.url}/cloud")
        self.cut_off = self._gateway("cut-off", f"{cloud.url}/hung-cloud")

        inputs = [fashion_input(image) for image in fashion_test_sample()[0][:512]]
        with Client(self.gateway.url) as client:
            replies = client.predict_batch([{"input": pixels} for pixels in inputs])
        by_outcome: dict[str, list[Any]] = {"kept": [], "escalated": []}
        for pixels, reply in zip(inputs, replies, strict=True):
            by_outcome[reply.outcome].append(pixels)
        self.kept, self.escalated = by_outcome["kept"][:BODIES], by_outcome["escalated"][:BODIES]

    def _gateway(self, name: str, cloud_url: str) -> ChildGateway:
        config = write_gateway_config(self._folder / name, cloud_url)
        stage.write_config(config, {"cloud": {"url": cloud_url}, "audit": {"rate": 0}})
        return self._stack.enter_context(ChildGateway(config, launcher=self._pinned))

    def native(self, url: str, connections: int, quarter_escalated: bool = False) -> Load:
        inputs = list(self.kept)
        if quarter_escalated:
            inputs[::4] = self.escalated[: BODIES // 4]
        bodies = [to_json({"input": pixels}) for pixels in inputs]
        return Load(f"{url}/v1/predict", bodies, connections, JSON)

    def oip(self, url: str, connections: int) -> Load:
        bodies = [to_json({"inputs": [_tensor(data=pixels)]}) for pixels in self.kept]
        return Load(url + INFER, bodies, connections, JSON)

    def binary(self, url: str, connections: int) -> Load:
        header = to_json({"inputs": [_tensor(parameters={"binary_data_size": 784 * 4})]})
        bodies = [header + np.array(pixels, dtype="<f4").tobytes() for pixels in self.kept]
        headers = {"Inference-Header-Content-Length": str(len(header))}
        return Load(url + INFER, bodies, connections, headers)

    def check_honest(self) -> None:
        """A gateway that is fast because it skips its work voids the run."""
        with Client(self.gateway.url) as client:
            decisions = client.stats()["decisions"]
        if decisions["fallback"] or decisions["abstained"]:
            raise KeepgateError(f"the healthy cloud left requests unanswered: {decisions}")
        require_all_recorded(self.gateway)

    def resident_bytes(self) -> tuple[int, int]:
        """keepgate's and MLServer's."""
        assert self.gateway.process is not None
        return resident_bytes_of(self.gateway.process.pid), resident_bytes_of(self.mlserver.pid)

    def installed_bytes(self) -> dict[str, tuple[int, int]]:
        files = footprint.installed_files(["keepgate"])
        # An editable install does not list the project's own files.
        for package in (keepgate, keepgate_calibrators, keepgate_loadtest, keepgate_models):
            files.update(Path(package.__path__[0]).rglob("*"))
        python = self._mlserver_home / "bin" / "python"
        command = [str(python), "-I", footprint.__file__, "mlserver", "onnxruntime"]
        pairs = zip(
            footprint.sizes(files), map(int, subprocess.check_output(command).split()), strict=True
        )
        return dict(zip(("installed by pip", "installed without bytecode"), pairs, strict=True))


def _tensor(**fields: Any) -> dict[str, Any]:
    return {"name": "pixels", "datatype": "FP32", "shape": [1, 784], **fields}


def resident_bytes_of(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024
