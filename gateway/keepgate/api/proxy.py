"""The proxy's app: its own routes under /keepgate, and the relay for every other request."""

import asyncio
import logging
from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from keepgate.api import native
from keepgate.api.access import Access, is_loopback
from keepgate.api.admission import Admission, MakeAccess
from keepgate.api.app import build_app
from keepgate.api.dashboard import routes as dashboard
from keepgate.api.dashboard.proxy import ProxyStatus, proxy_status
from keepgate.api.dashboard.sign_in import PageRoute
from keepgate.api.errors import json_response, problem_of
from keepgate.api.models import GatewayStats, Health, ResponseModel
from keepgate.api.routing import (
    ADMIN_KEY,
    ALL_RIGHTS,
    FEEDBACK_KEY,
    check_rights,
    new_router,
    running_service,
)
from keepgate.cloud.relay import CallerLeft
from keepgate.core.errors import KeepgateError, RequestError
from keepgate.core.memory import RequestMemory
from keepgate.core.messages import FeedbackReply
from keepgate.proxy.calls import ProxiedCall
from keepgate.proxy.service import ProxyService

log = logging.getLogger(__name__)

PREFIX = "/keepgate"

ProxyDep = Annotated[ProxyService, Depends(running_service)]


class TaskSummary(ResponseModel):
    """A task, or calls that recur and are not learned."""

    id: str
    state: Literal["learning", "serving", "relayed"]
    reason: str | None
    """Why it is not being served."""
    title: str
    """The start of its instructions."""
    requests: int
    kept: int
    """Those that were answered locally."""
    budget: float
    differing_bound: float | None
    """With 95% confidence, no more of its calls got an answer that differs from the provider's."""
    money_saved: float | None
    """In US dollars at list prices. Null if the model or its tokens are unknown."""


class TaskList(ResponseModel):
    upstream: str
    calls: dict[str, int]
    """All calls since the start, by outcome."""
    warnings: list[str]
    tasks: list[TaskSummary]


router = new_router()
page_router = new_router(PageRoute, include_in_schema=False)


@router.get(
    "/v1/tasks",
    dependencies=ADMIN_KEY,
    response_model=TaskList,
    summary="The tasks, busiest first",
)
async def list_tasks(service: ProxyDep) -> Response:
    return json_response(await service.summary())


@router.get("/v1/status", response_model=ProxyStatus, **dashboard.STATUS_ROUTE)
async def show_status(service: ProxyDep, request: Request) -> Response:
    summary, url = await service.summary(), f"{request.url.scheme}://{request.url.netloc}"
    return dashboard.uncached(await asyncio.to_thread(proxy_status, service, summary, url))


router.get(
    "/v1/stats",
    dependencies=ADMIN_KEY,
    response_model=GatewayStats,
    summary="The live figures of the task that `model` names",
)(native.stats)
router.post(
    "/v1/feedback",
    dependencies=FEEDBACK_KEY,
    response_model=FeedbackReply,
    openapi_extra=native.FEEDBACK_BODY,
    summary="Send true labels, by each reply's X-Keepgate-Id",
)(native.feedback)


@router.get("/readyz", summary="Calls are being relayed")
async def readiness(_: ProxyDep) -> Health:
    """The encoder, the ledger and the provider may be down."""
    return Health(status="ready")


@page_router.get("/", dependencies=ADMIN_KEY)
def first_page(request: Request, model: str = "") -> Response:
    return dashboard.asset(request, "index.html" if model else "proxy.html")


async def _wake_named_task(request: Request, service: ProxyDep, model: str = "") -> None:
    check_rights(request, ALL_RIGHTS)
    if not model and (found := max(service.tasks, key=lambda t: t.record.requests, default=None)):
        model = found.record.id
    await service.wake(model)


def proxy_app(
    make_service: Callable[[], ProxyService], make_access: MakeAccess = Access
) -> FastAPI:
    tasks_pages = new_router(dependencies=[Depends(_wake_named_task)])
    tasks_pages.include_router(dashboard.router)
    summary = "Relays calls to a provider, and learns to answer the repeated ones."
    routers = (router, page_router, tasks_pages)
    app = build_app("keepgate proxy", summary, routers, make_service, make_access)
    app.state.relays = True
    app.add_middleware(_Relay, state=app.state)
    return app


class _Relay:
    """A relayed request skips the routing, which could only change it."""

    def __init__(self, app: ASGIApp, state: Any) -> None:
        self._app, self._state = app, state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if scope["path"] == PREFIX:
            # Before any sign-in, or a browser would send its key with relayed requests too.
            return await RedirectResponse(f"{PREFIX}/")(scope, receive, send)
        if scope["path"].startswith(f"{PREFIX}/"):
            return await self._app({**scope, "root_path": PREFIX}, receive, send)
        admission: Admission = self._state.admission
        call = ProxiedCall(self._state.service, scope, receive, send)
        caller = admission.memory.caller_at((scope.get("client") or [""])[0])
        memory = RequestMemory(admission.memory, caller)
        try:
            _check_target(scope, admission.access)
            await call.run(memory)
        except CallerLeft:
            pass
        except KeepgateError as error:
            await call.refuse(*problem_of(error)[:2])
            await call.finish()
        finally:
            call.close()
            memory.release()
        return None


def _check_target(scope: Scope, access: Access) -> None:
    path = scope["path"]
    if not path.startswith("/") or ("/.." in path and ".." in path.split("/")):
        raise RequestError("the path must start with / and hold no `..`")
    # The provider sees its own name as the host, so it cannot guard itself against DNS rebinding.
    if is_loopback((scope.get("server") or [""])[0]):
        access.check_host(dict(scope["headers"]).get(b"host", b""))
