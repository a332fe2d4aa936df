"""The result of `learn`, as text and as JSON."""

from dataclasses import replace
from typing import Any

from keepgate.core.class_names import class_name
from keepgate.offline.learn.learn import LearnResult, TeacherQuality
from keepgate.offline.learn.training import MIN_EPISODES
from keepgate.offline.tune import output as tune_output
from keepgate.offline.tune.repeated_tries import share_of_risk
from keepgate.offline.tune.tune import TuneResult

_ANSWERS = {"truth": "labels", "cloud": "cloud answers"}
_FEATURE_NAMES = {
    "embedding": "the model's embedding",
    "inner": "the values that enter the model's last layer",
    "input": "the model's numeric input",
    "scores": "the model's scores",
}
_AGREEMENT = "The promise is about agreement with the cloud, not about being right."


def reason(result: LearnResult) -> str:
    """The outcome in a sentence or two, which the release history also records."""
    text = _obstacle(result) if result.obstacle else _success(result)
    return f"{text} {_AGREEMENT}" if result.source == "cloud" else text


def _promise(result: LearnResult) -> str:
    return f"at most {result.goal.target * 100:.6g}% {tune_output.MEASURE[result.source]}"


def _kept(result: LearnResult) -> float | None:
    return result.tuning.figures.kept if result.tuning and result.tuning.figures else None


def _success(result: LearnResult) -> str:
    before = f"{result.kept_before:.0%}"
    if result.kept_before != result.kept_before_within_goal:
        before += ", over that limit"
    return (
        f"Learned from {result.answers:,} {_ANSWERS[result.source]}: the new head keeps "
        f"{_kept(result):.0%} with {_promise(result)}. Before, it was {before}."
    )


def _obstacle(result: LearnResult) -> str:
    answers, tuning, cloud = _ANSWERS[result.source], result.tuning, result.source == "cloud"
    match result.obstacle:
        case "no_answers" if cloud:
            return (
                "There are no cloud answers with a stored input to learn from yet. For labels, "
                "use --source truth."
            )
        case "no_answers":
            return (
                "There are no labels with a stored input to certify on. Send some, or learn from "
                "the cloud's answers with --source cloud."
            )
        case "no_new_rows":
            return (
                f"All {result.answers:,} {answers} were used for training already, or share an "
                "episode with one that was, so none can certify. Wait for new ones."
            )
        case "too_few_rows":
            return (
                f"{result.new_answers:,} new {answers} are too few to certify {_promise(result)}; "
                "those of one episode count as one, and kept answers count only by their audits. "
                "Wait for more."
            )
        case "too_few_classes":
            return (
                f"Fewer than two classes have {MIN_EPISODES} {answers} from different episodes, "
                "so there is nothing to tell apart yet."
            )
        case "unseen_traffic":
            remedy = "Label kept answers too."
            if cloud:
                remedy = "Kept answers need an audit.rate, and local-only ones need true labels."
            return (
                f"No {answers} speak for {result.unseen:.0%} of the newest traffic, so no head can "
                f"be certified for it. {remedy}"
            )
        case "unfamiliar":
            return (
                f"The held-out inputs are unlike all that the head learned from. Wait for more "
                f"{answers} on such inputs."
            )
        case "bad_teacher":
            assert result.teacher is not None
            return (
                f"The teacher is bad: {_evidence(result.teacher)}. A head that agrees with it "
                "would be wrong too. Mend the cloud, or learn from true labels with --source truth."
            )
        case "not_better":
            return (
                f"A new head would keep {_kept(result):.0%} with {_promise(result)}, which is no "
                f"better than the {result.kept_before_within_goal:.0%} of the release in force."
            )
    assert tuning is not None
    assert tuning.shortfall is not None
    best, error = tuning.shortfall.best_kept, tuning.shortfall.best_error
    seen = "" if best is None or error is None else f" At best it kept {best:.0%} at {error:.1%}."
    remedy = {
        "vetoes": "The policy's vetoes escalate too much; loosen them.",
        "missing_labels": f"{tuning.unlabelled_rows:,} rows have no answer, and count as wrong.",
    }.get(tuning.shortfall.cause, f"More {answers} may help.")
    return (
        f"No head learned from these {result.answers:,} {answers} can be certified for "
        f"{_promise(result)}.{seen} {remedy}"
    )


def _evidence(teacher: TeacherQuality) -> str:
    which = " that the head would keep" * teacher.on_kept
    return (
        f"true labels show the cloud wrong on {teacher.wrong:.1%} of {teacher.labels:,} "
        f"requests{which}"
    )


def _warnings(result: LearnResult, audited: bool) -> list[str]:
    texts, teacher = list(result.warnings), result.teacher
    spellings: dict[str, str] = {}
    for name in [*map(class_name, result.classes), *result.rare_classes]:
        if (first := spellings.setdefault(name.strip().casefold(), name)) != name:
            texts.append(f"{first!r:.50} and {name!r:.50} count as two classes; use one spelling.")
            break
    if result.source == "truth" and teacher is not None:
        texts.append(f"The cloud's answers were not learned from: {_evidence(teacher)}.")
    if result.source == "cloud" and not result.obstacle and teacher is not None:
        texts.append(
            f"The cloud's own mistakes come on top: {_evidence(teacher)}."
            if teacher.labels
            else "No true label has checked the cloud. Send a few, and later runs will."
        )
        if not audited:
            texts.append(
                "audit.rate is 0, so no kept answer will be checked, and no later head can be "
                "certified; set it to 0.05 or so."
            )
    return texts + (result.tuning.warnings if result.tuning else [])


def as_json(result: LearnResult, audited: bool) -> dict[str, Any]:
    """The keys of `tune --json`, and more. Thresholds are given only if they may be used."""
    measure = "error" if result.source == "truth" else "disagreement"
    fields: dict[str, Any] = {
        "version": tune_output.JSON_FORMAT,
        "kept": None,
        f"kept_{measure}": None,
    }
    if result.tuning is not None:
        fields |= tune_output.as_json(result.tuning, result.source)
    if result.obstacle:
        fields |= {"low": None, "high": None}
    teacher = result.teacher
    return fields | {
        "feasible": result.obstacle is None,
        "cause": fields.get("cause") if result.obstacle == "not_certified" else result.obstacle,
        "message": reason(result),
        "reason": reason(result),
        "source": result.source,
        "goal": tune_output.goal_json(result.goal),
        "kept_before": result.kept_before,
        "answers": result.answers,
        "new_answers": result.new_answers,
        "fitted_rows": result.fitted_rows,
        "features": result.head and result.head.features,
        "classes": result.classes,
        "rare_classes": result.rare_classes,
        "try": result.try_number,
        "teacher": teacher and {"labels": teacher.labels, "wrong": teacher.wrong},
        "warnings": _warnings(result, audited),
    }


def as_text(result: LearnResult, audited: bool) -> str:
    parts = [reason(result)]
    if result.tuning is not None and result.obstacle is None:
        parts.append(tune_output.result_text(result.tuning, result.source))
    elif result.obstacle == "not_certified" and result.tuning and result.tuning.shortfall:
        # `learn` has no flag for the fallback limit, which follows a looser target.
        goal = replace(result.goal, fallback_target=None)
        shortfall = result.tuning.shortfall
        nearest = [(replace(each, fallback_target=None), kept) for each, kept in shortfall.nearest]
        parts.append(tune_output.nearest_text(goal, replace(shortfall, nearest=nearest)))
    if result.head is not None and result.tuning is not None:
        parts.append("\n".join(_method(result, result.head.features, result.tuning)))
    parts += [f"Warning: {warning}" for warning in _warnings(result, audited)]
    return "\n\n".join(parts)


def _method(result: LearnResult, features: str, tuning: TuneResult) -> list[str]:
    def listed(names: list[Any]) -> str:
        return ", ".join(class_name(name)[:40] for name in names[:5]) + ", …" * (len(names) > 5)

    classes = result.classes
    lines = [f"Head: {len(classes)} classes ({listed(classes)}), from {_FEATURE_NAMES[features]}."]
    if rare := result.rare_classes:
        lines.append(f"Too rare to be learned yet, so left to the cloud: {listed(rare)}.")
    episodes = f", as {tuning.tested_episodes:,} episodes" if tuning.tested_episodes else ""
    lines.append(
        f"Rows: {result.fitted_rows:,} fit and calibrate the head, and {tuning.tested_rows:,} "
        f"others certify it{episodes}."
    )
    if (number := result.try_number or 1) > 1:
        lines.append(
            f"This is try {number} for a new head, so it was allowed "
            f"1/{1 / share_of_risk(number):.0f} of the risk."
        )
    return lines
