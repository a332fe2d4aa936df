"""The rule of evidence: whether random draws show that a share is within its limit, or over it.

- A draw with no answer counts against whichever side is being claimed.
- Draws that share a cause are one piece of evidence.
- Each side is tested by an e-process with one factor for each group of draws. While that side is
  false, no factor has a mean above 1, so the e-value ever reaches 20 with a probability of at most
  1 in 20 (Ville's inequality). It may therefore be checked after every label.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from keepgate_calibrators.episodes import Codes
from keepgate_calibrators.scores import Bools, Floats
from keepgate_calibrators.sequential import error_lambdas

RISK = 0.05
_LAMBDAS = np.array([0.05, 0.12, 0.25, 0.5, 0.9])
"""An e-process is an equal mixture over these. A group's factor is 1 + λ × its scaled gain."""
_ODDS_RATIOS = np.array([1.15, 1.4, 2.0, 4.0, 12.0])
"""The excesses over a limit that are looked for."""
_CONTRADICTED = math.log(100)
"""A finding of `within` is withdrawn while the latest draws give this log e-value against it."""
_BAD_STRETCH, _BAD_ERRORS = 50, 4.0
"""A stretch of this many rows is bad if it is this many standard errors over the limit."""
_RESTART_RISK = 0.06
"""The share of the risk that all restarts have together."""
_GROWTHS = np.geomspace(1.01, 1e5, 400)
_REPEAT_SPAN, _MAX_REPEATS = 256, 16
_MIN_REPEATED, _POPULAR_SHARE = 0.1, 0.25
_ROWS_TO_CLEAR_REPEATS = 4 * _REPEAT_SPAN

Side = Literal["within", "over"]


@dataclass(frozen=True, slots=True)
class Draws:
    """Rows drawn at random from the traffic, answered or not, in the order of their requests."""

    weight: Floats
    """The inverse of each row's sampling probability."""
    group: Codes
    """Equal for rows that share a cause; see `shared_groups`."""
    heaviest: float = 0.0
    """The largest weight that a row could have had, if none of these has it."""
    awaited: Bools | None = None
    """Rows whose answer may still come. They cannot help a finding, but do not end one."""


@dataclass(frozen=True, slots=True)
class Claim:
    """That Σ part / Σ whole is at most `limit`. Unanswered rows leave a worst and a best case."""

    name: str
    limit: float
    worst_part: Bools
    worst_whole: Bools
    best_part: Bools
    best_whole: Bools
    exposed: Bools
    """The rows that could have been in the whole, for all that was known before their answers."""

    @classmethod
    def error(cls, name: str, limit: float, served: Bools, wrong: Floats) -> Self:
        """The error among the `served` rows. `wrong` is 1, 0, or NaN where there is no answer."""
        return cls(
            name, limit, served & (wrong != 0), served, served & (wrong == 1), served, served
        )

    @classmethod
    def miss(cls, name: str, limit: float, case: Floats, omitted: Bools) -> Self:
        """Of a class's true cases, the share that was kept as something else.

        `case` is 1, 0, or NaN where unknown. `omitted` rows were kept, and are missed if a case.
        """
        known, unknown = case == 1, np.isnan(case)
        worst, best = known | (unknown & omitted), known | (unknown & ~omitted)
        return cls(name, limit, worst & omitted, worst, best & omitted, best, np.ones_like(known))

    @property
    def unknown(self) -> Bools:
        unknown: Bools = (self.worst_part != self.best_part) | (self.worst_whole != self.best_whole)
        return unknown


class Finding(NamedTuple):
    """What the draws show about one claim."""

    name: str
    limit: float
    side: Side | None
    """None while neither side is shown."""
    progress: float
    """Toward `within`, from 0 to 1."""
    answered: int
    """The rows in the whole that have an answer."""
    unanswered: int
    """The rows that could change the share, and are no longer awaited."""
    share: float | None
    """Among the answered rows."""
    agrees: bool
    """With the unanswered rows against it, the share is at most a standard error over the limit.
    This proves nothing."""
    to_settle: int | None = None
    """More answered rows that would show a side, if they were like these."""


def assess(draws: Draws, claim: Claim, risk: float = RISK) -> Finding:
    """Test both sides. However often this is called, each is wrong with a chance of `risk`."""
    limit, unknown = claim.limit, claim.unknown
    rows = np.flatnonzero(claim.exposed)
    weight, group = draws.weight[rows], _in_order(draws.group[rows])
    settled = np.ones(len(rows), bool)
    if draws.awaited is not None:
        settled = ~(draws.awaited & unknown)[rows]
    # No group is assumed to outweigh the heaviest one seen.
    scale = max(draws.heaviest, np.bincount(group, weight).max(initial=0.0)) or 1.0
    level = -math.log(risk)

    def strength(gain: Floats, lambdas: Floats) -> float:
        """The log e-value that was reached with every row counted, and that still stands."""
        gain = gain * weight / scale
        path = _log_e_values(np.bincount(group, gain), lambdas)
        reached = path.max()
        if not settled.all():
            path = _log_e_values(np.bincount(group, gain * settled), lambdas)
        return float(min(reached, path[-1]))

    worst = (claim.worst_part - limit * claim.worst_whole)[rows]
    best = (claim.best_part - limit * claim.best_whole)[rows]
    below, above = _LAMBDAS / (1 - limit or 1), error_lambdas(limit, _ODDS_RATIOS)
    within, over = strength(-worst, below) if limit < 1 else level, strength(best, above)
    newest_first = np.bincount(group, worst * weight * settled)[::-1] / scale
    against = np.cumsum(np.log1p(np.outer(above, newest_first)), axis=1).max(initial=0.0)
    within = min(within, level + _CONTRADICTED - against)
    answered = (claim.worst_whole & ~unknown)[rows]
    total = weight @ answered
    sizes = np.bincount(group, weight * claim.worst_whole[rows] * settled)
    side: Side | None = "over" if over >= level else "within" if within >= level else None
    to_settle = None
    if side is None and total:
        excess = np.bincount(group, weight * worst * answered) / scale
        gain, lambdas = (-excess, below) if excess.sum() < 0 else (excess, above)
        logs = np.outer(_GROWTHS, np.log1p(np.outer(lambdas, gain)).sum(axis=1))
        if (passes := np.exp(np.clip(logs, -50, 50)).mean(axis=1) >= 1 / risk).any():
            to_settle = math.ceil((_GROWTHS[passes.argmax()] - 1) * answered.sum())
    return Finding(
        claim.name,
        limit,
        side,
        float(np.clip(within / level, 0, 1)),
        int(answered.sum()),
        int((unknown[rows] & settled).sum()),
        float(weight @ (claim.worst_part[rows] & answered) / total) if total else None,
        bool(weight @ (worst * settled) <= math.sqrt(limit * (1 - limit) * (sizes @ sizes))),
        to_settle,
    )


def assess_latest(draws: Draws, claim: Claim) -> Finding:
    """For an endless stream: also test the rows since the last bad or unanswered stretch.

    Otherwise one such stretch would prevent a finding for good. Each restart gets less risk.
    """
    finding = assess(draws, claim, RISK * (1 - _RESTART_RISK))
    counted = claim.worst_whole
    if draws.awaited is not None:
        counted = counted & ~(draws.awaited & claim.unknown)
    rows, limit = np.flatnonzero(counted), claim.limit
    if finding.side == "within" or not len(rows):
        return finding
    bad = claim.worst_part[rows]
    in_stretch = np.convolve(bad, np.ones(_BAD_STRETCH))[: len(rows)]
    usual = limit * _BAD_STRETCH
    ends = np.flatnonzero(bad & (in_stretch > usual + 1 + _BAD_ERRORS * math.sqrt(usual)))
    if not len(ends):
        return finding
    earlier = np.count_nonzero(np.diff(ends, prepend=0) > _BAD_STRETCH)
    share = _RESTART_RISK / (earlier * (earlier + 1)) if earlier else 1 - _RESTART_RISK
    since = claim.exposed & (np.arange(len(counted)) > rows[ends[-1]])
    latest = assess(draws, replace(claim, exposed=since), RISK * share)
    return latest if latest.side == "within" or latest.answered >= _BAD_STRETCH else finding


def overall(findings: Iterable[Finding]) -> Side | None:
    """Within only if every claim is, which needs no correction for their number."""
    sides = {each.side for each in findings}
    return "over" if "over" in sides else "within" if sides == {"within"} else None


def mean_is_positive(draws: Draws, gain: Floats, risk: float = RISK) -> bool:
    """Whether the traffic's mean gain is shown to be above 0. No row's may be under -1."""
    group = _in_order(draws.group)
    scale = max(draws.heaviest, np.bincount(group, draws.weight).max(initial=0.0)) or 1.0
    path = _log_e_values(np.bincount(group, draws.weight * gain) / scale, _LAMBDAS)
    return bool(path.max() >= -math.log(risk))


def _log_e_values(gain: NDArray[Any], lambdas: Floats) -> Floats:
    """The mixture before the first group, and after each."""
    logs = np.cumsum(np.log1p(np.outer(lambdas, np.r_[0.0, gain])), axis=1)
    top = logs.max(axis=0)
    path: Floats = top + np.log(np.exp(np.maximum(logs - top, -50)).mean(axis=0))
    return path


def _in_order(group: Codes) -> Codes:
    """Number the groups from 0, in the order of their first rows."""
    if (np.diff(group) > 0).all():
        return np.arange(len(group))
    _, first, number = np.unique(group, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[number]


def shared_groups(*causes: NDArray[Any]) -> Codes:
    """One group for all rows that are linked by a cause. A cause is an integer, or 0 for none."""
    group = np.arange(len(causes[0]))
    named = [(np.flatnonzero(each), each) for each in causes if each.any()]
    links = [(rows, np.unique(each[rows], return_inverse=True)[1]) for rows, each in named]
    while True:
        before = group.copy()
        for rows, number in links:
            first = np.full(number.max() + 1, len(group))
            np.minimum.at(first, number, group[rows])
            group[rows] = first[number]
        group = group[group]
        if (group == before).all():
            return group


def repeated_inputs(inputs: NDArray[Any]) -> Codes:
    """A cause for `shared_groups`: equal inputs close together, as from sources that take turns.

    `inputs` are equal for equal inputs, and 0 where unknown. Popular inputs recur independently,
    and are no cause, but it takes many rows to tell that their order is like a shuffle's.
    """
    count, none = len(inputs), np.zeros(len(inputs), np.intp)
    _, which, times = np.unique(inputs, return_inverse=True, return_counts=True)
    inputs = np.where(times[which] > max(_POPULAR_SHARE * count, _MAX_REPEATS), 0, inputs)
    order, close = _close_repeats(inputs)
    by_chance = 0
    if count >= _ROWS_TO_CLEAR_REPEATS:
        by_chance = _close_repeats(np.random.default_rng(0).permutation(inputs))[1].sum()
    if close.sum() - by_chance < max(_MIN_REPEATED * count, 1):
        return none
    position = np.arange(count) - np.maximum.accumulate(np.where(close, 0, np.arange(count)))
    none[order] = np.cumsum(position % _MAX_REPEATS == 0)
    return none


def _close_repeats(inputs: NDArray[Any]) -> tuple[Codes, Bools]:
    """The rows sorted by input, and whether each closely follows the one before it."""
    order = np.argsort(inputs, kind="stable")
    ranked, close = inputs[order], np.zeros(len(inputs), bool)
    close[1:] = (ranked[1:] == ranked[:-1]) & (ranked[1:] != 0) & (np.diff(order) <= _REPEAT_SPAN)
    return order, close
