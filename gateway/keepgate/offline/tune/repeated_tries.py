"""Allowing for repeated tries: if each had the whole risk, one would pass by luck in the end."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import msgspec

from keepgate.data.records import Records
from keepgate.data.training_log import TrainingLog, TrainingLogFile
from keepgate.offline.tune.configured import ConfigSnapshot
from keepgate.offline.tune.goal import Goal
from keepgate.offline.tune.tune import TuneResult
from keepgate_calibrators.certification import rows_without_error

Tuner = Callable[[Goal], TuneResult]
_HOPELESS = 2
"""Rows whose least error is this many times the target could not have passed by luck."""
_ALL_TRIES = 1.25
"""The risk of all of `tune`'s tries together, over that of the first."""


def share_of_risk(try_number: int) -> float:
    """A try's share of the risk. The shares add up to 1, so any number of tries is safe."""
    return 3 / 4 if try_number == 1 else 1 / (4 * try_number * (try_number - 1))


def with_risk_share(tuner: Tuner, goal: Goal, share: float) -> TuneResult:
    """Tune with this share of the goal's risk, and report the result for the goal as stated."""
    tuning = tuner(replace(goal, level=1 - (1 - goal.level) * share))
    shortfall = tuning.shortfall
    if shortfall is not None:
        nearest = [(replace(each, level=goal.level), kept) for each, kept in shortfall.nearest]
        shortfall = replace(shortfall, nearest=nearest)
    return replace(tuning, goal=goal, shortfall=shortfall)


def tune_counting_tries(
    tuner: Tuner, goal: Goal, records: Records, snapshot: ConfigSnapshot | None
) -> TuneResult:
    """A first try has the whole risk, and all later ones share a quarter as much again.

    The count lies beside the config, and starts again with each new certificate or model.
    """
    if snapshot is None:
        return _with_advice(tuner(goal))
    log, config = TrainingLogFile(snapshot.path, snapshot.config), snapshot.config
    series = _digest(repr([snapshot.edge.fingerprint, records.source, config.certificate]).encode())
    rows = _digest(records.confidence.tobytes() + (records.known + 2 * records.correct).tobytes())
    name = f"{series}/{rows}"

    def counted(old: TrainingLog) -> TrainingLog:
        earlier = [each for each in old.failed_tunings if each.startswith(series)]
        return msgspec.structs.replace(old, failed_tunings=tuple(dict.fromkeys([*earlier, name])))

    number = counted(log.read()).failed_tunings.index(name) + 1
    tuning = tuner(goal) if number == 1 else with_risk_share(tuner, goal, share_of_risk(number))
    if number > 1:
        warning = (
            f"This is try {number} on different rows, so it was allowed "
            f"1/{1 / share_of_risk(number):.0f} of the risk. Try when there are many new rows. "
            f"All tries together risk at most {_ALL_TRIES * (1 - goal.level) * 100:.3g}%. To hold "
            f"that to {(1 - goal.level) * 100:.3g}%, give every try, from the first, "
            f"--level {1 - (1 - goal.level) / _ALL_TRIES:g}."
        )
        tuning = replace(tuning, warnings=[*tuning.warnings, warning])
    if tuning.shortfall is None or not _could_have_passed(tuning):
        return tuning
    try:
        log.change(counted)
    except OSError:
        return _with_advice(tuning)
    if tuning.shortfall.rows_needed is None:
        return tuning
    # The rows that it asks for must do for the next try, which has less risk.
    later = with_risk_share(tuner, goal, share_of_risk(number + 1)).shortfall
    if later is None or later.rows_needed is None:
        return tuning
    return replace(tuning, shortfall=replace(later, nearest=tuning.shortfall.nearest))


def _could_have_passed(tuning: TuneResult) -> bool:
    goal, shortfall = tuning.goal, tuning.shortfall
    if shortfall is None or tuning.tested_rows < rows_without_error(goal.target, 1 - goal.level):
        return False
    return shortfall.cause != "vetoes" and (shortfall.best_error or 0) <= _HOPELESS * goal.target


def _with_advice(tuning: TuneResult) -> TuneResult:
    if not _could_have_passed(tuning):
        return tuning
    advice = (
        "If you try again and again on more rows, one run will pass by luck. To try again safely, "
        "give every run -c with a config in a writable folder, which counts the tries; or divide "
        f"the risk yourself, as with --level {1 - (1 - tuning.goal.level) / 10:g} for ten tries."
    )
    return replace(tuning, warnings=[*tuning.warnings, advice])


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
