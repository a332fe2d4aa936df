"""Builds the FastAPI apps."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keepgate.api import chat, native, oip, oip_metadata, shared_routes
from keepgate.api.access import Access
from keepgate.api.admission import Admission, MakeAccess
from keepgate.api.dashboard import routes as dashboard
from keepgate.api.openapi_examples import with_examples
from keepgate.api.routing import ALL_RIGHTS, AnyService, Route, check_rights
from keepgate.config.load import validate_file
from keepgate.service import Service

_PAGE_HEADERS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
]


def create_app(config: str | os.PathLike[str] | Mapping[str, Any]) -> FastAPI:
    """The gateway as a FastAPI app, to run with any ASGI server or to mount under any prefix.

    `config` is a file, which is watched for edits, or its content as a mapping. A host app must
    run this app's lifespan: `FastAPI(lifespan=gate.router.lifespan_context)`.
    """
    if isinstance(config, Mapping):
        file = validate_file(config, Path.cwd())
        return gateway_app(lambda: Service(file))
    path = Path(config).absolute()
    return gateway_app(lambda: Service.from_path(path))


def gateway_app(make_service: Callable[[], Service], make_access: MakeAccess = Access) -> FastAPI:
    routers = [native.router, chat.router, oip.router, oip_metadata.router]
    routers += [dashboard.router, dashboard.status_router]
    summary = "Keeps an on-device answer or escalates it, within an error budget."
    app = build_app("keepgate", summary, routers, make_service, make_access)
    generate = app.openapi
    app.openapi = lambda: with_examples(generate(), app.state.service)  # type: ignore[method-assign]
    return app


def build_app(
    title: str,
    summary: str,
    routers: Iterable[APIRouter],
    make_service: Callable[[], AnyService],
    make_access: MakeAccess,
) -> FastAPI:
    """The service is made at once, so that a bad config fails here and not at start-up."""
    unstarted = [make_service()]
    make_access(unstarted[0].server)

    # The argument is the host's app where this one is mounted.
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # A service starts only once, and a host's tests may start the app many times.
        service = app.state.service = unstarted.pop() if unstarted else make_service()
        admission = Admission(service.name, service.server, make_access)
        if isinstance(service, Service):
            service.check_reloads(admission.prepare_reload)
        await service.start()
        app.state.admission = admission
        try:
            yield
        finally:
            app.state.admission = None
            await service.aclose()

    app = FastAPI(
        title=title,
        summary=summary,
        version=version("keepgate"),
        lifespan=lifespan,
        # `shared_routes` serves OpenAPI and its page, behind a key and without a CDN.
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={404: _no_route, 405: _no_route},
    )
    app.state.service, app.state.admission = unstarted[0], None
    app.add_middleware(_PageMiddleware)
    for router in (*routers, shared_routes.router, dashboard.shared_router):
        app.include_router(router)
    return app


async def _no_route(request: Request, error: HTTPException) -> Response:
    """Without a key, a caller does not learn which routes exist."""
    message = "there is no such route; /docs lists them"
    if error.headers:
        message = f"{request.method} is not allowed here; use {error.headers['Allow']}"
    problem: Exception = HTTPException(error.status_code, message, error.headers)
    try:
        check_rights(request, ALL_RIGHTS)
    except Exception as refusal:
        problem = refusal
    return Route.render_error(request, problem)


class _PageMiddleware:
    """Answers HEAD as GET, and keeps other sites from embedding what a GET returns."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") not in ("GET", "HEAD"):
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_PAGE_HEADERS]
            await send(message)

        # The server reads the method in its own scope, and leaves out the body for HEAD.
        as_get = scope if scope["method"] == "GET" else {**scope, "method": "GET"}
        return await self._app(as_get, receive, send_with_headers)
