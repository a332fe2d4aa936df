"""The edge backend for a language model behind a chat-completions server."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from keepgate.cloud.breaker import CircuitBreaker
from keepgate.cloud.chat_request import chat_body, with_conversation
from keepgate.cloud.protocol import CloudFailure, CloudRequest
from keepgate.cloud.relay import Relay
from keepgate.core.errors import BadItem, ConfigError, RequestError
from keepgate.core.logs import Throttle
from keepgate.core.messages import PredictRequest
from keepgate.core.parsing import check_nesting, input_of, to_body, to_json
from keepgate.edge.backend import Assessment, EdgeBackend
from keepgate.edge.prompt_truncation import check_can_read, check_was_read, with_usual_roles
from keepgate.edge.settings import ChatSettings
from keepgate.edge.text_confidence import DraftAnswer, Method, methods
from keepgate.kinds.base import AnswerKind, Prompt
from keepgate.kinds.completion import NotACompletion, UnusableAnswer, read_completion
from keepgate.kinds.supplied_answer import EdgeAnswer
from keepgate.kinds.tokens import is_from_ollama, logprobs_of
from keepgate_calibrators import learned

if TYPE_CHECKING:
    from keepgate.cloud.endpoint import Endpoint

log = logging.getLogger(__name__)
_fault_logs = Throttle()

_MAX_MODEL_NAME = 200
_BREAKER_FAILURES = 5
_BREAKER_COOLDOWN_SECONDS = 5.0


class ChatRequest(PredictRequest, kw_only=True, gc=True):
    """A request to /v1/chat/completions."""

    options: dict[str, Any]
    """The caller's other fields, for the edge's server and the cloud."""
    relay: Relay
    edge_reply: dict[str, Any] | None = None
    """The server's completion, set by the backend. Send it only if the decision serves it."""
    edge_warning: str | None = None
    """Why the edge gave no answer, or why its answer was vetoed."""


@dataclass(eq=False)
class ChatBackend(EdgeBackend):
    server: "ChatServer"

    async def assess(
        self, requests: Sequence[PredictRequest], via: tuple[str, ...], keep_outputs: bool
    ) -> list[Assessment]:
        for index, request in enumerate(requests):
            try:
                _check_request(request)
            except RequestError as error:
                raise BadItem(index, str(error)) from None
        # One at a time: a local server queues the rest, and their deadlines would run meanwhile.
        return [await self._assess_one(request, via) for request in requests]

    async def _assess_one(self, request: PredictRequest, via: tuple[str, ...]) -> Assessment:
        fields = (uuid4().hex, to_json(request.input), request.messages, request.tools, via)
        if isinstance(request, ChatRequest):
            # Once the cloud has been asked, there is a decision to record.
            async with nullcontext() if request.relay.early else request.relay.while_caller_waits():
                found = await self.server.answer(self.kind, CloudRequest(*fields, request.options))
            request.edge_reply, request.edge_warning = found.reply, found.answer.warning
        else:
            found = await self.server.answer(self.kind, CloudRequest(*fields))
        if found.reply is None and _fault_logs.allows():
            log.warning("the edge's server failed: %s", found.fault)
        quantiles = learned.token_quantiles(found.answer.logprobs or ())
        row = self._assess_answer(request, found.answer, {learned.TOKEN_QUANTILES: quantiles[None]})
        row.server_model = found.model
        return row

    async def aclose(self) -> None:
        await self.server.aclose()


def _check_request(request: PredictRequest) -> None:
    if request.edge is not None:
        raise RequestError(
            "this gateway asks its own server, and its thresholds hold for that model alone; "
            "leave out `edge`, or use a config without `edge.chat`"
        )
    if request.input is None and not request.messages:
        raise RequestError('there is no question; send {"input": "text"}, or `messages`')
    check_nesting(input_of(request), request.messages, request.tools)


@dataclass(frozen=True, slots=True)
class ServerAnswer:
    answer: EdgeAnswer
    reply: dict[str, Any] | None = None
    """The whole completion. None if the server gave none."""
    draft: DraftAnswer | None = None
    """None unless the answer passed the kind's checks."""
    fault: str = ""
    """Why it gave no completion, for the log. The answer's warning may quote the prompt."""
    weights: str | None = None

    @property
    def model(self) -> str | None:
        """The model that the reply names, with its weights if the server tells them apart."""
        name = (self.reply or {}).get("model")
        if not (name and isinstance(name, str)):
            return None
        return "@".join(filter(None, [name[:_MAX_MODEL_NAME], self.weights]))


class ChatServer:
    """The server's client. It connects on first use, so a gateway starts with its server down."""

    def __init__(self, settings: ChatSettings) -> None:
        # The HTTP libraries load only where there is a server to call.
        from keepgate.cloud.endpoint import Endpoint

        self.settings = settings
        self._openai = settings.as_openai
        self._prompt = Prompt(settings.prompt, {}, False)
        self._confidence = methods(settings)[settings.confidence]
        # Only timeouts open the breaker. A server that is down refuses at once, and costs no time.
        self._breaker = CircuitBreaker(_BREAKER_FAILURES, _BREAKER_COOLDOWN_SECONDS)
        self._in_flight, self._closed = 0, False
        self._weights: str | None = None
        try:
            self.endpoint = Endpoint(settings.as_cloud, "/chat/completions", direct=True)
        except ConfigError as error:
            raise ConfigError(reword_for_edge(error)) from None

    @property
    def identity(self) -> list[Any]:
        """The settings that change the answers or their confidence. Part of the edge version."""
        settings = self.settings
        options = sorted(settings.options.items())
        samples = settings.samples if settings.confidence == "agreement" else 0
        return [settings.model, settings.prompt, options, settings.confidence, samples]

    async def answer(
        self, kind: AnswerKind, request: CloudRequest, method: Method | None = None
    ) -> ServerAnswer:
        """A server's failure gives an answer with no prediction. Raises RequestError."""
        request = with_conversation(request) if kind.is_chat else request
        kind = kind.with_tools(request.tools).with_options(request.options)
        request = replace(request, messages=with_usual_roles(request.messages))
        try:
            body = self._body(kind, request)
            check_can_read(body["messages"], self.settings.images)
        except CloudFailure as failure:
            return _failed(failure.loggable)
        breaker, probe = self._breaker, False
        self._in_flight += 1
        try:
            probe = breaker.enter(time.monotonic(), request)
            async with asyncio.timeout(self.settings.deadline):
                found = await self._answer(kind, request, body, method or self._confidence)
                # One failed look-up must not pass for a change of model.
                weights = await _weights_id(self.endpoint, request, found.reply) or self._weights
            self._weights = weights
            breaker.succeeded()
            return replace(found, weights=weights)
        except TimeoutError:
            breaker.failed(time.monotonic())
            return _failed("no answer within edge.chat.deadline")
        except CloudFailure as failure:
            if failure.reason == "cloud_breaker_open":
                return _failed("it is not asked for a moment, since it keeps missing its deadline")
            breaker.succeeded()
            return _failed(reword_for_edge(failure), reword_for_edge(failure.for_log))
        finally:
            self._in_flight -= 1
            if probe:
                breaker.end_probe()
            if self._closed:
                await self.aclose()

    def _body(self, kind: AnswerKind, request: CloudRequest) -> dict[str, Any]:
        if (question := kind.question(self._prompt)) is None:
            raise RequestError(
                "the edge's server has no tools or labels to choose from; set edge.catalog or "
                "edge.labels, or send tools with the request"
            )
        body = chat_body(self._openai, question, request)
        body.pop("n", None)
        body.pop("stream_options", None)
        # Ollama knows only the older name.
        if (limit := body.pop("max_completion_tokens", None)) is not None:
            body.setdefault("max_tokens", limit)
        if self.settings.logprobs:
            body |= {"logprobs": True, "top_logprobs": body.get("top_logprobs") or 1}
        return body

    async def _answer(
        self, kind: AnswerKind, request: CloudRequest, body: dict[str, Any], method: Method
    ) -> ServerAnswer:
        ask = partial(self._post, request)
        reply = await ask(body)
        try:
            completion = read_completion(reply)
            answer, by_tokens = kind.from_completion(completion)
        except NotACompletion as error:
            return _failed(f"the reply is not a chat completion: {error}; check edge.chat.url")
        except UnusableAnswer as error:
            return ServerAnswer(EdgeAnswer(None, warning=str(error)), reply)
        # A caller's schema may take long to check.
        if "tools" in body or "response_format" in body:
            problem = await asyncio.to_thread(kind.problem, answer)
        else:
            problem = kind.problem(answer)
        if problem is not None:
            return ServerAnswer(EdgeAnswer(answer, by_tokens, problem), reply)
        draft = DraftAnswer(kind, body, answer, by_tokens, ask)
        logprobs = logprobs_of(kind.answer_tokens(completion))
        return ServerAnswer(
            EdgeAnswer(answer, await method(draft), logprobs=logprobs), reply, draft
        )

    async def _post(self, request: CloudRequest, body: dict[str, Any]) -> Any:
        content = to_body(body)
        try:
            reply = await self.endpoint.post_json(content, request)
        except CloudFailure as failure:
            # The server may have closed a kept-alive connection.
            if failure.reason != "cloud_connection_lost":
                raise
            reply = await self.endpoint.post_json(content, request)
        await check_was_read(self.endpoint, request, body, reply)
        return reply

    async def aclose(self) -> None:
        """Calls in flight finish first, and the last of them closes the connections."""
        self._closed = True
        if not self._in_flight:
            await self.endpoint.aclose()


async def _weights_id(endpoint: "Endpoint", request: CloudRequest, reply: Any) -> str | None:
    """Identifies the weights behind the reply's model name, if Ollama or llama.cpp reports them."""

    async def get(path: str) -> Any:
        return (await endpoint.send("GET", endpoint.url.join(path), request)).json()

    with suppress(CloudFailure, LookupError, TypeError, ValueError, AttributeError):
        if is_from_ollama(reply):
            name, listed = reply["model"].lower(), (await get("../../api/tags"))["models"]
            digests = {each["name"].lower(): each["digest"] for each in listed}
            return str(digests.get(name) or digests[f"{name}:latest"])[:12]
        if "timings" in reply:
            # llama.cpp gives no hash.
            listed = (await get("../models"))["data"]
            meta = {each["id"]: each.get("meta") for each in listed}[reply["model"]]
            return f"{int(meta['n_params'])}-{int(meta['size'])}"
    return None


def _failed(why: str, for_log: str = "") -> ServerAnswer:
    return ServerAnswer(EdgeAnswer(None, warning=why), fault=for_log or why)


def reword_for_edge(error: Exception | str) -> str:
    """A message about a cloud, reworded for the edge's server."""
    text = str(error).removeprefix("cloud_").replace("; see cloud.max_reply", "")
    text = text.replace("; check cloud.tls", "").replace("cloud's", "server's")
    return text.replace("cloud.", "edge.chat.")
