"""What a chunk of the logs adds to the window's totals. Table names are a stored format."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import structs

from keepgate.cloud.protocol import is_outage
from keepgate.core.decision import Decision, Grade, Judgement
from keepgate.monitor.bursts import NEIGHBOURS
from keepgate.monitor.judge_agreement import CELLS, agreement_table_index
from keepgate.monitor.rows import THRESHOLDS, DecisionColumns, Entry, Indexes
from keepgate.monitor.settings import MonitorSettings
from keepgate.monitor.sources import (
    PROBABILITY_FIELD,
    as_kept_sample,
    drawn_judgement,
    has_feedback,
    is_served_audit,
    was_drawn,
)
from keepgate.monitor.totals import BUCKETS, EVERY_SLICE, Blocks
from keepgate_calibrators.metrics import bin_index, width_edges
from keepgate_calibrators.scores import Floats

HISTOGRAM_EDGES = width_edges(20)

_USUAL_CLOUD_ERROR = 0.05
"""For the probability that a disagreement is the edge's fault. A poor guess adds only variance."""
_WRONG = np.array([[not each.correct, not each.correct_tool] for each in Grade], dtype=float)


def _bins(confidence: Floats, edges: Floats) -> Indexes:
    """One bin past the last holds the answers that have no confidence."""
    return np.where(np.isnan(confidence), len(edges) - 1, bin_index(confidence, edges))


def _inverse(probability: Floats) -> Floats:
    return np.divide(1, probability, out=np.zeros_like(probability), where=probability > 0)


def _probability_of_both(rows: DecisionColumns) -> Floats:
    review, cloud = rows.column("review_chance"), rows.column("cloud_chance")
    return np.where(rows.column("paired"), np.minimum(review, cloud), review * cloud)


def _has_any_label(each: Decision) -> bool:
    """Feedback, a complaint, or a cloud answer."""
    return has_feedback(each) or each.agreement is not None or each.complaint is not None


def kept_samples(entries: Sequence[Entry]) -> list[Entry]:
    """The served audits among these, as draws from the kept answers."""
    return [
        (as_kept_sample(each), name, sign)
        for each, name, sign in entries
        if each.budget is not None and is_served_audit(each)
    ]


def _grades(judgements: Sequence[Judgement]) -> Indexes:
    return np.array([each.grade for each in judgements], dtype=np.intp)


def _label_sums(weight: Any, confidence: Floats, wrong: Floats) -> list[Any]:
    """The columns of `SumColumn`."""
    squared = weight**2
    call, tool = wrong.T
    rated = weight * np.nan_to_num(confidence)
    return [1, weight, squared, rated, weight * call, squared * call, weight * tool, squared * tool]


class TotalsDelta:
    """What some decisions add to each bucket, or take from it."""

    def __init__(self, settings: MonitorSettings) -> None:
        self.buckets: dict[int, Blocks] = {}
        self._settings = settings
        self._width = settings.window / BUCKETS
        self._edges = width_edges(settings.bins)

    def _rows(self, entries: Sequence[Entry]) -> DecisionColumns:
        return DecisionColumns(entries, self._width, self.buckets)

    def traffic(self, entries: Sequence[Entry]) -> None:
        """Add what is known of a decision when it is made, and never changes."""
        if not entries:
            return
        rows = self._rows(entries)
        confidence = rows.column("confidence")
        columns = [1, ~np.isnan(confidence), np.nan_to_num(confidence)]
        rows.add("traffic", columns)
        rows.add("thresholds", columns, rows.threshold_bins(confidence), len(THRESHOLDS) + 1, False)
        rows.add("histogram", [1], _bins(confidence, HISTOGRAM_EDGES), len(HISTOGRAM_EDGES), False)
        # As a maximum: how long before its bucket's end the earliest decision was made.
        rows.add("lead/peak", [self._width - rows.time % self._width], by_slice=False)
        rows.count_names("reason")
        rows.count_names("cloud_failure")
        for source, drawn_field in (("truth", "review"), ("cloud", "cloud_drawn")):
            probability = rows.column(PROBABILITY_FIELD[source])
            reachable, inverse = probability > 0, _inverse(probability)
            drawn = rows.column(drawn_field) * reachable
            rows.add(f"{source}/draw", [drawn, reachable, inverse])
            rows.add(f"{source}/drawn", [drawn, drawn * inverse], by_slice=False)
        if audits := kept_samples(entries):
            rows = self._rows(audits)
            rows.add("cloud/draw", [1, 0, 0])
            rows.add("cloud/drawn", [1, 1 / rows.column("cloud_chance")], by_slice=False)
            # A cloud may fail on just the inputs on which it would differ.
            failed = [e for e in audits if e[0].cloud_failure and not is_outage(e[0].cloud_failure)]
            self._add_unjudged("cloud", failed)

    def labels(self, entries: Sequence[Entry]) -> None:
        """Add to every table that a label or a cloud answer affects."""
        entries = [entry for entry in entries if _has_any_label(entry[0])]
        if audits := kept_samples(entries):
            # Each stands for itself, and for kept answers.
            entries = audits + [
                (structs.replace(d, cloud_chance=1.0) if is_served_audit(d) else d, name, sign)
                for d, name, sign in entries
            ]
        truth, cloud, both, unjudged, excluded, dependent = (list[Entry]() for _ in range(6))
        for entry in entries:
            each = entry[0]
            if audited := drawn_judgement(each, "cloud") is not None:
                cloud.append(entry)
            feedback = has_feedback(each)
            if reviewed := feedback and was_drawn(each, "truth"):
                (unjudged if each.judgement is None else truth).append(entry)
                if each.cloud_judgement is not None and was_drawn(each, "cloud"):
                    both.append(entry)
            if each.complaint is not None or (feedback and not reviewed):
                excluded.append(entry)
            if (audited and each.paired) or (
                reviewed and each.judgement is not None and each.episode is not None
            ):
                dependent.append(entry)
        if judged_twice := [
            entry for entry in entries if agreement_table_index(entry[0]) is not None
        ]:
            cells = np.array([agreement_table_index(entry[0]) for entry in judged_twice])
            self._rows(judged_twice).add("judge", [1], cells, CELLS, False)
        if dependent:
            self._add_dependence(self._rows(dependent))
        if truth:
            rows = self._rows(truth)
            arrived = np.fmax(rows.column("label_time"), rows.time)
            self._add_source("truth", rows, rows.values("judgement"), arrived)
            rows.add("truth/delay", [arrived - rows.time])
        if cloud:
            rows = self._rows(cloud)
            self._add_source("cloud", rows, rows.values("agreement"), rows.time)
        if both:
            rows = self._rows(both)
            wrong = _WRONG[_grades(rows.values("cloud_judgement"))]
            weight = 1 / _probability_of_both(rows)
            rows.add_episodes("both", [weight, *(weight * wrong.T)])
            rows.add("both", _label_sums(weight, np.zeros(len(both)), wrong))
            rows.add("both/peak", [weight, rows.time])
        self._add_unjudged("truth", unjudged)
        if excluded:
            rows = self._rows(excluded)
            complaints = [each.complaint is not None for each in rows.decisions]
            undrawn = [has_feedback(each) and not each.review for each in rows.decisions]
            rows.add("apart", [np.array(complaints), np.array(undrawn), 0])

    def _add_unjudged(self, source: str, entries: Sequence[Entry]) -> None:
        """Draws whose lack of a judgement is not random, so that no label can stand for them."""
        if entries:
            rows = self._rows(entries)
            columns = [1, 1 / rows.column(PROBABILITY_FIELD[source])]
            bins = rows.threshold_bins(rows.column("confidence"))
            rows.add(f"{source}/unjudged", columns)
            rows.add(f"{source}/unjudged/thresholds", columns, bins, len(THRESHOLDS) + 1, False)

    def _add_dependence(self, rows: DecisionColumns) -> None:
        """For the true labels that are in episodes, and the audits that were paired with them."""
        truths = [drawn_judgement(each, "truth") for each in rows.decisions]
        clouds = [
            drawn_judgement(each, "cloud") if each.paired else None for each in rows.decisions
        ]
        weight = _inverse(rows.column("review_chance")) * [each is not None for each in truths]
        wrong = _WRONG[[each.grade if each else Grade.RIGHT for each in truths]]
        audited = np.array([each is not None for each in clouds])
        differs = np.array([each is not None and not each.grade.correct for each in clouds])
        sample = audited * _inverse(rows.column("cloud_chance"))
        part = audited * rows.column("review") * _inverse(_probability_of_both(rows))
        uncertainty = 1 - np.nan_to_num(rows.column("confidence"))
        proxies = np.array(
            [audited, differs, differs * uncertainty / (uncertainty + _USUAL_CLOUD_ERROR)]
        )
        columns = [weight, *(weight * wrong.T), *(sample * proxies), *(part * proxies)]
        rows.add_episodes("truth", columns)
        if audited.any():
            lone = [each * ~rows.in_episode for each in columns]
            rows.add_matrix("truth/control", [columns, *([a * b for b in columns] for a in lone)])

    def repeats(self, marked: Sequence[tuple[Decision, bool, bool]]) -> None:
        """Kept answers, with whether each input is like a near one, and like a far one."""
        if marked:
            decisions, near, far = zip(*marked, strict=True)
            rows = self._rows([(each, EVERY_SLICE, 1) for each in decisions])
            rows.add("repeats", [1, np.array(near), np.array(far)])

    def runs(self, numbered: Sequence[tuple[int, Decision, int]]) -> None:
        """Kept answers with no episode, each with its sequence number and its sign."""
        for source in PROBABILITY_FIELD:
            judged = [
                (number // NEIGHBOURS, (each, EVERY_SLICE, sign), judgement)
                for number, each, sign in numbered
                if (judgement := drawn_judgement(each, source)) is not None
            ]
            if judged:
                spans, entries, judgements = zip(*judged, strict=True)
                rows, columns = self._rows(entries), [np.ones(len(judged))]
                columns.append(_WRONG[_grades(judgements), 0])
                rows.add(f"{source}/runs", columns)
                rows.add_groups(f"{source}/runs", np.array(spans), columns)

    def late(self, entries: Sequence[Entry]) -> None:
        """Labels for decisions that had left the window; each entry is dated by its arrival."""
        if entries:
            self._rows(entries).add("apart", [0, 0, 1])

    def _add_source(
        self, source: str, rows: DecisionColumns, judgements: list[Judgement], arrived: Floats
    ) -> None:
        grades, weight = _grades(judgements), 1 / rows.column(PROBABILITY_FIELD[source])
        wrong, bins = _WRONG[grades], len(self._edges)
        confidence, raw = rows.column("confidence"), rows.column("raw_confidence")
        sums = _label_sums(weight, confidence, wrong)
        rows.add(source, sums, _bins(confidence, self._edges), bins)
        if source == "cloud":
            rows.add_episodes(source, [weight, *(weight * wrong.T)])
        rows.add(f"{source}/peak", [weight, arrived])
        by_threshold = rows.threshold_bins(confidence)
        rows.add(f"{source}/thresholds", sums, by_threshold, len(THRESHOLDS) + 1, False)
        raw_sums = _label_sums(weight, raw, wrong)
        rows.add(f"{source}/raw", raw_sums, _bins(raw, self._edges), bins, False)

        if source == "cloud" and any(rows.values("budget")):
            # A served audit is in two outcomes. These tables let it count as one label.
            twice = [np.array([d.outcome == "kept" and bool(d.budget) for d in rows.decisions])]
            rows.add("cloud/twice", twice, _bins(confidence, self._edges), bins)
            rows.add("cloud/twice/raw", twice, _bins(raw, self._edges), bins, False)
            rows.add("cloud/twice/thresholds", twice, by_threshold, len(THRESHOLDS) + 1, False)

        detailed = np.array([each.detailed for each in judgements])
        if detailed.any():
            rows.add(f"{source}/results", [detailed, detailed * weight], grades, len(Grade))
        for name in self._settings.max_miss:
            member = np.array([name in (each.names or ()) for each in judgements])
            omitted = np.array([name not in each.given_names for each in judgements])
            missed = omitted & (np.array(rows.outcomes) == "kept")
            sums = _label_sums(weight, confidence, np.column_stack([missed, missed]))
            rows.add(f"{source}/miss/{name}/sums", [member * column for column in sums])
            mass = member * weight
            rows.add_episodes(f"{source}/miss/{name}/sums", [mass, mass * missed, mass * missed])
            # Called wrong with no label: it may have been this class.
            maybe = omitted & np.array([each.names is None for each in judgements])
            if maybe.any():
                rows.add(f"{source}/miss/{name}/maybe", [maybe * column for column in sums])
