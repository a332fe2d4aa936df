"""The dashboard's page, its files, and the data routes that only it calls."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

from keepgate.cascade.service import Service
from keepgate.http.calls import Refusal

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
    bundled = {item.name: item for item in (files("keepgate.dashboard") / "assets").iterdir()}
    media_type = _MEDIA_TYPES.get(PurePath(name).suffix)
    if name not in bundled or media_type is None:
        raise Refusal(404, "there is no such file; reload the page")
    return Response(bundled[name].read_bytes(), media_type=media_type, headers=_HEADERS)


def dashboard_router(service: Service) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    def page() -> Response:
        return _asset("index.html")

    @router.get("/dashboard/assets/{name}")
    def asset(name: str) -> Response:
        return _asset(name)

    return router
