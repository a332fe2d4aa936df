"""Autopilot's part of /v1/stats, its verdict and its metrics."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from msgspec import structs
from prometheus_client.core import GaugeMetricFamily, Metric

from keepgate.autopilot.autopilot import Autopilot
from keepgate.core.policy import NEVER
from keepgate.guard.next_steps import WAIT
from keepgate.guard.verdict import Verdict
from keepgate.guard.verdict_caveats import warning_messages
from keepgate.monitor.savings import AutopilotCounts, Savings

NOT_TRUTH = "Agreement with the cloud is not truth."
LABELS_WANTED = 100
_NOTABLE_SHARE = 0.01
_MOSTLY = 0.5
_UNCHECKED = "Within budget, but some answers are unchecked"


class Wording(NamedTuple):
    """The parts of the advice that differ between a gateway and a proxy."""

    send_requests: str
    where_to_label: str
    budget_key: str


GATEWAY_WORDING = Wording(
    "Send requests to `/v1/predict`",
    "in the review queue at `/review` or with `keepgate feedback`",
    "autopilot.budget",
)


def figures(autopilot: Autopilot, savings: Savings) -> dict[str, Any]:
    """Counts cover every replica and restart under this budget. They are null until read."""
    account, outlook = autopilot.account, autopilot.outlook
    counts = savings.under_autopilot(autopilot.budget)
    shown: dict[str, Any] = dict.fromkeys([*AutopilotCounts.__struct_fields__, "differing_bound"])
    if counts is not None:
        shown = {name: getattr(counts, name) for name in AutopilotCounts.__struct_fields__}
        shown["requests"], shown["differing_bound"] = account.differing(counts.requests)
        shown["cloud_calls"] += account.all_repeats
    return {
        "budget": autopilot.budget,
        **shown,
        "balance": account.controller and account.controller.account.balance,
        "learning": autopilot.learning.status(),
        "outlook": outlook and structs.asdict(outlook),
        "note": NOT_TRUTH,
    }


def with_autopilot(
    stats: dict[str, Any], autopilot: Autopilot, savings: Savings, cloud_is_well: bool = True
) -> dict[str, Any]:
    """The stats with autopilot's figures and verdict. A broken budget of true error comes first."""
    stats = _with_account(stats, figures(autopilot, savings))
    return with_next_step(stats, autopilot, cloud_is_well, GATEWAY_WORDING)


def with_next_step(
    stats: dict[str, Any], autopilot: Autopilot, cloud_is_well: bool, wording: Wording
) -> dict[str, Any]:
    verdict, next_step = stats["verdict"], _next_step(stats, autopilot, cloud_is_well, wording)
    if next_step is None or verdict["state"] in ("broken", "defended"):
        return stats
    return stats | {"verdict": stats["verdict"] | {"next_step": next_step}}


def with_accounts(stats: dict[str, Any], by_device: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """A hub's stats, with the account that has used most of its budget.

    Accounts are not added up, since each holds with a confidence of its own.
    """
    if not by_device:
        return stats | {"autopilot": None}
    device, own = max(
        by_device.items(), key=lambda item: (item[1]["differing_bound"] or 0) / item[1]["budget"]
    )
    stats = _with_account(stats, own | {"device": device})
    verdict = stats["verdict"]
    if verdict["state"] == "holding" and (step := _label_step(stats, GATEWAY_WORDING)):
        verdict = verdict | {"next_step": step}
    if len(by_device) > 1 and verdict["state"] in ("holding", "qualified"):
        lead = f"Of {len(by_device):,} devices, {device} has used most of its budget."
        verdict = verdict | {"detail": f"{lead} {verdict['detail']}"}
        if unchecked := [name for name, each in by_device.items() if much_is_unchecked(each)]:
            doubt = (
                f"On {len(unchecked):,} of them, fallbacks or local_only answers went unchecked."
            )
            verdict |= {"state": "qualified", "headline": _UNCHECKED, "doubts": [doubt]}
            verdict["next_step"] = _unchecked_step(by_device[unchecked[0]])
    return stats | {"verdict": verdict}


def _with_account(stats: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    stats = stats | {"autopilot": own}
    if stats["verdict"]["state"] not in ("broken", "defended"):
        stats["verdict"] = asdict(_verdict(stats))
    # The monitor's remedy for these is audit.rate, which autopilot sets.
    moot = ("no_labels", "no_kept_labels")
    warnings = [w for w in stats["warnings"] if not (w["source"] == "cloud" and w["code"] in moot)]
    return stats | {"warnings": warnings}


def _unchecked_step(own: dict[str, Any]) -> str:
    if (own["local_only"] or 0) > (own["fallbacks"] or 0):
        return "Send fewer requests as `local_only`, or label some of them at `/review`."
    return "Find why the cloud gave no answer, with `keepgate check --cloud`."


def much_is_unchecked(own: dict[str, Any]) -> bool:
    unchecked = (own["fallbacks"] or 0) + (own["local_only"] or 0)
    return bool(unchecked > _NOTABLE_SHARE * (own["requests"] or 0))


def upper_percent(share: float) -> str:
    """Rounded up, since it is a bound."""
    steps = 10 if share >= 0.01 else 100
    return f"{math.ceil(round(share * 100 * steps, 6)) / steps:g}%"


def _verdict(stats: dict[str, Any]) -> Verdict:
    own = stats["autopilot"]
    # Stale counts lack the latest fallbacks, and the other replicas' requests.
    if (stale := warning_messages(stats, "all", "stale")) or own["requests"] is None:
        detail = " ".join(stale) or "The ledger is being read."
        return Verdict("unknown", "Unknown: the figures are not current", detail, next_step=WAIT)
    doubts = [*_outside_the_promise(own), *warning_messages(stats, "cloud", "failed_audits")]
    if own["differing_bound"] is None:
        detail = "Figures appear with the first request that the cloud answers."
        return Verdict(
            "unknown",
            "No request has been checked yet",
            detail,
            doubts,
            next_step="Send requests with `POST /v1/predict`.",
        )
    detail = (
        f"With 95% confidence, at most {upper_percent(own['differing_bound'])} of the "
        f"{own['requests']:,} requests so far got a kept answer that differs from the cloud's. "
        f"The budget is {own['budget'] * 100:g}%. {NOT_TRUTH} {_true_error(stats)}"
    )
    if much_is_unchecked(own):
        return Verdict("qualified", _UNCHECKED, detail, doubts, next_step=_unchecked_step(own))
    return Verdict("holding", "Yes, as far as the cloud can tell", detail, doubts)


def _true_error(stats: dict[str, Any]) -> str:
    truth = stats["sources"]["truth"]
    for name, answers in (("overall_error", "all answers"), ("kept_error", "kept answers")):
        if truth[name] is not None:
            low = math.floor(round(truth[f"{name}_low"] * 1000, 6)) / 1000
            high = math.ceil(round(truth[f"{name}_high"] * 1000, 6)) / 1000
            return (
                f"By true labels, {truth[name]:.1%} of {answers} in this window are wrong "
                f"({name.replace('_', ' ')}; 95% interval {low:.1%} to {high:.1%})."
            )
    return "True error is unknown until more answers are labelled."


def _outside_the_promise(own: dict[str, Any]) -> Iterator[str]:
    if count := own["fallbacks"]:
        yield f"{count:,} fallbacks were served without the cloud. The promise leaves them out."
    if count := own["local_only"]:
        yield f"{count:,} requests could not be sent to the cloud. The promise leaves them out."
    if count := own["abstained"]:
        yield f"{count:,} requests got no answer, because the cloud gave none."


def _next_step(
    stats: dict[str, Any], autopilot: Autopilot, cloud_is_well: bool, wording: Wording
) -> str | None:
    own = stats["autopilot"]
    if autopilot.floor.high == NEVER:
        return "Remove `policy.high: never` from the config, so that autopilot may keep answers."
    if not cloud_is_well:
        return (
            "Mend the cloud (`keepgate check --cloud` tries it) or raise its budgets: without it, "
            "no answer can be checked or kept."
        )
    if own["requests"] is None:
        return None
    if own["local_only"] > _MOSTLY * (own["requests"] + own["local_only"]):
        return (
            "Send requests with their input and without `local_only`: autopilot checks and learns "
            "only from those that may go to the cloud."
        )
    if own["balance"] is None:
        return (
            "Mend the database at `ledger.url`: nothing is kept until the error account is stored "
            "there."
        )
    if stats["window"]["status"] == "stale":
        return None
    if advice := _advice(autopilot, wording):
        return advice
    if own["balance"] < 0 and not own["kept"]:
        more = math.ceil(-own["balance"] / own["budget"])
        return (
            f"{wording.send_requests}: the cloud must answer at least {more:,} more before "
            "any is kept."
        )
    return _label_step(stats, wording) if own["kept"] else None


def _label_step(stats: dict[str, Any], wording: Wording) -> str | None:
    if (stats["sources"]["truth"]["labels"] or 0) < LABELS_WANTED:
        return (
            f"Label about {LABELS_WANTED} answers, {wording.where_to_label}, to see the true "
            "error: the cloud can be wrong too."
        )
    return None


def _advice(autopilot: Autopilot, wording: Wording) -> str | None:
    """Why under half is kept, and what budget would keep half."""
    if (outlook := autopilot.outlook) is None or outlook.problem is None:
        return None
    cause = "Even the edge's more confident answers differ from the cloud's too often"
    if outlook.problem == "cloud_inconsistent":
        cause = (
            f"The cloud disagrees with itself on {outlook.cloud_inconsistency:.0%} of repeated "
            "questions, which no edge can match (a temperature of 0 may help)"
        )
    elif outlook.problem == "cannot_rank":
        cause = (
            "The edge cannot rank its errors, since its confidence says little about which "
            "answers differ from the cloud's (another model may help)"
        )
        if outlook.cloud_inconsistency is None:
            # The two look alike until questions have been asked twice.
            cause += ", or else the cloud's answers vary, which has not been tested"
    if outlook.budget_for_half is None:
        return f"{cause}; as things are, no budget is worth having."
    worth = math.ceil(outlook.budget_for_half * 100) / 100
    return f"{cause}; to keep about half, set {wording.budget_key} to about {worth:g}."


def metrics(own: dict[str, Any]) -> Iterator[Metric]:
    for name, key, meaning in (
        ("budget_ratio", "budget", "The share of requests that may differ from the cloud."),
        (
            "differing_bound_ratio",
            "differing_bound",
            f"With 95% confidence, no more of the requests differ from the cloud. {NOT_TRUTH}",
        ),
        ("balance", "balance", "The differences that this replica's account can pay for."),
    ):
        value = math.nan if own[key] is None else own[key]
        yield GaugeMetricFamily(f"keepgate_autopilot_{name}", meaning, value=value)
    counts = GaugeMetricFamily(
        "keepgate_autopilot_requests",
        "Counts under this budget over all replicas, named as in /v1/stats. They overlap.",
        labels=["kind"],
    )
    for name in AutopilotCounts.__struct_fields__:
        if own[name] is not None:
            counts.add_metric([name], own[name])
    yield counts
