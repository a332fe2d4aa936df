"""Whether the edge's chat server read a whole request. Some drop a part, and answer the rest."""

from typing import TYPE_CHECKING, Any

from keepgate.cloud.protocol import CloudFailure, CloudRequest
from keepgate.cloud.usage import read_usage
from keepgate.core.parsing import to_body
from keepgate.kinds.completion import content_text
from keepgate.kinds.tokens import is_from_ollama

if TYPE_CHECKING:
    from keepgate.cloud.endpoint import Endpoint

_ROLES = ("system", "user", "assistant", "tool")
_SMALLEST_CONTEXT = 128
# The most that a template adds to one message.
_TEMPLATE_TOKENS = 100
_OLLAMA_TOKENS_PER_IMAGE = 768
_OLLAMA_KEPT_TOKENS = 32
_LARGER_CONTEXT = "give the model a larger context, as with OLLAMA_CONTEXT_LENGTH"


def with_usual_roles(messages: list[Any] | None) -> list[Any] | None:
    """A chat template may leave out a role that it does not know."""
    return messages and [
        each | {"role": "system"} if _role(each) == "developer" else each for each in messages
    ]


def check_can_read(messages: list[Any], images: bool) -> None:
    """Raises CloudFailure."""
    if any(_role(each) not in _ROLES for each in messages):
        raise _unread(f"a message's role is none of developer, {', '.join(_ROLES)}")
    if not images and "image_url" in _part_types(messages):
        raise _unread("the request has an image, and edge.chat.images is false")


async def check_was_read(
    endpoint: "Endpoint", request: CloudRequest, body: dict[str, Any], reply: Any
) -> None:
    """Raises CloudFailure if a part was dropped, or if Ollama may have dropped one."""
    messages, read = body["messages"], read_usage(reply).input_tokens
    # A word takes at least a token. Templates may leave out the model's own earlier reasoning.
    words = sum(len(_text(each).split()) for each in messages if _role(each) != "assistant")
    if read and words > max(read, _SMALLEST_CONTEXT):
        raise _unread(f"it read {read} tokens of a prompt of {words} words; {_LARGER_CONTEXT}")
    if not is_from_ollama(reply):
        return
    types = _part_types(messages)
    if any(each not in ("text", "image_url") for each in types):
        raise _unread("Ollama may drop a part that is neither text nor an image")
    if body.get("tools") and not body.get("logprobs"):
        raise _unread("only logprobs show a call that Ollama dropped; set edge.chat.logprobs")
    context = await ollama_context(endpoint, request, body["model"])
    room = context - read_usage(reply).total
    # Ollama cuts a prompt to its context, or in later versions to half of it and a few tokens.
    halved = 0 <= read - context // 2 <= _OLLAMA_KEPT_TOKENS and len(to_body(body)) > context
    if room <= 0 or halved or not read:
        raise _unread(f"the prompt and the answer filled Ollama's context; {_LARGER_CONTEXT}")

    # Ollama drops the oldest messages until the rest fit, so it dropped none if any would fit.
    undivided = len(_parts(messages[-1])) == 1
    earlier = [each for each in messages[: -1 if undivided else None] if _role(each) != "system"]
    longest = max((len(to_body([_text(m), m.get("tool_calls")])) for m in earlier), default=0)
    room -= _TEMPLATE_TOKENS + _OLLAMA_TOKENS_PER_IMAGE * types.count("image_url")
    # A template that takes no tools has no place for their results.
    stray_result = not body.get("tools") and any(_role(each) == "tool" for each in messages)
    if stray_result or (earlier and longest > room):
        shown = body | {"_debug_render_only": True, "max_tokens": 1}
        if not _holds_all(await endpoint.post_json(to_body(shown), request), messages):
            raise _unread(f"Ollama left a message out of the prompt; {_LARGER_CONTEXT}")


async def ollama_context(endpoint: "Endpoint", request: CloudRequest, model: str) -> int:
    """The size in tokens, for a model that has just answered. Raises CloudFailure."""
    try:
        listing = (await endpoint.send("GET", endpoint.url.join("../../api/ps"), request)).json()
        sizes = {each["name"].lower(): int(each["context_length"]) for each in listing["models"]}
        name = model.lower()
        # A model that shares its weights with another may be listed under the other's name.
        return sizes.get(name) or sizes.get(f"{name}:latest") or min(sizes.values())
    except (CloudFailure, LookupError, TypeError, ValueError, AttributeError):
        raise _unread(
            "Ollama's /api/ps gives no context length, so it may have cut the prompt; "
            "call a current Ollama directly, and let it keep its model loaded"
        ) from None


def _holds_all(rendered: Any, messages: list[Any]) -> bool:
    match rendered:
        case {"_debug_info": {"rendered_template": str(prompt)}}:
            texts = [text for each in messages if _role(each) != "system" for text in _parts(each)]
            at = 0
            for text in texts:
                if (at := prompt.find(text, at)) < 0:
                    return False
                at += len(text)
            return bool(texts[0])
    return False


def _role(message: Any) -> Any:
    return message.get("role") if isinstance(message, dict) else None


def _parts(message: dict[str, Any]) -> list[str]:
    """The text of each part, since Ollama makes a message of each."""
    content = message.get("content")
    parts = [[part] for part in content] if content and isinstance(content, list) else [content]
    return [content_text(part).strip() for part in parts]


def _text(message: dict[str, Any]) -> str:
    return " ".join(_parts(message))


def _part_types(messages: list[Any]) -> list[Any]:
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part.get("type") for part in parts if isinstance(part, dict)]


def _unread(why: str) -> CloudFailure:
    return CloudFailure("cloud_rejected", why, loggable=why)
