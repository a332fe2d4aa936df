"""A rollout's rules: who gets the bundle, and when it goes on or stops. No storage, no clock."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from keepgate.fleet.hub.attention import FleetAlarm
from keepgate.guard.ledger_arrays import KEPT_LABEL, as_dtype
from keepgate.monitor.evidence import DRAW, Goals, Rows
from keepgate.releases.trial import Trial, TrialResult, keeps_much_less
from keepgate_calibrators.fleet_budgets import relative_weights

STAGES = (0.05, 0.2, 1.0)
PATIENCE = 60 * 86400.0
MAX_STAGE_LABELS = 50_000
_WEIGHT_MEMORY = 200
_REFUSALS_TO_STOP = 3


class EligibleDevice(NamedTuple):
    """A device that takes bundles signed with the rollout's key."""

    running: bool
    silent: bool = False
    refusal: str | None = None
    edited: bool = False


class RolloutDraws(msgspec.Struct):
    """The bundle's decisions that were drawn for a label, answered or not, as `DRAW` rows."""

    stage: int = 0
    stage_draws: bytes = b""
    """From the devices that this stage added."""
    all_draws: bytes = b""
    of_stage: bytes = b""
    """An earlier keepgate's `KEPT_LABEL` rows. They omit the unanswered, so they prove nothing."""

    def enter(self, stage: int) -> None:
        if stage != self.stage:
            self.stage, self.stage_draws, self.of_stage = stage, b"", b""

    def add(self, rows: Rows, in_stage: Sequence[bool], goals: Goals) -> None:
        # Any answer may be a case of a class with a miss goal.
        relevant = rows["kept"] | rows["servable"] | bool(goals.max_miss)
        self.stage_draws = _added(self.stage_draws, rows[relevant & np.array(in_stage, bool)])
        self.all_draws = _added(self.all_draws, rows[relevant])

    def revise(self, latest: Rows, excused: Rows) -> None:
        """Rows replace those with the same id, and the excused ones go."""
        if len(latest):
            self.stage_draws, self.all_draws = (
                _revised(held, latest, excused) for held in (self.stage_draws, self.all_draws)
            )

    def judge(self, trial: Trial) -> tuple[TrialResult, TrialResult]:
        """On this stage's devices, and on all that have the bundle."""
        stage = _weighted(self.stage_draws)
        result = overall = trial.judge(stage)
        if self.all_draws != self.stage_draws:
            overall = trial.judge(_weighted(self.all_draws))
        if self.of_stage and result.side != "within":
            old = as_dtype(np.frombuffer(self.of_stage, KEPT_LABEL), DRAW)
            old["kept"], old["chance"] = True, 1
            both = trial.judge(np.concatenate([old[~np.isin(old["id"], stage["id"])], stage]))
            result = both if both.side == "over" else result._replace(findings=both.findings)
        return result, overall


def _added(held: bytes, new: Rows) -> bytes:
    rows = np.frombuffer(held, DRAW)
    new = new[~np.isin(new["id"], rows["id"])][: MAX_STAGE_LABELS - len(rows)]
    return held + new.tobytes()


def _revised(held: bytes, latest: Rows, excused: Rows) -> bytes:
    rows = np.frombuffer(held, DRAW).copy()
    _, at, source = np.intersect1d(rows["id"], latest["id"], return_indices=True)
    rows[at] = latest[source]
    return rows[~np.isin(rows["id"], excused["id"])].tobytes()


def _weighted(held: bytes) -> Rows:
    """In time order. The hub moves review rates, so a weight is relative to those of its time."""
    rows = np.frombuffer(held, DRAW)
    rows = rows.take(np.argsort(rows["time"], kind="stable"))
    if len(rows):
        rows["chance"] = 1 / relative_weights(rows["chance"], len(rows), _WEIGHT_MEMORY)
    return rows


class RolloutFigures(msgspec.Struct, frozen=True):
    labels: int = 0
    kept_error: float | None = None
    progress: float = 0.0
    """Toward the evidence that ends the stage, from 0 to 1."""
    unlabelled: int = 0
    kept_share: float | None = None
    kept_share_before: float | None = None
    """The share that the bundle's devices keep with it, and kept before it."""


class RolloutSignals(NamedTuple):
    """What the hub knows of a running rollout, beside its draws."""

    kept_shares: tuple[float | None, float | None] = (None, None)
    after_alarm: bool = False
    """It began during an alarm, so it may well have to keep less."""
    alarm: str | None = None
    """An alarm that began later, on the devices that run it."""


class Rollout(msgspec.Struct, kw_only=True):
    """A stored format: only ever add fields, with a default."""

    bundle: str
    cascade: str
    key: str
    started: float
    start: tuple[int, int] = (0, 0)
    """Where the ledger's logs ended when it began."""
    stages: Sequence[float] = STAGES
    patience: float = PATIENCE
    state: Literal["running", "complete", "stopped"] = "running"
    stage: int = 0
    since: float = 0.0
    """When this stage began, or when the rollout ended."""
    earlier: list[str] = []
    added: list[str] = []
    """The devices of the earlier stages, and of this one."""
    figures: RolloutFigures = RolloutFigures()
    reason: str = ""
    again: bool = False
    """Started with `--again`, so it may keep much less than the release before it."""

    @property
    def offer(self) -> str:
        """Differs when the same bundle is tried again."""
        return f"{self.bundle}/{self.started:.3f}"

    def end(self, state: Literal["complete", "stopped"], reason: str, now: float) -> None:
        self.state, self.reason, self.since, self.earlier, self.added = state, reason, now, [], []

    def step(
        self,
        eligible: Mapping[str, EligibleDevice],
        draws: RolloutDraws,
        trial: Trial,
        observed: RolloutSignals,
    ) -> None:
        """Advance, stop, or fill the stage. `draws` must have entered this stage."""
        (stage, every), now = draws.judge(trial), trial.now
        error, shares = stage.findings[0], observed.kept_shares
        self.figures = RolloutFigures(
            error.answered, error.share, stage.deciding.progress, stage.unlabelled, *shares
        )
        shown = every if every.side == "over" and stage.side != "over" else stage
        within = f"within the limit of {shown.deciding.limit * 100:g}%"
        if shown.side == "over":
            self.end("stopped", f"{shown.counts}, which is not {within}.", now)
        elif observed.alarm and (every.findings[0].share or 0) > error.limit:
            self.end("stopped", observed.alarm, now)
        elif stage.side == "within":
            if keeps_much_less(*shares) and not (self.again or observed.after_alarm):
                self.end("stopped", "It keeps much less than the release before it.", now)
            else:
                self._advance(eligible, f"{stage.counts}, which is {within}.", now)
        elif error.answered >= MAX_STAGE_LABELS or now - self.since > self.patience:
            counts = stage.counts if error.answered else "No kept answer got a label"
            self.end("stopped", f"{counts}. That did not prove in time that it is {within}.", now)
        elif _mostly_refused(eligible.values()):
            self.end("stopped", "The devices cannot use it.", now)
        else:
            self._fill(eligible)

    def _advance(self, eligible: Mapping[str, EligibleDevice], reason: str, now: float) -> None:
        self.earlier, self.added = [*self.earlier, *self.added], []
        # In a small fleet, a stage may add nobody.
        while self.stage + 1 < len(self.stages):
            self.stage += 1
            self._fill(eligible)
            if self.added:
                self.since, self.figures = now, RolloutFigures()
                return
        self.end("complete", reason, now)

    def _fill(self, eligible: Mapping[str, EligibleDevice]) -> None:
        """A device that refuses the bundle, is edited, or falls silent without it, drops out."""
        able = {
            name
            for name, each in eligible.items()
            if each.running or not (each.silent or each.refusal or each.edited)
        }
        self.added = [name for name in self.added if name in able]
        wanted = int(self.stages[self.stage] * len(eligible) + 1e-9) - len(self.earlier)
        if self.stages[self.stage] == 1:
            wanted = len(eligible)
        elif self.stage == 0:
            wanted = max(wanted, 1)
        if (short := wanted - len(self.added)) > 0:
            others = able - {*self.earlier, *self.added}
            self.added += sorted(others, key=self._random_rank)[:short]

    def _random_rank(self, name: str) -> bytes:
        """A random order that every replica agrees on, and that differs for each bundle."""
        return hashlib.sha256(f"{self.bundle}/{name}".encode()).digest()


def alarm_on(
    eligible: Mapping[str, EligibleDevice],
    alarms: Sequence[FleetAlarm],
    since: float,
    localised: bool,
) -> str | None:
    """An alarm from after `since` that is about a bundle, and not about a few of its devices.

    `localised`: some devices have alarms of their own, and the others look within the budget.
    """
    running = {name for name, each in eligible.items() if each.running}
    new = [each for each in alarms if each.since is not None and each.since >= since]
    own = [each for each in new if each.device in running]
    if 2 * len(own) > len(running):
        return own[0].message
    whole = next((each for each in new if not (each.device or each.tag)), None)
    return whole.message if whole and not localised and 2 * len(running) > len(eligible) else None


def _mostly_refused(eligible: Collection[EligibleDevice]) -> bool:
    refused = sum(bool(each.refusal) for each in eligible)
    running = sum(each.running for each in eligible)
    return refused > running and refused >= min(_REFUSALS_TO_STOP, len(eligible))
