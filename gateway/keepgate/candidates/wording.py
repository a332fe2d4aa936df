"""A comparison and a history, in words."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from keepgate.candidates.history import Step

_CAUSES = {
    "no_limit": "It has no error budget to be judged by; set guard.limit.",
    "bad_teacher": "True labels show that it is wrong more than twice as often as the budget "
    "allows, however well it agrees with the cloud.",
    "over_budget": "It is over the budget.",
    "keeps_less": "It keeps less than the set in force, which holds the budget.",
    "keeps_more": "It keeps more than the set in force",
    "errs_less": "It keeps as much as the set in force with fewer errors",
    "rival_over_budget": "The set in force is over the budget",
}
_UNREACHABLE = {
    "truth": "Some requests are never drawn for a label; set review.rate above 0.",
    "cloud": "Some requests never reach the cloud, so nothing judges them; set audit.rate above 0, "
    "or judge by true labels if they are local_only.",
}


def explain(result: Mapping[str, Any]) -> str:
    state, finding = result["state"], result["finding"]
    if finding == "unreachable":
        return _UNREACHABLE[result["source"]]
    if not result["requests"] and finding is None:
        return "It has seen no request that was drawn for a label yet."
    if state == "better":
        borne = "bear out its certificate" if result["certified"] else "prove it within the budget"
        text = f"{_CAUSES[finding]}, and the labels {borne}."
    elif finding is None:
        text = "It is not yet shown to be better than the set in force."
    elif state == "worse" or finding == "no_limit":
        text = _CAUSES[finding]
    else:
        text = f"{_CAUSES[finding]}, but the candidate is not yet shown to be within the budget."
    if result["labels"]:
        new, old = (_side(result[name], result["source"]) for name in ("candidate", "in_force"))
        text += f" On {result['labels']:,} labels it keeps {new}, against {old}."
    if state == "undecided" and result["unlabelled"]:
        text += (
            f" {result['unlabelled']:,} answers that it would keep have no label and count as "
            "wrong; label them, or see review.missing."
        )
    return text


def _side(figures: Mapping[str, Any], source: str) -> str:
    kept, error = figures["kept_share"], figures["kept_error"]
    wrong = "wrong" if source == "truth" else "differing from the cloud"
    return f"{kept:.1%}" + ("" if error is None else f" with {error:.1%} {wrong}")


def step_line(step: Step) -> str:
    when = datetime.fromtimestamp(step.time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    what = " ".join(filter(None, [step.event.replace("_", " "), step.set]))
    return f"{when}  {what}{' (automatic)' if step.automatic else ''}: {step.reason}"
