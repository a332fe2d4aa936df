"""A request that came as a chat completion, and so wants a whole reply and not only an answer."""

from typing import Any

from keepgate.cloud.relay import Relay
from keepgate.core.messages import PredictRequest


class ChatRequest(PredictRequest, kw_only=True, gc=True):
    options: dict[str, Any]
    """The caller's other fields, for the edge's server and the cloud."""
    relay: Relay
    edge_reply: dict[str, Any] | None = None
    """Set on the request's path. It may be sent only if the decision says so."""
    edge_warning: str | None = None
    """Why the edge gave no answer, or why its answer was vetoed."""
