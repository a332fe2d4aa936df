"""A bundle as a file: a ZIP archive of its manifest, the signature, and the files that it names."""

import io
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from keepgate.candidates.manifest import (
    CARRIED,
    FORMAT,
    MAX_BUNDLE_BYTES,
    MAX_MANIFEST_BYTES,
    File,
    Manifest,
    Signed,
    with_files,
)
from keepgate.candidates.sets import Standing
from keepgate.candidates.signing import SigningKey
from keepgate.cascade.setup import load
from keepgate.config.files import named_files
from keepgate.config.schema import Config
from keepgate.core.errors import RequestError
from keepgate.core.files import read_at_most, write_atomically

_SIGNED = ("manifest.json", "signature", "signer")
_SUFFIXES = {"model": ".onnx", "labels_file": ".txt"}


@dataclass(frozen=True, slots=True)
class Packed:
    signed: Signed
    manifest: Manifest
    files: dict[str, bytes]


def file_at(config: Config, key: str) -> Path | None:
    """The file that a dotted key names, if it is set."""
    found: object = config
    for name in key.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, Path) else None


def task_of(config: Config) -> str:
    """A user's own kind is named by a path on its machine."""
    return "" if ":" in config.edge.task else config.edge.task


def pack(source: Standing, key: SigningKey) -> Packed:
    """The set of a config that loads."""
    config, files = source.config, {}
    model = load(config).edge.model
    if config.edge.plugin is not None and config.edge.model is not None:
        raise RequestError(
            "edge.plugin reads edge.model, which may hold code, so a bundle may not carry it; "
            "export the model to ONNX"
        )
    if config.edge.model and model and set(model.files) - set(named_files(config.edge)):
        raise RequestError(f"{config.edge.model} keeps weights in other files; save it as one")

    def take(dotted: str, _: object) -> str:
        path, role = file_at(config, dotted), dotted.rpartition(".")[2]
        assert path is not None
        content = read_at_most(path, MAX_BUNDLE_BYTES)
        name = f"{role}-{File.of(content).digest[:12]}{_SUFFIXES.get(role, '.json')}"
        files[name] = content
        return name

    values = with_files({k: value for k, value in source.values.items() if k in CARRIED}, take)
    listed = {name: File.of(content) for name, content in files.items()}
    manifest = Manifest(FORMAT, config.name, task_of(config), values, listed)
    manifest.check()
    for name, content in files.items():
        manifest.check_file(name, content)
    text = msgspec.json.format(msgspec.json.encode(manifest, order="sorted"))
    return Packed(Signed(text, key.sign(text), key.public), manifest, files)


def write_bundle(path: Path, packed: Packed) -> None:
    signed, content = packed.signed, io.BytesIO()
    own = zip(_SIGNED, (signed.manifest, signed.signature, signed.signer.encode()), strict=True)
    with zipfile.ZipFile(content, "w") as archive:
        for name, member in (*own, *packed.files.items()):
            archive.writestr(name, member)
    write_atomically(path, content.getvalue())


def read_bundle(path: Path) -> Packed:
    """It is checked against the key that it names, which shows only that it is whole."""
    try:
        with zipfile.ZipFile(path) as archive:

            def member(name: str, limit: int = MAX_MANIFEST_BYTES) -> bytes:
                with archive.open(name) as stream:
                    return stream.read(limit)

            text, signature, signer = map(member, _SIGNED)
            signed = Signed(text, signature, signer.decode("ascii", "replace"))
            manifest = signed.open(signed.signer)
            files = {name: member(name, each.size + 1) for name, each in manifest.files.items()}
        for name, content in files.items():
            manifest.check_file(name, content)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError):
        problem = "it is damaged, or not a bundle"
    except RequestError as error:
        problem = str(error)
    else:
        return Packed(signed, manifest, files)
    raise RequestError(f"{path} cannot be used: {problem}; make one with `keepgate rollout sign`")
