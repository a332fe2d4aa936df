"""OpenAI's chat API: /v1/chat/completions and /v1/models."""

import asyncio
import math
import time
from collections.abc import Mapping

from fastapi import HTTPException, Request, Response
from starlette.types import Receive, Scope, Send

from keepgate.api.admission import RawRequest
from keepgate.api.chat_messages import ChatBody, completion, read_chat
from keepgate.api.errors import RETRY_SOON, json_response, problem_of, shutting_down
from keepgate.api.models import ChatCompletion, ChatError, ChatModel, ChatModelList
from keepgate.api.routing import PREDICT_KEY, GatewayDep, PostDep, Route, json_body, new_router
from keepgate.cascade.running import RunningCascade
from keepgate.cloud.relay import CallerLeft, Relay
from keepgate.core.decision import Decision
from keepgate.core.errors import UnknownModel, single_item
from keepgate.dialects.base import Json
from keepgate.dialects.chat import as_chunks, chunk_json
from keepgate.dialects.events import STREAM_HEADERS, data_events
from keepgate.service import Service

# The same request would fail in the same way, and a client's retries would only add decisions.
_PERMANENT_FAILURES = frozenset(
    {
        "local_only",
        "cloud_not_configured",
        "cloud_rejected",
        "cloud_unauthorized",
        "cloud_wrong_url",
        "cloud_quota_exhausted",
        "cloud_over_spend",
        "cloud_loop",
    }
)
_PAYLOADS = ("choices", "moderation", "prompt_filter_results")
_STARTED = int(time.time())


def _error_object(status: int, message: str, code: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _error_response(error: Exception) -> Response:
    status, message, headers = problem_of(error)
    code = "invalid_api_key" if status == 401 else None
    code = "model_not_found" if isinstance(error, UnknownModel) else code
    return json_response(_error_object(status, message, code), status, headers)


class _ChatRoute(Route):
    @staticmethod
    def render_error(request: Request, error: Exception) -> Response:
        return _error_response(error)


router = new_router(_ChatRoute, ChatError, dependencies=PREDICT_KEY, tags=["OpenAI's API"])


@router.post(
    "/v1/chat/completions",
    response_model=ChatCompletion,
    responses={200: {"content": {"text/event-stream": {}}}},
    openapi_extra=json_body(ChatBody),
    summary="Answer a conversation, as OpenAI's API does; other fields are passed on",
)
async def complete(service: GatewayDep, request: PostDep) -> Response:
    return _ChatResponse(service, request)


@router.get("/v1/models", summary="The models that chat")
async def list_models(service: GatewayDep) -> ChatModelList:
    chatting = [cascade for cascade in service.running if cascade.setup.edge.chats]
    return ChatModelList(data=[ChatModel(id=each.name, created=_STARTED) for each in chatting])


@router.get("/v1/models/{name}", summary="One model that chats")
async def show_model(service: GatewayDep, name: str) -> ChatModel:
    return ChatModel(id=_cascade(service, name).name, created=_STARTED)


def _cascade(service: Service, name: str | None) -> RunningCascade:
    cascade = service.cascade(None if len(service.names) == 1 else name)
    if not cascade.setup.edge.chats:
        raise UnknownModel(
            f"the model {cascade.name} does not chat; call /v1/predict, or give it "
            "`edge: {task: chat, chat: {url: …, model: …}}`"
        )
    return cascade


class _ChatResponse(Response):
    """Decides while it is being sent, since the cloud's tokens go out before the decision ends."""

    def __init__(self, service: Service, raw: RawRequest) -> None:
        super().__init__()
        self._service, self._raw, self._chat = service, raw, read_chat(raw)
        self._model = _cascade(service, self._chat.options.model).name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = _EventStream(send, self._chat.options.usage)
        try:
            whole = await self._decide(events)
        except asyncio.CancelledError:
            if events.started:
                await events.fail(bytes(_error_response(shutting_down()).body))
            raise
        except Exception as error:
            whole = _error_response(error)
        if whole is not None and events.started:
            await events.fail(bytes(whole.body))
        elif whole is not None:
            await whole(scope, receive, send)

    async def _decide(self, events: "_EventStream") -> Response | None:
        """Returns None once the whole answer has been streamed."""
        options, disconnect = self._chat.options, self._raw.disconnect
        relay = Relay(events.forward if options.stream else None)
        request = self._chat.request(relay)

        def leave(_: object) -> None:
            relay.leave()

        assert disconnect is not None
        disconnect.add_done_callback(leave)
        try:
            with single_item():
                (decision,) = await self._service.decide(
                    [request], self._raw.via, model=self._model
                )
        except CallerLeft:
            raise HTTPException(499, "the caller left before the answer") from None
        finally:
            disconnect.remove_done_callback(leave)

        headers = _decision_headers(decision.id, decision.outcome)
        if decision.outcome == "abstained":
            if (refusal := relay.refusal) is not None:
                return Response(refusal.body, refusal.status, refusal.headers | headers)
            if events.started:
                return _broken_off(decision, relay.failure)
            return _abstention(decision, request.edge_warning, relay, headers)
        if decision.outcome == "escalated" and (relay.started or relay.ending):
            await events.finish(relay.ending, headers)
        elif options.stream:
            await events.finish(as_chunks(completion(decision, request, options)), headers)
        else:
            return json_response(completion(decision, request, options), 200, headers)
        return None


def _decision_headers(decision_id: str, outcome: str) -> dict[str, str]:
    return {"x-keepgate-outcome": outcome, "x-request-id": decision_id}


def _broken_off(decision: Decision, cloud_error: str) -> Response:
    cause = cloud_error.partition(":")[0] or decision.cloud_failure
    message = f"the answer broke off ({cause}); discard it, and ask again"
    return json_response(_error_object(503, message, decision.cloud_failure), 503)


def _abstention(
    decision: Decision, edge_warning: str | None, relay: Relay, headers: dict[str, str]
) -> Response:
    failure = decision.cloud_failure
    edge = f"{decision.reason}: {edge_warning}" if edge_warning else decision.reason
    # Other failures' text is about the gateway's config, and is for the log.
    told = failure == "cloud_rejected" or relay.server_error is not None
    message = (
        f"keepgate has no answer: the edge's was not kept ({edge}), and the cloud gave none "
        f"({relay.failure if told else failure})"
    )
    retry = {"x-should-retry": "false"} if failure in _PERMANENT_FAILURES else RETRY_SOON
    if relay.retry_after:
        retry = {"retry-after": str(math.ceil(relay.retry_after))}
    if relay.server_error is not None:
        retry = retry | {k: v for k, v in relay.server_error.headers.items() if k != "content-type"}
    error = _error_object(503, message.encode(errors="replace").decode(), failure)
    return json_response(error, 503, headers | retry)


def _only_usage(chunk: Json) -> bool:
    """Code that did not ask for such a chunk may expect a choice in it."""
    return "usage" in chunk and not any(map(chunk.get, _PAYLOADS))


class _EventStream:
    """A reply that goes out as server-sent events."""

    def __init__(self, send: Send, usage: bool) -> None:
        """`usage`: the caller asked for the count of tokens."""
        self._send, self._usage = send, usage
        self.started = False

    async def forward(self, chunks: list[Json]) -> None:
        """Sends the cloud's tokens as they come."""
        if not self.started:
            await self._start(_decision_headers(chunks[0]["id"], "escalated"))
        await self._write(self._wanted(chunks), last=False)

    async def finish(self, chunks: list[Json], headers: Mapping[str, str]) -> None:
        if not self.started:
            await self._start(headers)
        await self._write([*self._wanted(chunks), b"[DONE]"], last=True)

    def _wanted(self, chunks: list[Json]) -> list[bytes]:
        return [chunk_json(chunk) for chunk in chunks if self._usage or not _only_usage(chunk)]

    async def fail(self, error: bytes) -> None:
        await self._write([error], last=True)

    async def _start(self, headers: Mapping[str, str]) -> None:
        self.started = True
        raw = [(k.encode(), v.encode()) for k, v in {**STREAM_HEADERS, **headers}.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def _write(self, events: list[bytes], last: bool) -> None:
        body = data_events(events)
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})
