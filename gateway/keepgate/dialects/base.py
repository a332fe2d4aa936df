"""What the proxy needs from each API: to read a call and its reply, and to write a reply."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from keepgate.dialects.events import Event
from keepgate.kinds.completion import content_text

Json = dict[str, Any]

_TEXT_PARTS = ("text", "input_text", "output_text")
_INSTRUCTING_ROLES = ("system", "developer")
_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")
_NO_BEARING_ON_THE_ANSWER = frozenset(
    {"stream", "stream_options", "store", "metadata", "user", "safety_identifier", "service_tier"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control"}
)
_NOT_TEXT = "it holds an image, a file or another part that is not text"
_CHOOSES_TOOLS = "the model chooses whether to call a tool, and which; only a forced one is learned"


class Call(msgspec.Struct, kw_only=True):
    """A request, split into the text that varies and all the rest."""

    fields: Json
    """The whole request."""
    text: str
    """The text of its last user message."""
    fixed: Json
    """All else that may bear on the answer. A field that keepgate does not know is among it."""
    instructions: str
    schema: Any = None
    """The JSON Schema that the answer must follow, if there is one."""
    tool: str | None = None
    """The tool that must be called, with the answer as its arguments."""
    obstacle: str | None = None
    """Why only the provider can answer it."""

    @property
    def model(self) -> str:
        return str(self.fields.get("model") or "")

    def relay_if_set(self, *names: str) -> None:
        if name := next(filter(self.fields.get, names), None):
            self.obstacle = f"it sets `{name}`, which only the provider can serve"

    def force_tool(self, tools: Iterable[Json], choice: str | None, schema_key: str) -> None:
        """`choice` names the forced tool. With None, the model may answer in any way."""
        tool = next((each for each in tools if choice and each.get("name") == choice), None)
        if tool is None or schema_key not in tool:
            self.obstacle = self.obstacle or _CHOOSES_TOOLS
        else:
            self.tool, self.schema = choice, tool[schema_key]


class LocalAnswer(NamedTuple):
    id: str
    """The decision's id."""
    time: int
    model: str
    text: str
    """JSON, where the call has a schema."""
    confidence: float


class Dialect(ABC):
    """Given JSON of another shape, its methods raise one of `MISSHAPEN`."""

    name: str
    path: str
    """How its route ends."""

    @abstractmethod
    def read_call(self, fields: Json) -> Call: ...

    @abstractmethod
    def read_answer(self, call: Call, reply: Json) -> str | None:
        """The reply's text, or the forced tool's arguments. None if it is cut off or refused."""

    @abstractmethod
    def write_reply(self, call: Call, answer: LocalAnswer) -> Json:
        """It counts no tokens, since none is billed."""

    def read_stream(self, events: Iterable[Event]) -> Json:
        """The reply that a stream adds up to."""
        raise ValueError("this API has no streams")

    def write_stream(self, call: Call, reply: Json) -> bytes:
        raise ValueError("this API has no streams")


MISSHAPEN = (LookupError, TypeError, AttributeError, ValueError, RecursionError)


def split_call(fields: Json, key: str, instructions: Any = None) -> Call:
    """`fields[key]` holds the conversation, as a list of messages or as one user's text."""
    given = fields[key]
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    said = [at for at, each in enumerate(messages) if each.get("role") not in _INSTRUCTING_ROLES]
    # The last user message varies even if other turns follow, so such calls share a listed prompt.
    varying = max((at for at in said if messages[at].get("role") == "user"), default=said[-1])
    last = messages[varying]
    parts = last.get("content")
    parts = parts if isinstance(parts, list) else [{"type": "text", "text": parts or ""}]
    rest = [_without_cache_marks(each) for each in messages]
    rest[varying] = {name: value for name, value in last.items() if name != "content"}
    fixed = {name: value for name, value in fields.items() if name not in _NO_BEARING_ON_THE_ANSWER}
    for name in {"system", "tools"} & fixed.keys():
        fixed[name] = _without_cache_marks(fixed[name])
    instructing = [each["content"] for each in messages if each.get("role") in _INSTRUCTING_ROLES]
    call = Call(
        fields=fields,
        text="\n".join(part["text"] for part in parts if part.get("type") in _TEXT_PARTS),
        fixed=fixed | {key: rest},
        instructions="\n".join(filter(None, map(content_of, [instructions, *instructing]))),
    )
    if messages[said[-1]].get("role") != "user":
        call.obstacle = "its last message is not a user's"
    elif not all(map(_is_text, messages)):
        call.obstacle = _NOT_TEXT
    return call


def content_of(content: Any) -> str:
    """The text of a string, or of a list of parts in any of the APIs."""
    if isinstance(content, list):
        content = [p | {"type": "text"} for p in content if p.get("type") in _TEXT_PARTS]
    return content_text(content)


def _is_text(message: Json) -> bool:
    parts = message.get("content")
    return not isinstance(parts, list) or all(part.get("type") in _TEXT_PARTS for part in parts)


def _without_cache_marks(value: Any) -> Any:
    """Only on messages, parts and tools: within a schema, such a name is the caller's own."""
    if isinstance(value, list):
        return [_without_cache_marks(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        name: _without_cache_marks(each) if name == "content" else each
        for name, each in value.items()
        if name not in _CACHE_MARKS
    }
