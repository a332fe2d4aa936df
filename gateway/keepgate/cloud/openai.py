"""A cloud that speaks OpenAI's chat completions. The kind words the question."""

from typing import Any

import msgspec

from keepgate.cloud.endpoint import Endpoint
from keepgate.cloud.openai_settings import OpenAISettings
from keepgate.cloud.protocol import CloudAnswer, CloudFailure, CloudRequest, UnusableReply
from keepgate.kinds.base import AnswerKind, Prompt, Question
from keepgate.kinds.catalog import with_aliases
from keepgate.kinds.completion import NotACompletion, UnusableAnswer, read_completion, tokens_used

_IMAGE_SIGNATURES = {"iVBORw0KGgo": "image/png", "/9j/": "image/jpeg"}


class OpenAIBackend:
    def __init__(self, endpoint: Endpoint, settings: OpenAISettings, kind: AnswerKind) -> None:
        self._endpoint, self._settings, self._kind = endpoint, settings, kind
        self._prompt = Prompt(settings.prompt, settings.labels, settings.structured)
        self._usual_question = kind.question(self._prompt)

    async def ask(self, request: CloudRequest) -> CloudAnswer:
        kind = self._kind.with_tools(request.tools)
        question = self._usual_question if kind is self._kind else kind.question(self._prompt)
        if question is None:
            raise CloudFailure(
                "cloud_rejected",
                "there are no tools or labels to choose from; set edge.catalog or edge.labels, "
                "or send tools with the request",
            )
        body = await self._endpoint.post_json(self._body(request, question), request)
        used = tokens_used(body)
        try:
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
            raise UnusableReply("cloud_bad_reply", problem, *used) from None
        except UnusableAnswer as error:
            raise UnusableReply("cloud_bad_prediction", str(error), *used) from None
        return CloudAnswer(prediction, confidence, *used)

    def _body(self, request: CloudRequest, question: Question) -> bytes:
        messages = request.messages or [{"role": "user", "content": _content(request.input_json)}]
        messages = _with_prompt(question.system_prompt, messages)
        body = {"model": self._settings.model, "messages": messages}
        body |= question.fields | self._settings.options
        return msgspec.json.encode(
            with_aliases(body, question.aliases) if question.aliases else body
        )


def _content(input_json: bytes) -> str | list[dict[str, Any]]:
    """Text as it is, an image as an image, and anything else as its JSON."""
    if not input_json.lstrip().startswith(b'"'):
        return input_json.decode()
    text: str = msgspec.json.decode(input_json)
    for signature, media_type in _IMAGE_SIGNATURES.items():
        if text.startswith(signature) and " " not in text:
            text = f"data:{media_type};base64,{''.join(text.split())}"
    if text.startswith("data:image/"):
        return [{"type": "image_url", "image_url": {"url": text}}]
    return text


def _with_prompt(prompt: str, messages: list[Any]) -> list[Any]:
    if not prompt:
        return messages
    first, *rest = messages
    # Many chat templates take only one system message.
    if isinstance(first, dict) and first.get("role") == "system":
        own = first.get("content")
        if isinstance(own, str):
            return [{**first, "content": f"{prompt}\n\n{own}"}, *rest]
        if isinstance(own, list):
            return [{**first, "content": [{"type": "text", "text": prompt}, *own]}, *rest]
    return [{"role": "system", "content": prompt}, *messages]
