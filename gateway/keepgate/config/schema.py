"""The schema of `keepgate.yaml`. Most sections are defined beside the code that uses them."""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AwareDatetime,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from keepgate.autopilot.settings import AutopilotSettings
from keepgate.cloud.settings import AuditSettings, CloudSettings, ModelJudgeSettings
from keepgate.config.hub import HubSettings
from keepgate.config.server import ServerSettings
from keepgate.core.decision import Scope
from keepgate.core.fields import Duration, Fraction, PositiveDuration, RelativePath, Section
from keepgate.core.parsing import to_json
from keepgate.core.policy import Policy
from keepgate.edge.settings import CLOUD_DEFAULTS, ChatSettings
from keepgate.guard.settings import GuardSettings
from keepgate.kinds.base import AnswerKind
from keepgate.kinds.load import UserKind, kind_type
from keepgate.kinds.text import JudgeName, TextJudge
from keepgate.ledger.settings import LedgerSettings
from keepgate.monitor.settings import MonitorSettings, ReviewSettings
from keepgate_models import ModelSettings

CONFIG_FORMAT = 1
DEFAULT_AUDIT_RATE = 0.05
NAME_PATTERN = r"^[\w.-]+$"

_KIND_OF_KEY = {"min_overlap": "overlap", "max_word_errors": "word_errors", "llm": "llm"}


_VersionText = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value),
    WithJsonSchema({"type": ["string", "number"]}),
]


class EdgeSettings(ModelSettings):
    """The on-device model. Without one, each request carries its own engine's answer."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    name: str = Field(default="edge", pattern=NAME_PATTERN)
    """The name by which requests choose it. Under `cascades:`, its key there is the name."""
    version: _VersionText | None = None
    """Stands in for the model's hash when requests carry their own answer."""
    catalog: RelativePath | None = None
    """A JSON list of tools. Calls are checked against their schemas."""
    max_batch: PositiveInt = 64
    """The most waiting examples that the model is given at once."""
    chat: ChatSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _imply_chat_task(cls, given: Any) -> Any:
        return {"task": "chat", **given} if isinstance(given, dict) and given.get("chat") else given

    @model_validator(mode="after")
    def _check_one_model(self) -> Self:
        if self.chat and (self.model or self.plugin):
            raise ValueError("chat names the model's server; remove either it, or model and plugin")
        return self

    @property
    def kind_type(self) -> type[AnswerKind]:
        """What can be asked about the answers before the model and the kind are loaded."""
        return kind_type(self.task)

    @property
    def portable_task(self) -> str:
        """`task` for another machine. Empty for a user's own kind, which a local path names."""
        return "" if self.kind_type is UserKind else self.task

    @property
    def classifies(self) -> bool:
        """The model gives one class, so a head can be learned for it."""
        return self.task_needs.one_class


class JudgeSettings(Section):
    """When a `text` or `chat` answer is right, given a label or the cloud's answer."""

    kind: Annotated[
        JudgeName, BeforeValidator(lambda name: "normalised" if name == "normalized" else name)
    ] = "normalised"
    """`normalised` overlooks case, punctuation, spacing and a leading article."""
    min_overlap: Fraction = Field(default=0.6, gt=0)
    """For `overlap`: the least token F1 that is right."""
    max_word_errors: Fraction = Field(default=0.1, lt=1)
    """For `word_errors`: the highest word error rate that is right."""
    llm: ModelJudgeSettings = ModelJudgeSettings()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for key, kind in _KIND_OF_KEY.items():
            if self.kind != kind and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} is for kind {kind}; change kind, or remove {key}")
        return self

    def check_fit(self, edge: EdgeSettings, cloud: CloudSettings | None) -> None:
        if self.kind != "normalised" and not edge.kind_type.free_form:
            raise ValueError("judge is for text; set edge.task to text or chat, or remove judge")
        if self.kind == "llm" and cloud is None:
            raise ValueError(
                "the judge `llm` compares answers with the cloud's, within the cloud's budgets; "
                "add a cloud section, or choose another judge"
            )
        unnamed = cloud and cloud.openai and not (cloud.openai.model or self.llm.model)
        if self.kind == "llm" and unnamed:
            raise ValueError("the judge has no model to ask; add `llm: {model: NAME}`")
        if self.kind == "llm" and cloud and not (cloud.openai or self.llm.url):
            raise ValueError(
                "this cloud is no language model, so it cannot judge; "
                "add `llm: {url: URL, model: NAME}`"
            )

    def as_cloud(self, cloud: CloudSettings | None) -> CloudSettings | None:
        """The judging model's settings as a cloud, if there is such a model."""
        return self.llm.as_cloud(cloud) if cloud and self.kind == "llm" else None

    def rule(self, cloud: CloudSettings | None) -> TextJudge:
        if (address := self.as_cloud(cloud)) and (openai := address.openai):
            asked = to_json([openai.model, openai.prompt, sorted(openai.options.items())])
            return TextJudge("llm", hashlib.sha256(asked).hexdigest()[:8])
        limits = {"overlap": self.min_overlap, "word_errors": self.max_word_errors}
        return TextJudge(self.kind, limits.get(self.kind))


class LearnSettings(Section):
    """Learn a head, try it in shadow, promote it, and roll back on an alarm, with no command."""

    target: Fraction | None = Field(default=None, gt=0, lt=1)
    """The error budget that a new head must be certified for. Defaults to `guard.limit`."""
    source: Literal["truth", "cloud"] | None = None
    """What it learns from, and is judged against. Defaults to `guard.source`."""
    answers: int = Field(default=1000, ge=1, strict=True)
    """New answers to wait for before a round. Each round that finds nothing better doubles it."""
    every: Duration = 600.0
    """The least time from one round to the next."""
    since: PositiveDuration | None = None
    """Learn only from decisions this recent. Default: all that the ledger holds."""
    timeout: PositiveDuration = 6 * 3600.0
    """A round that takes longer is stopped."""
    promote: bool = True
    """Promote a candidate once it is proved better. With `false`, that is left to you."""


class Certificate(Section):
    """What `tune` or `learn` certified. They write it, and `keepgate check` says if it holds."""

    time: AwareDatetime
    """When it was certified."""
    rows: PositiveInt
    """The rows that certified it."""
    parts: dict[str, str]
    """Digests of the thresholds, vetoes, goals, model, calibrator and, if it judged, the cloud."""
    contexts: tuple[str | None, ...] | Literal["any"] = (None,)
    """Digests of the instructions, schemas and tools in those rows; null is a request with none.
    Set it to `any` to cover every prompt, where the rows cannot list them."""


class CascadeSettings(Section):
    """One edge model with its calibrator, policy, cloud, figures and guard."""

    edge: EdgeSettings = EdgeSettings()
    calibrator: RelativePath | None = None
    """A file written by `keepgate tune`. Without it, confidence passes through."""
    policy: Policy
    cloud: CloudSettings | None = None
    autopilot: AutopilotSettings | None = None
    judge: JudgeSettings = JudgeSettings()
    audit: AuditSettings = AuditSettings()
    review: ReviewSettings = ReviewSettings()
    monitor: MonitorSettings = MonitorSettings()
    guard: GuardSettings = GuardSettings()
    learn: LearnSettings | None = None
    certificate: Certificate | None = None

    @model_validator(mode="after")
    def _default_guard_and_audit(self) -> Self:
        """With a budget and a cloud, the defaults watch the budget and act on an alarm."""
        guard, audit = self.guard, self.audit
        if self.cloud is None or guard.limit is None:
            return self
        # Through __dict__, because the model is frozen.
        if "action" not in guard.model_fields_set:
            self.__dict__["guard"] = guard.model_copy(update={"action": "adapt"})
        if guard.source == "cloud" and not (self.autopilot or "rate" in audit.model_fields_set):
            self.__dict__["audit"] = audit.model_copy(update={"rate": DEFAULT_AUDIT_RATE})
        return self

    @model_validator(mode="before")
    @classmethod
    def _imply_policy(cls, given: Any) -> Any:
        """Under autopilot, `policy.high` is only a floor, and need not be written."""
        if not isinstance(given, dict) or given.get("autopilot") is None:
            return given
        if not isinstance(policy := given.get("policy") or {}, dict):
            return given
        return given | {"policy": {"high": policy.get("low", 0.0), **policy}}

    @model_validator(mode="after")
    def _check_autopilot(self) -> Self:
        if self.autopilot is not None and self.audit.rate:
            raise ValueError("autopilot sets the audit rates itself; remove audit.rate")
        if self.autopilot is not None and self.learn is not None:
            raise ValueError("autopilot learns by itself; remove the `learn` section")
        return self

    @model_validator(mode="after")
    def _check_learning(self) -> Self:
        if self.learn is not None and not (self.learn.target or self.guard.limit):
            raise ValueError("learn has no error budget; add one, such as `learn: {target: 0.05}`")
        return self

    @field_validator("judge")
    @classmethod
    def _check_judge(cls, judge: JudgeSettings, info: ValidationInfo) -> JudgeSettings:
        if {"edge", "cloud"} <= info.data.keys():
            judge.check_fit(info.data["edge"], info.data["cloud"])
        return judge

    @field_validator("cloud")
    @classmethod
    def _apply_chat_defaults(
        cls, cloud: CloudSettings | None, info: ValidationInfo
    ) -> CloudSettings | None:
        if cloud is None or "edge" not in info.data:
            return cloud
        if not info.data["edge"].kind_type.is_chat:
            # Only a chat request names a model of its own.
            if cloud.openai and not cloud.openai.model:
                raise ValueError("kind openai needs a model; add `openai: {model: NAME}`")
            return cloud
        unset = CLOUD_DEFAULTS.keys() - cloud.model_fields_set
        return cloud.model_copy(update={key: CLOUD_DEFAULTS[key] for key in unset})


class SharedSettings(Section):
    """What all the cascades of one gateway share."""

    version: Literal[1] = 1
    """The format of this file."""
    # Validated even when absent, so that the default file lands beside the config.
    ledger: LedgerSettings = Field(default={}, validate_default=True)
    server: ServerSettings = ServerSettings()
    hub: HubSettings | None = None


class NamedConfig(SharedSettings):
    """A keepgate config for several models. Paths are relative to the file."""

    cascades: dict[str, CascadeSettings]
    """Several models in one gateway, by name. Each takes the sections from `edge` to `guard`."""


@dataclass(frozen=True, slots=True)
class CascadeLocation:
    """Where a cascade is in its config file."""

    key: str = ""
    """Under `cascades:`; empty in a flat file."""
    inherits_flat: bool = False
    """It takes over the decisions that its model made under a flat config."""
    source: bytes = b""
    """The cascade's part of the file, with the shared sections. `config_version` hashes it."""


class Config(SharedSettings, CascadeSettings):
    """A keepgate config. Paths are relative to the file."""

    # One of these also stands for each cascade of a file that has several.
    _location: CascadeLocation = PrivateAttr(CascadeLocation())

    def with_location(self, location: CascadeLocation) -> Self:
        self._location = location
        return self

    @property
    def name(self) -> str:
        return self.edge.name

    @property
    def stored_as(self) -> str:
        return self._location.key

    @property
    def source(self) -> bytes:
        return self._location.source

    @property
    def takes_bundles(self) -> bool:
        return self.hub is not None and self.hub.rollout_key is not None

    @property
    def changes_by_itself(self) -> bool:
        """Whether a gateway may rewrite this config, to put another release in force."""
        return self.takes_bundles or self.learn is not None

    @property
    def where(self) -> tuple[str, ...]:
        """The keys that lead to this cascade's sections."""
        return ("cascades", self.stored_as) if self.stored_as else ()

    def scope(self, edge_version: str = "") -> Scope:
        if not self.stored_as:
            return Scope(edge_version, "", self.name)
        return Scope(edge_version, self.stored_as, "" if self._location.inherits_flat else None)
