"""The config's `cloud.openai` section."""

from typing import Any

from pydantic import Field, JsonValue, PositiveInt, field_validator

from keepgate.core.fields import Section
from keepgate.core.policy import ClassName

_OWN_FIELDS = {"model", "messages", "tools", "stream", "n", "response_format"}


def leave_own_fields(options: dict[str, Any]) -> dict[str, Any]:
    if taken := options.keys() & _OWN_FIELDS:
        raise ValueError(f"keepgate sets {min(taken)} itself; remove it from options")
    return options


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
    shortlist: PositiveInt | None = None
    """For classes: offer an escalation only the edge's likeliest this many, and "none of these"."""
    options: dict[str, JsonValue] = {}
    """More fields for every request, such as `temperature`, or `logprobs` for a confidence."""

    @field_validator("options")
    @classmethod
    def _leave_own_fields(cls, options: dict[str, Any]) -> dict[str, Any]:
        return leave_own_fields(options)
