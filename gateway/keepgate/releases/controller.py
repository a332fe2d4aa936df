"""Makes every automatic change to a cascade's release, one at a time.

It runs the candidate in shadow, drives `learn:`, and installs or takes back a hub's bundles.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from keepgate.cascade.background import cancel
from keepgate.cascade.running import RunningCascade
from keepgate.cascade.setup import attach, load
from keepgate.config.schema import Config
from keepgate.config.watcher import FilePoll, Signature, signature
from keepgate.core.errors import ConfigError, KeepgateError
from keepgate.ledger.protocol import Ledger
from keepgate.releases.auto_learn import AutoLearner
from keepgate.releases.bundle import Manifest, ManifestFile, unpack, values_for_device
from keepgate.releases.comparison import compare, trial_name
from keepgate.releases.history import Candidate
from keepgate.releases.history_file import former_file, history_file
from keepgate.releases.shadow import ShadowRunner
from keepgate.releases.store import ReleaseState, ReleaseStore, require_may_install

log = logging.getLogger(__name__)

PACE_SECONDS = 0.25
_RETRY_SECONDS = 10.0
_COMPARE_PAUSE_FACTOR = 20.0
"""The pause after a comparison, as a multiple of the processor time that it took."""
_EVENTS_SHOWN = 20


class BundleState(NamedTuple):
    in_force: str | None
    """The bundle whose very values answer requests."""
    others: list[str]
    """Bundles that the config was edited from, or that are in the file and not yet loaded."""
    edit: str


class ReleaseController:
    def __init__(self, releases: ReleaseStore, cascade: RunningCascade, ledger: Ledger) -> None:
        self._releases, self._cascade, self._ledger = releases, cascade, ledger
        self._learner = AutoLearner(releases, cascade, ledger)
        self._state: ReleaseState | None = None
        self._seen: tuple[str, Signature] | None = None
        self._candidate: Candidate | None = None
        self._shadow: tuple[ShadowRunner, asyncio.Task[None]] | None = None
        self._comparison: dict[str, Any] | None = None
        self._compared_version: tuple[int, ...] = ()
        self._compare_after = 0.0
        self._problem: str | None = None
        self._changing, self._reading = asyncio.Lock(), threading.Lock()
        self._read: tuple[tuple[Signature, Signature], ReleaseState] | None = None
        self._serving: tuple[str, str | None] = ("", None)
        """A config version, and the bundle in force under it."""
        self._bundles: set[str] = set()

    async def run(self, files: FilePoll) -> None:
        cascade = self._cascade
        try:
            while True:
                await asyncio.sleep(await self._step())
                if cascade.activity.idle and self._seen is not None and not self._has_work():
                    history = history_file(self._releases.path, cascade.setup.config)
                    await cascade.activity.wait(until=files.changed({history: self._seen[1]}))
        finally:
            await self._learner.aclose()
            await self._stop_shadow()

    def _has_work(self) -> bool:
        return bool(self._candidate or self._problem or self._learner.has_work)

    def status(self) -> dict[str, Any]:
        """The `sets` of /v1/stats."""
        state, shown = self._state, self._comparison
        if shown is not None and self._shadow is not None:
            shadow = self._shadow[0]
            shown = shown | {"skipped": shadow.skipped, "problem": shadow.problem}
        steps = state.history.steps[-_EVENTS_SHOWN:] if state else []
        return {
            "in_force": state and state.in_force,
            "edit": state and state.edit,
            "candidate": shown,
            "learning": self._learner.status,
            "problem": self._problem,
            "history": msgspec.to_builtins(steps),
        }

    def bundle_state(self) -> BundleState:
        """Blocks."""
        setup = self._cascade.setup
        try:
            state = self._watch()
        except KeepgateError:
            edit = "its config or history cannot be read"
        else:
            edit = state.edit or ""
            installed = {state.history.bundle.name} if state.history.bundle else set()
            if state.config.source == setup.config.source:
                self._serving, self._bundles = (setup.config_version, state.bundle), set()
            self._bundles |= installed
        in_force = self._serving[1] if self._serving[0] == setup.config_version else None
        return BundleState(in_force, sorted(self._bundles - {in_force}), edit)

    async def install(
        self,
        bundle: str,
        offer: str,
        fetch_manifest: Callable[[], Awaitable[Manifest]],
        fetch_file: Callable[[ManifestFile], Awaitable[bytes]],
    ) -> None:
        """Fetches only what the device lacks, and nothing if it may not take the bundle."""
        state = await asyncio.to_thread(self._watch)
        if state.bundle == bundle:
            return
        require_may_install(state, offer)
        manifest = await fetch_manifest()
        _, missing = await asyncio.to_thread(values_for_device, state, manifest)
        files = {name: await fetch_file(manifest.files[name]) for name in missing}

        def switch() -> None:
            latest = self._watch()
            self._releases.install(unpack(latest, manifest, files), bundle, offer, latest.content)

        async with self._changing:
            await asyncio.to_thread(switch)
        log.info("bundle %s is installed", bundle)

    async def take_back(self, bundle: str) -> None:
        async with self._changing:
            await asyncio.to_thread(self._releases.take_back, bundle)

    def _watch(self) -> ReleaseState:
        """The config and history on disk. They are parsed only when they have changed."""
        path = self._releases.path
        with self._reading:
            files = signature(path), signature(history_file(path, self._cascade.setup.config))
            if self._read is None or self._read[0] != files:
                self._read = files, self._releases.watch()
            return self._read[1]

    async def _step(self) -> float:
        """Returns the seconds to wait before the next step."""
        try:
            await self._refresh()
            await self._compare()
            state = self._state
            # Until the gateway has loaded the file, its alarms are about another release.
            if state and state.config.source == self._cascade.setup.config.source:
                async with self._changing:
                    await self._learner.step(state, self._comparison)
        except Exception as error:
            if str(error) != self._problem:
                unexpected = not isinstance(error, KeepgateError)
                log.error("managing the candidate failed: %s", error, exc_info=unexpected)
            self._problem = str(error)
            return _RETRY_SECONDS
        self._problem = None
        return PACE_SECONDS

    async def _refresh(self) -> None:
        setup = self._cascade.setup
        file = signature(history_file(self._releases.path, setup.config))
        if self._seen == (seen := (setup.config_version, file)):
            return
        state = await asyncio.to_thread(self._watch_if_needed, setup.config, file)
        if state is None:
            self._state, candidate = None, None
        else:
            self._state, candidate = state, state.history.candidate
            if candidate is not None and candidate.baseline != state.in_force:
                reason = "The release in force was edited."
                await asyncio.to_thread(self._releases.drop, reason, candidate)
                return
        ended = self._shadow[0].trial if self._shadow and candidate != self._candidate else None
        if candidate != self._candidate or self._seen is None or self._seen[0] != seen[0]:
            await self._stop_shadow()
            if ended is not None:
                await asyncio.to_thread(self._ledger.forget_shadow_answers, ended)
            if candidate is not None:
                try:
                    shadow = await asyncio.to_thread(self._load, candidate)
                except ConfigError as error:
                    reason = f"It could not be loaded: {error}"
                    await asyncio.to_thread(self._releases.drop, reason, candidate)
                    return
                self._shadow = shadow, asyncio.create_task(shadow.run())
                self._cascade.path.shadow = shadow.offer
        self._candidate, self._seen = candidate, seen

    def _watch_if_needed(self, config: Config, history: Signature) -> ReleaseState | None:
        """None for a cascade that has no history, and no way to get one by itself."""
        if history or config.changes_by_itself or former_file(self._releases.path, config).exists():
            return self._watch()
        return None

    def _load(self, candidate: Candidate) -> ShadowRunner:
        assert self._state is not None
        config = self._state.changed(candidate.changes).config
        # Its own copy of the model, which need not be safe to run from two threads.
        setup = attach(load(config), self._ledger)
        return ShadowRunner(setup, self._ledger, trial_name(candidate, config))

    async def _stop_shadow(self) -> None:
        running, self._shadow, self._cascade.path.shadow = self._shadow, None, None
        self._comparison, self._compared_version, self._compare_after = None, (), 0.0
        if running is not None:
            await cancel(running[1])

    async def _compare(self) -> None:
        if self._shadow and self._candidate and time.monotonic() >= self._compare_after:
            await asyncio.to_thread(self._compare_now, self._shadow[0], self._candidate)

    def _compare_now(self, shadow: ShadowRunner, candidate: Candidate) -> None:
        began, version = time.thread_time(), (*self._ledger.log_ends(), shadow.stored)
        if version != self._compared_version:
            setup = shadow.setup
            self._comparison = compare(self._ledger, candidate, setup.config, setup.edge.kind)
            shadow.stored = max(shadow.stored, self._comparison["requests"])
            self._compared_version = version
            self._compare_after = time.monotonic() + _COMPARE_PAUSE_FACTOR * (
                time.thread_time() - began
            )
