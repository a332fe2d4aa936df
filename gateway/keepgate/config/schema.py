"""The whole of `keepgate.yaml`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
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

from keepgate.cloud.settings import AuditSettings, CloudSettings
from keepgate.config.chat import CLOUD_DEFAULTS, ChatSettings
from keepgate.config.hub import HubSettings
from keepgate.config.judge import JudgeSettings
from keepgate.config.learn import LearnSettings
from keepgate.config.server import ServerSettings
from keepgate.core.decision import Scope
from keepgate.core.fields import RelativePath, Section
from keepgate.core.policy import Policy
from keepgate.guard.settings import GuardSettings
from keepgate.ledger.settings import LedgerSettings
from keepgate.monitor.settings import MonitorSettings, ReviewSettings
from keepgate_models import ModelSettings

CONFIG_FORMAT = 1
NAME_PATTERN = r"^[\w.-]+$"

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


class CascadeSettings(Section):
    """One edge model with its calibrator, policy, cloud, figures and guard."""

    edge: EdgeSettings = EdgeSettings()
    calibrator: RelativePath | None = None
    """A file written by `keepgate tune`. Without it, confidence passes through."""
    policy: Policy
    cloud: CloudSettings | None = None
    judge: JudgeSettings = JudgeSettings()
    audit: AuditSettings = AuditSettings()
    review: ReviewSettings = ReviewSettings()
    monitor: MonitorSettings = MonitorSettings()
    guard: GuardSettings = GuardSettings()
    learn: LearnSettings | None = None

    @model_validator(mode="after")
    def _check_learning(self) -> Self:
        if self.learn is not None and not (self.learn.target or self.guard.limit):
            raise ValueError("learn has no error budget; add one, such as `learn: {target: 0.05}`")
        return self

    @field_validator("judge")
    @classmethod
    def _check_judge(cls, judge: JudgeSettings, info: ValidationInfo) -> JudgeSettings:
        if {"edge", "cloud"} <= info.data.keys():
            judge.check_fit(info.data["edge"].task, info.data["cloud"])
        return judge

    @field_validator("cloud")
    @classmethod
    def _suit_generation(
        cls, cloud: CloudSettings | None, info: ValidationInfo
    ) -> CloudSettings | None:
        if cloud is None or "edge" not in info.data or info.data["edge"].task != "chat":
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
class Place:
    """Where a cascade stands in its file."""

    key: str = ""
    """Under `cascades:`; empty in a flat file."""
    inherits_flat: bool = False
    """Decisions that its model made under a flat config are its own."""
    source: bytes = b""
    """All that was written for it, which `config_version` stands for."""


class Config(SharedSettings, CascadeSettings):
    """A keepgate config. Paths are relative to the file."""

    # One of these also stands for each cascade of a file that has several.
    _place: Place = PrivateAttr(Place())

    def at(self, place: Place) -> Self:
        self._place = place
        return self

    @property
    def name(self) -> str:
        return self.edge.name

    @property
    def stored_as(self) -> str:
        return self._place.key

    @property
    def source(self) -> bytes:
        return self._place.source

    @property
    def where(self) -> tuple[str, ...]:
        """The keys that lead to this cascade's sections."""
        return ("cascades", self.stored_as) if self.stored_as else ()

    def scope(self, edge_version: str = "") -> Scope:
        if not self.stored_as:
            return Scope(edge_version, "", self.name)
        return Scope(edge_version, self.stored_as, "" if self._place.inherits_flat else None)
