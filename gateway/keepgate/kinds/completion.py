"""Reading an OpenAI-style chat completion, whether the device or the cloud made it."""

import contextlib
import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from keepgate.core.errors import RequestError
from keepgate.kinds.compare import class_name
from keepgate.kinds.read import read_answer

_END_OF_THOUGHT = "</think>"
_WRAPPING = " \t\r\n\"'`*."
# Rounding can push a certain token just over zero. More than that is a logit.
_LARGEST_LOGPROB = 1e-3


class NotACompletion(ValueError):
    """The value does not have a chat completion's shape."""


class UnusableAnswer(ValueError):
    """A well-formed completion in which the model gave no answer that can be used."""


@dataclass(frozen=True, slots=True)
class Completion:
    prediction: Any
    confidence: float | None


def read_completion(body: Any, *, tools: bool, labels: Sequence[Any] | None = None) -> Completion:
    """The first choice's answer. Text means "no tool" if `tools`, and otherwise names a class."""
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
    if given := message.get("tool_calls") or message.get("function_call"):
        calls = _calls(given)
        return Completion(calls, _joint(_call_tokens(tokens, text, calls[0]["name"])))
    if not tools:
        return Completion(_label(text, labels), _joint(tokens))
    if choice.get("finish_reason") in ("tool_calls", "function_call") or _is_call_markup(text):
        raise UnusableAnswer("the model tried to call a tool, but its server parsed no call")
    # The first word is where the model chose to talk; how it goes on is only wording.
    first_word = next((i for i, token in enumerate(tokens) if token.text.strip()), 0)
    return Completion([], _joint(tokens[: first_word + 1]))


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def _calls(given: Any) -> list[dict[str, Any]]:
    if not isinstance(given, list | dict):
        raise NotACompletion("its tool_calls is not a list")
    try:
        calls: list[dict[str, Any]] = read_answer(given)
    except RequestError as error:
        raise UnusableAnswer(str(error).partition("; ")[0]) from None
    return calls


def _is_call_markup(text: str) -> bool:
    markers = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<function=")
    return any(marker in text for marker in markers) or (
        '"name"' in text and ('"arguments"' in text or '"parameters"' in text)
    )


class _StructuredLabel(msgspec.Struct):
    label: str | int | bool


def _label(text: str, labels: Sequence[Any] | None) -> Any:
    """Quotes, a full stop and letter case are forgiven. Looking for a label in prose is not."""
    if not text:
        raise UnusableAnswer("the reply is empty")
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        text = class_name(msgspec.json.decode(text, type=_StructuredLabel).label)
    if not labels:
        return text
    for spell in (str, lambda name: name.strip(_WRAPPING), lambda n: n.strip(_WRAPPING).casefold()):
        found = [label for label in labels if spell(class_name(label)) == spell(text)]
        if len(found) == 1:
            return found[0]
    raise UnusableAnswer(f"{reprlib.repr(text)} is not one of the labels")


@dataclass(frozen=True, slots=True)
class _Token:
    text: bytes
    logprob: Any


def _tokens(logprobs: Any) -> list[_Token]:
    entries = logprobs.get("content") if isinstance(logprobs, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        return []
    return [_Token(_token_bytes(entry), entry.get("logprob")) for entry in entries]


def _token_bytes(entry: dict[str, Any]) -> bytes:
    """One character can span tokens, so text is aligned by bytes where the server gives them."""
    given = entry.get("bytes")
    if isinstance(given, list) and all(isinstance(b, int) and 0 <= b < 256 for b in given):
        return bytes(given)
    return str(entry.get("token") or "").encode(errors="replace")


def _after(tokens: list[_Token], passage: str) -> list[_Token]:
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


def _call_tokens(tokens: list[_Token], prose: str, name: str) -> list[_Token]:
    """Names and arguments with the markup between them, which holds the choice to call at all."""
    if not prose:
        return tokens
    spelt = b"".join(token.text for token in tokens)
    if spelt.lstrip().startswith(prose.encode(errors="replace")):
        tokens = _after(tokens, prose)
        spelt = b"".join(token.text for token in tokens)
    # OpenAI scores only the prose, which says nothing about the call.
    return tokens if name.encode(errors="replace") in spelt else []


def _joint(tokens: list[_Token]) -> float | None:
    """The probability of all the tokens together. A mean would hide one doubtful token."""
    total = 0.0
    for token in tokens:
        logprob = token.logprob
        if type(logprob) not in (int, float) or not logprob <= _LARGEST_LOGPROB:
            return None
        total += min(max(logprob, -9999), 0)
    return math.exp(total) if tokens else None
