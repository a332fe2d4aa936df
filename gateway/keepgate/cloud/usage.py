"""The tokens of one cloud call: the most it may use, and what the provider counted."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keepgate.core.parsing import to_body

TOKENS_PER_IMAGE = 16_000
_MAX_TOKENS = 10**9
_FILE_BYTES_PER_TOKEN = 4
# A chat template adds text that the request does not hold.
_TEMPLATE_TOKENS = 100


class Usage(NamedTuple):
    """0 stands for unknown."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """Those of the input that the provider read from its prompt cache."""
    cache_write_tokens: int = 0
    """Those of the input that it wrote there."""

    @property
    def total(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(slots=True)
class Meter:
    """What is known of one attempt's bill. The backend fills it in as the reply comes."""

    counted: Usage = field(default_factory=Usage)
    estimated_output: int = 0
    """The tokens in the text that has come."""
    accepted: bool = False
    """The provider began its reply, so a later error does not make the call free."""
    ended: bool = False
    """The whole reply has come, so the provider writes no more."""


def read_usage(body: Any) -> Usage:
    """The tokens that a chat completion is billed for, whatever it holds."""
    usage = body.get("usage") if isinstance(body, dict) else None
    if not isinstance(usage, dict):
        return Usage()
    read = _count(usage, "prompt_tokens", "input_tokens")
    written = _count(usage, "completion_tokens", "output_tokens")
    details = usage.get("completion_tokens_details")
    thought = _count(details, "reasoning_tokens") or _count(usage, "reasoning_tokens")
    # OpenAI counts reasoning within the completion. xAI and Gemini count it apart.
    if thought > written:
        written += thought
    details = usage.get("prompt_tokens_details")
    return Usage(
        read,
        max(written, _count(usage, "total_tokens") - read),
        _count(details, "cached_tokens") or _count(usage, "prompt_cache_hit_tokens"),
        _count(details, "cache_write_tokens") or _count(usage, "cache_creation_input_tokens"),
    )


def _count(fields: Any, *keys: str) -> int:
    """The largest positive number under these keys, or 0. Some servers take one as a string."""
    largest = 0
    for key in keys if isinstance(fields, Mapping) else ():
        try:
            largest = max(largest, math.ceil(min(float(fields.get(key, 0)), _MAX_TOKENS)))
        except (TypeError, ValueError, OverflowError):
            continue
    return largest


def written_tokens(message: Any) -> int:
    """The most tokens in a reply's message or a stream's delta, with its calls and reasoning."""
    if isinstance(message, dict):
        return sum(written_tokens(value) for key, value in message.items() if key != "role")
    if isinstance(message, list):
        return sum(map(written_tokens, message))
    return len(message.encode(errors="replace")) if isinstance(message, str) else 0


def output_limit(body: Mapping[str, Any]) -> int:
    """The most tokens that a chat request allows each choice; 0 if it sets no limit."""
    # Given both, servers differ in which they obey.
    return _count(body, "max_completion_tokens", "max_tokens")


def max_usage(body: Mapping[str, Any]) -> Usage:
    """The most that a chat request can be billed for. A token holds at least a byte of text."""
    media, messages = _TEMPLATE_TOKENS, []
    for message in body["messages"]:
        if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
            sizes = list(map(_media_tokens, parts))
            media += sum(sizes)
            texts = [part for part, size in zip(parts, sizes, strict=True) if not size]
            message = message | {"content": texts}
        messages.append(message)
    text = len(to_body({**body, "messages": messages}))
    return Usage(text + media, output_limit(body) * (_count(body, "n", "best_of") or 1))


def _media_tokens(part: Any) -> int:
    """0 for text. The bytes of an image say little about its tokens."""
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "image_url":
        return TOKENS_PER_IMAGE
    if kind in ("file", "input_audio", "audio_url", "video_url"):
        return max(len(to_body(part)) // _FILE_BYTES_PER_TOKEN, TOKENS_PER_IMAGE)
    return 0
