"""Starts other servers on loopback, and stops them."""

import json
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from keepgate.core.errors import KeepgateError

START_SECONDS = 120


@dataclass(frozen=True)
class Peer:
    url: str
    pid: int
    log_path: Path


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def running(command: Sequence[str], port: int, ready_path: str, folder: Path) -> Iterator[Peer]:
    url, log_path = f"http://127.0.0.1:{port}", folder / f"peer-{port}.log"
    with log_path.open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _answers(url + ready_path):
            if process.poll() is not None or time.monotonic() > deadline:
                raise KeepgateError(f"{command} did not start: {log_path.read_text()[-2000:]}")
            time.sleep(0.1)
        yield Peer(url, process.pid, log_path)
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False, verify=False).status_code == 200
    except httpx.TransportError:
        return False


def mlserver(
    environment: Path,
    model: Path,
    name: str,
    folder: Path,
    launcher: Sequence[str] = (),
    tuned: bool = False,
    bare: Mapping[str, object] | None = None,
) -> AbstractContextManager[Peer]:
    """MLServer with one ONNX model, no workers and no access log. `tuned` also turns off its
    metrics and compression. With `bare`, it serves a `Bare` model that has those arguments."""
    folder.mkdir(exist_ok=True)
    http, grpc, metrics = free_ports(3)
    # All three of its servers listen on every interface unless `host` says otherwise.
    settings: dict[str, object] = {"host": "127.0.0.1", "parallel_workers": 0, "debug": False}
    settings |= {"http_port": http, "grpc_port": grpc, "metrics_port": metrics}
    if tuned:
        settings |= {"metrics_endpoint": None, "gzip_enabled": False}
    served = {
        "name": name,
        "implementation": "runtime.OnnxRuntime",
        "parameters": {"uri": str(model), "extra": bare or {}},
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "model-settings.json").write_text(json.dumps(served))
    runtime = "mlserver_runtime.py" if bare is None else "mlserver_bare.py"
    shutil.copyfile(Path(__file__).with_name(runtime), folder / "runtime.py")
    shutil.copyfile(Path(__file__).with_name("bare.py"), folder / "bare.py")
    command = [*launcher, str(environment.absolute() / "bin" / "mlserver"), "start", "."]
    return running(command, http, f"/v2/models/{name}/ready", folder)


def other_build(
    executable: Path, config: Path, launcher: Sequence[str] = ()
) -> AbstractContextManager[Peer]:
    """Another installation of keepgate. PYTHONPATH would make it run this one's code."""
    (port,) = free_ports(1)
    command = [*launcher, "env", "-u", "PYTHONPATH", str(executable.absolute()), "serve"]
    command += ["-c", str(config), "--host", "127.0.0.1", "--port", str(port)]
    return running(command, port, "/readyz", config.parent)


def baseline(
    application: str, folder: Path, launcher: Sequence[str] = ()
) -> AbstractContextManager[Peer]:
    """`plain` or `empty` from the baselines, under uvicorn."""
    (port,) = free_ports(1)
    command = [*launcher, sys.executable, "-m", "uvicorn", f"{__package__}.baselines:{application}"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--no-access-log", "--lifespan", "off"]
    command += ["--timeout-keep-alive", "600", *(["--factory"] if application == "plain" else [])]
    return running(command, port, "/openapi.json", folder)
