"""The hub's app, and the routes that only it has."""

import asyncio
import re
from functools import partial
from typing import Annotated

import msgspec
from fastapi import Depends, FastAPI, HTTPException, Request, Response

from keepgate.api.access import Access, offered_key
from keepgate.api.admission import MakeAccess
from keepgate.api.app import build_app
from keepgate.api.dashboard import hub as dashboard
from keepgate.api.dashboard.hub import HubDep, when_current
from keepgate.api.errors import json_response
from keepgate.api.models import Fleet, Health, Stats
from keepgate.api.native import FEEDBACK_BODY, store_feedback
from keepgate.api.routing import ADMIN_KEY, FEEDBACK_KEY, PostDep, new_router
from keepgate.core.errors import RequestError, Unavailable
from keepgate.core.messages import FeedbackReply
from keepgate.fleet import protocol
from keepgate.fleet.device import bundles
from keepgate.fleet.hub.rollouts.store import RolloutStore
from keepgate.fleet.hub.service import Hub

_SENDER = msgspec.msgpack.Decoder(protocol.Sender)
_REPORT = msgspec.msgpack.Decoder(protocol.SyncRequest)
_DIGEST, _NUMBER = re.compile(r"[0-9a-f]{12,64}"), re.compile(r"[0-9]{1,6}")

router = new_router()
# These check the device's own key, and not an API key.
device_router = new_router(include_in_schema=False)


def hub_app(hub: Hub, make_access: MakeAccess = Access) -> FastAPI:
    summary = "Pools the decisions and labels of a fleet of gateways."
    routers = (router, device_router, dashboard.router, dashboard.status_router)
    return build_app("keepgate hub", summary, routers, lambda: hub, make_access)


@router.post(
    "/v1/feedback",
    dependencies=FEEDBACK_KEY,
    response_model=FeedbackReply,
    openapi_extra=FEEDBACK_BODY,
    summary="Send labels for any device's decisions; feedback by `key` may name its device",
)
async def feedback(hub: HubDep, request: PostDep, device: str = "") -> Response:
    return await store_feedback(request.body, partial(hub.feedback, device=device or None))


@router.get(
    "/v1/stats",
    dependencies=ADMIN_KEY,
    response_model=Stats,
    summary="One cascade's live figures, over the fleet or on one device",
)
async def stats(hub: HubDep, model: str = "", device: str = "") -> Response:
    return json_response(await hub.stats(model or None, device or None))


@router.get(
    "/v1/fleet",
    dependencies=ADMIN_KEY,
    response_model=Fleet,
    summary="The devices, tags, model versions, alarms and rollouts",
)
async def fleet(hub: HubDep, model: str = "") -> Response:
    return await when_current(hub, lambda: hub.describe_fleet(model or None))


@router.get("/readyz", summary="The ledger can be used")
async def readiness(hub: HubDep) -> Health:
    try:
        await asyncio.to_thread(hub.ledger.read, "SELECT 1")
    except Unavailable:
        raise Unavailable("the ledger cannot be used; the log has the cause") from None
    return Health(status="ready")


@device_router.post(protocol.PATH)
async def sync(hub: HubDep, request: PostDep) -> Response:
    headers = request.headers
    if headers.get(b"content-type") != protocol.CONTENT_TYPE.encode() or b"origin" in headers:
        raise HTTPException(415, "only devices post here; add a `hub` section to a device's config")
    key = offered_key(headers)
    try:
        sender = _SENDER.decode(request.body)
        if sender.format > protocol.FORMAT:
            raise RequestError("this device's keepgate is newer than the hub's; upgrade the hub")
        await hub.pre_authenticate(sender.device, key)
        report = _REPORT.decode(request.body)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise RequestError(f"this is not a device's report ({error!s:.200})") from None
    reply = msgspec.msgpack.encode(await hub.sync(report, key))
    return Response(reply, media_type=protocol.CONTENT_TYPE)


async def _rollout_store(hub: HubDep, request: Request, device: str) -> RolloutStore:
    await hub.authenticate(device, offered_key(dict(request.headers.raw)))
    return RolloutStore(hub.ledger)


_StoreDep = Annotated[RolloutStore, Depends(_rollout_store)]


@device_router.get(bundles.BUNDLES_PATH + "/{device}/{name}")
def bundle_manifest(store: _StoreDep, name: str) -> Response:
    found = store.signed(name) if _DIGEST.fullmatch(name) else None
    return _bundle_bytes(None if found is None else msgspec.msgpack.encode(found))


@device_router.get(bundles.BUNDLES_PATH + "/{device}/{name}/{part}")
def bundle_part(store: _StoreDep, name: str, part: str) -> Response:
    valid = _DIGEST.fullmatch(name) and _NUMBER.fullmatch(part)
    return _bundle_bytes(store.part(name, int(part)) if valid else None)


def _bundle_bytes(content: bytes | None) -> Response:
    if content is None:
        raise HTTPException(404, "the hub has no such bundle; `keepgate rollout status` lists them")
    return Response(content, media_type="application/octet-stream")
