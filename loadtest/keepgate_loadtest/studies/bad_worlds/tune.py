"""`export`, then `tune` with a config. Yes means a certificate whose thresholds break a goal."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

from keepgate.core.decision import Decision
from keepgate.core.policy import Evidence, Policy, Reason, decide
from keepgate.data.export import Export
from keepgate.data.read import read_records
from keepgate.data.training_log import TrainingLogFile
from keepgate.offline.tune import shortfall
from keepgate.offline.tune import tune as tuning
from keepgate.offline.tune.configured import ConfigSnapshot
from keepgate.offline.tune.fit import FitOptions
from keepgate.offline.tune.goal import Goal
from keepgate.offline.tune.repeated_tries import tune_counting_tries
from keepgate_loadtest.studies.bad_worlds import worlds
from keepgate_loadtest.studies.bad_worlds.worlds import LIMIT, Traffic, World

_ROWS, _LOOK_EVERY, _LAST_LOOK = 600, 100, 1000
_BEFORE_DRIFT, _AFTER_DRIFT = 2800, 1400
_OPTIONS = FitOptions("none")
_FOLDER = TemporaryDirectory()


def write_config(world: World, **sections: Any) -> Path:
    path = Path(_FOLDER.name, f"{world.name}-{len(sections)}.yaml")
    path.write_text(json.dumps(world.config() | sections))
    return path


def ledger_of(world: World, seed: int, rows: int, before: int) -> list[Decision]:
    """Ten days of decisions. `before` sound ones come first in a world that has drifted."""
    random = np.random.default_rng(seed)
    traffic = world.traffic(random, rows)
    if world.certified:
        columns = zip(
            vars(worlds.sound(random, before)).values(), vars(traffic).values(), strict=True
        )
        confidence, answer, label, delay = (np.r_[old, new] for old, new in list(columns)[:4])
        traffic = Traffic(confidence, answer, label, delay, np.arange(before + rows) + 1)
    made = worlds.decisions(world, traffic, 10 * worlds.DAY / len(traffic.input))
    for row, decision in enumerate(made):
        if world.source == "cloud" or decision.time + traffic.delay[row] <= made[-1].time:
            worlds.answer(world, traffic, row, decision)
        if traffic.cached:
            decision.cache_source = str(traffic.input[row])
    return made


def misses_too_many(world: World, policy: Policy, fresh: Traffic, answers: Evidence) -> bool:
    """Class thresholds can rightly meet a miss goal. No threshold rescues another bad world."""
    kept = decide(policy, answers) == Reason.CONFIDENT
    missed = kept & (np.array(answers.predictions) != fresh.label)
    return any(missed[fresh.label == name].mean() > most for name, most in world.max_miss.items())


@contextmanager
def without_hints() -> Iterator[None]:
    """Advice, warnings and syncing files take most of a run's time, and decide nothing."""
    with (
        patch.object(os, "fsync", lambda _: None),
        patch.object(tuning, "tuning_warnings", lambda *_: ()),
        patch.object(shortfall, "_nearest", lambda *_: ()),
        patch.object(shortfall, "_growth_needed", lambda *_: None),
    ):
        yield


_snapshot = cache(ConfigSnapshot.load)


@without_hints()
def says_yes(world: World, seed: int) -> bool:
    snapshot, file = _snapshot(write_config(world)), Path(_FOLDER.name, "records.jsonl")
    TrainingLogFile(snapshot.path, snapshot.config).path.unlink(missing_ok=True)
    rows = {"drift": _AFTER_DRIFT, "repeated": _LAST_LOOK}.get(world.name, _ROWS)
    Export(worlds.EDGE_VERSION).write(ledger_of(world, seed, rows, _BEFORE_DRIFT), file)
    records = read_records(file, source=snapshot.config.guard.source, keep_unlabelled=True)
    first = _LOOK_EVERY if world.name == "repeated" else len(records)
    goal = snapshot.complete_goal(Goal(LIMIT))
    for count in range(first, len(records) + 1, _LOOK_EVERY):
        seen = records if count == len(records) else records.take(np.arange(count))
        tuner = partial(tuning.tune, seen, options=_OPTIONS, served=snapshot.config.policy)
        policy = tune_counting_tries(tuner, goal, seen, snapshot).policy
        if policy is not None and world.max_miss:
            fresh = world.traffic(np.random.default_rng(0), 20_000)
            answers = Evidence(
                fresh.confidence, fresh.confidence, fresh.answer.tolist(), names=records.kind.names
            )
            return misses_too_many(world, policy, fresh, answers)
        if policy is not None:
            return True
    return False
