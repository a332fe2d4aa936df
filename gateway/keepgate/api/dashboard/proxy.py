"""A proxy's four answers, over all its tasks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from keepgate.api.dashboard import status
from keepgate.api.dashboard.status import Answer, Problem, StatusReply
from keepgate.autopilot.status import upper_percent
from keepgate.core import clock
from keepgate.guard.verdict import Verdict
from keepgate.proxy.service import ProxyService

_FAILURES_IN_A_ROW = 3


@dataclass(frozen=True, slots=True)
class ProxyStatus(StatusReply):
    upstream: str
    tasks: list[dict[str, Any]]
    """As /keepgate/v1/tasks lists them, each with a `summary` in words."""


def _name(task: dict[str, Any]) -> str:
    return f"“{task['title']}”" if task["title"] else str(task["id"])


def proxy_status(service: ProxyService, summary: dict[str, Any], url: str) -> ProxyStatus:
    """Blocks. `url` is where its caller reached it."""
    tasks = summary["tasks"]
    problems = list(_problems(service, summary))
    events = [
        msgspec.structs.replace(event, devices=[f"task {task.record.id}"])
        for task in service.tasks
        if task.cascade is not None
        for event in task.cascade.timeline.read()
    ]
    states = [each["state"] for each in tasks]
    calm = (
        f"Tasks: {states.count('serving')} answered locally, {states.count('learning')} being "
        f"learned, {states.count('relayed')} only relayed."
    )
    changes = status.changes_answer(status.latest_first(events), problems, clock.now(), calm=calm)
    verdict = _verdict(tasks, any(summary["calls"].values()), url)
    local = _local(tasks, summary["calls"], list(service.recently_kept))
    whole = status.status_of(None, verdict, local, changes, problems)
    return ProxyStatus(
        "proxy", [whole], summary["upstream"], [t | {"summary": _describe_task(t)} for t in tasks]
    )


def _verdict(tasks: list[dict[str, Any]], has_calls: bool, url: str) -> Verdict:
    checked = [each for each in tasks if each["differing_bound"] is not None]
    if not checked:
        detail = "A task is a prompt that recurs. Until one is learned, the provider answers all."
        step = f"Point your client at the proxy, as with `export OPENAI_BASE_URL={url}/v1`."
        if has_calls or tasks:
            step = "Keep calling through the proxy; `keepgate status` says what each task lacks."
        return Verdict("unknown", "No task has been checked yet", detail, next_step=step)
    worst = max(checked, key=lambda each: each["differing_bound"] / each["budget"])
    among = ""
    if len(checked) > 1:
        among = f"Of {len(checked)} tasks, this one has used most of its budget. "
    detail = (
        f"With 95% confidence, at most {upper_percent(worst['differing_bound'])} of the calls of "
        f"{_name(worst)} got a local answer that differs from the provider's. The budget is "
        f"{worst['budget'] * 100:g}%. {among}Agreement with the provider is not truth."
    )
    advised = next((t for t in tasks if t["state"] == "serving" and t["next_step"]), None)
    advice = f"For {_name(advised)}: {advised['next_step']}" if advised else None
    return Verdict("holding", "Yes, as far as the provider can tell", detail, next_step=advice)


def _local(tasks: list[dict[str, Any]], calls: dict[str, int], recent: list[bool]) -> Answer:
    """The share is of all calls, which only this process counts. The tasks' counts are stored."""
    kept = sum(each["kept"] for each in tasks)
    amounts = [each["money_saved"] for each in tasks if each["kept"]]
    worth = ""
    if any(amounts):
        least = "at least " if None in amounts else ""
        worth = f", worth {least}${status.money(sum(filter(None, amounts)))} at list prices"
    note = f"In all, the tasks have saved {kept:,} calls{worth}."
    answer = status.local_answer(calls["kept"], sum(calls.values()), "since the start")
    lately = f"Of the latest {len(recent):,} calls, {sum(recent):,} were answered locally."
    return replace(answer, notes=[note, lately] if kept else [])


def _problems(service: ProxyService, summary: dict[str, Any]) -> Iterator[Problem]:
    if (failed := service.failures_in_a_row) >= _FAILURES_IN_A_ROW:
        detail = f"Its last {failed:,} calls failed, and callers get those errors as they are."
        yield Problem("The provider is not answering", detail, status.TRY_PROVIDER)
    if obstacle := summary["obstacle"]:
        step = "Read the proxy's log; `--encoder FOLDER` and `--data DIR` name what it needs."
        yield Problem("Every call is relayed", f"The cause is that {obstacle}.", step)
    for text in summary["warnings"]:
        yield Problem("The config needs a fix", text, f"Correct `{summary['config']}`.")


def _describe_task(task: dict[str, Any]) -> str:
    saved = f", saved ${status.money(task['money_saved'])}" if task["money_saved"] else ""
    reason = f": {task['reason']}" if task["reason"] else ""
    return (
        f"{_name(task)} ({task['id']}): {task['requests']:,} calls, {task['kept']:,} answered "
        f"locally{saved}; {task['state']}{reason}"
    )
