"""The guard's rules: when alarms start and end, and when thresholds move. No storage, no clock."""

import numpy as np

from keepgate.core.policy import NEVER, Policy, finite_or_none
from keepgate.core.threads import pause
from keepgate.guard import adapt, alarms, early_warning, episodes
from keepgate.guard.evidence import LiveEvidence
from keepgate.guard.ledger_arrays import (
    Batch,
    RowBuilder,
    apply_corrections,
    in_time_order,
    join,
    keepable,
    pick,
)
from keepgate.guard.settings import GuardSettings
from keepgate.guard.state import EventKind, Freshness, GuardEvent, GuardState
from keepgate.monitor.evidence import Rows

_MAX_HISTORY = 200
_TRAFFIC_ROWS = 2048
_CLOUD_COPES, _CLOUD_FAILS = 0.02, 0.1
"""Shares of the answers no longer kept that the cloud leaves unanswered. Under the first, an alarm
may be contained. Over the second, it fires again."""
_DECISIONS_TO_JUDGE_CLOUD = 100
_SETTLING_ERRORS = 25
"""After a change for the better, fresh labels are few until this many errors are expected."""


def _remember_traffic(state: GuardState, batch: Batch, builder: RowBuilder) -> None:
    new = builder.traffic(batch.traffic)
    traffic = join(state.traffic[-(_TRAFFIC_ROWS - len(new)) :], new)
    kept = int(new["kept"].sum())
    state.kept_probability.note(pick(traffic, traffic["kept"]), kept)
    state.other_probability.note(pick(traffic, ~traffic["kept"]), len(new) - kept)
    state.traffic = traffic
    state.drawn += len(batch.drawn)
    state.kept_draws.add([d.time for d in batch.drawn if d.outcome == "kept"])
    state.other_draws.add([d.time for d in batch.drawn if d.outcome != "kept"])


def _read_labels(state: GuardState, batch: Batch, builder: RowBuilder) -> tuple[Rows, bool]:
    """Apply the batch's corrections. Returns its new labels, and whether a held one changed."""
    held = state.labels
    first_time = [d for id, d in batch.labelled.items() if id not in batch.corrected]
    new = builder.labels(first_time)
    repeats = builder.labels([batch.labelled[id] for id in batch.corrected])
    if builder.settings.label_delay:
        # A label can reach a decision just as it falls due, and so be read from both logs.
        known = np.isin(new["id"], held["id"])
        new, repeats = pick(new, ~known), join(repeats, pick(new, known))
    changed = len(repeats) > 0 and apply_corrections(held, repeats)
    new["stake"] = np.where(
        new["kept"], state.kept_probability.stakes(new), state.other_probability.stakes(new)
    )
    return new, changed


def _forget_oldest(state: GuardState, settings: GuardSettings, policy: Policy) -> None:
    """Cap the labels. Each confidence decile has a quota, or escalations would evict audits."""
    labels = state.labels
    # Room for about 250 errors at the limit, among the answers that the config would keep.
    capacity = int(np.clip(250 / (settings.limit or 1), 5_000, 25_000))
    if len(labels) <= 2.2 * capacity:
        return
    # Otherwise a few long episodes would fill the quotas with too little evidence to end an alarm.
    labels = episodes.subsample_per_episode(labels)
    ranked = np.sort(state.traffic["confidence"][keepable(state.traffic, policy.high)])
    edges = np.unique(ranked[np.arange(1, 10) * len(ranked) // 10]) if len(ranked) else ranked
    shares = np.diff(np.r_[0, np.searchsorted(ranked, edges), len(ranked)]) / max(len(ranked), 1)
    quotas = capacity * np.r_[np.maximum(shares, 0.05) if len(ranked) else 1, 0.5]
    bins = np.searchsorted(edges, labels["confidence"], side="right")
    bins[~keepable(labels, policy.high)] = len(quotas) - 1
    stays = np.zeros(len(labels), dtype=bool)
    for number, size in enumerate(quotas.astype(int)):
        stays[np.flatnonzero(bins == number)[-size:]] = True
    state.labels = pick(labels, stays)


class GuardRules:
    """Updates a `GuardState` from batches. `unsaved` collects the events for the caller."""

    def __init__(
        self,
        settings: GuardSettings,
        configured: Policy,
        state: GuardState,
        evidence: LiveEvidence | None = None,
    ) -> None:
        self.settings, self.configured, self.state = settings, configured, state
        self._evidence = evidence
        self.unsaved: list[GuardEvent] = []
        self._now = 0.0
        # The cloud shares some of the edge's mistakes, so agreement is not quite accuracy.
        self._tolerance = settings.calibration_tolerance * (2 if settings.source == "cloud" else 1)

    @property
    def thresholds(self) -> tuple[float, float]:
        return self.state.raised or (self.configured.low, self.configured.high)

    @property
    def high(self) -> float:
        return self.thresholds[1]

    def unanswered_share(self) -> float | None:
        if self.state.raised is None:
            return None
        return adapt.unanswered_share(self._since_raised(self.state.traffic), self.configured)

    def record(self, now: float, kind: EventKind, alarm: str | None, reason: str) -> None:
        low, high = map(finite_or_none, self.thresholds)
        event = GuardEvent(now, kind, alarm, low, high, reason)
        history = [*self.state.history, event]
        # Counted for each alarm, so that a noisy one cannot push the moves out.
        alike = [index for index, each in enumerate(history) if each.alarm == alarm]
        if len(alike) > _MAX_HISTORY:
            del history[alike[0]]
        self.state.history = history
        self.unsaved = [*self.unsaved[1 - _MAX_HISTORY :], event]

    def absorb(self, batch: Batch, builder: RowBuilder, now: float) -> None:
        state, self._now = self.state, now
        state.cursors = batch.cursors
        if batch.traffic:
            _remember_traffic(state, batch, builder)
            pause()
            self._watch_traffic(batch)
            pause()
        if batch.labelled:
            self._watch_labels(batch, builder)
        if (limit := self.settings.limit) and (state.kept_error.since is not None or state.raised):
            self._review_kept_error(limit)
            self._check_containment()
        if state.calibration.since is not None:
            self._review_calibration()

    def configured_error(self) -> adapt.Estimate:
        """What the configured `high` would let through, on fresh labels."""
        return adapt.kept_error_at(self.configured.high, *self._fresh(), self.high)

    def _note(self, kind: EventKind, alarm: str | None, reason: str) -> None:
        self.record(self._now, kind, alarm, reason)

    def _fresh(self) -> tuple[Rows, Rows]:
        labels, traffic, start = self.state.labels, self.state.traffic, self.state.fresh.start
        return pick(labels, labels["time"] >= start), pick(traffic, traffic["time"] >= start)

    def _since_raised(self, rows: Rows) -> Rows:
        return pick(rows, rows["time"] > self.state.raised_at)

    def _watch_traffic(self, batch: Batch) -> None:
        warning = self.state.early
        since = warning.since
        warning.observe(batch.episode_starts, self._now)
        if since is None and warning.detail:
            self._note("alarm", "traffic", warning.detail)
        elif since is not None and warning.since is None:
            self._note("cleared", "traffic", "the traffic matches its reference again")
            if self.state.kept_error.since is not None:
                self.state.fresh.note_traffic_returned(self._now, self.thresholds)
            if self.state.calibration.since is not None:
                self.state.calibration_fresh.note_traffic_returned(self._now, self.thresholds)
        elif since is not None and self._now - since > early_warning.RELEARN_AFTER:
            self.state.early = early_warning.EarlyWarning()
            self._note("relearned", "traffic", "the change lasted a week, and is the new reference")

    def _watch_labels(self, batch: Batch, builder: RowBuilder) -> None:
        state, settings = self.state, self.settings
        new, corrected = _read_labels(state, batch, builder)
        # While the alarm is on, testing again tells nothing, unless the thresholds can move.
        if settings.limit and (state.kept_error.since is None or settings.action == "adapt"):
            now_kept = new["kept"] & keepable(new, self.high)
            new["kept_error"] = now_kept & (new["time"] >= max(state.fresh.start, state.edited_at))
        if state.calibration.since is None:
            scored = np.isfinite(new["confidence"])
            new["calibration"] = scored & (new["time"] >= state.calibration_fresh.start)
        labels = state.labels = join(state.labels, new)
        state.labels_read += len(new)
        if corrected:
            # A factor cannot be undone, so the alarms count all held labels again.
            new = labels
            state.kept_error.restart()
            state.calibration.restart()
            state.fresh.next_review = state.calibration_fresh.next_review = 0

        level = settings.labels_between_false_alarms
        if settings.limit:
            alarm = alarms.ErrorAlarm.of_gateway(settings.limit, level)
            self._watch_kept_error(alarm, pick(new, new["kept_error"]))
        new = pick(new, new["calibration"])
        if cause := alarms.watch_calibration(
            state.calibration, new, labels, self._recount, self._tolerance, level
        ):
            state.calibration = alarms.AlarmState(self._now, cause.detail)
            state.calibration_fresh = Freshness(cause.onset)
            confidence = cause.labels["confidence"][0]
            state.calibration_confident = bool(confidence >= alarms.HIGH_CONFIDENCE)
            labels["calibration"] = False
            self._note("alarm", "calibration", cause.detail)
        _forget_oldest(state, settings, self.configured)

    def _watch_kept_error(self, alarm: alarms.ErrorAlarm, new: Rows) -> None:
        if not len(new):
            return
        held = self.state.labels
        # Without episodes, a label's factor does not depend on earlier labels.
        rows = pick(held, held["kept_error"]) if held["episode"].any() else new
        if alarm.update(self.state.kept_error, rows, len(new)):
            recount = self._recount()
            recount = recount.where(recount.labels["kept_error"])
            if cause := alarm.confirm(self.state.kept_error, recount, new):
                self._raise_kept_error(cause)

    def _recount(self) -> alarms.Recount:
        state, labels = self.state, in_time_order(self.state.labels)
        excused = self._evidence is not None and self._evidence.goals.missing_at_random
        unanswered, kept = np.zeros(len(labels)), labels["kept"]
        if self.settings.source == "truth" and not excused:
            for draws, rows in ((state.kept_draws, kept), (state.other_draws, ~kept)):
                unanswered[rows] = draws.unanswered(labels["time"][rows])
        return alarms.Recount(labels, unanswered)

    def _raise_kept_error(self, cause: alarms.AlarmCause) -> None:
        state = self.state
        since = state.kept_error.since
        state.kept_error = alarms.AlarmState(self._now if since is None else since, cause.detail)
        state.labels["kept_error"] = False
        state.fresh, state.contained = Freshness(cause.onset), False
        self._note("alarm", "kept_error", cause.detail)
        if self.settings.action == "adapt":
            self.raise_thresholds(self._now)

    def suspects_complaints(self) -> bool:
        state = self.state
        return (
            self.settings.source == "truth"
            and state.raised is None
            and adapt.labels_biased_to_errors(state.labels, state.labels_read, state.drawn)
        )

    def inconclusive(self) -> bool:
        """Whether the labels may look like a breach only because of which draws got one."""
        state = self.state
        if state.kept_error.since is None:
            return state.kept_error.statistic >= self.settings.labels_between_false_alarms
        if self._evidence is None or state.raised:
            return False
        return not self._evidence.confirms_alarm(state.fresh.start)

    def raise_thresholds(self, now: float) -> None:
        if self.suspects_complaints() or self.inconclusive():
            return
        self._now = self.state.raised_at = now
        self.state.fresh.better_than = None
        self._recertify("kept error passed the limit", *self._fresh())

    def _time_to_review(self, fresh: Freshness) -> bool:
        """True if enough labels have come for another review. If so, move past any change point."""
        state = self.state
        if state.labels_read < fresh.next_review:
            return False
        labels = pick(state.labels, state.labels["time"] >= fresh.start)
        fresh.next_review = state.labels_read + int(np.clip(len(labels) // 20, 5, 100))
        if (change := adapt.last_change(labels, self.high)) and change[0] > fresh.start:
            fresh.start, fresh.next_certificate = change[0], 0
            fresh.better_than = self.thresholds if change[1] else None
        return True

    def _review_calibration(self) -> None:
        state = self.state
        if not self._time_to_review(state.calibration_fresh):
            return
        fresh = pick(state.labels, state.labels["time"] >= state.calibration_fresh.start)
        if alarms.calibrated_again(fresh, state.calibration_confident, self._tolerance):
            state.calibration = alarms.AlarmState()
            self._note("cleared", "calibration", "fresh labels match their confidence again")

    def _review_kept_error(self, limit: float) -> None:
        state = self.state
        start = state.fresh.start
        if not self._time_to_review(state.fresh):
            return
        if state.raised and state.labels_read >= state.fresh.next_certificate:
            trend = "the error fell" if state.fresh.better_than else "the error rose"
            cause = "more labels" if state.fresh.start == start else trend
            self._drop_labels_before_alarm()
            self._recertify(cause, *self._fresh())
        error = self.configured_error()
        detail = f"at the configured thresholds, kept error is {error}"
        if state.kept_error.since is None:
            if state.raised and error.lower > limit:
                state.kept_error.since, state.kept_error.detail = self._now, detail
                state.contained, state.fresh.traffic_returned = True, False
                self._note("contained", "kept_error", detail)
        elif error.within(limit):
            state.kept_error, state.contained = alarms.AlarmState(), False
            state.labels["kept_error"] = False
            self._note("cleared", "kept_error", detail)
        elif state.raised and not state.contained:
            self._try_containment(limit)

    def _drop_labels_before_alarm(self) -> None:
        """The onset is only an estimate, so labels before the alarm count only while few follow."""
        state, labels = self.state, self._fresh()[0]
        later = labels["time"][keepable(labels, self.configured.high)] > state.raised_at
        if 2 * (~later).sum() < later.sum():
            state.fresh.start = max(state.fresh.start, state.raised_at)

    def _recertify(self, cause: str, labels: Rows, traffic: Rows) -> None:
        state, limit = self.state, self.settings.limit
        assert limit is not None
        before = self.thresholds
        low, high = adapt.recertify(labels, traffic, self.settings, self.configured, self.high)
        counted = pick(labels, keepable(labels, self.configured.high))
        state.fresh.next_certificate = state.labels_read + int(np.clip(len(labels) // 4, 20, 1000))
        certified, earlier = high, state.fresh.better_than
        if earlier and episodes.count(counted) * limit < _SETTLING_ERRORS:
            # Having few labels since things got better is no reason to keep less than before.
            low, high = min(low, earlier[0]), min(high, earlier[1])
        raised = None if high == self.configured.high else (low, high)
        if raised == state.raised or (raised and not adapt.worth_moving(before, raised, traffic)):
            return
        state.raised = raised
        if high != certified:
            found = "are too few, so the last threshold certified on worse traffic applies"
        elif state.raised is None:
            found = "certify the configured thresholds again"
        elif high == NEVER:
            found = "certify no threshold, so nothing is kept"
        else:
            found = f"certify kept error of at most {limit * 100:g}% from {high:.4f} up"
        if state.raised and low < high:
            found += f"; answers from {low:.4f} up may fall back"
        evidence = f"{len(counted)} fresh labels{episodes.episode_count_phrase(counted)}"
        self._note("moved", "kept_error", f"{cause}: {evidence} {found}")

    def _try_containment(self, limit: float) -> None:
        labels, traffic = map(self._since_raised, self._fresh())
        if len(traffic) < _DECISIONS_TO_JUDGE_CLOUD:
            return
        error = adapt.kept_error_at(self.high, labels, traffic, self.high)
        if error.within(limit) and (self.unanswered_share() or 0) <= _CLOUD_COPES:
            self.state.contained = True
            reason = f"at the raised thresholds, kept error is {error}; the cloud answers the rest"
            self._note("contained", "kept_error", reason)

    def _check_containment(self) -> None:
        state = self.state
        if not state.contained:
            return
        if state.raised is None:
            state.contained = False
        elif self.high == NEVER:
            state.contained = False
            self._note("alarm", "kept_error", "no threshold is shown to be safe any more")
        elif (share := self.unanswered_share() or 0) > _CLOUD_FAILS:
            state.contained = False
            reason = f"the cloud did not answer {share:.0%} of the answers that are no longer kept"
            self._note("alarm", "kept_error", reason)
