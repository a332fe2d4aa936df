"""Ways to give the answer of the edge's chat server a raw confidence."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from keepgate.config.chat import ChatSettings
from keepgate.kinds.base import AnswerKind
from keepgate.kinds.completion import Completion


@dataclass(frozen=True, slots=True)
class Draft:
    """An answer that has passed the kind's checks, and the means to ask about it."""

    kind: AnswerKind
    body: dict[str, Any]
    """The request that the server answered."""
    completion: Completion
    answer: Any
    by_tokens: float | None
    """What the kind makes of the token probabilities."""
    ask: Callable[[dict[str, Any]], Awaitable[Any]]
    """Posts another request to the server, within the same deadline. Raises CloudFailure."""


Method = Callable[[Draft], Awaitable[float | None]]


async def by_tokens(draft: Draft) -> float | None:
    return draft.by_tokens


def method_of(settings: ChatSettings) -> Method:
    return by_tokens
