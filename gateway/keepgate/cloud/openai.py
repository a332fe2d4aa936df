"""A cloud that speaks OpenAI's chat completions, for tool calls and for classes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from pydantic import Field, JsonValue, field_validator

from keepgate.cloud.protocol import CloudAnswer, CloudFailure, CloudRequest
from keepgate.core.errors import ConfigError
from keepgate.core.fields import Section
from keepgate.core.policy import ClassName
from keepgate.kinds.catalog import Catalog
from keepgate.kinds.compare import class_name
from keepgate.kinds.completion import NotACompletion, UnusableAnswer, read_completion

if TYPE_CHECKING:
    from keepgate.cloud.endpoint import Endpoint

_OWN_FIELDS = {"model", "messages", "tools", "stream", "n", "response_format"}
_IMAGE_SIGNATURES = {"iVBORw0KGgo": "image/png", "/9j/": "image/jpeg"}


class OpenAISettings(Section):
    """What to ask a chat-completions endpoint."""

    model: str = Field(min_length=1)
    """The model's name at that endpoint."""
    prompt: str = ""
    """The system prompt. For classes, the list of labels is added after it."""
    labels: dict[ClassName, str] = {}
    """A description of each label. Without `edge.labels`, these are also the labels."""
    structured: bool = False
    """For classes: hold the reply to the labels with a JSON Schema, if the server can."""
    options: dict[str, JsonValue] = {}
    """More fields for every request, such as `temperature`, or `logprobs` for a confidence."""

    @field_validator("options")
    @classmethod
    def _leave_own_fields(cls, options: dict[str, Any]) -> dict[str, Any]:
        if taken := options.keys() & _OWN_FIELDS:
            raise ValueError(f"keepgate sets {min(taken)} itself; remove it from options")
        return options


class OpenAIBackend:
    """Asks for calls when the request or the config has tools, and otherwise for a label."""

    def __init__(
        self,
        endpoint: "Endpoint",
        settings: OpenAISettings,
        labels: Sequence[Any] | None,
        catalog: Catalog | None,
    ) -> None:
        self._endpoint, self._settings, self._catalog = endpoint, settings, catalog
        self._labels = list(labels or settings.labels)
        names = [class_name(label) for label in self._labels]
        if unknown := settings.labels.keys() - set(names):
            raise ConfigError(
                f"cloud.openai.labels describes {min(unknown)!r}, which the edge cannot predict; "
                f"use its labels ({', '.join(names):.200}), or name them in edge.labels"
            )
        self._label_prompt = _label_prompt(settings, names)
        self._label_fields = (
            {"response_format": _label_format(names)} if settings.structured else {}
        )

    async def ask(self, request: CloudRequest) -> CloudAnswer:
        catalog = self._catalog if request.tools is None else Catalog.from_tools(request.tools)
        body = await self._endpoint.post_json(self._question(request, catalog), request)
        try:
            completion = read_completion(body, tools=catalog is not None, labels=self._labels)
        except NotACompletion as error:
            raise CloudFailure(
                "cloud_bad_reply", f"the reply is not a chat completion: {error}; check cloud.url"
            ) from None
        except UnusableAnswer as error:
            raise CloudFailure("cloud_bad_prediction", str(error)) from None
        if catalog is None and isinstance(completion.prediction, list):
            raise CloudFailure("cloud_bad_prediction", "the reply is a tool call, not a label")
        if request.tools == [] and completion.prediction:
            raise CloudFailure("cloud_bad_prediction", "the request allows no tool")
        return CloudAnswer(
            completion.prediction,
            completion.confidence,
            _tokens_used(body, "prompt_tokens"),
            _tokens_used(body, "completion_tokens"),
        )

    def _question(self, request: CloudRequest, catalog: Catalog | None) -> bytes:
        fields: dict[str, Any]
        if catalog is not None:
            # OpenAI refuses an empty list of tools.
            prompt, fields = (
                self._settings.prompt,
                {"tools": catalog.tools} if catalog.tools else {},
            )
        elif self._labels:
            prompt, fields = self._label_prompt, self._label_fields
        else:
            raise CloudFailure(
                "cloud_rejected",
                "there are no tools or labels to choose from; set edge.catalog or edge.labels, "
                "or send tools with the request",
            )
        messages = request.messages or [{"role": "user", "content": _content(request.input_json)}]
        question = {"model": self._settings.model, "messages": _with_prompt(prompt, messages)}
        return msgspec.json.encode(question | fields | self._settings.options)


def _label_prompt(settings: OpenAISettings, names: Sequence[str]) -> str:
    described = settings.labels
    lines = [f"- {name}: {described[name]}" if name in described else f"- {name}" for name in names]
    form = 'as {"label": ...}' if settings.structured else "and nothing else"
    instruction = f"Reply with exactly one of these labels, {form}:"
    return "\n".join([settings.prompt or "Classify the user's input.", instruction, *lines])


def _label_format(names: Sequence[str]) -> dict[str, Any]:
    schema = {
        "type": "object",
        "properties": {"label": {"type": "string", "enum": names}},
        "required": ["label"],
        "additionalProperties": False,
    }
    return {
        "type": "json_schema",
        "json_schema": {"name": "label", "strict": True, "schema": schema},
    }


def _content(input_json: bytes) -> str | list[dict[str, Any]]:
    """Text as it is, an image as an image, and anything else as its JSON."""
    if not input_json.lstrip().startswith(b'"'):
        return input_json.decode()
    text: str = msgspec.json.decode(input_json)
    for signature, kind in _IMAGE_SIGNATURES.items():
        if text.startswith(signature) and " " not in text:
            text = f"data:{kind};base64,{''.join(text.split())}"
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


def _tokens_used(body: dict[str, Any], kind: str) -> int:
    usage = body.get("usage")
    count = usage.get(kind) if isinstance(usage, dict) else None
    return count if isinstance(count, int) and count > 0 else 0
