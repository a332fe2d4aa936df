"""The one way in which a release is put in force, put in shadow, or taken back.

A release's files are written first, under new names. Then one rename replaces the config. So a
crash at any point leaves the old release or the new one in force, and a history that says which.
No automatic change replaces a person's edit.
"""

import dataclasses
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec.structs import replace

from keepgate.cascade.setup import load
from keepgate.config.load import parse_config, read_config
from keepgate.config.schema import Config
from keepgate.core import clock
from keepgate.core.errors import ConfigError, RequestError
from keepgate.core.files import replacing, write_atomically
from keepgate.releases.history import (
    MAX_EVENTS,
    MAX_OFFERS,
    MAX_PREVIOUS,
    Candidate,
    Event,
    History,
    HistoryEvent,
    InstalledBundle,
    PendingChange,
    PreviousRelease,
    Values,
)
from keepgate.releases.history_file import history_file, read_history, write_history
from keepgate.releases.release import (
    bundle_values,
    changes_in_words,
    difference,
    name_of,
    rollback_changes,
    storable,
    values_of,
    with_changes,
)

AUTOMATIC = "KEEPGATE_AUTOMATIC"
"""Set for a command that a gateway runs by itself."""
_LOCK_SECONDS = 120


@dataclass(frozen=True, slots=True)
class ReleaseChange:
    """What turns the release in force into another."""

    changes: Values
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Files to save beside the config. A name is never reused for other content."""
    reason: str = ""
    certified: bool = False
    """Its thresholds were certified for its `guard.limit`, on rows that did not help to make it."""


@dataclass(frozen=True, slots=True)
class ReleaseState:
    """A cascade's config and history at one moment."""

    path: Path
    content: bytes
    config: Config
    values: Values
    history: History
    moved_from: Sequence[Path] = ()

    @property
    def in_force(self) -> str:
        return name_of(self.values)

    @property
    def bundle(self) -> str | None:
        """The bundle whose very values are in force."""
        found = self.history.bundle
        return (
            found.name if found and found.release == name_of(bundle_values(self.values)) else None
        )

    @property
    def edit(self) -> str | None:
        """What a person has changed, in words. While that stands, nothing changes by itself."""
        before = self.history.unedited
        if before is None or not (edits := difference(before, bundle_values(self.values))):
            return None
        key = "policy.high" if "policy.high" in edits else min(edits)
        # Other values may be paths, which a hub has no need of.
        if key not in ("policy.high", "policy.low"):
            return f"{key} was changed by hand"
        text = (
            f"{key} was set to {edits[key]} by hand" if key in self.values else f"{key} was removed"
        )
        return text + (f", from {before[key]}" if key in before else "")

    def candidate(self) -> Candidate:
        candidate = self.history.candidate
        if candidate is None:
            raise RequestError(
                f"{self.path} has no candidate; start one with `keepgate learn --candidate`, "
                "`keepgate tune --candidate` or `keepgate shadow OTHER.yaml`"
            )
        if candidate.baseline != self.in_force:
            raise RequestError(
                f"the release in {self.path} was edited after candidate {candidate.release} "
                "entered the shadow; undo the edit, or start a new candidate"
            )
        return candidate

    def changed(self, changes: Values) -> "ReleaseState":
        content = with_changes(self.content, self.path, self.config, changes)
        config = parse_config(content, self.path, self.config.stored_as or None)
        values = values_of(content, config)
        return dataclasses.replace(self, content=content, config=config, values=values)


class ReleaseStore:
    """One cascade's releases. A change is refused if the config is no longer as `expected`."""

    def __init__(self, path: Path, name: str | None = None, automatic: bool = False) -> None:
        self.path, self._name = path, name
        self._automatic = automatic or AUTOMATIC in os.environ

    def read(self) -> ReleaseState:
        content = read_config(self.path)
        config = parse_config(content, self.path, self._name)
        values = values_of(content, config)
        found = read_history(self.path, content, config, values)
        return ReleaseState(self.path, content, config, values, *found)

    def watch(self) -> ReleaseState:
        """Like `read`, but also stores `History.unedited`, the baseline for finding later edits."""
        state = self.read()
        if state.moved_from or _watched(state) != state.history:
            # In a folder that cannot be written, nothing changes by itself either.
            with suppress(ConfigError, RequestError), self._locked() as locked:
                self._save(locked, _watched(locked))
            return self.read()
        return state

    def put_in_force(self, change: ReleaseChange, expected: bytes | None = None) -> str:
        """Returns the name of the release, as the other changes do."""
        with self._locked(expected) as state:
            return self._put(state, change, "applied").in_force

    def install(self, change: ReleaseChange, bundle: str, offer: str, expected: bytes) -> None:
        """Puts a hub's bundle in force."""
        with self._locked(expected) as state:
            require_may_install(state, offer)
            new_files = [self.path.with_name(name) for name in change.files]
            try:
                change = dataclasses.replace(change, reason=f"Bundle {bundle}.")
                self._put(state, change, "applied", (bundle, offer))
            except ConfigError:
                for file in new_files:
                    file.unlink(missing_ok=True)
                raise

    def take_back(self, bundle: str) -> None:
        """Returns to the release before a bundle. Needs nothing from the hub."""
        with self._locked() as state:
            if (installed := state.history.bundle) is None or installed.name != bundle:
                return
            offers = [each for each in state.history.offers if each != installed.offer]
            state = dataclasses.replace(state, history=replace(state.history, offers=offers))
            # What was learned on top of the bundle goes with it.
            on_top = takewhile(lambda each: each.bundle == installed, state.history.previous[::-1])
            self._go_back(state, len(list(on_top)) + 1, f"The hub withdrew bundle {bundle}.")

    def put_in_shadow(self, change: ReleaseChange, expected: bytes | None = None) -> str:
        with self._locked(expected) as state:
            new = self._stage(state, change)
            if (name := new.in_force) == state.in_force:
                raise RequestError(f"this release is in force in {self.path} already")
            changes = storable(change.changes)
            candidate = Candidate(
                name, changes, state.in_force, clock.now(), change.reason, change.certified
            )
            history = self._without_candidate(state.history, f"candidate {name} took its place")
            history = self._with_event(history, "shadowed", name, change.reason, state, new)
            self._save_and_prune(
                state, replace(self._with_owned_files(history, change), candidate=candidate)
            )
        return name

    def promote(self, reason: str, judged: Candidate | None = None) -> str:
        """Refused if the candidate is no longer `judged`, the one that `reason` describes."""
        with self._locked() as state:
            candidate = state.candidate()
            _require_same(candidate, judged)
            change = ReleaseChange(candidate.changes, reason=reason)
            return self._put(state, change, "promoted").in_force

    def drop(self, reason: str, judged: Candidate | None = None) -> str:
        with self._locked() as state:
            candidate = state.history.candidate or state.candidate()
            _require_same(candidate, judged)
            self._save_and_prune(state, self._without_candidate(state.history, reason))
        return candidate.release

    def rollback(self, reason: str, expected: bytes | None = None) -> str:
        with self._locked(expected) as state:
            return self._go_back(state, 1, reason).in_force

    def note(self, event: Event, reason: str) -> None:
        """Records an event that changed nothing. A repeated event replaces the one before."""
        with self._locked() as state:
            history = state.history
            if history.steps and history.steps[-1].event == event:
                history = replace(history, steps=history.steps[:-1])
            self._save(state, self._with_event(history, event, None, reason))

    @contextmanager
    def _locked(self, expected: bytes | None = None) -> Iterator[ReleaseState]:
        read_config(self.path)
        lock = FileLock(self.path.with_name(f".{self.path.name}.lock"), _LOCK_SECONDS)
        try:
            lock.acquire()
        except Timeout:
            raise ConfigError(f"another command is changing {self.path}; try again") from None
        except OSError as error:
            raise ConfigError(
                f"cannot write beside {self.path}: {error.strerror}; check its folder and the disk"
            ) from None
        try:
            self._require_content(expected)
            yield self.read()
        finally:
            lock.release()

    def _require_content(self, expected: bytes | None) -> None:
        if expected is not None and read_config(self.path) != expected:
            raise ConfigError(f"{self.path} changed during the work and is left alone; try again")

    def _stage(self, state: ReleaseState, change: ReleaseChange) -> ReleaseState:
        """Saves the files, and loads the release as a gateway would."""
        new = state.changed(change.changes) if change.changes else state
        for name, content in change.files.items():
            file = self.path.parent / name
            if file.name != name or name.startswith("."):
                raise ConfigError(f"{name!r:.70} cannot name a file here; use a plain file name")
            if not file.exists():
                write_atomically(file, content)
                if file.name == Path(new.config.calibrator or "").name:
                    # It holds no user's data, and whoever reads the config needs it.
                    shutil.copymode(self.path, file)
            elif file.read_bytes() != content:
                raise ConfigError(f"{file} exists with other content; move it away and try again")
        load(new.config)
        return new

    def _put(
        self,
        state: ReleaseState,
        change: ReleaseChange,
        event: Event,
        offered: tuple[str, str] | None = None,
    ) -> ReleaseState:
        """`offered` names a bundle, and the hub's offer of it."""
        self._require_no_edit(state)
        new = self._stage(state, change)
        history = self._with_owned_files(state.history, change)
        if new.in_force == state.in_force and offered is None:
            return new
        if event != "promoted":
            history = self._without_candidate(history, f"release {new.in_force} was put in force")
        replaced = PreviousRelease(
            state.values, list(change.changes), history.bundle, history.unedited
        )
        previous = [*history.previous, replaced][-MAX_PREVIOUS:]
        history = replace(history, candidate=None, previous=previous)
        if offered is not None:
            bundle = InstalledBundle(*offered, name_of(bundle_values(new.values)))
            offers = [*history.offers, bundle.offer][-MAX_OFFERS:]
            history = replace(history, bundle=bundle, offers=offers)
        # On a device, a person's own release is an edit that the hub must leave alone.
        if self._automatic or not (state.config.takes_bundles or _keeps_nothing(new)):
            history = replace(history, unedited=bundle_values(new.values))
        self._swap(
            state, new, self._with_event(history, event, new.in_force, change.reason, state, new)
        )
        return new

    def _go_back(self, state: ReleaseState, steps: int, reason: str) -> ReleaseState:
        self._require_no_edit(state)
        previous = state.history.previous
        if len(previous) < steps:
            raise RequestError(f"no earlier release of {self.path} is known, so it stays as it is")
        older, undone = previous[:-steps], previous[-steps:]
        target = replace(undone[0], changed=[key for each in undone for key in each.changed])
        changes = rollback_changes(state.values, target)
        new = self._stage(state, ReleaseChange(changes))
        history = self._without_candidate(state.history, "the release in force was rolled back")
        history = self._with_event(history, "rolled_back", state.in_force, reason, state, new)
        if self._automatic or not _keeps_nothing(new):
            unedited = bundle_values(new.values) if target.unedited is None else target.unedited
            history = replace(history, unedited=unedited)
        self._swap(state, new, replace(history, previous=older, bundle=target.bundle))
        return new

    def _require_no_edit(self, state: ReleaseState) -> None:
        if self._automatic and state.edit:
            raise RequestError(f"{state.edit}, and is left alone")

    def _swap(self, state: ReleaseState, new: ReleaseState, history: History) -> None:
        if not state.config.changes_by_itself:
            history = replace(history, unedited=None)
        if new.in_force != state.in_force:
            changes = difference(state.values, new.values)
            self._save(state, state.history, PendingChange(new.in_force, history, changes))
            with replacing(self.path, lambda: self._require_content(state.content)) as stream:
                stream.write(new.content)
        self._save_and_prune(new, history)

    def _save_and_prune(self, state: ReleaseState, history: History) -> None:
        releases = [state.values, *(previous.values for previous in history.previous)]
        releases += [history.candidate.changes] if history.candidate else []
        used = [name for name in history.files if any(_names_file(each, name) for each in releases)]
        self._save(state, replace(history, files=used))
        for name in set(history.files) - set(used):
            self.path.with_name(name).unlink(missing_ok=True)

    def _save(
        self, state: ReleaseState, history: History, pending: PendingChange | None = None
    ) -> None:
        write_history(history_file(self.path, state.config), history, pending)
        for file in state.moved_from:
            file.unlink(missing_ok=True)

    def _with_owned_files(self, history: History, change: ReleaseChange) -> History:
        files = change.files if self._automatic else ()
        return replace(history, files=sorted({*history.files, *files}))

    def _without_candidate(self, history: History, reason: str) -> History:
        if (candidate := history.candidate) is None:
            return history
        return replace(
            self._with_event(history, "dropped", candidate.release, reason), candidate=None
        )

    def _with_event(
        self,
        history: History,
        event: Event,
        name: str | None,
        reason: str,
        old: ReleaseState | None = None,
        new: ReleaseState | None = None,
    ) -> History:
        changes = changes_in_words(old.values, new.values) if old and new else []
        step = HistoryEvent(clock.now(), event, name, reason, self._automatic, changes)
        return replace(history, steps=[*history.steps, step][-MAX_EVENTS:])


def require_may_install(state: ReleaseState, offer: str) -> None:
    if state.edit:
        raise RequestError(f"{state.edit}, and is left alone")
    if offer in state.history.offers:
        raise RequestError("its release was changed on the device, and is left alone")


def _keeps_nothing(state: ReleaseState) -> bool:
    return state.values.get("policy.high") == "never"


def _watched(state: ReleaseState) -> History:
    history = state.history
    if not state.config.changes_by_itself:
        return replace(history, unedited=None)
    if history.unedited is not None:
        return history
    unedited = bundle_values(state.values)
    # `never` waits for a first release. After one, it is a person's order to stop.
    if _keeps_nothing(state) and history.last("applied", "promoted", "rolled_back"):
        del unedited["policy.high"]
    return replace(history, unedited=unedited)


def _names_file(value: object, file: str) -> bool:
    if isinstance(value, dict):
        return any(_names_file(each, file) for each in value.values())
    return value == file


def _require_same(candidate: Candidate, judged: Candidate | None) -> None:
    if judged not in (None, candidate):
        raise RequestError(
            f"candidate {candidate.release} entered the shadow meanwhile; look again"
        )
