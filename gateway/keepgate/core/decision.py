"""The record of one decision, and the labels that reach it later."""

from enum import IntEnum
from typing import Any, Literal

import msgspec

FEEDBACK = "feedback"
"""`Judgement.judge` when a person said right or wrong."""
MODEL = "llm"
"""`Judgement.judge` when a language model compared the answer with the cloud's."""


class Grade(IntEnum):
    """How an answer relates to its label. Most kinds use only RIGHT and WRONG."""

    RIGHT = 0
    WRONG_ARGUMENTS = 1
    WRONG = 2
    RIGHT_NO_TOOL = 3
    MISSED_CALL = 4

    @property
    def correct(self) -> bool:
        """Right in full."""
        return self in (Grade.RIGHT, Grade.RIGHT_NO_TOOL)

    @property
    def correct_tool(self) -> bool:
        """Right at the looser level, `correctness: tool`."""
        return self.correct or self is Grade.WRONG_ARGUMENTS


class Judgement(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The order of these fields is a stored format: only ever append, and give a default."""

    grade: Grade
    judge: str
    """The kind and its version, such as `tools/1`, or `feedback` where a person said so."""
    detailed: bool = False
    """The kind tells all five grades apart."""
    names: tuple[str, ...] | None = ()
    """The names in the label. None if the answer was called wrong, and no label was given."""
    given_names: tuple[str, ...] = ()
    """The names in the answer, except those for which it may have missed an instance."""


Outcome = Literal["kept", "escalated", "fallback", "abstained"]
OUTCOMES: tuple[Outcome, ...] = ("kept", "escalated", "fallback", "abstained")


class Decision(msgspec.Struct, gc=False):
    """Everything the ledger holds about one request. Unknown values are None, never NaN.

    The fields begin with those of a stored record, in the same order: see `ledger.codec`.
    """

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
    review_chance: float = 1.0
    review: bool = True
    """Drawn for a true label."""
    cloud_chance: float = 0.0
    """The probability of `cloud_drawn`: the audit rate if kept, else 1; 0 if local only."""
    cloud_drawn: bool = False
    """The cloud was to be asked, whether or not it answered."""
    cloud_failure: str | None = None
    """Why an escalation got no answer."""
    cloud_prediction: Any = None
    cloud_confidence: float | None = None
    latency: float = 0.0
    """Seconds from the request to its answer."""
    label: Any = None
    """The last label that was not a complaint."""
    label_time: float | None = None
    complaint: Any = None
    """The last label sent as a complaint. It enters no estimate."""
    local_only: bool = False
    cascade: str = ""
    """Its name under `cascades:`. Empty for the one cascade of a flat config."""
    origin: str = ""
    """The machine that made the decision."""
    judgement: Judgement | None = None
    """The edge's answer, judged by the last feedback that was not a complaint."""
    agreement: Judgement | None = None
    """The edge's answer, judged with the cloud's answer as its label."""
    cloud_judgement: Judgement | None = None
    """The cloud's answer, judged by the same feedback as `judgement`."""
    episode: str | None = None
    """Shared by decisions that tend to be right or wrong together."""
    fingerprint: int | None = None
    """16 bits that equal inputs share. None if there was no input, or it was local only."""
    paired: bool = False
    """Both draws happen with the smaller of their two probabilities, not with the product."""
    cached: bool = False
    """The cloud's answer is the one that it gave to an identical request."""
    context: str | None = None
    """A hash of the request's instructions, schema and tools: see `context.context_of`."""
    server_model: str | None = None
    """The model that the edge's chat server named in its reply."""
    cloud_version: str | None = None
    """The cloud that answered, or would have. None without a cloud, and in older records."""
    cache_source: str | None = None
    """The id of the decision that put the cloud's answer in the cache, also on that decision."""
    audit_failure: str | None = None
    """Why an audit was given up. None while it waits in the queue."""
    names_classes: bool = False
    """Set if `local_only`, where the strings in an answer are class names and not text."""
    withheld: bool = False
    """This copy lacks the answer's text: see `local_only.without_text`."""
    budget: float | None = None
    """Autopilot's, if it made the decision. Then an audit's caller gets the cloud's answer."""
    free_text: bool = False
    """The answers are text, which may quote the input. False in older records."""
    logits: bytes | None = None
    """Little-endian float64, so that a calibrator can be fitted again from an export."""
    input: bytes | None = None
    """The input as JSON, only where the user asked to store inputs."""
    messages: bytes | None = None
    """The request's chat messages as JSON, stored on the same terms as the input. If it is drawn
    for review, the request's tools come first, as `{"tools": [...]}`."""
    audit_request: bytes | None = None
    """The request to queue for an audit, in the decision's own commit. It is never read back."""


class Scope(msgspec.Struct, frozen=True):
    """The decisions behind one set of figures: one cascade's, by one model and calibrator."""

    edge_version: str
    cascade: str = ""
    """The name under which the cascade stores its decisions and its state."""
    inherits: str | None = None
    """Its former name, from before the config changed between flat and `cascades:`."""

    @property
    def cascades(self) -> tuple[str, ...]:
        return (self.cascade,) if self.inherits is None else (self.cascade, self.inherits)

    def holds(self, decision: Decision) -> bool:
        return decision.edge_version == self.edge_version and (
            decision.cascade == self.cascade or decision.cascade == self.inherits
        )

    def state_name(self, name: str) -> str:
        """The ledger's key for this cascade's state of that name."""
        return f"{name}@{self.cascade}" if self.cascade else name


class Label(msgspec.Struct, kw_only=True, frozen=True):
    """Feedback on the decision with this id, or on the latest one with this key."""

    label: Any = None
    correct: bool | None = None
    """In place of a label: whether the answer was right."""
    correct_tool: bool = False
    """Where `correct` is false: whether it was right at the looser level."""
    about_edge: bool = False
    """`correct` refers to the edge's answer even where the cloud's was served."""
    id: str | None = None
    key: str | None = None
    cascades: tuple[str, ...] = ("",)
    """The cascades in which `key` is looked up."""
    complaint: bool = False


def id_prefix(time: float) -> str:
    """How the id of a decision made at `time` begins, so that ids sort by time."""
    return f"{int(time * 1000):011x}"
