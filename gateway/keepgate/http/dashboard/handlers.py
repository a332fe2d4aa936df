"""The dashboard's page, its files, and the data that only it asks for."""

import asyncio
import contextlib
from importlib.resources import files
from typing import Any

from keepgate.app.service import Service
from keepgate.core.errors import RequestError, Unavailable, UnknownModel
from keepgate.core.parsing import to_json
from keepgate.http.dashboard import picker
from keepgate.http.dashboard.overview import overview
from keepgate.http.dashboard.review import review_queue
from keepgate.http.wire.calls import JSON_HEADERS, Answer, Call
from keepgate.http.wire.files import file_answer

_ASSETS = files("keepgate.http.dashboard") / "assets"
_CONTENT_POLICY = (
    b"content-security-policy",
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    b"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'; trusted-types 'none'",
)


async def asset(service: Service, call: Call) -> Answer:
    name = call.path["file"] or "index.html"
    return await asyncio.to_thread(file_answer, _ASSETS, name, call, [_CONTENT_POLICY])


async def show_overview(service: Service, call: Call, demo: bool = False) -> Answer:
    # A page that names no cascade gets the first sound one, and then keeps to it.
    name = call.query_value("model") or min(service.names, key=service.problems.__contains__)
    try:
        shown = await overview(service, name)
    except (Unavailable, UnknownModel) as error:
        shown = {"verdict": picker.not_running(service.problems.get(name) or str(error))}
    offered = service.named or name not in service.names
    return _data({**shown, "model": name if offered else None, "picker": offered, "demo": demo})


async def show_cascades(service: Service, call: Call) -> Answer:
    return _data(await picker.choices(service))


async def show_what_if(service: Service, call: Call) -> Answer:
    low, high = _threshold(call, "low"), _threshold(call, "high")
    monitor = service.cascade(call.query_value("model")).setup.monitor
    return _data(await asyncio.to_thread(monitor.what_if, low, high))


async def show_review_queue(service: Service, call: Call) -> Answer:
    setup = service.cascade(call.query_value("model")).setup
    return _data(await asyncio.to_thread(review_queue, setup, service.ledger))


def _data(value: Any) -> Answer:
    return Answer(200, to_json(value), [*JSON_HEADERS, (b"cache-control", b"no-store")])


def _threshold(call: Call, name: str) -> float | None:
    if (text := call.query_value(name)) is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise RequestError(f"{name} must be a number from 0 to 1, or left out for never")
