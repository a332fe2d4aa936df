"""What a cascade remembers of its releases. These structs are a stored format."""

from typing import Any, Literal

import msgspec

MAX_EVENTS = 200
MAX_PREVIOUS = 5
MAX_OFFERS = 20

Values = dict[str, Any]
"""Config values by dotted key, such as `policy.high`. None stands for a key that is absent."""
Event = Literal[
    "applied", "shadowed", "promoted", "dropped", "rolled_back", "not_rolled_back", "not_learned"
]


class HistoryEvent(msgspec.Struct, frozen=True):
    time: float
    event: Event
    release: str | None = msgspec.field(name="set")
    reason: str
    automatic: bool = False
    changes: list[str] = []
    """How the release differs from the one before it, in words."""


class Candidate(msgspec.Struct, frozen=True):
    release: str = msgspec.field(name="set")
    changes: Values
    baseline: str = msgspec.field(name="rival")
    """The release that was in force when the candidate entered the shadow."""
    since: float
    reason: str
    certified: bool


class InstalledBundle(msgspec.Struct, frozen=True):
    name: str
    offer: str
    release: str
    """A hash of the bundle's values, as this device's config had them."""


class PreviousRelease(msgspec.Struct, frozen=True):
    """A release that was replaced, and can be returned to."""

    values: Values
    changed: list[str]
    """The keys that its successor changed."""
    bundle: InstalledBundle | None = None
    unedited: Values | None = None
    """`bundle` and `unedited` are those of `History` at the time."""


class History(msgspec.Struct, frozen=True):
    candidate: Candidate | None = None
    previous: list[PreviousRelease] = msgspec.field(default_factory=list, name="earlier")
    """The latest is last."""
    steps: list[HistoryEvent] = []
    files: list[str] = []
    """Written by automatic steps, and deleted once no release names them."""
    bundle: InstalledBundle | None = None
    """The bundle that the release in force is, or was made from."""
    offers: list[str] = []
    """The hub's offers that were taken, and not withdrawn. None is taken twice."""
    unedited: Values | None = None
    """The values that an automatic change may replace. Any difference is a person's edit.

    None while the config allows no automatic change.
    """

    def last(self, *events: Event) -> HistoryEvent | None:
        return next((each for each in reversed(self.steps) if each.event in events), None)


class PendingChange(msgspec.Struct, frozen=True):
    """Stored before the config is swapped. The config shows whether it has happened."""

    release: str = msgspec.field(name="set")
    history: History
    changes: Values = {}
