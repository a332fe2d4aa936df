"""A cloud that speaks OpenAI's chat completions. The kind words the question."""

from typing import Any

import msgspec

from keepgate.cloud.backend_settings import OpenAISettings
from keepgate.cloud.chat_request import chat_body, with_conversation
from keepgate.cloud.chat_stream import StreamReader
from keepgate.cloud.endpoint import Endpoint, error_object, parse_json
from keepgate.cloud.protocol import CloudAnswer, CloudFailure, CloudRequest
from keepgate.cloud.relay import ErrorResponse, Relay
from keepgate.cloud.usage import Usage, max_usage, output_limit, read_usage, written_tokens
from keepgate.core.parsing import to_body
from keepgate.kinds.base import AnswerKind, Prompt, Question
from keepgate.kinds.chat import served_answer
from keepgate.kinds.completion import NotACompletion, UnusableAnswer, read_completion
from keepgate.kinds.json_values import MAX_ANSWER_BYTES


class OpenAIBackend:
    def __init__(self, endpoint: Endpoint, settings: OpenAISettings, kind: AnswerKind) -> None:
        self._endpoint, self._settings, self._kind = endpoint, settings, kind
        self._prompt = Prompt(settings.prompt, settings.labels, settings.structured)
        self._usual_question = kind.question(self._prompt)
        self._takes_max_tokens = "max_completion_tokens" not in settings.options

    def max_usage(self, request: CloudRequest) -> Usage:
        return max_usage(self._prepare(request)[2])

    def _prepare(self, request: CloudRequest) -> tuple[AnswerKind, Question, dict[str, Any]]:
        """The kind that reads the reply, its question, and the body to send."""
        request = with_conversation(request) if self._kind.is_chat else request
        kind = self._kind.with_tools(request.tools)
        kind = kind.with_shortlist(request.shortlist) if request.shortlist else kind
        question = self._usual_question if kind is self._kind else kind.question(self._prompt)
        if question is None:
            problem = (
                "there are no tools or labels to choose from; set edge.catalog or edge.labels, "
                "or send tools with the request"
            )
        elif (body := chat_body(self._settings, question, request))["model"]:
            return kind, question, body
        else:
            problem = "the request names no model; send `model`, or set cloud.openai.model"
        raise CloudFailure("cloud_rejected", problem, loggable=problem)

    async def ask(self, request: CloudRequest) -> CloudAnswer:
        kind, question, request_body = self._prepare(request)
        relay, meter = request.relay, request.meter
        try:
            body = await self._send_limited(request_body, request)
        except CloudFailure as failure:
            raise self._blame(failure) from None
        if not meter.accepted:
            meter.counted, meter.estimated_output = read_usage(body), _written_in(body)
        meter.ended = True
        try:
            if relay is not None:
                prediction = served_answer(body, kind)
                _check_length(prediction, relay)
                relay.reply = None if relay.started or relay.ending else body
                return CloudAnswer(prediction, None, *meter.counted)
            completion = read_completion(body)
            if completion.calls and "tools" not in question.fields:
                raise UnusableAnswer(
                    "the request allows no tool"
                    if request.tools == []
                    else "the reply is a tool call, not a label"
                )
            prediction, confidence = kind.from_completion(completion)
        except NotACompletion as error:
            problem = f"the reply is not a chat completion: {error}; check cloud.url"
            raise CloudFailure("cloud_bad_reply", problem, loggable=problem) from None
        except UnusableAnswer as error:
            raise CloudFailure("cloud_bad_prediction", str(error)) from None
        return CloudAnswer(prediction, confidence, *meter.counted)

    async def _send_limited(self, body: dict[str, Any], request: CloudRequest) -> Any:
        """A cap needs the token limit obeyed.

        Some servers ignore `max_completion_tokens` silently, while those that have dropped
        `max_tokens` say so. So the older name goes first.
        """
        limit = request.max_output_tokens and output_limit(body)
        if not (limit and "max_completion_tokens" in body and self._takes_max_tokens):
            return await self._send(body, request)
        renamed = {key: value for key, value in body.items() if key != "max_completion_tokens"}
        try:
            return await self._send(renamed | {"max_tokens": limit}, request)
        except CloudFailure as failure:
            refusal = failure.response if failure.reason == "cloud_rejected" else None
            if request.meter.accepted or not (refusal and b"max_completion_tokens" in refusal.body):
                raise
        reply = await self._send(body, request)
        self._takes_max_tokens = False
        return reply

    async def _send(self, body: dict[str, Any], request: CloudRequest) -> Any:
        if (relay := request.relay) is not None and relay.streams:
            return await self._stream(body, request, relay)
        body.pop("stream_options", None)
        return await self._endpoint.post_json(msgspec.json.encode(body), request)

    def _blame(self, failure: CloudFailure) -> CloudFailure:
        """A model that one caller misspells or may not use must not open the breaker for all."""
        if self._settings.model or (response := failure.response) is None:
            return failure
        error = error_object(response.body)
        if response.status not in (403, 404) or "model" not in str(error).lower():
            return failure
        problem = f"HTTP {response.status}, for the model that the caller named"
        rejection = CloudFailure("cloud_rejected", problem, loggable=problem)
        rejection.response = response
        return rejection

    async def _stream(
        self, request_body: dict[str, Any], request: CloudRequest, relay: Relay
    ) -> Any:
        # The budget needs the count of tokens, whether or not the caller does.
        if (wanted := request_body.pop("stream_options", {})) is not None:
            request_body["stream_options"] = {**wanted, "include_usage": True}
        reader = StreamReader(self._endpoint, request, relay)
        body = msgspec.json.encode(request_body | {"stream": True})
        try:
            whole = await self._endpoint.post_for_events(body, request, reader.feed)
        except CloudFailure as failure:
            # The answer may have ended before the connection did.
            if failure.reason != "cloud_connection_lost" or not reader.received_events:
                raise
        return await reader.finish() if reader.received_events else parse_json(whole)


def _check_length(answer: Any, relay: Relay) -> None:
    """Tells the caller of the limit, since asking again would only cost as much again."""
    if len(to_body(answer)) <= MAX_ANSWER_BYTES:
        return
    problem = f"the answer is over keepgate's limit of {MAX_ANSWER_BYTES >> 10} KiB; ask for less"
    error = {"message": problem, "type": "server_error", "param": None, "code": "answer_too_long"}
    headers = {"content-type": "application/json", "x-should-retry": "false"}
    relay.refusal = ErrorResponse(502, to_body({"error": error}), headers)
    raise CloudFailure("cloud_bad_prediction", problem, loggable=problem)


def _written_in(body: Any) -> int:
    choices = body.get("choices") if isinstance(body, dict) else None
    choices = choices if isinstance(choices, list) else []
    return written_tokens([choice.get("message") for choice in choices if isinstance(choice, dict)])
