"""Stores devices' reports in groups: their rows and each device's cursor, in one transaction."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from keepgate.config.hub import MAX_TAGS, is_name, is_tag_value
from keepgate.core import clock
from keepgate.core.decision import Decision
from keepgate.core.errors import KeepgateError, RequestError
from keepgate.fleet.hub import feedback
from keepgate.fleet.hub.devices import COLUMNS, Device, DeviceRegistry, check_name, device_from
from keepgate.fleet.hub.ledger import HubLedger
from keepgate.fleet.hub.sync_rows import DeviceClock, ReportRows, count_missed, cursor_of, read_rows
from keepgate.fleet.protocol import Instructions, Profile, SyncReply, SyncRequest
from keepgate.ledger.database import Session, Unstorable, placeholders
from keepgate.ledger.rows import Reviser, insert_many
from keepgate.monitor.follower import Cursor

_WORKERS = 2
"""One worker decodes its reports while the other waits for the database."""
_GROUP_REPORTS = 64
_GROUP_BYTES = 2 * 2**20


@dataclass(slots=True)
class Delivery:
    """A report, and what became of it."""

    report: SyncRequest
    key: bytes
    error: Exception | None = None
    reply: SyncReply | None = None


@dataclass(slots=True)
class _CheckedReport:
    """A report whose key and rows have been checked."""

    delivery: Delivery
    profile: Profile
    time: DeviceClock
    rows: ReportRows


@dataclass(slots=True)
class _Entry:
    """A report within a transaction, which may yet fail."""

    checked: _CheckedReport
    report: SyncRequest
    device: Device
    cursor: Cursor
    """How far the hub had the device's ledger."""
    pending: list[feedback.PendingFeedback] = field(default_factory=list)

    @property
    def is_contiguous(self) -> bool:
        return not Cursor(*self.report.after).beyond(self.cursor)


class Intake:
    def __init__(
        self,
        ledger: HubLedger,
        registry: DeviceRegistry,
        needs_key: bool,
        instruct: Callable[[Device], Instructions],
    ) -> None:
        """`instruct` may add to the device's sync state, which is stored before the reply goes."""
        self.received, self._instruct = 0, instruct
        self._ledger, self._registry, self._needs_key = ledger, registry, needs_key

    def take(self, deliveries: Sequence[Delivery]) -> None:
        """Store reports of different devices. A refused report holds up no other. Blocks."""
        group = []
        for delivery in deliveries:
            try:
                if checked := self._check(delivery):
                    group.append(checked)
            except KeepgateError as error:
                delivery.error = error
        try:
            if group:
                self._store(group, may_copy=True)
        except Unstorable:
            for each in group:
                try:
                    self._store([each], may_copy=False)
                except KeepgateError as error:
                    each.delivery.error = error

    def _check(self, delivery: Delivery) -> _CheckedReport | None:
        report, access = delivery.report, (delivery.key, self._needs_key)
        known = self._registry.devices.get(check_name(report.device), Device(report.device))
        if known.refusal(*access) or not (
            report.profile or known.sync_state.digest == report.digest
        ):
            known = self._registry.find(report.device)
        # Checked before any work is done. The transaction checks again, against what is stored.
        known.check_key(*access)
        if report.profile is None and known.sync_state.digest != report.digest:
            # The profile says which cascade a row belongs to, so ask for the profile first.
            delivery.reply = SyncReply(cursor=report.after, digest="")
            return None
        profile = known.profile if report.profile is None else _valid_profile(report.profile)
        time = DeviceClock(report.clock, clock.now())
        return _CheckedReport(delivery, profile, time, read_rows(report, profile, time))

    def _store(self, group: Sequence[_CheckedReport], may_copy: bool) -> None:
        with self._ledger.transaction() as session:
            found, last, early = _look_up(session, [each.delivery.report.device for each in group])
            entries = [
                entry
                for each in group
                if (entry := self._enter(session, each, *found[each.delivery.report.device]))
            ]
            taken = [each for each in entries if each.is_contiguous]
            new = [decision for each in taken for decision in each.checked.rows.new]
            all_new = may_copy and all(
                each.report.after[0] >= each.cursor.decisions for each in taken
            )
            insert_many(session, new, all_new)
            now = clock.now()
            self._revise(session, taken, now)
            if early and new:
                devices = {each.device.name: each.device for each in taken}
                labelled = feedback.apply_early_labels(session, self._ledger, devices, last, now)
                for each in taken:
                    if each.device.name in labelled:
                        each.pending = feedback.pending(session, each.device.name)
            changed = [each.device.sync_state.digest != each.report.digest for each in entries]
            replies = list(map(_build_reply, entries))
            for each, reply in zip(entries, replies, strict=True):
                reply.instructions = self._instruct(each.device)
            _save(session, [each.device for each in entries], changed)
        self.received += len(new)
        for each, reply in zip(entries, replies, strict=True):
            each.checked.delivery.reply = reply

    def _enter(
        self, session: Session, checked: _CheckedReport, stored: Device, has_feedback: bool
    ) -> _Entry | None:
        delivery, report = checked.delivery, checked.delivery.report
        if refusal := stored.refusal(delivery.key, self._needs_key):
            delivery.error = refusal
            return None
        cursor = cursor_of(stored.sync_state, report, checked.time.now)
        pending = feedback.pending(session, stored.name, report.received) if has_feedback else []
        return _Entry(checked, report, replace(stored, profile=checked.profile), cursor, pending)

    def _revise(self, session: Session, entries: Sequence[_Entry], now: float) -> None:
        reviser = Reviser(session, self._ledger.database.dialect)
        by_id = reviser.by_id(d.id for each in entries for d in each.checked.rows.revised)
        touched = []
        for entry in entries:
            revised = entry.checked.rows.revised
            entry.pending = feedback.drop_superseded_labels(session, entry.pending, revised)
            answered = {id for _, id in entry.report.received}
            awaited = {(each.label.id, each.label.complaint) for each in entry.pending}
            for theirs in revised:
                found = by_id.get(theirs.id)
                if found is not None and found.decision.origin == entry.device.name:
                    _merge(found.decision, theirs, theirs.id in answered, awaited)
                    touched.append(found)
        reviser.store_changes(touched, now)


def _build_reply(entry: _Entry) -> SyncReply:
    """Update the device's sync state, and build its reply."""
    report, sync_state, time = entry.report, entry.device.sync_state, entry.checked.time
    if entry.is_contiguous:
        count_missed(sync_state, report, entry.cursor, entry.checked.rows, time)
        resume = Cursor(*report.until)
    else:
        resume = Cursor(*map(min, entry.cursor, report.after))
    sync_state.cursors[report.ledger] = Cursor(*map(max, entry.cursor, resume))
    sync_state.seen, sync_state.skew, sync_state.digest = time.now, time.skew, report.digest
    sync_state.accounts = report.accounts
    sync_state.backlog = max(report.ends[0] - resume.decisions, 0)
    if time.guessed:
        sync_state.events["misdated"] = time.now
    given = feedback.for_device(entry.pending, time.skew)
    return SyncReply(cursor=resume, digest=report.digest, feedback=given)


def _merge(
    ours: Decision, theirs: Decision, answered: bool, awaited: set[tuple[str | None, bool]]
) -> None:
    """The device's version of a decision wins, once the device has seen the hub's feedback."""
    if theirs.withheld or ours.withheld:
        # A text must never be compared with a placeholder.
        ours.edge_prediction, ours.withheld = theirs.edge_prediction, theirs.withheld
    if theirs.cloud_prediction is not None:
        ours.cloud_prediction = theirs.cloud_prediction
        ours.cloud_confidence, ours.agreement = theirs.cloud_confidence, theirs.agreement
        ours.cloud_version = theirs.cloud_version
    if theirs.cloud_prediction is not None or ours.cloud_prediction is None:
        ours.audit_failure = theirs.audit_failure
    if (ours.id, False) not in awaited and (answered or theirs.label_time is not None):
        ours.label, ours.label_time = theirs.label, theirs.label_time
        ours.judgement, ours.cloud_judgement = theirs.judgement, theirs.cloud_judgement
    if (ours.id, True) not in awaited and (answered or theirs.complaint is not None):
        ours.complaint = theirs.complaint


def _valid_profile(profile: Profile) -> Profile:
    tags = profile.tags
    if len(tags) > MAX_TAGS or not all(is_name(k) and is_tag_value(v) for k, v in tags.items()):
        raise RequestError("the report's tags are not valid; see hub.tags")
    if not all(is_name(each.name) for each in profile.cascades):
        raise RequestError("a cascade's name is too long for a hub; shorten edge.name")
    return profile


def _look_up(
    session: Session, names: Sequence[str]
) -> tuple[dict[str, tuple[Device, bool]], int, bool]:
    """Three things in one query.

    They are each device with whether feedback is queued for it, the last decision's sequence
    number, and whether any label waits for its decision.
    """
    query = f"""SELECT {COLUMNS}, wanted.column1,
        EXISTS (SELECT 1 FROM keepgate_returns WHERE device = wanted.column1),
        (SELECT max(sequence) FROM keepgate_decisions), EXISTS (SELECT 1 FROM keepgate_early_labels)
        FROM (VALUES {placeholders(len(names), "(?)")}) AS wanted
        LEFT JOIN keepgate_devices ON name = wanted.column1"""
    rows = session.execute(query, names).fetchall()
    found = {
        row[4]: (Device(row[4]) if row[0] is None else device_from(row[:4]), bool(row[5]))
        for row in rows
    }
    return found, rows[0][6] or 0, bool(rows[0][7])


def _save(session: Session, devices: Sequence[Device], with_profile: Sequence[bool]) -> None:
    values: list[Any] = []
    for device, wanted in zip(devices, with_profile, strict=True):
        profile = msgspec.msgpack.encode(device.profile) if wanted else None
        values += (device.name, msgspec.json.encode(device.sync_state).decode(), profile)
    if values:
        session.execute(
            f"""INSERT INTO keepgate_devices (name, standing, profile)
            VALUES {placeholders(len(devices), "(?,?,?)")}
            ON CONFLICT (name) DO UPDATE SET standing = excluded.standing,
            profile = COALESCE(excluded.profile, keepgate_devices.profile)""",
            values,
        )


class ReportQueue:
    """Group commit: the reports that arrive during one transaction share the next."""

    def __init__(self, take: Callable[[Sequence[Delivery]], None]) -> None:
        self._take = take
        self._waiting: deque[tuple[Delivery, asyncio.Future[None]]] = deque()
        self._workers: set[asyncio.Task[None]] = set()

    async def deliver(self, delivery: Delivery) -> None:
        self._waiting.append((delivery, done := asyncio.get_running_loop().create_future()))
        self._workers = {each for each in self._workers if not each.done()}
        if len(self._workers) < _WORKERS:
            self._workers.add(asyncio.create_task(self._work()))
        await asyncio.shield(done)

    async def aclose(self) -> None:
        await asyncio.gather(*self._workers)

    async def _work(self) -> None:
        while group := self._next_group():
            deliveries = [delivery for delivery, _ in group]
            try:
                await asyncio.to_thread(self._take, deliveries)
            except Exception as error:
                for each in deliveries:
                    each.error = error
            for _, done in group:
                done.set_result(None)

    def _next_group(self) -> list[tuple[Delivery, asyncio.Future[None]]]:
        group: dict[str, tuple[Delivery, asyncio.Future[None]]] = {}
        size = 0
        while self._waiting and len(group) < _GROUP_REPORTS and size < _GROUP_BYTES:
            report = self._waiting[0][0].report
            if report.device in group:
                break
            group[report.device] = self._waiting.popleft()
            size += len(report.rows.entries) + sum(map(len, report.rows.inputs.values()))
        return list(group.values())
