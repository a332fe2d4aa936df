"""Read a model's files once, so that what was hashed is exactly what runs."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from keepgate_models.graph import Graph, read_graph
from keepgate_models.protocol import ModelError
from keepgate_models.runtime import open_session
from keepgate_models.settings import ModelSettings, require_distinct
from keepgate_models.text_encoding import decode_text

_THREADED_BYTES = 4 * 2**20
"""A smaller network runs on one thread: waking another would take as long as the work."""
_MAX_DEFAULT_THREADS = 4
"""Each model has its own, and a gateway may hold many models."""


class ModelFiles:
    """Remembers every file that a model reads, and hashes those that affect its scores."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        self._digests: list[str] = []

    def read(self, path: Path, role: str, hashed: bool = True) -> bytes:
        try:
            data = path.read_bytes()
        except OSError as error:
            raise ModelError(
                f"{path} ({role}) cannot be read: {error.strerror}; put the file there, or "
                "correct the path, which is relative to the config"
            ) from error
        self.paths.append(path)
        if hashed:
            self._digests.append(hashlib.sha256(data).hexdigest())
        return data

    def fingerprint(self, settings: Mapping[str, Any]) -> str:
        """The SHA-256 of a lone file, or else a hash over all files and `settings`."""
        if len(self._digests) == 1 and not settings:
            return self._digests[0]
        parts = json.dumps([self._digests, settings], sort_keys=True)
        return hashlib.sha256(parts.encode()).hexdigest()


def read_labels(settings: ModelSettings, files: ModelFiles) -> list[Any] | None:
    """The class names that the config gives, if any."""
    if settings.labels_file is None:
        return settings.labels
    data = files.read(settings.labels_file, "edge.labels_file", hashed=False)
    try:
        lines = [line.strip() for line in decode_text(data, settings.labels_file).splitlines()]
        if not any(lines):
            raise ValueError("it is empty")
        return require_distinct([line for line in lines if line])
    except ValueError as error:
        raise ModelError(
            f"{settings.labels_file} must be text with one class to a line: {error}"
        ) from error


def open_onnx(
    path: Path, settings: ModelSettings, files: ModelFiles, edit: Callable[[bytes], bytes] = bytes
) -> tuple[Any, Graph]:
    """A session on the file as it is now, which no later change on disk can affect.

    `edit` changes the model that runs, and not the file.
    """
    data = files.read(path, "edge.model")
    try:
        graph = read_graph(data)
    except ValueError as error:
        raise ModelError(f"{path} {_why_not_onnx(data)}") from error
    data = edit(data)
    if not graph.external_files:
        threads = _choose_threads(settings.threads, graph, len(data))
        return open_session(data, settings.providers, threads, str(path)), graph
    # ONNX Runtime maps external data into memory, so overwriting the original would change or
    # crash the running model. It gets a private copy instead.
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            private = Path(folder, path.name)
            size = private.write_bytes(data)
            for name in sorted(graph.external_files):
                size += _copy_external_data(path, Path(name), private.parent, files)
            threads = _choose_threads(settings.threads, graph, size)
            return open_session(private, settings.providers, threads, str(path)), graph
    except OSError as error:
        raise ModelError(
            f"{path} has external data, which needs a temporary copy: {error}; "
            "set TMPDIR to a writable folder with room for it"
        ) from error


def _choose_threads(asked: int | None, graph: Graph, size: int) -> int:
    if asked:
        return asked
    # Trees are left out: threads would add up their votes in another order.
    is_network = any(part in op for op in graph.ops for part in ("Conv", "MatMul", "Gemm"))
    if asked is None and not (is_network and size >= _THREADED_BYTES):
        return 1
    # Unlike ONNX Runtime's own count, this respects affinity and a container's quota.
    from loky import cpu_count

    cores: int = cpu_count()
    return cores if asked == 0 else min(cores, _MAX_DEFAULT_THREADS)


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Put the model's path in front of a ModelError's message, and keep its class."""
    try:
        yield
    except ModelError as error:
        error.args = (f"{path}: {error}",)
        raise


def _copy_external_data(model: Path, name: Path, folder: Path, files: ModelFiles) -> int:
    if name.is_absolute() or ".." in name.parts:
        raise ModelError(
            f"{model} keeps weights outside its own folder, in {name}; "
            "export it again with the data file beside it"
        )
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    weights = files.read(model.parent / name, f"the weights of {model.name}")
    return (folder / name).write_bytes(weights)


def _why_not_onnx(data: bytes) -> str:
    if not data:
        return "is empty; copy or export the model again"
    if data.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model; run `git lfs pull`"
    if data.startswith((b"PK", b"\x80", b"\x89HDF")) or data[8:9] == b"{":
        return "holds a framework's own weights, not ONNX; export it to ONNX, or use edge.plugin"
    return "is not an ONNX model, or is cut short; copy or export it again"
