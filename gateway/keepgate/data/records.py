"""`Records`: edge answers, with what is known about their correctness."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from keepgate.data.cells import numbers
from keepgate.data.table import Table
from keepgate.edge.settings import ConfidenceName
from keepgate.kinds.base import AnswerKind
from keepgate_calibrators.episodes import Codes
from keepgate_calibrators.scores import Bools, Floats, Scores, take_scores

Source = Literal["truth", "cloud"]
Correctness = Literal["call", "tool"]
_Column = TypeVar("_Column")

JUDGE_AGREES = "judge_agrees"
"""The column for whether a judging model matched an answer that differs from the cloud's."""
JUDGED_BY = "judged_by"
"""The column that names the model whose judgement `correct` holds."""

METHODS: tuple[str, ...] = get_args(ConfidenceName)
"""The methods that give a chat server's answer a confidence."""
ANSWER_COST_COLUMNS = ("answer_seconds", "answer_tokens")
"""Filled in on the rows where `score` tried every method."""

_SIGNIFICANT_GAP = 20
"""A run of unlabelled rows that should have held this many labels is no accident."""


def method_columns(method: str) -> tuple[str, str, str]:
    return f"confidence_by_{method}", f"seconds_by_{method}", f"tokens_by_{method}"


COMPARISON_COLUMNS = (*ANSWER_COST_COLUMNS, *(name for m in METHODS for name in method_columns(m)))
CHAT_COLUMNS = (*COMPARISON_COLUMNS, JUDGE_AGREES, JUDGED_BY)


def _take(rows: _Column, index: NDArray[np.intp]) -> _Column:
    taken: Any = rows
    if isinstance(rows, np.ndarray):
        taken = rows[index]
    elif isinstance(rows, list):
        taken = list(map(rows.__getitem__, index.tolist()))
    return taken  # type: ignore[no-any-return]


@dataclass(frozen=True, slots=True)
class Records:
    """n edge answers. Correctness means something only where `known` is true."""

    kind: AnswerKind
    scores: Scores
    known: Bools
    """The row has a label (or, with the cloud as the source, a cloud answer)."""
    correct_call: Bools
    """The class, or the tools and their arguments, are right."""
    table: Table
    """Every column of the file, and where each row came from."""
    correct_tool: Bools | None = None
    """The tools are right, whatever their arguments. None for classes."""
    results: NDArray[np.int8] | None = None
    """Each row's `Grade`, or -1 where the row does not show it. None without answers."""
    labels: list[Any] | None = None
    """What the answers are judged against: labels, or the cloud's answers if it is the source."""
    cloud_predictions: list[Any] | None = None
    cloud_correct: Floats | None = None
    """1 or 0 where the cloud's answer can be judged against a true label, else NaN."""
    weight: Floats | None = None
    """Inverse sampling probabilities. An unlabelled row may have NaN."""
    flagged: Bools | None = None
    source: Source = "truth"
    correctness: Correctness = "call"
    model_hash: str | None = None
    coverage: float = 1.0
    """The share of an exported ledger's traffic that lies in outcomes with any label."""
    unlabelled: Floats = field(default_factory=lambda: np.empty(0))
    """The raw confidence of rows that `labelled` left out."""
    episode: Codes | None = None
    """A number for each episode; -1 on a row that names none, until `with_episodes`."""

    def __len__(self) -> int:
        return len(self.known)

    @property
    def correct(self) -> Bools:
        """Right at the chosen level of correctness."""
        if self.correctness == "tool" and self.correct_tool is not None:
            return self.correct_tool
        return self.correct_call

    @property
    def confidence(self) -> Floats:
        """Raw; NaN where the edge gave none."""
        return self.scores.confidence

    @property
    def predictions(self) -> Sequence[Any] | None:
        return self.scores.predictions

    def answer_names(self) -> list[tuple[str, ...]]:
        """The classes, tools or other names in each prediction."""
        answers = self.predictions or [None] * len(self)
        return [() if each is None else tuple(self.kind.names(each)) for each in answers]

    def found_names(self) -> list[Sequence[str]]:
        """The names in each prediction, except a class of which it may have missed an object."""
        absent, right = [None] * len(self), (self.known & self.correct_call).tolist()
        rows = zip(self.predictions or absent, self.labels or absent, right, strict=True)
        return [
            () if answer is None else self.kind.found_names(answer, answer if good else label)
            for answer, label, good in rows
        ]

    def true_names(self) -> list[tuple[str, ...] | None]:
        """The names in each label, or in an answer that was called right. None where unknown."""
        right = self.known & (self.correct_call if self.correct_tool is None else self.correct_tool)
        absent = [None] * len(self)
        rows = zip(self.labels or absent, self.predictions or absent, right.tolist(), strict=True)
        truths = (answer if label is None and good else label for label, answer, good in rows)
        return [None if each is None else tuple(self.kind.names(each)) for each in truths]

    @property
    def slices(self) -> Sequence[str | None] | None:
        return self.scores.slices

    @property
    def notes(self) -> list[str]:
        return self.table.notes

    @property
    def traffic_weight(self) -> Floats:
        """How much traffic each row stands for, among all rows.

        Where unlabelled rows have no weight, the file is the traffic itself, and the weights
        only say how its labels were sampled.
        """
        if self.weight is None or np.isnan(self.weight).any():
            return np.ones(len(self))
        return self.weight

    def in_unlabelled_range(self) -> Bools:
        """The rows in a range of confidence that has no label, and is too wide for luck."""
        if self.known.all() or not self.known.any():
            return ~self.known
        weight = np.ones(self.known.sum()) if self.weight is None else self.weight[self.known]
        labelled = np.unique(self.confidence[self.known])
        between = ~self.known & ~np.isin(self.confidence, labelled) & np.isfinite(self.confidence)
        gap = np.searchsorted(labelled, self.confidence)
        rows_per_label = weight.max() * max(1.0, len(self) / weight.sum())
        sizes = np.bincount(gap[between], minlength=len(labelled) + 1)
        return np.asarray(between & (sizes[gap] > _SIGNIFICANT_GAP * rows_per_label))

    def numbers(self, name: str) -> Floats | None:
        """Another column of the file, if it is there."""
        return numbers(self.table, name) if name in self.table else None

    def take(self, index: NDArray[Any]) -> "Records":
        """The rows at these positions, or under this mask."""
        rows = np.flatnonzero(index) if index.dtype == bool else index
        return replace(
            self,
            scores=take_scores(self.scores, rows),
            known=self.known[rows],
            correct_call=self.correct_call[rows],
            correct_tool=_take(self.correct_tool, rows),
            results=_take(self.results, rows),
            labels=_take(self.labels, rows),
            cloud_predictions=_take(self.cloud_predictions, rows),
            cloud_correct=_take(self.cloud_correct, rows),
            weight=_take(self.weight, rows),
            flagged=_take(self.flagged, rows),
            episode=_take(self.episode, rows),
            table=self.table.take(rows),
        )

    def labelled(self) -> "Records":
        if self.known.all():
            return self
        return replace(self.take(self.known), unlabelled=self.confidence[~self.known])
