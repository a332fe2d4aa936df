"""The messages between a device and its hub, in MessagePack. Only ever add fields."""

import hashlib
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from keepgate.core.decision import Label

FORMAT = 1
PATH = "/v1/sync"
CONTENT_TYPE = "application/vnd.keepgate.sync"
"""No page on another site can make a browser send this."""
MAX_ROWS = 5000
MAX_FEEDBACK = 500

Number = Annotated[int, Meta(ge=0, le=2**62)]
Time = Annotated[float, Meta(ge=-1e12, le=1e12)]
Word = Annotated[str, Meta(max_length=128, pattern=r"^[^\x00-\x1f\x7f]*\Z")]
Factor = Annotated[float, Meta(ge=0)]
LogPosition = tuple[Number, Number]
"""The last sequence number in each of a device's logs: decisions, and revisions."""


class BundleStatus(Struct, frozen=True):
    key: Word
    """Names the public key whose bundles the device takes."""
    in_force: Word | None = None
    refused: Word = ""
    """The last offer that the device could not use."""
    problem: Annotated[str, Meta(max_length=300)] = ""
    others: Annotated[list[Word], Meta(max_length=20)] = []
    """Bundles that its config was edited from, or that it is switching to or from."""
    edit: Annotated[str, Meta(max_length=300)] | None = None
    """What a person has changed there, if anything. None from a device too old to say."""


class CascadeProfile(Struct, kw_only=True, frozen=True):
    """What one of a device's cascades runs."""

    name: Word
    stored_as: tuple[Word, ...]
    """The cascade names that its decisions carry on the device."""
    edge_version: Word
    config_version: Word
    model_hash: Annotated[str, Meta(max_length=1000)] = ""
    task: Annotated[str, Meta(max_length=1000)] = "classification"
    kind: str = ""
    """The answer kind's identity. A hub judges labels only if its own kind has the same."""
    classes: list[Any] | None = None
    runs_model: bool = False
    low: float | None = None
    high: float | None = None
    limit: Annotated[float, Meta(gt=0, lt=1)] | None = None
    source: Literal["truth", "cloud"] = "truth"
    correctness: Literal["call", "tool"] = "call"
    missing: Literal["unknown", "random"] = "unknown"
    alarm: bool = False
    """Whether the device's own guard is firing."""
    review_rate: Annotated[float, Meta(ge=0, le=1)] = 1.0
    review_room: Annotated[float, Meta(ge=1, le=1000)] = 1.0
    """The most that the hub may multiply that rate by."""
    bundles: BundleStatus | None = None
    """None if the device takes no bundles."""
    warnings: Annotated[list[Word], Meta(max_length=8)] = []
    """Warnings that depend on the order of requests: `bursts` and `traffic`."""
    boxes: dict[str, Any] | None = None
    """`edge.boxes`."""
    fallback_limit: Annotated[float, Meta(gt=0, lt=1)] | None = None
    max_miss: Annotated[dict[str, Annotated[float, Meta(ge=0, le=1)]], Meta(max_length=20)] = {}
    certified: bool = False
    """The config matches its certificate, and no alarm has fired since."""
    evidence_since: Time = 0.0
    """Earlier decisions were made under other vetoes or another cloud."""

    @property
    def model(self) -> str:
        """The edge version without its calibrator."""
        return self.edge_version.partition("-")[0]

    def runs(self, bundle: str) -> bool:
        return self.bundles is not None and self.bundles.in_force == bundle


class Profile(Struct, kw_only=True, frozen=True):
    """What a device runs. It seldom changes, so it is sent only when the hub's copy differs."""

    tags: dict[str, str] = {}
    interval: Annotated[float, Meta(gt=0, le=86400)] = 5.0
    sends_inputs: bool = False
    cascades: Annotated[list[CascadeProfile], Meta(max_length=100)] = []

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode(self)).hexdigest()[:16]


class AccountReport(Struct, kw_only=True, frozen=True):
    """A cascade's error account under autopilot, named as in the device's /v1/stats."""

    budget: Annotated[float, Meta(gt=0, lt=1)]
    requests: Number | None = None
    cloud_calls: Number | None = None
    differing_bound: Annotated[float, Meta(ge=0, le=1)] | None = None
    fallbacks: Number | None = None
    abstained: Number | None = None
    local_only: Number | None = None


class DecisionRows(Struct, frozen=True):
    entries: bytes = b""
    """Decisions as the ledger stores them: see `codec.unpack_copies`."""
    logits: bytes = b""
    """The logits of all the entries, in their order, shuffled by `shuffle_bytes`."""
    inputs: dict[int, bytes] = {}
    """By sequence number."""


class Sender(Struct):
    """The part of a report that is read before its key is checked."""

    device: str
    format: int = FORMAT


class SyncRequest(Struct, kw_only=True):
    """A device's report. Storing one twice changes nothing."""

    format: int = FORMAT
    device: str
    ledger: Word
    run: Word
    """New with each start, so that the hub can tell when two machines use one name."""
    clock: Time
    digest: Word
    profile: Profile | None = None
    after: LogPosition
    until: LogPosition
    """The rows bring the hub from `after` to here. A row numbered up to `after` is a revision."""
    ends: LogPosition
    pruned: Number = 0
    pruned_time: Time = 0.0
    """How far retention has reached."""
    rows: DecisionRows = DecisionRows()
    received: Annotated[list[tuple[Number, Word]], Meta(max_length=MAX_FEEDBACK)] = []
    """The number and id of each `HubFeedback` that the device has handled. The rows show how."""
    accounts: Annotated[dict[Word, AccountReport], Meta(max_length=100)] = {}
    """By cascade."""


class HubFeedback(Struct, frozen=True):
    """Feedback that was given at the hub."""

    number: int
    time: float
    """By the device's clock."""
    label: Label


class BundleInstruction(Struct, frozen=True):
    """Install this bundle, or with `take_back`, return to the release before it."""

    bundle: Annotated[str, Meta(pattern=r"^[0-9a-f]{12}\Z")]
    offer: Word = ""
    take_back: bool = False


class Instructions(Struct, frozen=True, omit_defaults=True):
    """What the hub asks of a device, by cascade."""

    bundles: dict[str, BundleInstruction] | None = msgspec.field(default=None, name="rollouts")
    review_factors: dict[str, Factor] | None = msgspec.field(default=None, name="moved_labels")


class SyncReply(Struct, kw_only=True):
    """The hub's reply, sent once the report is committed."""

    cursor: LogPosition = msgspec.field(name="place")
    """Where to go on from: `until`, or an earlier position if the hub lacks something."""
    digest: str
    """Of the profile that the hub has."""
    feedback: list[HubFeedback] = msgspec.field(default_factory=list, name="returns")
    instructions: Instructions = msgspec.field(default=Instructions(), name="extra")


def shuffle_bytes(floats: bytes) -> bytes:
    """Every number's first byte, then every second, and so on, which compresses far better."""
    return np.frombuffer(floats, np.uint8).reshape(-1, 8).T.tobytes()


def unshuffle_bytes(planes: bytes) -> bytes:
    return np.frombuffer(planes, np.uint8).reshape(8, -1).T.tobytes()
