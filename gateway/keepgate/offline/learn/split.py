"""Splitting rows into those that train a head, and those held out to certify it."""

from dataclasses import dataclass

import numpy as np

from keepgate.data import cells
from keepgate.data.dataset import SampledAnswers
from keepgate.data.records import Source
from keepgate.offline.learn.sources import LearningData
from keepgate_calibrators.episodes import Codes
from keepgate_calibrators.evidence import shared_groups
from keepgate_calibrators.scores import Bools, Floats, Index

_HELD_SHARE = 0.36
"""The largest share of all answers to hold out."""
_HELD_SHARE_OF_NEW = 0.5
"""The largest share of unused answers to hold out. After a drift, training needs them too."""
_AUDITED_SHARE, _AUDITED_SHARE_OF_NEW = 0.5, 0.9
"""Both limits are raised to these while the evidence is a few audits, under `_AMPLE_EVIDENCE`."""
_AMPLE_EVIDENCE = 500
_UNEVEN = 3
"""Weights that differ by this factor are those of audits beside escalations."""
MAX_TRAINING_ROWS = 20_000
MAX_HOLDOUT_ROWS = 50_000


@dataclass(frozen=True, slots=True)
class Split:
    """No episode has rows on both sides."""

    episode: Codes
    """For every row: the first row of its episode."""
    training: Bools
    """Rows that may train the head, if they have an answer."""
    held: Index
    """A sample of the traffic, answered or not, that nothing has used."""
    new_answers: int
    audited_evidence: float | None
    """Where weights are uneven: how many of the heaviest rows the held-out ones are worth."""


def split_rows(data: LearningData, source: Source, used: Bools, missing_at_random: bool) -> Split:
    """The split depends on which rows have answers, and never on the answers or on the goal."""
    draws, episode = data.draws(source), _episodes(data, source)
    new = ~np.isin(episode, episode[used | ~data.representative])
    answered = draws.answered & new
    if data.fingerprint is None:
        # The order of a file says nothing, and it is often by class.
        rank = np.random.default_rng(0).permutation(len(data))[episode]
        pending = np.zeros_like(new)
    else:
        # The newest episodes are the most like the traffic to come.
        rank = -episode
        pending = episode > episode[answered].max(initial=-1)
    candidates = np.flatnonzero(new & ~pending)
    order = candidates[np.argsort(rank[candidates], kind="stable")]
    ends = np.flatnonzero(np.diff(episode[order], append=-1)) + 1
    evidence, uneven = _evidence(draws, order)
    answers, total, unused = np.cumsum(answered[order]), draws.answered.sum(), answered.sum()
    fits = answers <= min(_HELD_SHARE * total, _HELD_SHARE_OF_NEW * unused)
    short = uneven & (evidence <= _AMPLE_EVIDENCE)
    fits |= short & (answers <= min(_AUDITED_SHARE * total, _AUDITED_SHARE_OF_NEW * unused))
    to_run = answered if missing_at_random else draws.drawn
    ends = ends[(fits & (np.cumsum(to_run[order]) <= MAX_HOLDOUT_ROWS))[ends - 1]]
    size = int(ends[evidence[ends - 1].argmax()]) if len(ends) else 0
    held = order[:size]
    training = ~pending
    training[held] = False
    audited = float(evidence[size - 1]) if size and uneven[size - 1] else None
    return Split(episode, training, np.sort(held), int(unused), audited)


def _episodes(data: LearningData, source: Source) -> Codes:
    """In a plain file, copies of one input belong together too."""
    plain = data.fingerprint is None
    keys = [
        row.episode or (row.input if plain else None) or index
        for index, row in enumerate(data.rows)
    ]
    return shared_groups(cells.factorize(keys).codes + 1, data.cached_answer * (source == "cloud"))


def _evidence(draws: SampledAnswers, order: Index) -> tuple[Floats, Bools]:
    """If `order` is held out up to each row: the evidence, and whether its weights are uneven.

    Evidence counts in units of the heaviest row. So a short period in which all was escalated can
    give more evidence than a longer one in which little was audited.
    """
    weight = np.ones(len(order)) if draws.strata is None else draws.base_weight[order]
    heaviest, lightest = np.maximum.accumulate(weight), np.minimum.accumulate(weight)
    return np.arange(1, len(order) + 1) / heaviest, heaviest >= _UNEVEN * lightest
