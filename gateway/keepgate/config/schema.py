"""The whole of `keepgate.yaml`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt, WithJsonSchema

from keepgate.cloud.settings import AuditSettings, CloudSettings
from keepgate.config.server import ServerSettings
from keepgate.core.fields import RelativePath, Section
from keepgate.core.policy import Policy
from keepgate.guard.settings import GuardSettings
from keepgate.ledger.settings import LedgerSettings
from keepgate.monitor.settings import MonitorSettings, ReviewSettings
from keepgate_models import ModelSettings

CONFIG_FORMAT = 1

_VersionText = Annotated[
    str,
    BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value),
    WithJsonSchema({"type": ["string", "number"]}),
]


class EdgeSettings(ModelSettings):
    """The on-device model. Without one, each request carries its own engine's answer."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    name: str = Field(default="edge", pattern=r"^[\w.-]+$")
    """The model's name in the Open Inference Protocol."""
    version: _VersionText | None = None
    """Stands in for the model's hash when requests carry their own answer."""
    catalog: RelativePath | None = None
    """A JSON list of tools. Calls are checked against their schemas."""
    max_batch: PositiveInt = 64
    """The most waiting examples that the model is given at once."""


class Config(Section):
    """A keepgate config. Paths are relative to the file."""

    version: Literal[1] = 1
    """The format of this file."""
    edge: EdgeSettings = EdgeSettings()
    calibrator: RelativePath | None = None
    """A file written by `keepgate tune`. Without it, confidence passes through."""
    policy: Policy
    cloud: CloudSettings | None = None
    audit: AuditSettings = AuditSettings()
    review: ReviewSettings = ReviewSettings()
    monitor: MonitorSettings = MonitorSettings()
    guard: GuardSettings = GuardSettings()
    # Validated even when absent, so that the default file lands beside the config.
    ledger: LedgerSettings = Field(default={}, validate_default=True)
    server: ServerSettings = ServerSettings()
