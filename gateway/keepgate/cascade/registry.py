"""Keeps the running cascades in step with the config file."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from keepgate.cascade.background import cancel
from keepgate.cascade.running import RunningCascade
from keepgate.cascade.setup import LoadedConfig, load
from keepgate.config.load import ConfigFile, parse_file, read_config
from keepgate.config.reload_checks import ValidConfig, check_reload
from keepgate.config.schema import Config, SharedSettings
from keepgate.config.server import ServerSettings
from keepgate.config.watcher import ConfigWatcher, FilePoll, Files, watch
from keepgate.core.errors import ConfigError, KeepgateError
from keepgate.ledger.inheritance import with_recorded_heir
from keepgate.ledger.protocol import StateStore
from keepgate_models.loaded_model import LoadedModel

log = logging.getLogger(__name__)

ReloadHook = Callable[[ServerSettings], Callable[[], None]]
"""Raises to refuse new settings, or returns a function to call once they are in force."""


class Controller(Protocol):
    """Changes the release that one cascade serves."""

    async def run(self, files: FilePoll) -> None: ...

    def status(self) -> dict[str, Any]: ...


StartCascade = Callable[[str, LoadedConfig], Awaitable[tuple[RunningCascade, Controller | None]]]
"""Starts the cascade with this key. Only one that was read from a file has a controller."""


@dataclass(eq=False)
class CascadeEntry:
    """A cascade that the config names, whether or not it could be loaded."""

    key: str
    """Under `cascades:`; empty for a flat config's."""
    loaded: LoadedConfig | None = None
    """Set only between loading and starting."""
    running: RunningCascade | None = None
    problem: str | None = None
    loaded_at: float = 0.0
    files: Files = field(default_factory=dict)
    watcher: asyncio.Task[None] | None = None
    controller: Controller | None = None
    controller_task: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self.running.name if self.running else self.key


class CascadeRegistry:
    """Each cascade watches the config for itself, so one that loads slowly delays no other.

    One more watcher applies the shared sections, and adds and removes cascades.
    """

    def __init__(
        self,
        file: ConfigFile,
        source: tuple[Path, bytes] | None,
        only: str | None,
        model: LoadedModel | None,
    ) -> None:
        self._source, self._only, self._given_model = source, only, model
        self._watcher: asyncio.Task[None] | None = None
        self._files = FilePoll()
        self._polling: asyncio.Task[None] | None = None
        self._retiring: set[asyncio.Task[None]] = set()
        self._closing = False
        self._shared_files = watch({}, file.shared)
        self.shared = file.shared
        self._in_force = ValidConfig(source[1] if source else b"", file.shared.server)
        self.configured = _all_keys(file)
        """The keys of all the config's cascades, even if only one is served."""
        self.reload_hook: ReloadHook | None = None
        self.problem: str | None = None
        """Why the file as a whole is refused."""
        self.entries = {key: CascadeEntry(key) for key in self._keys(file)}
        for entry in self.entries.values():
            try:
                entry.loaded = self._load(entry, file, entry.files)
            except ConfigError as error:
                if len(self.entries) == 1:
                    raise
                self._refuse(entry, error)
        _require_one(self.entries, lambda entry: entry.loaded)

    async def start(self, start_one: StartCascade, ledger: StateStore) -> None:
        self._start_one, self._ledger = start_one, ledger
        for entry in self.entries.values():
            loaded, entry.loaded = entry.loaded, None
            try:
                if loaded is not None:
                    await self._start_entry(entry, loaded)
            except ConfigError as error:
                if len(self.entries) == 1:
                    raise
                self._refuse(entry, error)
        _require_one(self.entries, lambda entry: entry.running)
        if self._source is not None:
            watcher = ConfigWatcher(*self._source, self._shared_files, self._apply_file)
            self._watcher = asyncio.create_task(watcher.run(self._files))
            self._polling = asyncio.create_task(self._files.run())
            for entry in self.entries.values():
                self._watch(entry, self._source[1])

    async def add(self, config: Config, model: LoadedModel) -> RunningCascade:
        """Starts a cascade that no file names, such as a proxy's task."""
        entry = CascadeEntry(config.stored_as)
        await self._start_entry(entry, await asyncio.to_thread(load, config, None, model))
        # A new dict, since a scrape may be reading the old one.
        self.entries = self.entries | {entry.key: entry}
        assert entry.running is not None
        return entry.running

    async def remove(self, key: str) -> None:
        removed = self.entries[key]
        self.entries = {name: entry for name, entry in self.entries.items() if name != key}
        await self._retire(removed)

    async def _start_entry(self, entry: CascadeEntry, loaded: LoadedConfig) -> None:
        if self._source is None and loaded.config.learn is not None:
            raise ConfigError("`learn` changes the config's file, so start from a file")
        loaded = await self._with_heir(loaded)
        entry.running, entry.controller = await self._start_one(entry.key, loaded)
        entry.loaded_at = time.time()
        if entry.controller is not None:
            entry.controller_task = asyncio.create_task(entry.controller.run(self._files))

    async def _with_heir(self, loaded: LoadedConfig) -> LoadedConfig:
        scope = await asyncio.to_thread(with_recorded_heir, self._ledger, loaded.scope, True)
        return replace(loaded, scope=scope)

    async def aclose(self) -> None:
        self._closing = True
        for task in filter(None, (self._watcher, self._polling)):
            await cancel(task)
        # A removed cascade is not cancelled: it must finish with the ledger before that closes.
        await asyncio.gather(*self._retiring, *(_stop(entry) for entry in self.entries.values()))

    def problem_of(self, entry: CascadeEntry) -> str | None:
        return self.problem or entry.problem

    def _keys(self, file: ConfigFile) -> list[str]:
        if self._only is not None and self._only not in file.cascades:
            file.choose(self._only)
        if not file.named:
            return [""]
        keys = list(file.cascades) if self._only is None else [self._only]
        if self._given_model is not None and len(keys) > 1:
            raise ConfigError("a model passed in cannot stand for several cascades; keep one")
        return keys

    def _load(self, entry: CascadeEntry, file: ConfigFile, files: Files) -> LoadedConfig:
        config = file.choose(entry.key or None)
        # A refused config is tried again when a file that it names changes.
        named = watch(files, config)
        loaded = load(config, entry.running.setup if entry.running else None, self._given_model)
        files.clear()
        files.update(named | loaded.model_files)
        return loaded

    async def _retire(self, entry: CascadeEntry) -> None:
        """Requests that have begun are answered first."""
        while entry.running is not None and entry.running.path.pending and not self._closing:
            await asyncio.sleep(0.05)
        await _stop(entry)

    def _watch(self, entry: CascadeEntry, content: bytes, load_first: bool = False) -> None:
        assert self._source is not None
        path, apply = self._source[0], partial(self._apply_cascade, entry)

        async def run() -> None:
            in_force = await apply(content, entry.files) if load_first else not entry.problem
            await ConfigWatcher(path, content, entry.files, apply, in_force).run(self._files)

        entry.watcher = asyncio.create_task(run())

    async def _read(self, content: bytes | None) -> tuple[ConfigFile, bytes]:
        assert self._source is not None
        path = self._source[0]
        content = read_config(path) if content is None else content
        file = await asyncio.to_thread(parse_file, content, path)
        await asyncio.to_thread(
            check_reload, self._in_force, ValidConfig(content, file.shared.server)
        )
        return file, content

    def check_shared(self, shared: SharedSettings, content: bytes) -> Callable[[], None]:
        """Raises to refuse the settings, or returns the function that puts them in force."""
        if changed := shared.ledger.needs_restart(self.shared.ledger):
            raise ConfigError(f"ledger.{changed} cannot change while serving; undo it, or restart")
        after_switch = self.reload_hook(shared.server) if self.reload_hook else None

        def switch() -> None:
            self.shared, self._in_force = shared, ValidConfig(content, shared.server)
            if after_switch is not None:
                after_switch()

        return switch

    async def _apply_file(self, content: bytes | None, files: Files) -> bool:
        try:
            file, content = await self._read(content)
            watch(files, file.shared)
            keys, switch_shared = self._keys(file), self.check_shared(file.shared, content)
            # A flat config applies whole or not at all, so its cascade switches `shared` too.
            if keys != [""] or "" not in self.entries:
                await self._add_and_remove(keys, content)
                switch_shared()
            self.configured = _all_keys(file)
        except Exception as error:
            if str(error) != self.problem:
                _log_refusal("the config was not reloaded, and the last good one stays", error)
            self.problem = str(error)
        else:
            self.problem = None
        for entry in self.entries.values():
            self._publish_problem(entry)
        return self.problem is None

    async def _add_and_remove(self, keys: list[str], content: bytes) -> None:
        entries = {key: self.entries.get(key) or CascadeEntry(key) for key in keys}
        added = [entry for key, entry in entries.items() if key not in self.entries]
        # If every cascade is replaced, the old ones serve until a new one has started.
        replacing = len(added) == len(entries)
        if replacing:
            await asyncio.gather(*(self._apply_cascade(new, content, new.files) for new in added))
            _require_one(entries, lambda entry: entry.running)
        removed = [entry for key, entry in self.entries.items() if key not in entries]
        self.entries = entries
        for entry in added:
            self._watch(entry, content, load_first=not replacing)
        for entry in removed:
            log.info("cascade %s is no longer served", entry.name)
            self._retiring.add(task := asyncio.create_task(self._retire(entry)))
            task.add_done_callback(self._retiring.discard)

    async def _apply_cascade(
        self, entry: CascadeEntry, content: bytes | None, files: Files
    ) -> bool:
        try:
            file, content = await self._read(content)
            switch_shared = self.check_shared(file.shared, content)
            if entry.key not in self._keys(file):
                return True
        except Exception:
            # `_apply_file` logs this error.
            return False
        try:
            loaded = await asyncio.to_thread(self._load, entry, file, files)
            if entry.running is None:
                await self._start_entry(entry, loaded)
            else:
                await entry.running.switch_to(await self._with_heir(loaded))
        except Exception as error:
            self._refuse(entry, error)
            return False
        if not entry.key:
            switch_shared()
            self.problem = None
        entry.problem, entry.loaded_at = None, time.time()
        self._publish_problem(entry)
        log.info("config %s is in force for %s", loaded.config_version, entry.name)
        return True

    def _refuse(self, entry: CascadeEntry, error: Exception) -> None:
        if str(error) != entry.problem:
            what = f"the config of {entry.key}" if entry.key else "the config"
            stays = "was not reloaded, and the last good one stays" if entry.running else "is not"
            _log_refusal(f"{what} {stays}", error)
        entry.problem = str(error)
        self._publish_problem(entry)

    def _publish_problem(self, entry: CascadeEntry) -> None:
        if entry.running is not None:
            entry.running.problem = self.problem_of(entry)


def _all_keys(file: ConfigFile) -> list[str]:
    return list(file.cascades) if file.named and file.cascades else [""]


def _log_refusal(what: str, error: Exception) -> None:
    log.error("%s in force: %s", what, error, exc_info=not isinstance(error, KeepgateError))


def _require_one(entries: dict[str, CascadeEntry], works: Callable[[CascadeEntry], object]) -> None:
    if entries and not any(works(entry) for entry in entries.values()):
        problems = (f"{key}: {entry.problem}".removeprefix(": ") for key, entry in entries.items())
        raise ConfigError("; ".join(problems))


async def _stop(entry: CascadeEntry) -> None:
    if entry.watcher is not None:
        await cancel(entry.watcher)
    if entry.controller_task is not None:
        await cancel(entry.controller_task)
    if entry.running is not None:
        await entry.running.aclose()
