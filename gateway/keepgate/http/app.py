"""The FastAPI application: every route that only reads."""

import asyncio
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException

from keepgate.app.service import Service
from keepgate.cascade.setup import example_input
from keepgate.core.errors import KeepgateError
from keepgate.core.messages import DecisionReply
from keepgate.http import openapi, pages
from keepgate.http.calls import Answer, Refusal, error_answer, json_answer
from keepgate.http.dashboard.routes import dashboard_router
from keepgate.http.handlers import find_handler
from keepgate.http.oip.routes import infer_path, oip_router


def respond(answer: Answer) -> Response:
    headers = {name.decode(): value.decode() for name, value in answer.headers}
    return Response(answer.body, answer.status, headers)


def create_app(service: Service) -> FastAPI:
    # keepgate contacts only what its config names, whatever the environment says.
    no_exporters: Any = {"auto_configure": False}
    app = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False, telemetry=no_exporters)
    registry = CollectorRegistry()
    registry.register(service)
    ProcessCollector(registry=registry)

    @app.get("/v1/decisions/{id}", responses=openapi.responses(DecisionReply))
    async def show_decision(id: str) -> Response:
        """A past reply, with its label and the cloud's answer once they exist."""
        return respond(json_answer(await service.decision(id)))

    @app.get("/v1/stats")
    async def show_stats() -> Response:
        """Live figures for the window, by source. Null means unknown."""
        return respond(json_answer(await service.stats()))

    @app.get("/metrics", response_class=Response)
    async def show_metrics() -> Response:
        """The same figures, for Prometheus."""
        await service.catch_up()
        text = await asyncio.to_thread(generate_latest, registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz")
    async def check_health() -> dict[str, str]:
        """The process is alive."""
        return {"status": "ok"}

    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz")
    async def check_readiness() -> dict[str, str]:
        """The model is loaded. The cloud and the ledger may be down: answers go on without them."""
        return {"status": "ready"}

    app.include_router(oip_router(service))
    app.include_router(pages.router)
    app.include_router(dashboard_router(service))

    async def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = _routing_refusal(service, request, error)
        elif isinstance(error, RequestValidationError):
            problem = error.errors()[0]
            error = Refusal(400, f"{problem['loc'][-1]}: {problem['msg']}")
        return respond(error_answer(error))

    for kind in (KeepgateError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, explain)

    def describe() -> dict[str, Any]:
        document = get_openapi(
            title="keepgate",
            version=version("keepgate"),
            summary="Keeps an on-device answer or escalates it, within an error budget.",
            routes=app.routes,
        )
        setup = service.setup
        document["paths"] |= infer_path(setup.config.edge.name)
        label = [] if setup.config.edge.task == "tools" else (setup.labels or ["cat"])[0]
        return openapi.complete(document, example_input(setup.edge.model) or [0.1, 0.9], label)

    app.openapi = describe  # type: ignore[method-assign]
    return app


def _routing_refusal(service: Service, request: Request, error: HTTPException) -> Refusal:
    allowed = (error.headers or {}).get("Allow")
    if find_handler(service, request.scope["path"]):
        allowed = "POST"
    if allowed:
        message = f"{request.method} is not allowed here; use {allowed}"
        return Refusal(405, message, [(b"allow", allowed.encode())])
    if error.status_code == 404 and error.detail == "Not Found":
        return Refusal(404, "there is no such route; /docs lists them")
    return Refusal(error.status_code, str(error.detail))
