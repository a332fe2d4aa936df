"""/v1/chat/completions and /v1/models."""

import asyncio
import time
from typing import Any

import msgspec

from keepgate.app.service import Service
from keepgate.cascade.chat_request import ChatRequest
from keepgate.cascade.running import RunningCascade
from keepgate.cloud.relay import CallerLeft, Relay
from keepgate.core.decision import Decision
from keepgate.core.errors import UnknownModel, single_item
from keepgate.core.parsing import to_json
from keepgate.http.chat.errors import abstention, chat_error, error_object
from keepgate.http.chat.events import EventStream, decision_headers
from keepgate.http.chat.replies import as_chunks, completion
from keepgate.http.chat.request import Wishes, read_chat
from keepgate.http.wire.calls import (
    JSON_HEADERS,
    SENT,
    Answer,
    Call,
    Refusal,
    json_answer,
    stopping,
)

_STARTED = int(time.time())


async def complete(service: Service, call: Call) -> Answer:
    assert call.exchange is not None
    asked = read_chat(call)
    wishes, name = asked.wishes, _cascade(service, asked.wishes.model).name
    events = EventStream(call.exchange, wishes.usage)
    request = asked.request(Relay(events.forward if wishes.stream else None))
    call.exchange.when_gone(request.relay.leave)
    try:
        with single_item():
            (decision,) = await service.decide([request], call.via, model=name)
        return await _answer(decision, request, wishes, events)
    except CallerLeft:
        raise Refusal(499, "the caller left before the answer") from None
    except (Exception, asyncio.CancelledError) as error:
        if not events.open:
            raise
        fault = error if isinstance(error, Exception) else stopping()
        await events.fail(msgspec.json.decode(chat_error(fault).body))
        return SENT


async def _answer(
    decision: Decision, request: ChatRequest, wishes: Wishes, events: EventStream
) -> Answer:
    """The decision is committed by now."""
    relay, headers = request.relay, decision_headers(decision.id, decision.outcome)
    if decision.outcome == "abstained":
        if not events.open:
            return abstention(decision, request.edge_warning, relay.failure, headers)
        cause = relay.failure.partition(":")[0] or decision.cloud_failure
        message = f"the answer broke off ({cause}); discard it, and ask again"
        await events.fail(error_object(503, message, decision.cloud_failure))
    elif decision.outcome == "escalated" and (relay.started or relay.ending):
        events.start(headers)
        await events.finish(relay.ending)
    elif wishes.stream:
        chunks = as_chunks(completion(decision, request, wishes))
        events.start(headers)
        await events.finish(chunks)
    else:
        body = to_json(completion(decision, request, wishes))
        return Answer(200, body, [*JSON_HEADERS, *headers])
    return SENT


def _cascade(service: Service, name: str | None) -> RunningCascade:
    cascade = service.cascade(None if len(service.names) == 1 else name)
    if not cascade.setup.edge.chats:
        raise UnknownModel(
            f"the model {cascade.name} does not chat; call /v1/predict, or give it "
            "`edge: {task: chat, chat: {url: …, model: …}}`"
        )
    return cascade


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "keepgate"}


async def list_models(service: Service, call: Call) -> Answer:
    models = [_model(cascade.name) for cascade in service.running if cascade.setup.edge.chats]
    return json_answer({"object": "list", "data": models})


async def show_model(service: Service, call: Call) -> Answer:
    return json_answer(_model(_cascade(service, call.path["name"]).name))
