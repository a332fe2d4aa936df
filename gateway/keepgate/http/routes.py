"""Every route of a gateway. Dispatch, access and the OpenAPI page all follow from this table."""

from functools import partial

from keepgate.app.service import Service
from keepgate.http import handlers, openapi
from keepgate.http.chat import handlers as chat
from keepgate.http.chat.errors import chat_error
from keepgate.http.dashboard import handlers as dashboard
from keepgate.http.dashboard.sign_in import turn_away
from keepgate.http.oip import metadata as oip
from keepgate.http.oip.infer import infer
from keepgate.http.openapi import brief
from keepgate.http.router import ADMIN, ANY_KEY, FEEDBACK, OPEN, PREDICT, Route
from keepgate.http.wire.calls import Answer, Call, json_answer

_MODEL = "/v2/models/{name}[/versions/{version}]"
_ChatRoute = partial(Route, explain=chat_error)


async def _describe_api(service: Service, call: Call) -> Answer:
    return json_answer(openapi.document(ROUTES, service))


ROUTES: tuple[Route, ...] = (
    Route("POST", "/v1/predict", PREDICT, handlers.predict, openapi.predict),
    Route("POST", "/v1/predict/batch", PREDICT, handlers.predict_batch, openapi.predict_batch),
    Route("POST", "/v1/feedback", FEEDBACK, handlers.feedback, openapi.feedback),
    Route("GET", "/v1/decisions/{id}", ANY_KEY, handlers.decision, openapi.decision),
    Route("GET", "/v1/stats", ADMIN, handlers.stats, openapi.stats),
    Route("GET", "/metrics", ADMIN, handlers.metrics, brief("The figures, for Prometheus")),
    Route("GET", "/healthz", OPEN, handlers.health, brief("The process is alive")),
    Route("GET", "/readyz", OPEN, handlers.readiness, brief("Requests can be answered")),
    # OpenAI's API
    _ChatRoute("POST", "/v1/chat/completions", PREDICT, chat.complete, openapi.chat),
    _ChatRoute("GET", "/v1/models", PREDICT, chat.list_models, openapi.chat_models),
    _ChatRoute("GET", "/v1/models/{name}", PREDICT, chat.show_model, openapi.chat_model),
    # The Open Inference Protocol
    Route("POST", f"{_MODEL}/infer", PREDICT, infer, openapi.infer),
    Route("GET", "/v2[/]", PREDICT, oip.server, brief("The server's name and extensions")),
    Route("GET", "/v2/health/live", OPEN, oip.live, brief("The process is alive")),
    Route("GET", "/v2/health/ready", OPEN, oip.ready, brief("Requests can be answered")),
    Route("GET", _MODEL, PREDICT, oip.model, brief("A model's inputs and outputs")),
    Route("GET", f"{_MODEL}/ready", PREDICT, oip.model_ready, brief("This model can answer")),
    Route("GET", f"{_MODEL}/config", PREDICT, oip.model_config, brief("Triton's form of metadata")),
    # Pages, and what only they call
    Route("GET", "/docs", ANY_KEY, handlers.static_file),
    Route("GET", "/static/{file}", ANY_KEY, handlers.static_file),
    Route("GET", "/openapi.json", ANY_KEY, _describe_api),
    Route("GET", "/", ADMIN, dashboard.asset, turn_away=turn_away),
    Route("GET", "/review", FEEDBACK + ADMIN, dashboard.review_page, turn_away=turn_away),
    Route("GET", "/dashboard/assets/{file}", FEEDBACK + ADMIN, dashboard.asset),
    Route("GET", "/dashboard/overview", ADMIN, dashboard.show_overview),
    Route("GET", "/dashboard/cascades", ADMIN, dashboard.show_cascades),
    Route("GET", "/dashboard/what-if", ADMIN, dashboard.show_what_if),
    Route("POST", "/dashboard/review", FEEDBACK + ADMIN, dashboard.next_review),
    Route("POST", "/dashboard/label", FEEDBACK, dashboard.save_label),
)
