"""Compares a candidate with the release in force, on the same labels, and words the result."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from keepgate.config.schema import Config
from keepgate.core import clock
from keepgate.core.decision import Decision, Judgement
from keepgate.core.errors import RequestError
from keepgate.kinds.base import AnswerKind
from keepgate.kinds.judging import judgement_of_other_answer
from keepgate.ledger.protocol import Ledger, ShadowAnswer
from keepgate.monitor.estimator import STRICT_COVERAGE, round_figure
from keepgate.monitor.evidence import Goals, Rows, draw_rows, goals_of, is_evidence
from keepgate.releases.history import Candidate, HistoryEvent
from keepgate.releases.trial import Trial, TrialResult
from keepgate_calibrators.two_sample import ErrorSums

_FINDINGS = {
    "no_limit": "It has no error budget to be judged by; set guard.limit.",
    "bad_teacher": "True labels show that it is wrong more than twice as often as the budget "
    "allows, however well it agrees with the cloud.",
    "over_budget": "It is over the budget",
    "keeps_less": "It keeps less than the release in force, which holds the budget.",
    "keeps_more": "It keeps more than the release in force",
    "errs_less": "It keeps as much as the release in force with fewer errors",
    "rival_over_budget": "The release in force is over the budget",
}
_UNREACHABLE = {
    "truth": "Some requests are never picked for a label; set review.rate above 0.",
    "cloud": "Some requests never reach the cloud, so nothing judges them; set audit.rate above 0, "
    "or judge by true labels if they are local_only.",
}
_UNKNOWN = dict.fromkeys(("kept_share", "kept_error", "kept_error_low", "kept_error_high"))

Row = tuple[Decision, ShadowAnswer]


def trial_name(candidate: Candidate, config: Config) -> str:
    """The key of the shadow's answers. A release that enters the shadow again starts afresh."""
    return config.scope().state_name(f"{candidate.release}/{candidate.since:.3f}")


def compare(
    ledger: Ledger, candidate: Candidate, config: Config, kind: AnswerKind
) -> dict[str, Any]:
    """`config` and `kind` are the candidate's own, so its goal is the one that counts."""
    guard, goals = config.guard, goals_of(config)
    rows = list(ledger.shadow_answers(trial_name(candidate, config)))
    new, old = paired_draws(rows, goals, kind)
    heaviest = 1 / min((answer.min_probability for _, answer in rows), default=1.0)
    trial = Trial(goals, clock.now(), heaviest)
    result: dict[str, Any] = {
        "set": candidate.release,
        "since": candidate.since,
        "origin": candidate.reason,
        "certified": candidate.certified,
        "source": guard.source,
        "limit": guard.limit,
        "requests": len(rows),
        "labels": int((~np.isnan(old["wrong"]) | ~np.isnan(new["wrong"])).sum()),
        "candidate": _figures(trial, new),
        "in_force": _figures(trial, old),
        "unlabelled": int((new["kept"] & np.isnan(new["wrong"])).sum()),
    }
    state, finding, judged = "undecided", None, None
    if guard.limit is None:
        finding = "no_limit"
    elif rows and rows[-1][1].unreachable > 1 - STRICT_COVERAGE:
        finding = "unreachable"
        result["candidate"], result["in_force"] = _UNKNOWN, _UNKNOWN
    elif guard.source == "cloud" and _teacher_is_bad(rows, trial, kind):
        state, finding = "worse", "bad_teacher"
    else:
        state, finding, judged = judge_candidate(trial, new, old)
    safe = judged.deciding.progress if judged and state != "worse" else 0.0
    result |= {"state": state, "finding": finding, "safety_evidence": round(safe, 3)}
    return result | {"message": _explain(result, judged)}


def judge_candidate(trial: Trial, new: Rows, old: Rows) -> tuple[str, str | None, TrialResult]:
    """Better, worse or undecided; what is proved; and how the candidate meets its goals."""
    judged = trial.judge(new)
    if judged.side == "over":
        return "worse", "over_budget", judged
    if (finding := trial.advantage(new, old)) == "keeps_less":
        return "worse", finding, judged
    return "better" if finding and judged.side == "within" else "undecided", finding, judged


def paired_draws(rows: Sequence[Row], goals: Goals, kind: AnswerKind) -> tuple[Rows, Rows]:
    """The candidate's `DRAW` rows, and those of the release in force on the same requests."""
    used = [row for row in rows if is_evidence(row[0], goals)]
    decisions, by_cloud = [decision for decision, _ in used], goals.source == "cloud"
    new = draw_rows(decisions, goals, [_judgement(kind, *row, by_cloud) for row in used])
    new["kept"] = [answer.kept for _, answer in used]
    new["servable"] = [answer.servable for _, answer in used]
    old = draw_rows(decisions, goals)
    return new, old


def _judgement(
    kind: AnswerKind, decision: Decision, answer: ShadowAnswer, by_cloud: bool
) -> Judgement | None:
    # Unknown where only the judging model could decide: it is never asked about a shadow's answer.
    own = by_cloud and answer.prediction != decision.edge_prediction
    if (
        own
        and decision.cloud_prediction is not None
        and kind.needs_model_judge(answer.prediction, decision.cloud_prediction)
    ):
        return None
    with suppress(RequestError):
        return judgement_of_other_answer(kind, decision, answer.prediction, by_cloud)
    return None


def _teacher_is_bad(rows: Sequence[Row], trial: Trial, kind: AnswerKind) -> bool:
    """Whether true labels prove the candidate often wrong, however well it matches the cloud."""
    goals = replace(trial.goals, source="truth", missing_at_random=True)
    labelled = [row for row in rows if is_evidence(row[0], goals)]
    new, _ = paired_draws(labelled, goals, kind)
    # These were drawn for the cloud as well as for a label.
    new["chance"] = [
        (min if each.paired else math.prod)([each.review_chance, each.cloud_chance])
        for each, _ in labelled
    ]
    return trial.is_far_over(new)


def _figures(trial: Trial, rows: Rows) -> dict[str, float | None]:
    if not len(rows):
        return _UNKNOWN
    draws, kept = trial.draws(rows), rows["kept"]
    figures = _UNKNOWN | {"kept_share": round_figure(draws.weight @ kept / draws.weight.sum())}
    judged = kept & ~np.isnan(rows["wrong"])
    if judged.any():
        sums = ErrorSums.of(rows["wrong"][judged] == 0, draws.weight[judged], draws.group[judged])
        known = float(draws.weight @ judged / (draws.weight @ kept))
        low, high = sums.interval
        figures["kept_error"] = round_figure(sums.error)
        figures["kept_error_low"] = round_figure(low * known)
        figures["kept_error_high"] = round_figure(high * known + 1 - known)
    return figures


def _explain(result: Mapping[str, Any], judged: TrialResult | None) -> str:
    state, finding = result["state"], result["finding"]
    if finding == "unreachable":
        return _UNREACHABLE[result["source"]]
    if not result["requests"] and finding is None:
        return "It has seen no request that was picked for a label yet."
    if state == "better":
        text = f"{_FINDINGS[finding]}, and the labels prove it within the budget."
    elif judged and finding == "over_budget":
        text = f"{_FINDINGS[finding]}: {judged.counts}."
    elif finding is None:
        text = "It is not yet shown to be better than the release in force."
    elif state == "worse" or finding == "no_limit":
        text = _FINDINGS[finding]
    else:
        text = f"{_FINDINGS[finding]}, but the candidate is not yet shown to be within the budget."
    if state == "undecided" and judged and judged.deciding is not judged.findings[0]:
        text += f" So far, {judged.counts}."
    if result["labels"]:
        new, old = (
            _describe_side(result[name], result["source"]) for name in ("candidate", "in_force")
        )
        text += f" On {result['labels']:,} labels it keeps {new}, against {old}."
    if state == "undecided" and result["unlabelled"]:
        text += (
            f" {result['unlabelled']:,} answers that it would keep have no label and count as "
            "wrong; label them, or see review.missing."
        )
    return text


def _describe_side(figures: Mapping[str, Any], source: str) -> str:
    kept, error = figures["kept_share"], figures["kept_error"]
    wrong = "wrong" if source == "truth" else "differing from the cloud"
    return f"{kept:.1%}" + ("" if error is None else f" with {error:.1%} {wrong}")


def history_line(entry: HistoryEvent) -> str:
    when = datetime.fromtimestamp(entry.time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    what = " ".join(filter(None, [entry.event.replace("_", " "), entry.release]))
    return f"{when}  {what}{' (automatic)' if entry.automatic else ''}: {entry.reason}"
