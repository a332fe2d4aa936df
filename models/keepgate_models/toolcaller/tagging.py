"""From a tag for each word to a call's arguments.

Tag 0 is outside any argument; tags 2i + 1 and 2i + 2 begin and continue argument i.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keepgate_models.toolcaller.words import Word


def as_arguments(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """A name that occurs once has a string; one that repeats has a list, in spoken order."""
    values: dict[str, list[str]] = {}
    for name, value in pairs:
        values.setdefault(name, []).append(value)
    return {name: found[0] if len(found) == 1 else found for name, found in values.items()}


def best_tags(
    scores: NDArray[np.float64], transitions: NDArray[np.float64]
) -> tuple[list[int], float]:
    """The likeliest tags of a linear-chain CRF, and the probability of the whole sequence."""
    # A tool has few arguments, so most tags are ruled out and need no work.
    possible = np.flatnonzero(scores.max(axis=0) > scores.max() - 1000)
    scores, transitions = scores[:, possible], transitions[np.ix_(possible, possible)]
    best = total = scores[0]
    origins = []
    for row in scores[1:]:
        paths = best[:, None] + transitions
        origins.append(paths.argmax(axis=0))
        best = paths.max(axis=0) + row
        total = np.logaddexp.reduce(total[:, None] + transitions, axis=0) + row
    path = [int(best.argmax())]
    for origin in reversed(origins):
        path.append(int(origin[path[-1]]))
    probability = math.exp(min(best.max() - np.logaddexp.reduce(total), 0))
    return [int(possible[step]) for step in reversed(path)], probability


def tagged_arguments(
    text: str, words: Sequence[Word], tags: Sequence[int], names: Sequence[str]
) -> dict[str, Any]:
    spans: list[tuple[str, int, int]] = []
    previous = 0
    for word, tag in zip(words, tags, strict=True):
        if tag and tag % 2 == 0 and previous in (tag - 1, tag):
            spans[-1] = (*spans[-1][:2], word.end)
        elif tag:
            spans.append((names[(tag - 1) // 2], word.start, word.end))
        previous = tag
    return as_arguments((name, text[start:end]) for name, start, end in spans)
