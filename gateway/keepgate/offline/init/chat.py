"""Probing what a chat-completions server can do, and writing a first config for it."""

import asyncio
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from keepgate.cloud.endpoint import Endpoint, parse_json
from keepgate.cloud.protocol import CloudFailure, CloudRequest
from keepgate.cloud.usage import read_usage
from keepgate.core.errors import ConfigError
from keepgate.core.parsing import to_json
from keepgate.edge.chat_server import reword_for_edge
from keepgate.edge.prompt_truncation import ollama_context
from keepgate.edge.settings import ChatSettings
from keepgate.kinds.tokens import is_from_ollama, joint_probability, read_tokens
from keepgate.offline.init.template import Draft

_LOADING_SECONDS = 180.0
"""The first request may have to wait for the model to load."""

_REQUEST = CloudRequest("probe", b"null")
_WITH_LOGPROBS = {"logprobs": True, "top_logprobs": 1}
_GREETING = "Say hello."
_BLACK_SQUARE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAOAAAADgAQAAAAAyVldMAAAAHUlEQVR42u3BMQEAAADC"
    "oPVPbQZ/oAAAAAAAAHgMGWAAAQrTbh4AAAAASUVORK5CYII="
)
_IMAGE = [
    {"type": "text", "text": _GREETING},
    {"type": "image_url", "image_url": {"url": _BLACK_SQUARE}},
]
# A model that sees this image of 224 by 224 pixels takes dozens of tokens for it.
_MIN_IMAGE_TOKENS = 20
_TOOL = {"name": "greet", "description": "Says hello.", "parameters": {"type": "object"}}
_SCHEMA = {"name": "greeting", "schema": {"type": "object"}}
_FEATURES: dict[str, dict[str, Any]] = {
    "tools": {"tools": [{"type": "function", "function": _TOOL}]},
    "response_format": {"response_format": {"type": "json_schema", "json_schema": _SCHEMA}},
}

NO_LOGPROBS = (
    "the server gives no logprobs, so it needs `confidence: agreement` in edge.chat, which draws "
    "further answers; to save those, use a newer server, or turn off speculative decoding"
)

_EDGE = """\
edge:
  task: chat
  version: "1"  # change it whenever other weights get this model's name
  chat:
{server}\
    # options: {{temperature: 0}}  # sent with every request, in place of the caller's

# Two answers agree if their words are the same. For longer answers, let the cloud's model judge:
# judge: {{kind: llm}}
"""

_EXAMPLE_CLOUD = """\
# cloud:
#   kind: openai
#   url: https://api.openai.com/v1
#   api_key_env: OPENAI_API_KEY
#   openai: {model: gpt-4.1}
"""


@dataclass(frozen=True, slots=True)
class ServerCapabilities:
    settings: ChatSettings
    logprobs: bool
    accepts: dict[str, bool]
    """Whether it accepts each kind of request, which does not show that it answers well."""


def discover_server(
    url: str, model: str | None, key_env: str | None, hint: str | None
) -> ServerCapabilities:
    """With no `model`, one named `hint` is preferred. Raises ConfigError."""
    parts = urlsplit(url := url.strip())
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/models")
    url = parts._replace(path=path or "/v1").geturl()
    try:
        settings = ChatSettings(url=url, model=model or "?", api_key_env=key_env)
    except ValidationError as error:
        raise ConfigError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    try:
        return asyncio.run(_discover(settings, model is None, hint))
    except ConfigError as error:
        raise ConfigError(reword_for_edge(error)) from None
    except CloudFailure as failure:
        remedy = "start it, and give its base URL, such as http://127.0.0.1:11434/v1"
        if failure.reason == "cloud_unauthorized":
            remedy = "name the variable that holds its key, with --edge-key-env"
        elif failure.reason != "cloud_unreachable":
            remedy = "check its base URL, and the model's name in --edge-model"
        cause = reword_for_edge(failure).partition("; check")[0]
        raise ConfigError(f"the chat server gave no answer ({cause}); {remedy}") from None


async def _discover(settings: ChatSettings, unnamed: bool, hint: str | None) -> ServerCapabilities:
    if unnamed:
        settings = settings.model_copy(update={"model": await _only_model(settings, hint)})
    try:
        plain = await _ask(settings, _GREETING, _WITH_LOGPROBS, _LOADING_SECONDS)
        logprobs = _has_logprobs(plain)
    except CloudFailure as failure:
        if failure.reason not in ("cloud_rejected", "cloud_error"):
            raise
        plain = await _ask(settings, _GREETING, {}, _LOADING_SECONDS)
        settings, logprobs = settings.model_copy(update={"logprobs": False}), False
    if not logprobs:
        settings = settings.model_copy(update={"confidence": "agreement"})
    accepts = {}
    for name, fields in _FEATURES.items():
        try:
            accepts[name] = bool(await _ask(settings, _GREETING, fields, _LOADING_SECONDS))
        except CloudFailure:
            accepts[name] = False
    accepts["images"] = await _sees_images(settings, plain)
    return ServerCapabilities(
        settings.model_copy(update={"images": accepts["images"]}), logprobs, accepts
    )


async def _sees_images(settings: ChatSettings, plain: dict[str, Any]) -> bool:
    """Ollama drops an image that its model cannot see, and answers all the same."""
    try:
        reply = await _ask(settings, _IMAGE, {}, _LOADING_SECONDS)
    except CloudFailure:
        return False
    with_image, without = read_usage(reply).input_tokens, read_usage(plain).input_tokens
    return not with_image or with_image - without >= _MIN_IMAGE_TOKENS


async def _only_model(settings: ChatSettings, hint: str | None) -> str:
    listing = await _call(settings, "/models", None, settings.deadline)
    entries = listing.get("data") if isinstance(listing, dict) else None
    entries = entries if isinstance(entries, list) else []
    names = [str(entry["id"]) for entry in entries if isinstance(entry, dict) and "id" in entry]
    if len(names) == 1:
        return names[0]
    if meant := [name for name in names if hint in (name, name.removesuffix(":latest"))]:
        return meant[0]
    if not names:
        raise ConfigError("the chat server lists no model; load one, or name it with --edge-model")
    shown = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
    raise ConfigError(f"the chat server has several models; choose with --edge-model: {shown}")


def check_server(settings: ChatSettings) -> list[str]:
    """Lines for `check`, from one short request. A server that is down is not an error."""
    fields, started = _WITH_LOGPROBS if settings.logprobs else {}, time.monotonic()
    try:
        reply = asyncio.run(_ask(settings, _GREETING, settings.options | fields, settings.deadline))
        if is_from_ollama(reply):
            asyncio.run(_check_context(settings))
    except CloudFailure as failure:
        return [f"gave no answer, so every request would escalate ({reword_for_edge(failure)})"]
    took = f"answered in {time.monotonic() - started:.1f} s"
    return [f"{took}, with logprobs"] if _has_logprobs(reply) else [took, NO_LOGPROBS]


async def _check_context(settings: ChatSettings) -> None:
    endpoint = Endpoint(settings.as_cloud, "/chat/completions", direct=True)
    try:
        async with asyncio.timeout(settings.deadline):
            await ollama_context(endpoint, _REQUEST, settings.model)
    except TimeoutError:
        raise CloudFailure("cloud_timeout", "Ollama's /api/ps did not answer") from None
    finally:
        await endpoint.aclose()


async def _ask(
    settings: ChatSettings, content: Any, fields: dict[str, Any], seconds: float
) -> dict[str, Any]:
    body = {"model": settings.model, "messages": [{"role": "user", "content": content}]}
    reply = await _call(settings, "/chat/completions", body | fields | {"max_tokens": 4}, seconds)
    choices = reply.get("choices") if isinstance(reply, dict) else None
    if not (isinstance(choices, list) and choices and isinstance(choices[0], dict)):
        raise CloudFailure("cloud_bad_reply", "the reply is not a chat completion")
    return dict(reply)


def _has_logprobs(reply: dict[str, Any]) -> bool:
    return joint_probability(read_tokens(reply)) is not None


async def _call(settings: ChatSettings, ending: str, body: Any, seconds: float) -> Any:
    endpoint = Endpoint(settings.as_cloud, ending, direct=True)
    try:
        async with asyncio.timeout(seconds):
            if body is not None:
                return await endpoint.post_json(to_json(body), _REQUEST)
            return parse_json((await endpoint.send("GET", endpoint.url, _REQUEST)).content)
    except TimeoutError:
        raise CloudFailure("cloud_timeout", f"nothing within {seconds:g} s") from None
    finally:
        await endpoint.aclose()


def chat_draft(settings: ChatSettings) -> Draft:
    server = _lines(settings.model_dump(exclude_defaults=True), "    ")
    return Draft(_EDGE.format(server=server), example_cloud=_EXAMPLE_CLOUD)


def _lines(values: Mapping[str, object], indent: str) -> str:
    """JSON is YAML, and its quotes keep a name such as `1.5` or `no` a string."""
    given = {key: value for key, value in values.items() if value is not None}
    return "".join(
        f"{indent}{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in given.items()
    )
