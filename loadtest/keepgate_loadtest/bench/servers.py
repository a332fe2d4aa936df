"""The servers and the bodies of the serving benchmark."""

import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

import keepgate
import keepgate_calibrators
import keepgate_loadtest
import keepgate_models
from keepgate.client import Client
from keepgate.core.errors import KeepgateError
from keepgate.core.parsing import to_json
from keepgate_loadtest.bench import footprint, peers
from keepgate_loadtest.bench.cores import Launcher, require_all_recorded
from keepgate_loadtest.bench.peers import Peer
from keepgate_loadtest.bench.wrk import Load
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.demo import runner
from keepgate_loadtest.demo.images import write_gateway_config
from keepgate_models.bundled import fashion_input, fashion_test_sample, model_path

JSON = {"Content-Type": "application/json"}
INFER = "/v2/models/edge/infer"
BODIES = 64
_WARM_UP_BURSTS, _WARM_SHARE = 90, 0.97

GATEWAYS = KEEPGATE, BASELINE = "keepgate", "baseline"
MLSERVERS = MLSERVER, TUNED = "mlserver", "mlserver-tuned"
FLOORS = "plain", "empty"
FOUR = "keepgate-four"
AUTOPILOT = "keepgate-autopilot"
CASCADES = ("a", "b", "c", "d")


class BenchmarkServers:
    """Starts each server when it is first asked for, under `pinned`. The stand-in cloud stays
    with the load. `homes` has the baseline's executable and each MLServer's environment."""

    def __init__(
        self, stack: ExitStack, folder: Path, homes: Mapping[str, Path], pinned: Launcher
    ) -> None:
        self._stack, self._folder, self._homes, self._pinned = stack, folder, homes, pinned
        self._cloud = stack.enter_context(peers.baseline("empty", folder))
        self._servers: dict[tuple[str, bool], Peer] = {}

        inputs = [fashion_input(image) for image in fashion_test_sample()[0][:512]]
        with Client(self.server(KEEPGATE).url) as client:
            replies = client.predict_batch([{"input": pixels} for pixels in inputs])
        by_outcome: dict[str, list[Any]] = {"kept": [], "escalated": []}
        for pixels, reply in zip(inputs, replies, strict=True):
            by_outcome[reply.outcome].append(pixels)
        self.kept, self.escalated = by_outcome["kept"][:BODIES], by_outcome["escalated"][:BODIES]
        self.agreeing = [
            pixels
            for pixels, reply in zip(inputs, replies, strict=True)
            if (reply.outcome, reply.prediction) == ("kept", "bag")
        ]
        """The kept inputs whose answer is the one that the stand-in cloud always gives."""

    def server(self, name: str, cloud_hangs: bool = False) -> Peer:
        if (name, cloud_hangs) not in self._servers:
            self._servers[name, cloud_hangs] = self._start(name, cloud_hangs)
        return self._servers[name, cloud_hangs]

    def _start(self, name: str, cloud_hangs: bool) -> Peer:
        enter, pinned = self._stack.enter_context, self._pinned
        folder = self._folder / f"{name}-{len(self._servers)}"
        if name in FLOORS:
            return enter(peers.baseline(name, self._folder, pinned))
        if name in MLSERVERS:
            home, model = self._homes[name], model_path("fashion-relu")
            return enter(peers.mlserver(home, model, "edge", folder, pinned, name == TUNED))
        cloud_url = self._cloud.url + ("/hung-cloud" if cloud_hangs else "/cloud")
        config = write_gateway_config(folder, cloud_url)
        runner.write_config(config, {"cloud": {"url": cloud_url}, "audit": {"rate": 0}})
        if name == FOUR:
            cascade = YAML(typ="safe").load(config)
            config.write_bytes(to_json({"cascades": dict.fromkeys(CASCADES, cascade)}))
        if name == AUTOPILOT:
            edge = YAML(typ="safe").load(config)["edge"]
            # While it warms up, every connection waits for the cloud at once.
            cloud = {"url": cloud_url, "deadline": "30s"}
            sections = {"edge": edge, "cloud": cloud, "autopilot": {"budget": 0.05}}
            config.write_bytes(to_json(sections))
        if name == BASELINE:
            return enter(peers.other_build(self._homes[name], config, pinned))
        child = enter(ChildGateway(config, launcher=pinned))
        assert child.process is not None
        return Peer(child.url, child.process.pid, child.log_path)

    def native(self, url: str, connections: int, quarter_escalated: bool = False) -> Load:
        inputs = list(self.kept)
        if quarter_escalated:
            inputs[::4] = self.escalated[: BODIES // 4]
        bodies = [to_json({"input": pixels}) for pixels in inputs]
        return Load(f"{url}/v1/predict", bodies, connections, JSON)

    def agreed(self, url: str, connections: int, few_escalated: bool = False) -> Load:
        inputs = list(islice(cycle(self.agreeing), 100))
        if few_escalated:
            count = round(len(inputs) * (1 - _WARM_SHARE))
            inputs[: -1 : len(inputs) // count] = self.escalated[:count]
        bodies = [to_json({"input": pixels}) for pixels in inputs]
        return Load(f"{url}/v1/predict", bodies, connections, JSON)

    def warm_up_autopilot(self, load: Load) -> None:
        """Until its account has the balance to keep nearly all at this rate."""
        with Client(self.server(AUTOPILOT).url) as client:
            before = client.stats()["autopilot"]
            for _ in range(_WARM_UP_BURSTS):
                load.run(2, self._folder)
                after = client.stats()["autopilot"]
                kept, requests = (after[key] - before[key] for key in ("kept", "requests"))
                if kept > _WARM_SHARE * requests:
                    return
                before = after
        raise KeepgateError(f"{AUTOPILOT} kept only {kept:,} of the last {requests:,} requests")

    def spread(self, url: str, connections: int) -> Load:
        """Each request goes to the next of the four cascades."""
        named = zip(self.kept, cycle(CASCADES))
        bodies = [to_json({"input": pixels, "model": name}) for pixels, name in named]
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
        for (name, cloud_hangs), server in self._servers.items():
            if name in (*GATEWAYS, FOUR, AUTOPILOT) and not cloud_hangs:
                for cascade in CASCADES if name == FOUR else [None]:
                    with Client(server.url, model=cascade) as client:
                        decisions = client.stats()["decisions"]
                    if decisions["fallback"] or decisions["abstained"]:
                        raise KeepgateError(f"{name} left requests unanswered: {decisions}")
                require_all_recorded(server)

    def resident_bytes(self) -> dict[str, int]:
        return {
            name: resident_bytes_of(server.pid)
            for (name, cloud_hangs), server in self._servers.items()
            if name not in (*FLOORS, FOUR, AUTOPILOT) and not cloud_hangs
        }

    def installed_bytes(self) -> dict[str, dict[str, int]]:
        files = footprint.installed_files(["keepgate"])
        # An editable install does not list the project's own files.
        for package in (keepgate, keepgate_calibrators, keepgate_loadtest, keepgate_models):
            files.update(Path(package.__path__[0]).rglob("*"))
        python = self._homes[MLSERVER] / "bin" / "python"
        command = [str(python), "-I", footprint.__file__, "mlserver", "onnxruntime"]
        pairs = zip(
            footprint.sizes(files), map(int, subprocess.check_output(command).split()), strict=True
        )
        sizes = [{KEEPGATE: ours, MLSERVER: theirs} for ours, theirs in pairs]
        return dict(zip(("installed by pip", "installed without bytecode"), sizes, strict=True))


def _tensor(**fields: Any) -> dict[str, Any]:
    return {"name": "pixels", "datatype": "FP32", "shape": [1, 784], **fields}


def resident_bytes_of(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024
