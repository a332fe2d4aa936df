"""The totals as the ledger stores them, so that a restart need not read the window again."""

import hashlib
import zlib

import msgspec
import numpy as np

from keepgate.core.decision import Scope
from keepgate.monitor.follower import Cursor
from keepgate.monitor.missing_labels import UnreviewedDraws
from keepgate.monitor.settings import MonitorSettings
from keepgate.monitor.totals import Blocks, Key

_FORMAT = 1
"""Part of a checkpoint's name, so that another release rebuilds instead of misreading it."""


class Position(msgspec.Struct):
    """The header of a checkpoint: how far its totals have read."""

    lineage: str
    """Random, and new with each rebuild. Totals of one lineage differ only in their cursors."""
    floor: int
    """Decisions up to this number were never counted."""
    complete_since: float
    """Retention had deleted decisions up to this time before they could be counted."""
    decisions: int
    revisions: int
    first_bucket: int
    slices: dict[str, tuple[int, int]]
    inputs: list[int] = []
    """`input_fingerprint` of the latest kept inputs that had no episode."""
    unreviewed: UnreviewedDraws = msgspec.field(default=UnreviewedDraws(), name="frontier")

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.decisions, self.revisions)


def checkpoint_name(settings: MonitorSettings, scope: Scope) -> str:
    shape = (settings.window, settings.bins, settings.max_slices, sorted(settings.max_miss))
    # A flat config keeps its released name. Others' totals differ by what they inherit.
    inherited = [scope.inherits] if scope.cascade else []
    described = msgspec.json.encode([scope.edge_version, shape, *inherited])
    digest = hashlib.sha256(described).hexdigest()
    return scope.state_name(f"monitor/{_FORMAT}/{digest[:16]}")


def pack_position(position: Position) -> bytes:
    return msgspec.json.encode(position)


def unpack_position(stored: bytes | None) -> Position | None:
    try:
        return None if stored is None else msgspec.json.decode(stored, type=Position)
    except msgspec.DecodeError:
        return None


def pack_blocks(blocks: Blocks) -> bytes:
    items = [(key, len(block), block.astype("<f8").tobytes()) for key, block in blocks.items()]
    return zlib.compress(msgspec.msgpack.encode(items), level=1)


def unpack_blocks(stored: bytes) -> Blocks | None:
    """None if it is damaged."""
    try:
        items = msgspec.msgpack.decode(zlib.decompress(stored), type=list[tuple[Key, int, bytes]])
    except (zlib.error, msgspec.DecodeError):
        return None
    return {key: np.frombuffer(data, "<f8").reshape(bins, -1) for key, bins, data in items}
