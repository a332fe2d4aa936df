"""The dashboard's pages and files, and the routes that only a gateway's pages call."""

import asyncio
import contextlib
from importlib.resources import files
from typing import Any

from fastapi import Request, Response

from keepgate.api.dashboard import overview, review
from keepgate.api.dashboard.sign_in import PageRoute
from keepgate.api.dashboard.status import StatusReply
from keepgate.api.errors import json_response
from keepgate.api.routing import (
    ADMIN_KEY,
    FEEDBACK_KEY,
    REVIEW_KEY,
    GatewayDep,
    PostDep,
    new_router,
)
from keepgate.api.shared_routes import bundled_file
from keepgate.core.errors import RequestError, Unavailable, UnknownModel
from keepgate.service import Service

_ASSETS = files("keepgate.api.dashboard") / "assets"
_CONTENT_POLICY = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
}

router = new_router(PageRoute, include_in_schema=False)
shared_router = new_router(PageRoute, include_in_schema=False)
"""For a hub and a proxy too."""
status_router = new_router()
STATUS_ROUTE: dict[str, Any] = {
    "dependencies": ADMIN_KEY,
    "summary": "The dashboard's four answers, as `keepgate status` prints them",
}


@shared_router.get("/dashboard/assets/{name}", dependencies=REVIEW_KEY)
def asset(request: Request, name: str) -> Response:
    return bundled_file(request, _ASSETS, name, _CONTENT_POLICY)


@shared_router.get("/review", dependencies=REVIEW_KEY)
def review_page(request: Request) -> Response:
    return asset(request, "review.html")


@router.get("/", dependencies=ADMIN_KEY)
def first_page(request: Request) -> Response:
    return asset(request, "index.html")


@router.get("/dashboard/overview", dependencies=ADMIN_KEY)
async def show_overview(service: GatewayDep, request: Request, model: str = "") -> Response:
    name, proxied = model or _default_cascade(service), hasattr(request.app.state, "relays")
    try:
        shown = await overview.overview(service, name, proxied)
    except (Unavailable, UnknownModel) as error:
        shown = {"status": overview.not_running(name, service.problems.get(name) or str(error))}
    picker = service.named or name not in service.names
    demo = getattr(request.app.state, "demo", None)
    if proxied:
        return uncached({**shown, "model": name, "task": True, "picker": False, "demo": demo})
    return uncached({**shown, "model": name if picker else None, "picker": picker, "demo": demo})


@status_router.get("/v1/status", response_model=StatusReply, **STATUS_ROUTE)
async def show_status(service: GatewayDep) -> Response:
    return uncached(StatusReply("gateway", await overview.statuses(service)))


@router.get("/dashboard/what-if", dependencies=ADMIN_KEY)
async def show_what_if(
    service: GatewayDep, model: str = "", low: str = "", high: str = ""
) -> Response:
    thresholds = _threshold("low", low), _threshold("high", high)
    monitor = service.cascade(model or None).setup.monitor
    return uncached(await asyncio.to_thread(monitor.what_if, *thresholds))


@router.post("/dashboard/review", dependencies=REVIEW_KEY)
async def next_review(service: GatewayDep, request: PostDep, model: str = "") -> Response:
    name, asked = model or _default_cascade(service), review.REVIEW_REQUEST.from_json(request.body)
    setup = service.cascade(name).setup
    queue = await asyncio.to_thread(review.next_item, setup, service.ledger, asked)
    names = service.names if service.named else []
    return uncached({**queue, "model": name if names else None, "models": names})


@router.post("/dashboard/label", dependencies=FEEDBACK_KEY)
async def save_label(
    service: GatewayDep, request: PostDep, replaces: str = "", sure: str = ""
) -> Response:
    label = review.read_label(request.body)
    setup = service.cascade(label.model).setup
    sink = review.LabelSink(service, service.ledger, setup.edge.kind, setup.scope)
    return uncached(await review.save(sink, label, replaces, bool(sure)))


def uncached(value: Any) -> Response:
    return json_response(value, headers={"cache-control": "no-store"})


def _default_cascade(service: Service) -> str:
    """The first one whose config is in force."""
    return min(service.names, key=service.problems.__contains__)


def _threshold(name: str, text: str) -> float | None:
    if not text:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise RequestError(f"{name} must be a number from 0 to 1, or left out for never")
