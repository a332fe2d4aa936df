"""The devices that the hub knows: their keys, what they run, and how far they have reported."""

import hashlib
import hmac
import secrets
from dataclasses import dataclass, field, replace

import msgspec

from keepgate.config.hub import NAME_RULE, is_name
from keepgate.core.decision import Decision
from keepgate.core.errors import Forbidden, RequestError, Unauthorized
from keepgate.fleet.hub.ledger import HubLedger
from keepgate.fleet.protocol import AccountReport, CascadeProfile, Profile

DEFAULT_CASCADE = "edge"
COLUMNS = "name, key_digest, revoked, standing"
"""What `device_from` reads."""


class BundleMemory(msgspec.Struct, omit_defaults=True):
    """What a device's profile does not say about one cascade's bundles."""

    offered: str | None = None
    """In the reply to its last report, so it may have installed it since."""
    ran: str | None = None
    kept: bool = False
    """`ran` and `kept` reveal an edit on a device whose keepgate is too old to report edits.

    They are its last bundle, and whether it has ever had a `high` threshold.
    """


class SyncState(msgspec.Struct, omit_defaults=True):
    """How far a device has reported. A stored format: only ever add fields, with a default."""

    seen: float | None = None
    digest: str = ""
    cursors: dict[str, tuple[int, int]] = msgspec.field(default_factory=dict, name="places")
    """How far each of its last few ledgers has been received; the one in use is last."""
    runs: list[str] = []
    """Its last few values of `SyncRequest.run`."""
    skew: float = 0.0
    """Seconds that are added to its times."""
    backlog: int = 0
    missed: int = 0
    """Decisions that were deleted or damaged before the hub could get them."""
    events: dict[str, float] = {}
    """When each event that `attention` reports, such as "wiped", was last seen."""
    accounts: dict[str, AccountReport] = {}
    bundles: dict[str, BundleMemory] = {}
    """By cascade."""


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    key_digest: str | None = None
    revoked: bool = False
    sync_state: SyncState = field(default_factory=SyncState)
    profile: Profile = field(default_factory=Profile)

    @property
    def tags(self) -> dict[str, str]:
        return self.profile.tags

    @property
    def last_seen(self) -> float | None:
        return self.sync_state.seen

    def cascade(self, name: str) -> CascadeProfile | None:
        return next((each for each in self.profile.cascades if each.name == name), None)

    def refusal(self, key: bytes, required: bool) -> Unauthorized | Forbidden | None:
        """A device that has no key is let in only where none is `required`."""
        own = self.key_digest
        if required if own is None else not hmac.compare_digest(_digest(key), own):
            return Unauthorized(
                f"this is not the key of {self.name}; run `keepgate devices add {self.name}` at "
                "the hub, and name the key in hub.key_file",
            )
        if self.revoked:
            return Forbidden(f"{self.name} is revoked; `keepgate devices add` gives a new key")
        return None

    def check_key(self, key: bytes, required: bool) -> None:
        if refusal := self.refusal(key, required):
            raise refusal


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def check_name(name: str) -> str:
    if not is_name(name):
        raise RequestError(f"{name!r:.70} cannot name a device; {NAME_RULE}")
    return name


_SYNC_STATE, _PROFILE = msgspec.json.Decoder(SyncState), msgspec.msgpack.Decoder(Profile)


def device_from(row: tuple[str, str | None, int, str]) -> Device:
    """Without its profile."""
    return Device(row[0], row[1], bool(row[2]), _SYNC_STATE.decode(row[3]))


class DeviceRegistry:
    """`devices` is a copy in memory, safe from any thread. Methods that use the ledger block."""

    def __init__(self, ledger: HubLedger) -> None:
        self.devices: dict[str, Device] = {}
        self._ledger = ledger

    def refresh(self) -> None:
        known, rows = self.devices, self._ledger.read(f"SELECT {COLUMNS} FROM keepgate_devices")
        devices = {}
        for device in map(device_from, sorted(rows)):
            held = known.get(device.name)
            if held is not None and held.sync_state.digest == device.sync_state.digest:
                devices[device.name] = replace(device, profile=held.profile)
            else:
                devices[device.name] = self.find(device.name)
        self.devices = devices

    def find(self, name: str) -> Device:
        """The device as stored now. An unknown one has no key and has never been seen."""
        query = f"SELECT {COLUMNS}, profile FROM keepgate_devices WHERE name = ?"
        rows = self._ledger.read(query, [name])
        if not rows:
            return Device(name)
        device, profile = device_from(rows[0][:4]), rows[0][4]
        return device if profile is None else replace(device, profile=_PROFILE.decode(profile))

    def profile(self, name: str, cascade: str) -> CascadeProfile | None:
        device = self.devices.get(name)
        return device.cascade(cascade) if device else None

    def knows(self, decision: Decision, cascade: str) -> bool:
        """Whether the copy in memory has the config under which this decision was made."""
        own = self.profile(decision.origin, cascade)
        return own is not None and own.config_version == decision.config_version

    def add(self, name: str) -> str:
        """A new key, which replaces any earlier one. Only its hash is stored."""
        key = secrets.token_hex(24)
        with self._ledger.transaction() as session:
            session.execute(
                """INSERT INTO keepgate_devices (name, key_digest) VALUES (?, ?)
                ON CONFLICT (name) DO UPDATE SET key_digest = excluded.key_digest, revoked = 0""",
                [check_name(name), _digest(key.encode())],
            )
        return key

    def revoke(self, name: str) -> None:
        self._change(name, "UPDATE keepgate_devices SET revoked = 1 WHERE name = ?")

    def forget(self, name: str) -> None:
        """The device's decisions stay in the ledger."""
        self._change(
            name,
            "DELETE FROM keepgate_devices WHERE name = ?",
            "DELETE FROM keepgate_returns WHERE device = ?",
        )

    def _change(self, name: str, *statements: str) -> None:
        with self._ledger.transaction() as session:
            query = "SELECT 1 FROM keepgate_devices WHERE name = ?"
            if not session.execute(query, [check_name(name)]).fetchall():
                raise RequestError(f"no device is named {name}; `keepgate devices list` shows all")
            for statement in statements:
                session.execute(statement, [name])
