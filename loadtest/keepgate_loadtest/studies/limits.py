"""Sends over-limit inputs, then crowds of large ones, to a gateway whose memory is capped.

    python -m keepgate_loadtest.studies.limits

The cap is RLIMIT_DATA, so this needs Linux. It counts memory that is reserved and never touched,
such as threads' stacks, which makes it stricter than a container's limit of the same size.
"""

import base64
import gzip
import io
import re
import socket
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from keepgate.core.parsing import to_json
from keepgate_loadtest.child import ChildGateway
from keepgate_models.bundled import model_path

CAP = 512 * 10**6
CROWD = 8
_MIB = 2**20
_PREDICT, _BATCH = "/v1/predict", "/v1/predict/batch"


class Result(NamedTuple):
    name: str
    wanted: int
    status: int
    message: str
    seconds: float


class Findings(NamedTuple):
    results: list[Result]
    crowds: list[Result]
    """Each of these may also get 503."""
    others: list[int]
    """The status that each ordinary caller got meanwhile."""
    slowest_other: float
    peak_bytes: int


def _post(path: str, body: bytes, headers: bytes = b"") -> list[bytes]:
    head = b"POST %b HTTP/1.1\r\nconnection: close\r\ncontent-length: %d\r\n%b\r\n"
    return [head % (path.encode(), len(body), headers), body]


def _zipped(path: str, body: bytes) -> list[bytes]:
    return _post(path, gzip.compress(body), b"content-encoding: gzip\r\n")


def _photos(side: int, count: int) -> list[bytes]:
    Image.new("RGB", (side, side), "grey").save(file := io.BytesIO(), "PNG", compress_level=3)
    item = {"input": base64.b64encode(file.getvalue()).decode()}
    return _post(_BATCH, to_json({"model": "photos", "items": [item] * count}))


def _inputs() -> Iterator[tuple[str, int, list[bytes]]]:
    def filled(before: bytes, each: bytes, after: bytes) -> bytes:
        return before + each * (15_000_000 // len(each)) + after

    own, photo = b'{"model":"own","edge":{"prediction":', b'{"model":"photos","input":['
    row = b'{"input":[' + b"0," * 7800 + b"0]},"
    tensor = b'{"inputs":[{"name":"x","datatype":"FP32","shape":[1,1],"data":['
    yield (
        "400 headers of 1 MiB",
        431,
        [b"GET / HTTP/1.1\r\n", *[b"a: %b\r\n" % (b"b" * _MIB)] * 400],
    )
    yield "a 100 MB body", 413, _post(_PREDICT, b" " * 10**8)
    yield "gzip that holds 100 MB", 413, _zipped(_PREDICT, b" " * 10**8)
    yield "a 15 MB edge.prediction", 400, _post(_PREDICT, filled(own + b'"', b"x", b'"}}'))
    yield "15 MB of logits", 400, _post(_PREDICT, filled(own + b'1,"logits":[', b"0.125,", b"0]}}"))
    yield "a 15 MB label", 400, _post("/v1/feedback", filled(b'{"id":"a","label":"', b"x", b'"}'))
    nan = filled(b'{"model":"photos","items":[', row, b'{"input":[NaN]}]}')
    yield "a gzip batch that ends in NaN", 400, _zipped(_BATCH, nan)
    yield "5 million empty items", 400, _zipped(_BATCH, filled(b'{"items":[', b"{},", b"{}]}"))
    yield "5 million lists in an input", 400, _zipped(_PREDICT, filled(photo, b"[],", b"[]]}"))
    yield "5 million lists in edge", 400, _zipped(_PREDICT, filled(own + b"[", b"[],", b"[]]}}"))
    infer = "/v2/models/photos/infer"
    yield "5 million lists in a tensor", 400, _zipped(infer, filled(tensor, b"[],", b"[]]}]}"))
    yield "an image of 36 megapixels", 400, _photos(6000, 1)
    yield "4 images of 25 megapixels, which are allowed", 200, _photos(5000, 4)


def _crowds() -> Iterator[tuple[str, int, list[bytes]]]:
    def own(edge: object) -> list[bytes]:
        return _post(_BATCH, to_json({"model": "own", "items": [{"edge": edge}] * 1000}))

    yield "an image of 25 megapixels", 200, _photos(5000, 1)
    labels = [{"id": "a", "label": [1.5] * 50_000}] * 70
    yield "14 MB of labels for no decision", 404, _post("/v1/feedback", to_json(labels))
    yield "14 MB of answers", 200, own({"prediction": "x" * 14_000, "confidence": 0.9})


def _send(port: int, parts: list[bytes]) -> tuple[int, str, float]:
    started, reply = time.perf_counter(), b""
    with socket.create_connection(("127.0.0.1", port), timeout=120) as caller:
        with suppress(ConnectionError):
            for part in parts:
                caller.sendall(part)
        with suppress(ConnectionError):
            while more := caller.recv(2**16):
                reply += more
    status = int(reply[9:12] or 0)
    return status, reply.partition(b"\r\n\r\n")[2].decode(), time.perf_counter() - started


def run(folder: Path) -> Findings:
    policy = {"low": 0, "high": 0}
    edge = {"model": str(model_path("fashion-relu")), "scores": "logits", "image": {"size": 28}}
    cascades = {"own": {"policy": policy}, "photos": {"policy": policy, "edge": edge}}
    (config := folder / "keepgate.yaml").write_bytes(to_json({"cascades": cascades}))
    ordinary = [
        _post(_PREDICT, to_json({"model": "own", "edge": {"prediction": 1, "confidence": 0.9}})),
        _post(_PREDICT, to_json({"model": "photos", "input": [0.5] * 784})),
    ]
    finished = threading.Event()

    def keep_asking(port: int) -> list[tuple[int, str, float]]:
        replies: list[tuple[int, str, float]] = []
        while not finished.wait(0.02):
            replies += map(partial(_send, port), ordinary)
        return replies

    capped = ("prlimit", f"--data={CAP}")
    with ChildGateway(config, launcher=capped) as gateway, ThreadPoolExecutor(CROWD + 1) as pool:
        asking = pool.submit(keep_asking, gateway.port)
        try:
            results = [
                Result(name, wanted, *_send(gateway.port, parts))
                for name, wanted, parts in _inputs()
            ]
            crowds = [
                Result(name, wanted, *reply)
                for name, wanted, parts in _crowds()
                for reply in pool.map(partial(_send, gateway.port), [parts] * CROWD)
            ]
        finally:
            finished.set()
        others = asking.result()
        assert gateway.process is not None
        status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    statuses, _, seconds = zip(*others, strict=True)
    return Findings(results, crowds, list(statuses), max(seconds), peak)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        found = run(Path(folder))
    for result in found.results:
        print(f"{result.name:46}{result.status}  {result.seconds:5.2f} s  {result.message:.70}")
    for (name, status), count in Counter((each.name, each.status) for each in found.crowds).items():
        print(f"{name:46}{status}  for {count} of {CROWD} at once")
    print(
        f"others answered: {found.others.count(200)} of {len(found.others)}, the slowest in "
        f"{found.slowest_other:.2f} s; peak resident memory {found.peak_bytes / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    main()
