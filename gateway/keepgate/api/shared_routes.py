"""The routes of a gateway, a hub and a proxy alike: decisions, metrics, liveness and API docs."""

import asyncio
import gzip
from collections.abc import Mapping
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import PurePath

from fastapi import HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import ProcessCollector
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from keepgate.api.errors import json_response
from keepgate.api.models import Health
from keepgate.api.routing import ADMIN_KEY, ANY_KEY, AnyServiceDep, new_router
from keepgate.cascade.metrics import MetricsText
from keepgate.core.messages import DecisionReply

_STATIC = files("keepgate.api") / "static"
_PROCESS = ProcessCollector(registry=None)
_TEXT = MetricsText()
# Python's own table can come from the Windows registry, where .js is sometimes plain text.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}

router = new_router()


@router.get(
    "/v1/decisions/{id}",
    dependencies=ANY_KEY,
    response_model=DecisionReply,
    summary="A past reply, with its label and the cloud's answer once they exist",
)
async def decision(service: AnyServiceDep, id: str) -> Response:
    return json_response(await service.decision(id))


@router.get(
    "/metrics",
    dependencies=ADMIN_KEY,
    response_class=PlainTextResponse,
    summary="The figures, for Prometheus",
)
async def metrics(service: AnyServiceDep) -> Response:
    await service.catch_up()
    text = await asyncio.to_thread(lambda: _TEXT.write([*service.collect(), *_PROCESS.collect()]))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/healthz", summary="The process is alive")
async def health() -> Health:
    return Health(status="ok")


@router.get("/openapi.json", dependencies=ANY_KEY, include_in_schema=False)
async def openapi(request: Request) -> Response:
    prefix = request.get("root_path", "").rstrip("/")
    return json_response(request.app.openapi() | ({"servers": [{"url": prefix}]} if prefix else {}))


@router.get("/docs", dependencies=ANY_KEY, include_in_schema=False)
def docs(request: Request) -> Response:
    return bundled_file(request, _STATIC, "docs.html")


@router.get("/static/{name}", dependencies=ANY_KEY, include_in_schema=False)
def static_file(request: Request, name: str) -> Response:
    return bundled_file(request, _STATIC, name)


def bundled_file(
    request: Request, folder: Traversable, name: str, headers: Mapping[str, str] | None = None
) -> Response:
    """The file `name` or `name.gz` in this folder. Blocks."""
    bundled = {item.name: item for item in folder.iterdir() if item.is_file()}
    sent = {"cache-control": "no-cache", **(headers or {})}
    if name in bundled:
        content = bundled[name].read_bytes()
    elif f"{name}.gz" not in bundled:
        raise HTTPException(404, "there is no such file; reload the page")
    elif "gzip" in request.headers.get("accept-encoding", ""):
        content, sent["content-encoding"] = bundled[f"{name}.gz"].read_bytes(), "gzip"
    else:
        content = gzip.decompress(bundled[f"{name}.gz"].read_bytes())
    return Response(content, 200, sent, _MEDIA_TYPES.get(PurePath(name).suffix, "text/plain"))
