"""A running proxy, without HTTP: a gateway whose cascades are the tasks that it has found."""

import asyncio
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from prometheus_client.core import Metric

from keepgate.autopilot.status import Wording, with_next_step
from keepgate.cascade.background import cancel
from keepgate.cascade.running import RunningCascade
from keepgate.cloud.protocol import CloudAnswer, CloudRequest
from keepgate.config.load import ConfigFile
from keepgate.config.watcher import ConfigWatcher, Files, watch
from keepgate.core.errors import KeepgateError, RequestError, Unavailable, UnknownModel
from keepgate.core.logs import error_location
from keepgate.core.messages import FeedbackReply, FeedbackRequest
from keepgate.proxy import summary
from keepgate.proxy.callers import AcceptedKeys
from keepgate.proxy.discovery import Discovery
from keepgate.proxy.encoder import Encoder, TaskModel
from keepgate.proxy.local_responses import LocalResponses
from keepgate.proxy.settings import SettingsFile
from keepgate.proxy.store import ProxyStore
from keepgate.proxy.tasks import IDLE_SECONDS, MAX_LOADED, Task, Tasks
from keepgate.proxy.upstream import Upstream
from keepgate.service import Service

log = logging.getLogger(__name__)

LOAD_SECONDS = 2.0
"""Calls wait for their task to be loaded or unloaded until this long after that began."""
SAVE_SECONDS = 2.0
RECENT_CALLS = 200
_EVICTABLE_SECONDS = 10.0
"""At `MAX_LOADED`, a task with no call for this long is unloaded for another."""
_SWEEP_SECONDS = 3600.0
_ENCODER_RETRY_SECONDS = (5.0, 600.0)
_WORDING = Wording(
    "Keep calling through the proxy",
    "in the task's review queue or with `POST /keepgate/v1/feedback`",
    "`budget`",
)


def _loggable_cause(error: Exception) -> str:
    return str(error) if isinstance(error, KeepgateError) else error_location(error)


class _CallersOwnCall:
    """The cloud of every task: the caller's own request, relayed with the caller's key."""

    async def ask(self, request: CloudRequest) -> CloudAnswer:
        relay: Any = request.relay
        answer: CloudAnswer = await relay.ask_provider(request.id)
        return answer


class ProxyService(Service):
    def __init__(self, url: str, file: SettingsFile, load_encoder: Callable[[], Encoder]) -> None:
        self._file, self._load_encoder = file, load_encoder
        self.settings, self._content = file.read()
        self.upstream = Upstream(url, self.settings.tls)
        super().__init__(ConfigFile(self.settings.shared, {}, True), backend=_CallersOwnCall())
        self.keys, self.discovery = AcceptedKeys(), Discovery()
        self.outcomes = Counter(dict.fromkeys(("relayed", "escalated", "kept"), 0))
        """Of all calls since the start."""
        self.recently_kept: deque[bool] = deque(maxlen=RECENT_CALLS)
        self.failures_in_a_row = 0
        """The latest calls that the provider failed, or did not answer."""
        self.encoder: Encoder | None = None
        self.encoder_problem: str | None = None
        self.config_problem: str | None = None
        self._stopped = threading.Event()

    async def start(self) -> None:
        await super().start()
        resources, loop = self._resources, asyncio.get_running_loop()
        try:
            self._store = ProxyStore(self._ledger_service.database)
            self.tasks, self.store_is_open = Tasks([]), False
            self.responses = LocalResponses(self._store)
            # The relay must start without its ledger; the background work tries again.
            with suppress(Unavailable):
                await self._open_store()
        except BaseException:
            await resources.aclose()
            raise
        self.upstream.open()
        resources.push_async_callback(self.upstream.session.close)
        resources.push_async_callback(self._stop)
        watcher = ConfigWatcher(
            self._file.path, self._content, watch({}, self.settings.shared), self._reload
        )
        for work in self._maintain(), watcher.run():
            resources.push_async_callback(cancel, loop.create_task(work))
        # A daemon, so that a slow download does not hold up the stop.
        threading.Thread(target=self._get_encoder, name="keepgate-encoder", daemon=True).start()

    async def _open_store(self) -> None:
        self.tasks, self.store_is_open = Tasks(await asyncio.to_thread(self._store.open)), True

    def _get_encoder(self) -> None:
        pause, longest = _ENCODER_RETRY_SECONDS
        while not self._stopped.is_set():
            try:
                self.encoder, self.encoder_problem = self._load_encoder(), None
                log.info("the encoder is ready")
                return
            except Exception as error:
                cause = _loggable_cause(error)
                if cause != self.encoder_problem:
                    log.error("every call is relayed, since there is no encoder: %s", cause)
                self.encoder_problem = cause
            self._stopped.wait(pause)
            pause = min(2 * pause, longest)

    @property
    def obstacle(self) -> str | None:
        """Why no task can be served now."""
        if problem := self.recorder.problem or (not self.store_is_open and "it cannot be opened"):
            return f"the ledger is failing: {problem}"
        if self.encoder is None:
            return f"the encoder is not ready: {self.encoder_problem or 'it is being loaded'}"
        return None

    @property
    def has_room_for_responses(self) -> bool:
        """They are never deleted early, so they must leave room for the decisions."""
        limit = self.settings.ledger.max_size
        return limit is None or 2 * self.responses.size < limit

    async def cascade_of(self, task: Task) -> RunningCascade:
        """Loads it if need be. Raises Unavailable."""
        task.used = monotonic()
        await self._wait_for_change(task)
        if task.cascade is None and task.change is None:
            self._begin(task, self._load(task))
            await self._wait_for_change(task)
        if task.cascade is None:
            raise Unavailable(task.obstacle or "the task is being loaded; try again")
        return task.cascade

    async def _wait_for_change(self, task: Task) -> None:
        if task.change is not None:
            left = task.change_began + LOAD_SECONDS - monotonic()
            await asyncio.wait([task.change], timeout=max(left, 0))

    def _begin(self, task: Task, change: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            try:
                await change
            except Exception as error:
                cause = _loggable_cause(error)
                if cause != task.obstacle:
                    log.error("the task %s is relayed: %s", task.record.id, cause)
                task.obstacle = cause
            finally:
                task.change = None

        task.change, task.change_began = asyncio.create_task(run()), monotonic()

    async def _load(self, task: Task) -> None:
        if (encoder := self.encoder) is None:
            raise Unavailable(self.obstacle)
        others = [each for each in self.tasks if each is not task and (each.cascade or each.change)]
        if len(others) >= MAX_LOADED:
            oldest = min(others, key=lambda each: each.used)
            if oldest.change or monotonic() - oldest.used < _EVICTABLE_SECONDS:
                raise Unavailable(f"{MAX_LOADED} other tasks are busy, and no more fit in memory")
            self._unload(oldest)
        config = task.config(self.settings, encoder)
        task.cascade = await self._cascades.add(config, TaskModel(encoder, task.record.classes))
        task.obstacle = None

    def _unload(self, task: Task) -> None:
        async def unload() -> None:
            try:
                await self._refresh(task)
            finally:
                await self._cascades.remove(task.record.id)

        if task.cascade is not None and task.change is None:
            task.cascade = None
            self._begin(task, unload())

    async def _refresh(self, task: Task) -> None:
        """Copies the cascade's figures to the record, which outlasts it."""
        summary.note_figures(task, await self._task_stats(task.record.id))

    async def _task_stats(self, id: str) -> dict[str, Any]:
        """The cascade's stats, with advice that a proxy's operator can follow."""
        cascade = self.cascade(id)
        stats, autopilot = await super().stats(id), cascade.setup.autopilot
        assert autopilot is not None
        return with_next_step(stats, autopilot, cascade.link.can_ask(), _WORDING)

    async def _maintain(self) -> None:
        next_sweep, failing = 0.0, False
        while True:
            try:
                if not self.store_is_open:
                    await self._open_store()
                # Not the system's clock: a wrong one must not delete what is still needed.
                now = self._ledger_service.maintenance.trusted_now
                if now is not None and monotonic() >= next_sweep:
                    self.tasks.forget_unused(now)
                    await self.responses.expire(now)
                    next_sweep = monotonic() + _SWEEP_SECONDS
                await self._unload_and_save()
                failing = False
            except Exception as error:
                if not failing:
                    log.error("the tasks were not saved: %s", error)
                failing = True
            await asyncio.sleep(SAVE_SECONDS)

    async def _unload_and_save(self) -> None:
        for task in self.tasks:
            if task.cascade is not None:
                is_idle = monotonic() - task.used > IDLE_SECONDS and not task.cascade.path.pending
                if is_idle or task.is_outdated(self.settings):
                    self._unload(task)
        for task in list(self.tasks.removed):
            self._unload(task)
            if task.change is None:
                await asyncio.to_thread(self._store.delete_task, task.record.id)
                self.tasks.removed.remove(task)
        await self._save()

    async def _save(self) -> None:
        if records := self.tasks.take_unsaved():
            try:
                await asyncio.to_thread(self._store.save_tasks, records)
            except BaseException:
                for task in self.tasks:
                    task.unsaved = True
                raise

    async def _stop(self) -> None:
        self._stopped.set()
        await asyncio.gather(*(task.change for task in self.tasks if task.change))
        with suppress(Unavailable):
            await asyncio.gather(*(self._refresh(task) for task in self.tasks if task.cascade))
            await self._save()

    async def _reload(self, content: bytes | None, files: Files) -> bool:
        try:
            settings, content = await asyncio.to_thread(self._file.read, bool(self._content))
            watch(files, settings.shared)
            self._cascades.check_shared(settings.shared, content or b"")()
        except KeepgateError as error:
            if str(error) != self.config_problem:
                log.error("the config was not reloaded, and the last good one stays: %s", error)
            self.config_problem = str(error)
            return False
        self.settings, self._content, self.config_problem = settings, content, None
        for task in self.tasks:
            task.obstacle = None
            if task.is_outdated(settings):
                self._unload(task)
        log.info("the config is in force")
        return True

    async def wake(self, id: str | None) -> Task:
        """Loads the task that a page or a label names."""
        if not id:
            raise RequestError("name a task with `model`; /keepgate/v1/tasks lists their ids")
        if not self.store_is_open:
            raise Unavailable(self.obstacle)
        if (task := self.tasks.get(id)) is None:
            raise UnknownModel(f"no task has the id {id!r:.70}; /keepgate/v1/tasks lists them")
        await self.cascade_of(task)
        return task

    async def stats(self, model: str | None = None) -> dict[str, Any]:
        task = await self.wake(model)
        price = await asyncio.to_thread(summary.price_of, task.record, self.upstream.base)
        stats = await self._task_stats(task.record.id)
        return stats | {"savings": self.cascade(model).savings.summary(price and price.dollars)}

    async def feedback(self, items: Sequence[FeedbackRequest]) -> FeedbackReply:
        def owners() -> set[str | None]:
            found = (self.ledger.get(item.id) for item in items if item.id and item.id.isalnum())
            return {each.cascade for each in found if each} | {item.model for item in items}

        for id in filter(None, await asyncio.to_thread(owners)):
            await self.wake(id)
        return await super().feedback(items)

    async def summary(self) -> dict[str, Any]:
        """The body of /keepgate/v1/tasks."""
        for task in self.tasks:
            if task.cascade is not None:
                with suppress(KeepgateError):
                    await self._refresh(task)
        problems = [self.config_problem and f"The config is not in force: {self.config_problem}"]
        return {
            "upstream": self.upstream.base,
            "config": str(self._file.path),
            "budget": self.settings.budget,
            "calls": dict(self.outcomes),
            "obstacle": self.obstacle,
            "warnings": [*filter(None, problems), *self._unknown_ids()],
            "tasks": await asyncio.to_thread(self._listed),
        }

    def _listed(self) -> list[dict[str, Any]]:
        found, prompts = list(self.tasks), self.discovery.recurring()
        return summary.listed(found, prompts, self.settings, self.upstream.base, self.obstacle)

    def _unknown_ids(self) -> list[str]:
        """A misspelt id would switch nothing off."""
        known = {task.record.id for task in self.tasks}
        known |= {id.partition("-")[0] for id in known}
        known |= {prompt.id for prompt in self.discovery.recurring()}
        unknown = sorted(self.settings.tasks.keys() - known)
        return [f"The config names the task {id:.70}, and none has that id." for id in unknown]

    def collect(self) -> Iterable[Metric]:
        return [*super().collect(), *summary.metrics(self.outcomes, self._listed())]
