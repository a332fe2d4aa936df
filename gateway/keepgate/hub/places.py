"""What a report shows about a device's ledger: where it stands, and what was lost on the way."""

import logging
from bisect import bisect_right

from keepgate.hub.arrivals import Arrivals, DeviceClock
from keepgate.hub.roster import Standing
from keepgate.monitor.follower import Cursor
from keepgate.sync.messages import Report

log = logging.getLogger(__name__)

_REMEMBERED = 4
"""Of a device's ledgers, and of its runs."""


def place_of(standing: Standing, report: Report, now: float) -> Cursor:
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


def count_missed(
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
