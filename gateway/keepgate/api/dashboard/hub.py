"""The hub's first page, and the routes that only its pages call."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from fastapi import Depends, Request, Response

from keepgate.api.dashboard import review, status
from keepgate.api.dashboard.overview import RECENT_DECISIONS, charts_of, cloud_trouble
from keepgate.api.dashboard.routes import STATUS_ROUTE, asset, uncached
from keepgate.api.dashboard.sign_in import PageRoute
from keepgate.api.dashboard.status import Problem, StatusReply
from keepgate.api.routing import (
    ADMIN_KEY,
    FEEDBACK_KEY,
    REVIEW_KEY,
    PostDep,
    new_router,
    running_service,
)
from keepgate.cascade.timeline import Timeline, guard_event
from keepgate.core import clock
from keepgate.core.decision import Scope
from keepgate.core.errors import Unavailable
from keepgate.fleet.hub.attention import list_names
from keepgate.fleet.hub.feedback import kind_for_device
from keepgate.fleet.hub.service import Hub
from keepgate.fleet.hub.summary import FleetSummary
from keepgate.fleet.hub.views import CascadeView
from keepgate.guard.verdict import Verdict

MAX_ROWS = 50
"""The rows of each table on the first screen."""

HubDep = Annotated[Hub, Depends(running_service)]

router = new_router(PageRoute, include_in_schema=False)
status_router = new_router()


@router.get("/", dependencies=ADMIN_KEY)
def first_page(request: Request) -> Response:
    return asset(request, "index.html")


@router.get("/dashboard/overview", dependencies=ADMIN_KEY)
async def show_overview(
    hub: HubDep, model: str = "", device: str = "", search: str = ""
) -> Response:
    return await when_current(hub, lambda: _overview(hub, model or None, device or None, search))


@status_router.get("/v1/status", response_model=StatusReply, **STATUS_ROUTE)
async def show_status(hub: HubDep) -> Response:
    def describe() -> StatusReply:
        views = sorted(hub.views.items())
        screens = (_first_screen(hub, view, hub.fleet(name)) for name, view in views)
        return StatusReply("hub", [each["status"] for each in screens])

    return await when_current(hub, describe)


@router.post("/dashboard/review", dependencies=REVIEW_KEY)
async def next_review(hub: HubDep, request: PostDep, model: str = "") -> Response:
    asked = review.REVIEW_REQUEST.from_json(request.body)
    return await when_current(hub, lambda: _next_review(hub, model, asked))


@router.post("/dashboard/label", dependencies=FEEDBACK_KEY)
async def save_label(hub: HubDep, request: PostDep, replaces: str = "", sure: str = "") -> Response:
    label = review.read_label(request.body)
    decision = await asyncio.to_thread(review.find, hub.ledger, label.id)
    kind, _ = kind_for_device(await asyncio.to_thread(hub.registry.find, decision.origin), decision)
    sink = review.LabelSink(hub, hub.ledger, kind, Scope(decision.edge_version, decision.cascade))
    return uncached(await review.save(sink, label, replaces, bool(sure)))


async def when_current(hub: Hub, describe: Callable[[], Any]) -> Response:
    """Calls `describe` on a thread, once the hub's figures include all that is stored."""
    await hub.catch_up()
    return uncached(await asyncio.to_thread(describe))


def _default_cascade(hub: Hub, model: str | None, device: str | None) -> str:
    """A page that names none gets the device's first, or the fleet's worst."""
    known = hub.registry.devices.get(device or "")
    if model is None and known and known.profile.cascades:
        return known.profile.cascades[0].name
    if model is None and len(hub.views) > 1:
        return str(hub.verdicts()[0]["cascade"])
    return hub.cascade(model)


def _first_screen(hub: Hub, view: CascadeView, fleet: FleetSummary) -> dict[str, Any]:
    stats, now, device = hub.stats_of(view, fleet), clock.now(), view.scope.device
    rollouts = [each for each in hub.rollouts.describe() if each["cascade"] == view.name]
    recorded = Timeline(hub.ledger, view.scope).read()
    events = [each for each in recorded if device is None or device in each.devices]
    events += map(guard_event, view.guard.history() if device else _calibration_events(view))
    events += [event for each in rollouts for event in status.rollout_events(each)]
    timeline, problems = status.latest_first(events), list(status.warning_problems(stats))
    problems += _cloud_problems(hub, view, now)
    verdict = Verdict(**stats["verdict"])
    if verdict.next_step is None and rollouts and (names := rollouts[0]["on_trial"]):
        step = f"Label answers of {list_names(names)} at `/review`: the rollout waits for them."
        verdict = replace(verdict, next_step=step)
    changes = status.cascade_changes(stats, timeline, problems, now, fleet.news())
    found = status.status_of(view.name, verdict, status.hub_local(stats), changes, problems)
    return {"time": now, "stats": stats, "status": found, "timeline": timeline}


def _cloud_problems(hub: Hub, view: CascadeView, now: float) -> list[Problem]:
    """From the latest decisions to arrive, so in a large fleet it may miss a device."""
    by_device = defaultdict(list)
    with suppress(Unavailable):
        for each in hub.ledger.latest(view.scope, RECENT_DECISIONS):
            if each.time >= now - hub.config.monitor.window:
                by_device[each.origin].append(each)
    names = [
        name
        for name, own in sorted(by_device.items())
        if (found := cloud_trouble(own)) and found["reason"] != "cloud_not_configured"
    ]
    if not names:
        return []
    headline = f"The cloud gives no answers on {list_names(names)}"
    detail = "Callers there get a fallback or no answer, which the budget does not cover."
    return [Problem(headline, detail, f"Run `keepgate status` on {names[0]}, which says why.")]


def _calibration_events(view: CascadeView) -> list[dict[str, Any]]:
    """Devices differ and report in turns, so the fleet's traffic alarm means nothing."""
    return [each for each in view.guard.history() if each["alarm"] == "calibration"]


def _overview(hub: Hub, model: str | None, device: str | None, search: str) -> dict[str, Any]:
    name = _default_cascade(hub, model, device)
    view = hub.view(name, device)
    fleet = hub.fleet(name, device)
    wanted = search.strip().casefold()

    def matches(each: str) -> bool:
        tags = map("=".join, fleet.devices[each].tags.items())
        return any(wanted in text.casefold() for text in (each, *tags))

    found = list(filter(matches, fleet.by_urgency()))
    several = len(hub.views) > 1
    return {
        **_first_screen(hub, view, fleet),
        **charts_of(view.monitor),
        "model": name if several else None,
        "picker": several,
        "fleet": {
            "counts": fleet.counts(),
            "matching": len(found),
            "devices": list(map(fleet.device, found[:MAX_ROWS])),
            "tags": fleet.tags(MAX_ROWS),
            "versions": fleet.versions(MAX_ROWS),
            "waiting_labels": hub.waiting_labels(),
            **hub.extras(),
        },
    }


def _next_review(hub: Hub, model: str | None, asked: review.ReviewRequest) -> dict[str, Any]:
    view, item = hub.view(model or next(iter(hub.views))), None
    if decision := review.lease_next(hub.ledger, view.scope, hub.config.monitor.window, asked):
        device = hub.registry.find(decision.origin)
        item = review.item_of(
            decision, kind_for_device(device, decision)[0], device.profile.sends_inputs
        )
        item["device"] = device.name
    names = list(hub.views) if len(hub.views) > 1 else []
    return {"item": item, "model": view.name if names else None, "models": names}
