"""The routes that take a body."""

import re
from functools import partial

from keepgate.app.service import Service
from keepgate.core.errors import BadItem, RequestError, single_item
from keepgate.core.messages import BatchReply, reply_to
from keepgate.core.parsing import BATCH, FEEDBACK, PREDICT
from keepgate.http.calls import Answer, Call, Handler, json_answer
from keepgate.http.oip.infer import infer


async def predict(service: Service, call: Call) -> Answer:
    try:
        (decision,) = await service.decide([PREDICT.from_json(call.body)], call.via)
    except BadItem as error:
        raise RequestError(error.problem) from None
    return json_answer(reply_to(decision))


async def predict_batch(service: Service, call: Call) -> Answer:
    decisions = await service.decide(BATCH.from_json(call.body).items, call.via)
    return json_answer(BatchReply([reply_to(decision) for decision in decisions]))


async def feedback(service: Service, call: Call) -> Answer:
    items = FEEDBACK.from_json(call.body)
    if isinstance(items, list):
        return json_answer(await service.feedback(items))
    with single_item():
        return json_answer(await service.feedback([items]))


_ROUTES = {"/v1/predict": predict, "/v1/predict/batch": predict_batch, "/v1/feedback": feedback}
_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/[^/]+)?/infer")


def find_handler(service: Service, path: str) -> Handler | None:
    if route := _ROUTES.get(path):
        return partial(route, service)
    if match := _INFER.fullmatch(path):
        return partial(infer, service, match[1])
    return None
