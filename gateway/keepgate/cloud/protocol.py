"""The interface of a cloud backend: its request, its answer, and the reasons for a failure."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from keepgate.cloud.relay import ErrorResponse, Relay
from keepgate.cloud.usage import Meter, Usage
from keepgate.core.decision import Decision


@dataclass(frozen=True, slots=True)
class CloudRequest:
    id: str
    """The decision's id; the same on every retry."""
    input_json: bytes
    """The caller's original input, as JSON (`null` if the request has only messages)."""
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    via: tuple[str, ...] = ()
    """The gateways that this request has passed, this one last. Sent as X-Keepgate-Via."""
    options: dict[str, Any] | None = None
    """A chat request's other fields, such as `temperature` and `response_format`."""
    relay: Relay | None = field(default=None, repr=False, compare=False)
    """Not public: passes the reply on to a chat caller."""
    shortlist: list[int] | None = field(default=None, repr=False, compare=False)
    """Not public: the positions of the only classes to offer a chat model."""
    max_output_tokens: int | None = field(default=None, repr=False, compare=False)
    """Not public: the limit to send, if the request sets none."""
    meter: Meter = field(default_factory=Meter, repr=False, compare=False)
    """Not public: what is known of this attempt's bill."""


@dataclass(frozen=True, slots=True)
class CloudAnswer:
    prediction: Any
    confidence: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """Those of `input_tokens` that the provider read from its prompt cache."""
    cache_write_tokens: int = 0
    """Those of `input_tokens` that it wrote there."""

    @property
    def usage(self) -> Usage:
        read, written = self.input_tokens, self.output_tokens
        counts = read, written, self.cached_tokens, self.cache_write_tokens
        return Usage(*(max(int(count or 0), 0) for count in counts))


class CloudFailure(Exception):
    """The cloud gave no usable answer. `reason` is a short fixed name, used as a metric label."""

    def __init__(
        self,
        reason: str,
        detail: str = "",
        *,
        retryable: bool = False,
        retry_after: float | None = None,
        loggable: str | None = None,
    ) -> None:
        """`loggable` stands for `detail` in the log. Give it where `detail` may quote a prompt."""
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.retryable = retryable
        self.retry_after = retry_after
        if loggable is None:
            loggable = "" if reason in _MAY_QUOTE else detail
        self.loggable = loggable
        self.response: ErrorResponse | None = None
        """The provider's own error, if it sent one."""

    @property
    def for_log(self) -> str:
        """The message without any words of a caller's, a model's or a server's."""
        return f"{self.reason}: {self.loggable}" if self.loggable else self.reason


class CloudBackend(Protocol):
    """One attempt at one question. Deadlines, retries and budgets are applied around it."""

    async def ask(self, request: CloudRequest) -> CloudAnswer:
        """Answer, or raise CloudFailure."""
        ...


NOT_ASKED = frozenset(
    {
        "cloud_not_configured",
        "cloud_breaker_open",
        "cloud_busy",
        "cloud_over_share",
        "cloud_over_rate",
        "cloud_over_spend",
        "cloud_spend_unknown",
    }
)
"""The gateway held the call back."""

ABOUT_THE_QUESTION = frozenset(
    {"cloud_rejected", "cloud_no_prediction", "cloud_bad_prediction", "cloud_loop"}
)
"""The cloud is up, but this question gets no answer. One caller's bad inputs must not cut the
cloud off for everyone, so these never open the breaker."""

_MAY_QUOTE = ABOUT_THE_QUESTION | {"cloud_bad_reply"}

REFUSED = frozenset({"cloud_rejected", "cloud_rate_limited", "cloud_quota_exhausted"})
"""A chat caller gets the provider's own response to these. A 401 is about the gateway's key, so
it is not among them."""

CLOUD_OR_QUESTION = frozenset({"cloud_error", "cloud_backend_error"})
"""The cloud or the input may be at fault: many servers answer 500 to an unreadable input."""

_UNAVAILABLE = frozenset(
    {
        "cloud_unreachable",
        "cloud_tls_error",
        "cloud_unauthorized",
        "cloud_wrong_url",
        "cloud_quota_exhausted",
        "cloud_rate_limited",
    }
)
"""The cloud cannot be reached, or refuses every request."""

NOT_BILLED = _UNAVAILABLE | {"cloud_rejected", "cloud_error", "cloud_loop"}
"""The cloud was not reached, or refused. After any other failure it may have done the work."""

KNOWN = (
    NOT_ASKED
    | ABOUT_THE_QUESTION
    | NOT_BILLED
    | {
        "cloud_timeout",
        "cloud_connection_lost",
        "cloud_empty_reply",
        "cloud_not_json",
        "cloud_bad_reply",
        "cloud_reply_too_large",
        "cloud_backend_error",
    }
)

_OUTAGES = NOT_ASKED | _UNAVAILABLE | {"audit_queue_full"}
"""These strike any input alike, so the answers that are missing are no biased sample."""


def is_outage(failure: str | None) -> bool:
    """A timeout or a server error is not an outage, since hard inputs cause those too.

    When they strike every input, the breaker opens, and an open breaker is an outage.
    """
    return failure in _OUTAGES


def missed_by_outage(decision: Decision) -> bool:
    """Whether an outage is why this escalation or audit has no cloud answer."""
    return is_outage(decision.cloud_failure or decision.audit_failure)
