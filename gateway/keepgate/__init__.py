"""Keep an on-device model's answer or escalate it, within a certified error budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keepgate.cascade.in_process import AsyncCascade, Cascade
    from keepgate.client import AsyncClient, Client, GatewayError
    from keepgate.cloud.protocol import CloudAnswer, CloudBackend, CloudFailure, CloudRequest
    from keepgate.errors import (
        ConfigError,
        KeepgateError,
        RequestError,
        Unavailable,
        UnknownDecision,
    )
    from keepgate.messages import DecisionReply, FeedbackReply, Reply

__all__ = [
    "AsyncCascade",
    "AsyncClient",
    "Cascade",
    "Client",
    "CloudAnswer",
    "CloudBackend",
    "CloudFailure",
    "CloudRequest",
    "ConfigError",
    "DecisionReply",
    "FeedbackReply",
    "GatewayError",
    "KeepgateError",
    "Reply",
    "RequestError",
    "Unavailable",
    "UnknownDecision",
]

# Lightest first, and loaded on first use, so that a client never imports the server.
_HOMES = ("errors", "cloud.protocol", "messages", "client", "cascade.in_process")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if found := getattr(import_module(f"keepgate.{home}"), name, None):
                return found
    raise AttributeError(f"module 'keepgate' has no attribute {name!r}")
