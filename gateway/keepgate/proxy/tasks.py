"""The tasks that have been found. Each is a cascade, which is loaded only while it has calls."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from hashlib import sha256
from time import monotonic

import msgspec

from keepgate.cascade.running import RunningCascade
from keepgate.config.schema import CascadeLocation, Config
from keepgate.core import clock
from keepgate.proxy.discovery import Prompt
from keepgate.proxy.encoder import Encoder
from keepgate.proxy.settings import ProxySettings
from keepgate.proxy.store import TaskRecord
from keepgate.proxy.templates import FoundTemplate

log = logging.getLogger(__name__)

MAX_TASKS = 200
MAX_LOADED = 32
IDLE_SECONDS = 300.0
"""A task with no call for this long is saved, and leaves memory."""
REPLACEABLE_SECONDS = 86400.0
"""At `MAX_TASKS`, a new task takes the place of one that has had no call for this long."""
FORGOTTEN_SECONDS = 90 * 86400.0
MAX_TITLE = 120
_SERVING_WITHIN = 200
"""A task is serving if it kept one of so many last calls."""
_UNLIMITED = 10**9
_CALLERS_OWN_CALL = {
    "kind": "plugin",
    **{"deadline": "1d", "retries": 0, "breaker_failures": _UNLIMITED, "max_in_flight": _UNLIMITED},
}
"""The caller's client has its own timeouts and retries, and no call is held back."""


@dataclass(eq=False, slots=True)
class Task:
    record: TaskRecord
    cascade: RunningCascade | None = None
    change: asyncio.Task[None] | None = None
    """Loading or unloading its cascade."""
    change_began: float = 0.0
    used: float = field(default_factory=monotonic)
    obstacle: str | None = None
    """What kept its last call from the cascade."""
    unsaved: bool = False

    def note_call(self) -> None:
        self.record.requests += 1
        # A clock that is behind must not make a busy task look unused.
        self.record.last_call, self.unsaved = max(self.record.last_call, clock.now()), True

    def note_kept(self) -> None:
        self.record.kept += 1
        self.record.last_kept, self.unsaved = self.record.requests, True

    def status(self) -> tuple[str, str | None]:
        """Its state, and the reason why it is not served."""
        record = self.record
        if self.obstacle is not None:
            return "relayed", self.obstacle
        if record.kept and record.requests - record.last_kept < _SERVING_WITHIN:
            return "serving", None
        if 2 * record.unread > record.requests:
            return "relayed", "most of its texts are longer than the encoder reads"
        return "learning", record.advice or "it needs more of the provider's answers"

    def is_outdated(self, settings: ProxySettings) -> bool:
        """Whether its cascade was loaded with other settings."""
        if self.cascade is None:
            return False
        config, budget = self.cascade.setup.config, settings.for_task(self.record.id).budget
        loaded = config.autopilot and config.autopilot.budget, config.ledger, config.server
        return loaded != (budget, settings.ledger, settings.server)

    def config(self, settings: ProxySettings, encoder: Encoder) -> Config:
        id = self.record.id
        own = {"budget": settings.for_task(id).budget}
        sections = {"edge": encoder.edge | {"name": id}, "cloud": _CALLERS_OWN_CALL}
        shared = {"ledger": settings.ledger, "server": settings.server}
        config = Config.model_validate({**sections, "autopilot": own, **shared})
        return config.with_location(CascadeLocation(id, source=repr((id, own)).encode()))


class Tasks:
    def __init__(self, records: list[TaskRecord]) -> None:
        self._by_id: dict[str, Task] = {}
        self._by_fingerprint: defaultdict[str, list[Task]] = defaultdict(list)
        self.removed: list[Task] = []
        """Those whose stored state is still to be deleted."""
        for record in records:
            self._insert(Task(record))

    def __iter__(self) -> Iterator[Task]:
        return iter(list(self._by_id.values()))

    def get(self, id: str) -> Task | None:
        return self._by_id.get(id)

    def match(self, fingerprint: str, text: str) -> tuple[Task, str] | None:
        """The task that a call belongs to, and its input."""
        for task in self._by_fingerprint.get(fingerprint, ()):
            if (given := task.record.template.input_in(text)) is not None:
                return task, given
        return None

    def add(
        self, prompt: Prompt, fingerprint: str, found: FoundTemplate, classes: list[str] | None
    ) -> Task | None:
        """None if there is no room."""
        id = f"{prompt.id}-{sha256(msgspec.json.encode(found.template)).hexdigest()[:6]}"
        if id in self._by_id or any(task.record.id == id for task in self.removed):
            return None
        if len(self._by_id) >= MAX_TASKS:
            oldest = min(self, key=lambda task: task.record.last_call)
            if clock.now() - oldest.record.last_call < REPLACEABLE_SECONDS:
                return None
            self._remove(oldest)
        record = TaskRecord(
            id=id,
            fingerprint=fingerprint,
            template=found.template,
            api=prompt.api,
            model=prompt.model,
            title=title_of(f"{prompt.title} {found.wording}"),
            classes=classes,
            last_call=clock.now(),
        )
        log.info("found the task %s", id)
        self._insert(task := Task(record, unsaved=True))
        return task

    def forget_unused(self, now: float) -> None:
        for task in self:
            if now - task.record.last_call > FORGOTTEN_SECONDS:
                self._remove(task)

    def take_unsaved(self) -> list[TaskRecord]:
        """Copies, for another thread to store."""
        unsaved = [task for task in self if task.unsaved]
        for task in unsaved:
            task.unsaved = False
        return [copy(task.record) for task in unsaved]

    def _insert(self, task: Task) -> None:
        self._by_id[task.record.id] = task
        (alike := self._by_fingerprint[task.record.fingerprint]).append(task)
        alike.sort(key=lambda each: each.record.template.specificity, reverse=True)

    def _remove(self, task: Task) -> None:
        del self._by_id[task.record.id]
        self._by_fingerprint[task.record.fingerprint].remove(task)
        if not self._by_fingerprint[task.record.fingerprint]:
            del self._by_fingerprint[task.record.fingerprint]
        self.removed.append(task)


def title_of(text: str) -> str:
    words = " ".join(text[: 4 * MAX_TITLE].encode(errors="replace").decode().split())
    return words if len(words) <= MAX_TITLE else f"{words[: MAX_TITLE - 1]}…"
