"""The record of one decision, and the labels that reach it later."""

from typing import Any, Literal

import msgspec

Outcome = Literal["kept", "escalated", "fallback", "abstained"]
OUTCOMES: tuple[Outcome, ...] = ("kept", "escalated", "fallback", "abstained")


class Decision(msgspec.Struct, kw_only=True, gc=False):
    """Everything the ledger holds about one request. Unknown values are None, never NaN."""

    id: str
    """Unique across replicas, and ordered by time."""
    time: float
    edge_version: str
    """Names the model and calibrator together. Figures never mix two of these."""
    config_version: str
    outcome: Outcome
    reason: str
    """The policy's reason: one of `policy.REASON_NAMES`."""
    edge_prediction: Any
    raw_confidence: float | None
    confidence: float | None
    """The edge answer's calibrated confidence."""
    key: str | None = None
    slice: str | None = None
    margin: float | None = None
    novelty: float | None = None
    logits: bytes | None = None
    """Little-endian float64, so that a calibrator can be fitted again from an export."""
    review_chance: float = 1.0
    review: bool = True
    """Drawn for a true label."""
    cloud_chance: float = 0.0
    """The chance of being meant for the cloud: the audit rate if kept, else 1; 0 if local only."""
    cloud_drawn: bool = False
    """The cloud was to be asked, whether or not it answered."""
    cloud_failure: str | None = None
    """Why an escalation got no answer."""
    cloud_prediction: Any = None
    cloud_confidence: float | None = None
    latency: float = 0.0
    """Seconds from the request to its answer."""
    input: bytes | None = None
    """The input as JSON, only where the user asked to store inputs."""
    audit_request: bytes | None = None
    """When appended: what to queue for an audit, in the same commit. Never read back here."""
    label: Any = None
    """The last label that was not a complaint."""
    label_time: float | None = None
    complaint: Any = None
    """The last label sent as a complaint. It enters no estimate."""
    local_only: bool = False


class Label(msgspec.Struct, kw_only=True, frozen=True):
    """A true answer for the decision with this id, or for the latest one with this key."""

    label: Any
    id: str | None = None
    key: str | None = None
    complaint: bool = False
