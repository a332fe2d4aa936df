"""Remembering the rows that trained a model, so that none of them certifies it.

A row is known by checksums of its decision's id, of its episode, and of its input.
"""

import base64
import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from filelock import FileLock

from keepgate.config.schema import Config
from keepgate.core.class_names import class_name
from keepgate.core.errors import ConfigError
from keepgate.core.files import write_atomically
from keepgate.data import cells
from keepgate.data.table import FORMAT_COLUMN, Table
from keepgate_calibrators.scores import Bools
from keepgate_models import ModelError
from keepgate_models.load import read_head
from keepgate_models.user_models import to_builtin

_LOG_FORMAT = 1
MAX_CHECKSUMS = 2_000_000

_ID, _EPISODE, _EXAMPLE, _REQUEST = b"id", b"episode", b"example", b"request"


def _checksum(role: bytes, content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8, person=role).digest())


def input_checksum(value: Any) -> bytes:
    """A checksum that is the same whether a ledger, a table or a folder held the input."""
    if isinstance(value, bytes):
        value = base64.b64encode(value).decode()
    if isinstance(value, dict):
        content = b"".join(input_checksum(value[name]) for name in sorted(value))
    elif isinstance(value, str):
        content = value.strip().encode(errors="replace")
    elif isinstance(value, list | np.ndarray):
        content = _numbers(value) or b"".join(map(input_checksum, value))
    else:
        content = class_name(to_builtin(value)).encode()
    return hashlib.blake2b(content, digest_size=16).digest()


def _numbers(values: Any) -> bytes | None:
    with suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
        return np.asarray(values, "<f4").tobytes()
    return None


class RowIdentity(NamedTuple):
    """What identifies a row."""

    id: str | None
    """The decision's id, if the row came from a ledger."""
    episode: str | None
    input: bytes | None = None
    """From `input_checksum`."""

    def _name_checksums(self) -> list[int]:
        names = ((_ID, self.id), (_EPISODE, self.episode))
        return [_checksum(role, name.encode(errors="replace")) for role, name in names if name]

    def checksums(self) -> list[int]:
        role = _REQUEST if self.id else _EXAMPLE
        return self._name_checksums() + ([_checksum(role, self.input)] if self.input else [])

    def random_fraction(self) -> float:
        """From 0 to 1, as if drawn at random; the same for a whole episode, and on every run."""
        return self._name_checksums()[-1] / 2**64

    def is_among(self, used: set[int]) -> bool:
        """A request does not match another request by its input alone: popular inputs recur."""
        if not used:
            return False
        roles = () if not self.input else (_EXAMPLE,) if self.id else (_EXAMPLE, _REQUEST)
        inputs = [_checksum(role, self.input or b"") for role in roles]
        return not used.isdisjoint(self._name_checksums() + inputs)


def identities(table: Table, read_input: Callable[[int], Any]) -> list[RowIdentity]:
    """The identity of each example in a file."""

    def column(name: str, wanted: bool = True) -> list[Any]:
        return (
            cells.texts(table, name).tolist() if wanted and name in table else [None] * len(table)
        )

    inputs = (input_checksum(read_input(row)) for row in range(len(table)))
    return list(map(RowIdentity, column("id", FORMAT_COLUMN in table), column("episode"), inputs))


def pack(rows: Iterable[RowIdentity]) -> bytes:
    return np.array([*dict.fromkeys(m for row in rows for m in row.checksums())], "<u8").tobytes()


def among(rows: Iterable[RowIdentity], used: set[int]) -> Bools:
    return np.array([row.is_among(used) for row in rows], dtype=bool)


class TrainingLog(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """What one cascade's runs of `learn`, `tune` and `export` remember of earlier runs."""

    version: int = _LOG_FORMAT
    in_force: str = ""
    """The model against which `tries` were made."""
    tries: tuple[str, ...] = ()
    used_rows: bytes = b""
    failed_tunings: tuple[str, ...] = ()
    """The runs of `tune` that certified nothing, each as `certificate/rows`, in digests."""

    def __post_init__(self) -> None:
        if self.version != _LOG_FORMAT:
            raise ValueError(f"it has format version {self.version}, so upgrade keepgate")
        if len(self.used_rows) % 8:
            raise ValueError("`used_rows` is cut short")

    def with_rows(self, checksums: bytes) -> "TrainingLog":
        every = np.frombuffer(self.used_rows + checksums, "<u8")
        first = np.sort(np.unique(every, return_index=True)[1])
        return msgspec.structs.replace(self, used_rows=every[first][-MAX_CHECKSUMS:].tobytes())


@dataclass(frozen=True, slots=True)
class TrainingLogFile:
    """The log lies beside the config, since a head may be learned from a file, with no ledger."""

    config_path: Path
    config: Config

    @property
    def path(self) -> Path:
        parts = [self.config_path.name, self.config.stored_as, "learning"]
        return self.config_path.with_name(".".join(filter(None, parts)))

    def read(self) -> TrainingLog:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=TrainingLog)
        except FileNotFoundError:
            return TrainingLog()
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ConfigError(
                f"{self.path}, which lists the rows used for training, cannot be read: {error}. "
                "Restore it, or delete it; the rows of the head in force are then still known"
            ) from error

    def change(self, edit: Callable[[TrainingLog], TrainingLog]) -> TrainingLog:
        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            log = edit(self.read())
            write_atomically(self.path, msgspec.json.encode(log) + b"\n")
        return log

    def used(self) -> set[int]:
        """The checksums in the log, and those that the head in force carries."""
        return _unpack(self.read().used_rows) | head_checksums(self.config)


def head_checksums(config: Config) -> set[int]:
    # A head that cannot be read serves nothing, and `learn` is how it is replaced.
    with suppress(ModelError):
        if config.edge.head is not None:
            return _unpack(read_head(config.edge.head).used_rows)
    return set()


def _unpack(checksums: bytes) -> set[int]:
    return set(np.frombuffer(checksums, "<u8").tolist())
