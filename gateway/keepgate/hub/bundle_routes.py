"""What a device fetches a bundle by. Each handler checks that device's own key."""

import asyncio
import re

import msgspec

from keepgate.http.router import OPEN, Route
from keepgate.http.wire.calls import Answer, Call, Refusal
from keepgate.hub.rollouts.book import Shelf
from keepgate.hub.service import Hub
from keepgate.sync.bundles import PATH

_HEADERS = [(b"content-type", b"application/octet-stream")]
_NAME, _NUMBER = re.compile(r"[0-9a-f]{12,64}"), re.compile(r"[0-9]{1,6}")
_UNKNOWN = "the hub has no such bundle; `keepgate rollout status` lists them"


async def manifest(hub: Hub, call: Call) -> Answer:
    await hub.admit(call.path["device"], call.headers)
    name, found = call.path["name"], None
    if _NAME.fullmatch(name):
        found = await asyncio.to_thread(Shelf(hub.ledger).signed, name)
    if found is None:
        raise Refusal(404, _UNKNOWN)
    return Answer(200, msgspec.msgpack.encode(found), _HEADERS)


async def part(hub: Hub, call: Call) -> Answer:
    await hub.admit(call.path["device"], call.headers)
    name, number, found = call.path["name"], call.path["part"], None
    if _NAME.fullmatch(name) and _NUMBER.fullmatch(number):
        found = await asyncio.to_thread(Shelf(hub.ledger).part, name, int(number))
    if found is None:
        raise Refusal(404, _UNKNOWN)
    return Answer(200, found, _HEADERS)


BUNDLE_ROUTES = (
    Route("GET", PATH + "/{device}/{name}", OPEN, manifest),
    Route("GET", PATH + "/{device}/{name}/{part}", OPEN, part),
)
