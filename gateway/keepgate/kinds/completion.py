"""Reading an OpenAI-style chat completion, whether the device or the cloud made it."""

import math
from dataclasses import dataclass
from typing import Any

_END_OF_THOUGHT = "</think>"
# Rounding can push a certain token just over zero. More than that is a logit.
_LARGEST_LOGPROB = 1e-3


class NotACompletion(ValueError):
    """The value does not have a chat completion's shape."""


class UnusableAnswer(ValueError):
    """A well-formed completion in which the model gave no answer that can be used."""


@dataclass(frozen=True, slots=True)
class Token:
    text: bytes
    logprob: Any


@dataclass(frozen=True, slots=True)
class Completion:
    """What the model said after its reasoning. An answer kind makes an answer of it."""

    text: str
    calls: Any
    """As the server wrote them; empty if there are none."""
    tokens: list[Token]
    finish_reason: Any


def read_completion(body: Any) -> Completion:
    """The first choice."""
    choices = body.get("choices") if isinstance(body, dict) else None
    choice = choices[0] if isinstance(choices, list) and choices else None
    if not isinstance(choice, dict) or not isinstance(message := choice.get("message"), dict):
        raise NotACompletion("it has no choices[0].message")
    if choice.get("finish_reason") in ("length", "content_filter"):
        raise UnusableAnswer(f"the reply was cut short ({choice['finish_reason']})")
    if message.get("refusal"):
        raise UnusableAnswer("the model refused")

    text = _text(message.get("content")).rpartition(_END_OF_THOUGHT)[2].strip()
    tokens = _after(_tokens(choice.get("logprobs")), _END_OF_THOUGHT)
    tokens = _after(tokens, _text(message.get("reasoning_content") or message.get("reasoning")))
    calls = message.get("tool_calls") or message.get("function_call")
    if calls and not isinstance(calls, list | dict):
        raise NotACompletion("its tool_calls is not a list")
    return Completion(text, calls, tokens, choice.get("finish_reason"))


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def _tokens(logprobs: Any) -> list[Token]:
    entries = logprobs.get("content") if isinstance(logprobs, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        return []
    return [Token(_token_bytes(entry), entry.get("logprob")) for entry in entries]


def _token_bytes(entry: dict[str, Any]) -> bytes:
    """One character can span tokens, so text is aligned by bytes where the server gives them."""
    given = entry.get("bytes")
    if isinstance(given, list) and all(isinstance(b, int) and 0 <= b < 256 for b in given):
        return bytes(given)
    return str(entry.get("token") or "").encode(errors="replace")


def _after(tokens: list[Token], passage: str) -> list[Token]:
    """The tokens that follow a passage; all of them if they do not spell it."""
    wanted = passage.strip().encode(errors="replace")
    start = b"".join(token.text for token in tokens).find(wanted)
    if not wanted or start < 0:
        return tokens
    end = 0
    for index, token in enumerate(tokens):
        end += len(token.text)
        if end > start + len(wanted):
            return tokens[index:]
    return []


def call_tokens(tokens: list[Token], prose: str, name: str) -> list[Token]:
    """Names and arguments with the markup between them, which holds the choice to call at all."""
    if not prose:
        return tokens
    spelt = b"".join(token.text for token in tokens)
    if spelt.lstrip().startswith(prose.encode(errors="replace")):
        tokens = _after(tokens, prose)
        spelt = b"".join(token.text for token in tokens)
    # OpenAI scores only the prose, which says nothing about the call.
    return tokens if name.encode(errors="replace") in spelt else []


def joint_probability(tokens: list[Token]) -> float | None:
    """The probability of all the tokens together. A mean would hide one doubtful token."""
    total = 0.0
    for token in tokens:
        logprob = token.logprob
        if type(logprob) not in (int, float) or not logprob <= _LARGEST_LOGPROB:
            return None
        total += min(max(logprob, -9999), 0)
    return math.exp(total) if tokens else None
