"""Every route of a hub."""

import asyncio
from typing import Any

import msgspec

from keepgate.core.decision import Scope
from keepgate.core.errors import RequestError, Unavailable, single_item
from keepgate.core.parsing import FEEDBACK as LABELS
from keepgate.http import handlers
from keepgate.http.dashboard import handlers as dashboard
from keepgate.http.dashboard import labelling, review
from keepgate.http.dashboard.sign_in import turn_away
from keepgate.http.router import ADMIN, ANY_KEY, FEEDBACK, OPEN, Route
from keepgate.http.wire.calls import Answer, Call, Refusal, json_answer
from keepgate.hub import pages
from keepgate.hub.bundle_routes import BUNDLE_ROUTES
from keepgate.hub.judges import kind_on
from keepgate.hub.service import Hub
from keepgate.sync import messages

_SENDER = msgspec.msgpack.Decoder(messages.Sender)
_REPORT = msgspec.msgpack.Decoder(messages.Report)
_SYNC_HEADERS = [(b"content-type", messages.CONTENT_TYPE.encode())]


async def sync(hub: Hub, call: Call) -> Answer:
    if call.headers.get(b"content-type") != _SYNC_HEADERS[0][1] or b"origin" in call.headers:
        raise Refusal(415, "only devices post here; add a `hub` section to a device's config")
    try:
        sender = _SENDER.decode(call.body)
        if sender.format > messages.FORMAT:
            raise RequestError("this device's keepgate is newer than the hub's; upgrade the hub")
        await hub.screen(sender.device, call.headers)
        report = _REPORT.decode(call.body)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise RequestError(f"this is not a device's report ({error!s:.200})") from None
    return Answer(200, msgspec.msgpack.encode(await hub.sync(report, call.headers)), _SYNC_HEADERS)


async def feedback(hub: Hub, call: Call) -> Answer:
    items, device = LABELS.from_json(call.body), call.query_value("device")
    if isinstance(items, list):
        return json_answer(await hub.feedback(items, device))
    with single_item():
        return json_answer(await hub.feedback([items], device))


async def stats(hub: Hub, call: Call) -> Answer:
    return json_answer(await hub.stats(call.query_value("model"), call.query_value("device")))


async def _when_current(hub: Hub, work: Any, *arguments: Any) -> Answer:
    await hub.catch_up()
    return dashboard.fresh(await asyncio.to_thread(work, hub, *arguments))


async def fleet(hub: Hub, call: Call) -> Answer:
    return await _when_current(hub, Hub.describe_fleet, call.query_value("model"))


async def readiness(hub: Hub, call: Call) -> Answer:
    """A hub can do nothing without its ledger."""
    try:
        await asyncio.to_thread(hub.ledger.read, "SELECT 1")
    except Unavailable:
        raise Unavailable("the ledger cannot be used; the log has the cause") from None
    return json_answer({"status": "ready"})


async def first_screen(hub: Hub, call: Call) -> Answer:
    return await dashboard.asset(hub, msgspec.structs.replace(call, path={"file": "fleet.html"}))


async def overview(hub: Hub, call: Call) -> Answer:
    model, device, search = map(call.query_value, ("model", "device", "search"))
    return await _when_current(hub, pages.overview, model, device, search or "")


async def cascades(hub: Hub, call: Call) -> Answer:
    verdicts = await asyncio.to_thread(hub.verdicts)
    verdicts.sort(key=lambda each: each["cascade"])
    return dashboard.fresh([each | {"name": each["cascade"]} for each in verdicts])


async def next_review(hub: Hub, call: Call) -> Answer:
    turn = review.TURN.from_json(call.body)
    return await _when_current(hub, pages.next_review, call.query_value("model"), turn)


async def save_label(hub: Hub, call: Call) -> Answer:
    label, replaces, sure = dashboard.read_label(call)
    decision = await asyncio.to_thread(labelling.find, hub.ledger, label.id)
    kind, _ = kind_on(await asyncio.to_thread(hub.roster.find, decision.origin), decision)
    desk = labelling.Desk(hub, hub.ledger, kind, Scope(decision.edge_version, decision.cascade))
    return dashboard.fresh(await labelling.save(desk, label, replaces, sure))


async def list_routes(hub: Hub, call: Call) -> Answer:
    return json_answer([f"{each.method} {each.path}" for each in HUB_ROUTES])


HUB_ROUTES: tuple[Route, ...] = (
    # The handler checks the device's own key.
    Route("POST", messages.PATH, OPEN, sync),
    *BUNDLE_ROUTES,
    Route("POST", "/v1/feedback", FEEDBACK, feedback),
    Route("GET", "/v1/decisions/{id}", ANY_KEY, handlers.decision),
    Route("GET", "/v1/stats", ADMIN, stats),
    Route("GET", "/v1/fleet", ADMIN, fleet),
    Route("GET", "/metrics", ADMIN, handlers.metrics),
    Route("GET", "/healthz", OPEN, handlers.health),
    Route("GET", "/readyz", OPEN, readiness),
    # Pages, and what only they call
    Route("GET", "/docs", ANY_KEY, list_routes),
    Route("GET", "/static/{file}", ANY_KEY, handlers.static_file),
    Route("GET", "/", ADMIN, first_screen, turn_away=turn_away),
    Route("GET", "/review", FEEDBACK + ADMIN, dashboard.review_page, turn_away=turn_away),
    Route("GET", "/dashboard/assets/{file}", FEEDBACK + ADMIN, dashboard.asset),
    Route("GET", "/dashboard/overview", ADMIN, overview),
    Route("GET", "/dashboard/cascades", ADMIN, cascades),
    Route("POST", "/dashboard/review", FEEDBACK + ADMIN, next_review),
    Route("POST", "/dashboard/label", FEEDBACK, save_label),
)
