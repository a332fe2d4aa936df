"""The config's `server` section."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from keepgate.core.fields import PositiveDuration, RelativePath, Section, Size

Right = Literal["predict", "feedback", "admin"]


class ApiKey(Section):
    """Where one key is read from, and what it may do."""

    env: str | None = None
    """The environment variable that holds the key."""
    file: RelativePath | None = None
    """The file that holds the key. A change to it applies without a restart."""
    rights: frozenset[Right] = Field(min_length=1)
    """Any of `predict`, `feedback` and `admin`. None of them implies another."""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError("give exactly one of env and file")
        return self


class ServerSettings(Section):
    """Who may call the gateway, and how much it accepts."""

    keys: tuple[ApiKey, ...] = ()
    """API keys. With none, the gateway listens on loopback only."""
    allow_unauthenticated: bool = False
    """Listen beyond loopback with no keys."""
    allowed_hosts: frozenset[str] = frozenset()
    """Domain names by which a keyless gateway, or a dashboard behind a proxy, is reached."""
    max_body: Size = Field(default=16 * 2**20, gt=0)
    """The largest request body, after decompression."""
    max_batch: PositiveInt = 1024
    """The most examples in one request."""
    max_pending: PositiveInt = 4096
    """The most examples being answered at once. Beyond it callers get 503."""
    max_wait: PositiveDuration = 20.0
    """The longest that a request waits for its turn at the edge model. Beyond it, 503."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug` logs every decision."""
