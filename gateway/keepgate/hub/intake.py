"""Takes in one report: its rows, and the device's new place, in one transaction."""

import logging
from bisect import bisect_right
from dataclasses import replace

import msgspec

from keepgate.config.hub import MAX_TAGS, is_name, is_tag_value
from keepgate.core import clock
from keepgate.core.decision import Decision
from keepgate.core.errors import RequestError
from keepgate.hub import returns
from keepgate.hub.arrivals import Arrivals, DeviceClock, read_rows
from keepgate.hub.labels import apply_early_labels
from keepgate.hub.ledger import HubLedger
from keepgate.hub.roster import COLUMNS, Device, Roster, Standing, device_from
from keepgate.ledger.database import Session, Unstorable
from keepgate.ledger.rows import Reviser, insert_many
from keepgate.monitor.follower import Cursor
from keepgate.sync.messages import Profile, Receipt, Report

log = logging.getLogger(__name__)

_REMEMBERED = 4
"""Of a device's ledgers, and of its runs."""


class Intake:
    def __init__(self, ledger: HubLedger, roster: Roster) -> None:
        self.received = 0
        self._ledger, self._roster = ledger, roster

    def take(self, report: Report, key: bytes, needs_key: bool) -> tuple[Device, Receipt]:
        """Blocks. Raises Refusal unless the key is this device's."""
        known = self._roster.devices.get(report.device)
        if known is None or known.standing.digest != report.digest or known.refusal(key, needs_key):
            known = self._roster.find(report.device)
        # Before any work is done for it. The transaction checks again, against what is stored.
        known.check_key(key, needs_key)
        if report.profile is None and known.standing.digest != report.digest:
            # Rows are filed by the profile, so they wait for it.
            return known, Receipt(place=report.after, digest="")
        profile = known.profile if report.profile is None else _checked(report.profile)
        time = DeviceClock(report.clock, clock.now())
        arrivals = read_rows(report, profile, time)
        try:
            return self._store(report, (key, needs_key), profile, time, arrivals, all_new=True)
        except Unstorable:
            return self._store(report, (key, needs_key), profile, time, arrivals, all_new=False)

    def _store(
        self,
        report: Report,
        access: tuple[bytes, bool],
        profile: Profile,
        time: DeviceClock,
        arrivals: Arrivals,
        all_new: bool,
    ) -> tuple[Device, Receipt]:
        name = report.device
        with self._ledger.transaction() as session:
            device, last, early, waiting = _look_up(session, name)
            device.check_key(*access)
            standing, digest = device.standing, device.standing.digest
            place = _place_of(standing, report, time.now)
            pending = returns.pending(session, name, report.received) if waiting else []
            if Cursor(*report.after).beyond(place):
                resume = Cursor(*map(min, place, report.after))
            else:
                resume = Cursor(*report.until)
                insert_many(session, arrivals.new, all_new and report.after[0] >= place.decisions)
                pending = self._revise(session, report, arrivals.revised, pending, time.now)
                _count_missed(standing, report, place, arrivals, time)
                if early and arrivals.new:
                    with_profile = replace(device, profile=profile)
                    if apply_early_labels(session, self._ledger, with_profile, last, time.now):
                        pending = returns.pending(session, name)
                place = Cursor(*map(max, place, resume))
            standing.places[report.ledger] = place
            standing.seen, standing.skew, standing.digest = time.now, time.skew, report.digest
            standing.backlog = max(report.ends[0] - resume.decisions, 0)
            if time.guessed:
                standing.events["misdated"] = time.now
            _save(session, name, standing, profile if digest != report.digest else None)
        self.received += len(arrivals.new)
        receipt = Receipt(
            place=resume, digest=report.digest, returns=returns.for_device(pending, time.skew)
        )
        return replace(device, profile=profile), receipt

    def _revise(
        self,
        session: Session,
        report: Report,
        revised: list[Decision],
        pending: list[returns.Pending],
        now: float,
    ) -> list[returns.Pending]:
        """Returns the feedback that the device has still to get."""
        if not revised:
            return pending
        reviser = Reviser(session, self._ledger.database.dialect)
        by_id = reviser.by_id(each.id for each in revised)
        own = {id: found for id, found in by_id.items() if found.decision.origin == report.device}
        pending = returns.drop_overtaken(session, pending, revised)
        answered = {id for _, id in report.received}
        awaited = {(each.label.id, each.label.complaint) for each in pending}
        for theirs in revised:
            if (found := own.get(theirs.id)) is not None:
                _merge(found.decision, theirs, theirs.id in answered, awaited)
        reviser.store_changes(own.values(), now)
        return pending


def _merge(
    ours: Decision, theirs: Decision, answered: bool, awaited: set[tuple[str | None, bool]]
) -> None:
    """The device has the last word, once it has seen the hub's feedback."""
    if theirs.cloud_prediction is not None:
        ours.cloud_prediction = theirs.cloud_prediction
        ours.cloud_confidence, ours.agreement = theirs.cloud_confidence, theirs.agreement
    if (ours.id, False) not in awaited and (answered or theirs.label_time is not None):
        ours.label, ours.label_time = theirs.label, theirs.label_time
        ours.judgement, ours.cloud_judgement = theirs.judgement, theirs.cloud_judgement
    if (ours.id, True) not in awaited and (answered or theirs.complaint is not None):
        ours.complaint = theirs.complaint


def _checked(profile: Profile) -> Profile:
    tags = profile.tags
    if len(tags) > MAX_TAGS or not all(is_name(k) and is_tag_value(v) for k, v in tags.items()):
        raise RequestError("the report's tags are not valid; see hub.tags")
    if not all(is_name(each.name) for each in profile.cascades):
        raise RequestError("a cascade's name is too long for a hub; shorten edge.name")
    return profile


def _look_up(session: Session, name: str) -> tuple[Device, int, bool, bool]:
    """The device, the ledger's last decision, and whether any labels are early, or wait for it."""
    query = f"""SELECT {COLUMNS}, (SELECT max(sequence) FROM keepgate_decisions),
        EXISTS (SELECT 1 FROM keepgate_early_labels),
        EXISTS (SELECT 1 FROM keepgate_returns WHERE device = wanted.column1)
        FROM (VALUES (?)) AS wanted LEFT JOIN keepgate_devices ON name = wanted.column1"""
    [row] = session.execute(query, [name]).fetchall()
    device = Device(name) if row[0] is None else device_from(row[:4])
    return device, row[4] or 0, bool(row[5]), bool(row[6])


def _place_of(standing: Standing, report: Report, now: float) -> Cursor:
    """How far the hub has this ledger. Notes what the report shows to have happened."""
    events, runs = standing.events, standing.runs
    is_new_run, is_back = report.run not in runs, report.run in runs[:-1]
    held = standing.places.pop(report.ledger, None)
    place = Cursor(*held or (0, 0))
    if is_back:
        events["cloned"] = now
    elif held is None and standing.places:
        events["wiped"] = now
    elif is_new_run and place.beyond(Cursor(*report.ends)):
        # It will give out sequence numbers again that the hub has passed.
        events["rewound"], place = now, Cursor(*map(min, place, report.after))
    elif Cursor(*report.after).beyond(place):
        events["resent"] = now
    standing.runs = [*(run for run in runs if run != report.run), report.run][-_REMEMBERED:]
    standing.places = dict(list(standing.places.items())[-_REMEMBERED:])
    return place


def _count_missed(
    standing: Standing, report: Report, place: Cursor, arrivals: Arrivals, time: DeviceClock
) -> None:
    start, end = place.decisions, min(report.until[0], report.pruned)
    numbers = sorted(arrivals.numbers + arrivals.damaged) if end > start else []
    deleted = max(end - start - (bisect_right(numbers, end) - bisect_right(numbers, start)), 0)
    damaged = sum(number > start for number in arrivals.damaged)
    if deleted or damaged:
        standing.missed += deleted + damaged
        latest = time.now if damaged else min(report.pruned_time + time.skew, time.now)
        standing.events["gap"] = max(latest, standing.events.get("gap", latest))
        log.warning("%d decisions of %s will never arrive", deleted + damaged, report.device)


def _save(session: Session, name: str, standing: Standing, profile: Profile | None) -> None:
    session.execute(
        """INSERT INTO keepgate_devices (name, standing, profile) VALUES (?, ?, ?)
        ON CONFLICT (name) DO UPDATE SET standing = excluded.standing,
        profile = COALESCE(excluded.profile, keepgate_devices.profile)""",
        [name, msgspec.json.encode(standing).decode(), profile and msgspec.msgpack.encode(profile)],
    )
