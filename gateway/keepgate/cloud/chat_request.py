"""Builds a chat-completions request, for an `openai` cloud and for the edge's chat server.

This is apart from the backend, so that a gateway with neither loads no HTTP library.
"""

import re
from dataclasses import replace
from typing import Any

import msgspec

from keepgate.cloud.backend_settings import OpenAISettings
from keepgate.cloud.protocol import CloudFailure, CloudRequest
from keepgate.cloud.usage import output_limit
from keepgate.dialects.chat import with_signature
from keepgate.kinds.base import Question
from keepgate.kinds.tool_catalog import with_aliases
from keepgate_models.photo_formats import format_in_base64

_NOT_OPTIONS = ("messages", "tools", "stream", "stream_options")
_TOKEN_LIMITS = {"max_tokens", "max_completion_tokens"}
_DATA_URL = re.compile(r"data:([a-z]{1,20}/[\w.+-]{1,80})(?:;[^,\s]{1,200})?;base64,")
# How WAV, Ogg, FLAC and MP3 files begin, in base64.
_SOUND = re.compile(r"(?:UklGR.{6}XQVZF|T2dnUw|ZkxhQw|SUQz[A-Z])[\w+/]{60}")


def chat_body(
    settings: OpenAISettings, question: Question, request: CloudRequest
) -> dict[str, Any]:
    """The JSON body. The config's options override the caller's. Raises CloudFailure."""
    messages = request.messages or [_question_of(request.input_json)]
    options = request.options or {}
    if _TOKEN_LIMITS & settings.options.keys():
        options = {key: value for key, value in options.items() if key not in _TOKEN_LIMITS}
    body: dict[str, Any] = {
        "model": settings.model or options.get("model"),
        "messages": _with_prompt(question.system_prompt, messages),
    }
    body = options | body | question.fields | settings.options
    if "gemini" in str(body["model"]).lower():
        body["messages"] = list(map(with_signature, body["messages"]))
    if request.max_output_tokens and not output_limit(body):
        # OpenAI refuses a request that has both names.
        body.pop("max_tokens", None)
        body["max_completion_tokens"] = request.max_output_tokens
    return with_aliases(body, question.aliases) if question.aliases else body


def _question_of(input_json: bytes) -> dict[str, Any]:
    if isinstance(content := input_as_content(input_json), str):
        url = _DATA_URL.match(content)
        if url or _SOUND.match(content):
            problem = (
                f"the input is {url[1] if url else 'a sound file'}, which a chat model would read "
                "as base64 text; send it as a part of `messages`, such as `input_audio`"
            )
            raise CloudFailure("cloud_rejected", problem, loggable=problem)
    return {"role": "user", "content": content}


def with_conversation(request: CloudRequest) -> CloudRequest:
    """Takes `messages` from the input, if that is a list of messages or a whole chat request."""
    if request.messages:
        return request
    given = msgspec.json.decode(request.input_json)
    fields = given if isinstance(given, dict) else {"messages": given}
    messages, tools = fields.get("messages"), fields.get("tools")
    if not isinstance(messages, list) or not messages:
        return request
    if not all(isinstance(message, dict) and "role" in message for message in messages):
        return request
    options = {key: value for key, value in fields.items() if key not in _NOT_OPTIONS}
    tools = tools if isinstance(tools, list) else request.tools
    return replace(request, messages=messages, tools=tools, options=options)


def input_as_content(input_json: bytes) -> str | list[dict[str, Any]]:
    """Text as it is, an image as an image, and anything else as its JSON."""
    if not input_json.lstrip().startswith(b'"'):
        return input_json.decode()
    text: str = msgspec.json.decode(input_json)
    if (kind := format_in_base64(text)) and " " not in text:
        text = f"data:image/{kind};base64,{''.join(text.split())}"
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
