"""Builds the backend that a config names, and checks whatever it answers."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from keepgate.cloud.backend_settings import OipSettings
from keepgate.cloud.chat_request import input_as_content
from keepgate.cloud.protocol import CloudAnswer, CloudBackend, CloudFailure, CloudRequest
from keepgate.cloud.settings import CloudSettings
from keepgate.cloud.usage import TOKENS_PER_IMAGE, Usage, max_usage
from keepgate.core.errors import ConfigError, KeepgateError
from keepgate.core.logs import error_location
from keepgate.kinds.base import AnswerKind, Prompt
from keepgate.kinds.json_values import is_blank
from keepgate.kinds.text import JudgeAnswer
from keepgate_models import ModelError
from keepgate_models.files import ModelFiles
from keepgate_models.plugin_loader import load_factory

if TYPE_CHECKING:
    from keepgate.cloud.endpoint import Endpoint

_PATH_SUFFIXES = {"json": "", "oip": "/infer", "openai": "/chat/completions"}


def _guessed_usage(request: CloudRequest) -> Usage:
    """For a plug-in, which words its own request and sets its own limit."""
    messages = request.messages or [{"content": input_as_content(request.input_json)}]
    allowed = max_usage((request.options or {}) | {"messages": messages, "tools": request.tools})
    if request.messages or request.input_json.lstrip().startswith(b'"'):
        return allowed
    # Any other large input is mostly a tensor or an image, which it will not send as text.
    return allowed._replace(input_tokens=min(allowed.input_tokens, TOKENS_PER_IMAGE))


@dataclass(frozen=True, slots=True)
class CheckedBackend:
    """Gives a well-formed answer or raises CloudFailure, whatever the backend inside does."""

    backend: CloudBackend
    kind: AnswerKind
    endpoint: "Endpoint | None" = None
    bound: Callable[[CloudRequest], Usage] = _guessed_usage

    def max_usage(self, request: CloudRequest) -> Usage:
        """The most that a request can be billed for."""
        try:
            return self.bound(request)
        except CloudFailure:
            raise
        except Exception as error:
            raise CloudFailure("cloud_rejected", loggable=error_location(error)) from None

    async def ask(self, request: CloudRequest) -> CloudAnswer:
        try:
            answer = await self.backend.ask(request)
            if isinstance(answer, CloudAnswer):
                request.meter.counted, request.meter.ended = answer.usage, True
                prediction = self._prediction(answer.prediction, request)
                return CloudAnswer(prediction, _confidence(answer.confidence), *answer.usage)
        except CloudFailure as failure:
            if self.endpoint is None:
                # A plug-in may pass on its provider's words.
                failure.loggable = ""
            raise
        except Exception as error:
            raise CloudFailure("cloud_backend_error", error_location(error)) from None
        name = type(answer).__name__
        raise CloudFailure("cloud_backend_error", f"ask returned {name}, not a CloudAnswer")

    def _prediction(self, value: Any, request: CloudRequest) -> Any:
        if is_blank(value):
            raise CloudFailure("cloud_no_prediction", "the prediction is null or blank")
        try:
            kind = self.kind.with_tools(request.tools or None)
            prediction = kind.read(value.item() if isinstance(value, np.generic) else value)
            if problem := kind.problem(prediction):
                raise CloudFailure("cloud_bad_prediction", problem)
        except KeepgateError as error:
            raise CloudFailure("cloud_bad_prediction", str(error)) from None
        return prediction

    @property
    def streaming(self) -> bool:
        """Whether a stream is open. One may outlast the deadline."""
        return self.endpoint is not None and self.endpoint.streams > 0

    async def aclose(self) -> None:
        if self.endpoint is not None:
            await self.endpoint.aclose()


def _confidence(value: Any) -> float | None:
    """A score that is not a fraction is unknown; it does not spoil the prediction."""
    if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or not value <= 1:
        return None
    return float(value)


def open_backend(
    settings: CloudSettings, kind: AnswerKind, given: CloudBackend | None = None
) -> CheckedBackend:
    """Raises ConfigError. It contacts nothing, so a gateway starts with its cloud off.

    A `given` backend takes the place of the one that the settings name.
    """
    kind = kind.for_cloud(list(settings.openai.labels) if settings.openai else [])
    if given is not None:
        return CheckedBackend(_require_backend(given, type(given).__name__), kind)
    if settings.kind == "plugin":
        return CheckedBackend(_load_plugin(settings), kind)

    # The HTTP libraries load only where there is a cloud to call.
    from keepgate.cloud.backends.json_api import JsonBackend
    from keepgate.cloud.backends.oip import OipBackend
    from keepgate.cloud.backends.openai import OpenAIBackend
    from keepgate.cloud.endpoint import Endpoint

    endpoint = Endpoint(settings, _PATH_SUFFIXES[settings.kind])
    if settings.openai is not None:
        chat = OpenAIBackend(endpoint, settings.openai, kind)
        return CheckedBackend(chat, kind, endpoint, chat.max_usage)
    backend: CloudBackend
    if settings.kind == "oip":
        backend = OipBackend(endpoint, settings.oip or OipSettings(), kind)
    else:
        backend = JsonBackend(endpoint, settings.json_format, kind)
    return CheckedBackend(backend, kind, endpoint)


def open_judge(settings: CloudSettings) -> CheckedBackend:
    """Call it once the cloud itself has opened, so that any fault is in the judge's own keys."""
    try:
        return open_backend(settings, JudgeAnswer())
    except ConfigError as error:
        raise ConfigError(str(error).replace("cloud.", "judge.llm.")) from None


def needs_request_tools(settings: CloudSettings, kind: AnswerKind) -> bool:
    """Whether a chat cloud can be asked only about a request that brings its own tools."""
    if settings.openai is None:
        return False
    return kind.for_cloud(list(settings.openai.labels)).question(Prompt("", {}, False)) is None


def _require_backend(backend: Any, name: str) -> CloudBackend:
    if not inspect.iscoroutinefunction(getattr(backend, "ask", None)):
        raise ConfigError(f"{name} is not a cloud backend; give it `async def ask(self, request)`")
    checked: CloudBackend = backend
    return checked


def _load_plugin(settings: CloudSettings) -> CloudBackend:
    if settings.plugin is None:
        raise ConfigError("cloud.plugin is missing; name a factory, as `package.module:factory`")
    # A module's factory may also follow a dot.
    name = settings.plugin if ":" in settings.plugin else ":".join(settings.plugin.rsplit(".", 1))
    try:
        factory = load_factory(name, "cloud.plugin", ModelFiles())
    except ModelError as error:
        raise ConfigError(
            f"cloud.plugin: {settings.plugin} cannot be imported ({error.__cause__ or error!r}); "
            "name an installed module or a file, as `package.module:factory` or `file.py:factory`"
        ) from None
    try:
        backend = factory(**settings.options)
    except Exception as error:
        where = error_location(error)
        raise ConfigError(
            f"cloud.plugin: {settings.plugin} raised {where}; check it and cloud.options"
        ) from None
    return _require_backend(backend, f"cloud.plugin: what {settings.plugin} returns")
