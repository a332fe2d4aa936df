"""The dashboard's page, its files, and the data routes that only it calls."""

import asyncio
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from keepgate.app.service import Service
from keepgate.core.parsing import to_json
from keepgate.http.calls import Refusal
from keepgate.http.dashboard.overview import overview
from keepgate.http.dashboard.review import review_queue

_Threshold = Annotated[float | None, Query(ge=0, le=1)]

# Python's own table can come from the Windows registry, where .js is sometimes plain text.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
}


def _asset(name: str) -> Response:
    bundled = {item.name: item for item in (files("keepgate.http.dashboard") / "assets").iterdir()}
    media_type = _MEDIA_TYPES.get(PurePath(name).suffix)
    if name not in bundled or media_type is None:
        raise Refusal(404, "there is no such file; reload the page")
    return Response(bundled[name].read_bytes(), media_type=media_type, headers=_HEADERS)


def _data(value: Any) -> Response:
    headers = {"cache-control": "no-store"}
    return Response(to_json(value), media_type="application/json", headers=headers)


def dashboard_router(service: Service) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    def page() -> Response:
        return _asset("index.html")

    @router.get("/dashboard/assets/{name}")
    def asset(name: str) -> Response:
        return _asset(name)

    @router.get("/dashboard/overview")
    async def show_overview(request: Request) -> Response:
        demo = getattr(request.app.state, "demo", False)
        return _data({**await overview(service), "demo": demo})

    @router.get("/dashboard/what-if")
    async def show_what_if(low: _Threshold = None, high: _Threshold = None) -> Response:
        """A threshold that is left out is never."""
        return _data(await asyncio.to_thread(service.setup.monitor.what_if, low, high))

    @router.get("/dashboard/review")
    async def show_review_queue() -> Response:
        return _data(await asyncio.to_thread(review_queue, service.setup, service.ledger))

    return router
