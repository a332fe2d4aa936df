"""From decisions to the draws and claims that `keepgate_calibrators.evidence` tests.

goals = goals_of(config)
rows = draw_rows([each for each in decisions if is_evidence(each, goals)], goals)
findings = [assess(draws_of(rows, now), claim) for claim in claims_of(rows, goals)]
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keepgate.cloud.protocol import missed_by_outage
from keepgate.cloud.version import cloud_version
from keepgate.core.decision import Decision, Judgement
from keepgate.monitor.bursts import input_fingerprint
from keepgate.monitor.missing_labels import OVERDUE_DELAYS
from keepgate.monitor.sources import PROBABILITY_FIELD, has_feedback, was_drawn
from keepgate_calibrators.evidence import Claim, Draws, repeated_inputs, shared_groups
from keepgate_calibrators.scores import Bools

KEPT_ERROR, FALLBACK_ERROR, MISS = "kept_error", "fallback_error", "miss/"
"""The names of claims. A miss claim's name ends with its class."""
_WAIT = 3600.0, 2 * 86400.0

Rows = NDArray[np.void]
DRAW = np.dtype(
    [
        ("id", "<u8"),
        ("time", "<f8"),
        ("chance", "<f4"),
        ("confidence", "<f8"),
        ("kept", "?"),
        ("servable", "?"),  # Kept, or fit to be served in an outage.
        ("wrong", "<f4"),  # 1, 0, or NaN with no answer.
        ("delay", "<f4"),  # Seconds until the label came, 0 for a failed audit, or else NaN.
        ("named", "?"),  # The answer's true classes are known.
        ("cases", "<u4"),  # A bit for each miss goal, in order of name: the label has the class.
        ("given", "<u4"),  # Likewise: the edge's answer has it.
        ("episode", "<u4"),  # These three are hashes, and 0 for none.
        ("cache", "<u4"),
        ("input", "<i4"),
    ]
)
"""A stored format."""


@dataclass(frozen=True, slots=True)
class Goals:
    """What a config promises, and what counts as evidence for it."""

    limit: float | None
    fallback_limit: float | None = None
    """None where an outage serves only what is kept anyway."""
    max_miss: Mapping[str, float] = field(default_factory=dict)
    source: str = "truth"
    correctness: str = "call"
    missing_at_random: bool = False
    cloud_version: str | None = None
    """The cloud whose answers count. None takes any."""
    label_delay: float = 0.0


def goals_of(config: Any) -> Goals:
    """From a cascade's settings, whose class is in a higher layer."""
    guard, policy = config.guard, config.policy
    return Goals(
        guard.limit,
        fallback_limit(guard.limit, guard.fallback_limit) if policy.low < policy.high else None,
        config.monitor.max_miss,
        guard.source,
        guard.correctness,
        config.review.missing == "random",
        cloud_version(config.cloud) if guard.source == "cloud" else None,
        guard.label_delay,
    )


def fallback_limit(limit: float | None, stated: float | None) -> float | None:
    return stated or (None if limit is None else min(2 * limit, 1.0))


def is_excused(decision: Decision, goals: Goals) -> bool:
    """Whether the draw lacks its answer for a reason that has nothing to do with being wrong."""
    if goals.source == "truth":
        return goals.missing_at_random and not has_feedback(decision)
    return missed_by_outage(decision)


def is_evidence(decision: Decision, goals: Goals) -> bool:
    """Drawn at random, and not excused. Without an answer, it counts against either side."""
    return (
        was_drawn(decision, goals.source)
        and not is_excused(decision, goals)
        and (goals.source != "cloud" or same_cloud(decision, goals.cloud_version))
    )


def same_cloud(decision: Decision, version: str | None) -> bool:
    """A decision from before clouds were recorded is taken to be from this one."""
    return version is None or decision.cloud_version in (None, version)


def short_hash(name: str | None, size: int = 4) -> int:
    if name is None:
        return 0
    return int.from_bytes(blake2b(name.encode(), digest_size=size).digest(), "little")


def draw_rows(
    decisions: Sequence[Decision],
    goals: Goals,
    judgements: Sequence[Judgement | None] | None = None,
) -> Rows:
    """One `DRAW` row for each decision, in the same order.

    For another release's answers, give their `judgements`, and set `kept` and `servable` after.
    """
    by_cloud, chance = goals.source == "cloud", PROBABILITY_FIELD[goals.source]
    if judgements is None:
        judgements = [each.agreement if by_cloud else each.judgement for each in decisions]
    classes = sorted(goals.max_miss)

    def bits(names: Sequence[str] | None) -> int:
        return sum(1 << bit for bit, name in enumerate(classes) if name in names) if names else 0

    def answer(said: Judgement | None) -> tuple[Any, ...]:
        if said is None:
            return np.nan, False, 0, 0
        right = said.grade.correct_tool if goals.correctness == "tool" else said.grade.correct
        return not right, said.names is not None, bits(said.names), bits(said.given_names)

    def row(d: Decision, said: Judgement | None) -> tuple[Any, ...]:
        wrong, *names = answer(said)
        delay = np.nan if d.label_time is None else d.label_time - d.time
        if by_cloud:
            delay = 0.0 if d.cloud_failure or d.audit_failure else np.nan
        return (
            short_hash(d.id, 8),
            d.time,
            getattr(d, chance),
            np.nan if d.confidence is None else d.confidence,
            d.outcome == "kept",
            d.reason in ("confident", "uncertain"),
            wrong,
            delay,
            *names,
            short_hash(d.episode),
            short_hash(d.cache_source) if by_cloud else 0,
            input_fingerprint(d) or 0,
        )

    return np.array(list(map(row, decisions, judgements)), DRAW)


def draws_of(
    rows: Rows, now: float | None = None, heaviest: float = 0.0, wait: tuple[float, float] = _WAIT
) -> Draws:
    """`rows` are in time order. With `now`, the answers of recent ones are still awaited.

    `wait` is the least and the most time for that. In between, it follows the labels' delay.
    """
    undeclared = np.where(rows["episode"] == 0, rows["input"], 0)
    group = shared_groups(rows["episode"], rows["cache"], repeated_inputs(undeclared))
    awaited = None
    if now is not None:
        delays = rows["delay"][np.isfinite(rows["delay"])]
        usual = OVERDUE_DELAYS * float(delays.mean()) if len(delays) else 0.0
        pending = np.isnan(rows["wrong"]) & np.isnan(rows["delay"])
        awaited = pending & (rows["time"] > now - np.clip(usual, *wait))
    return Draws(1 / rows["chance"].astype(np.float64), group, heaviest, awaited)


def claims_of(rows: Rows, goals: Goals) -> list[Claim]:
    """One claim for each goal, with kept error first."""
    kept, wrong = rows["kept"], rows["wrong"].astype(np.float64)
    claims = []
    if goals.limit is not None:
        claims.append(Claim.error(KEPT_ERROR, goals.limit, kept, wrong))
    for bit, name in enumerate(sorted(goals.max_miss)):
        case = np.where(rows["named"], _has(rows["cases"], bit), np.nan)
        omitted = kept & ~_has(rows["given"], bit)
        claims.append(Claim.miss(MISS + name, goals.max_miss[name], case, omitted))
    if goals.fallback_limit is not None:
        claims.append(Claim.error(FALLBACK_ERROR, goals.fallback_limit, rows["servable"], wrong))
    return claims


def _has(bits: NDArray[Any], bit: int) -> Bools:
    found: Bools = (bits >> bit) & 1 == 1
    return found
