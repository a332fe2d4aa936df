"""Learns from the cloud's answers as they arrive: a calibrator, and for classes a head.

The latest head answers each new row before any head trains on that row. Those answers calibrate
the head, show whether it beats the model's own answers, and show when the cloud has changed.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace as changed

from keepgate.core.class_names import class_name
from keepgate_calibrators import Examples, Scores
from keepgate_calibrators.agreement import ClassEvidence, Outlook, changed_classes, outlook
from keepgate_calibrators.parametric import Beta
from keepgate_calibrators.scores import Bools, Floats
from keepgate_models.heads.file import ClassValue, HeadFile
from keepgate_models.heads.fit import MAX_CLASSES, draft_head, refit_head
from keepgate_models.heads.model import MAX_FEATURES
from keepgate_models.tensors import Array

MAX_ANSWERS = 6000
MAX_FEATURE_BYTES = 32 * 2**20
_MIN_ANSWERS = 30
_REFIT_EVERY = (20, 200)
"""The fewest and the most new answers between two refits."""
_RECENT = 1500
_HALF_LIFE = 300
"""An answer this many answers old counts half in the calibrator."""
_QUICK_GROWTH, _GROWTH = 0.04, 0.08
"""A head is trained when the answers since the last change have grown by such a share."""
_QUICK_ROWS = 3000
"""Up to this many rows, training is quick, and so more frequent."""
_MIN_NEW_SHARE = 0.04
"""Of the rows. This bounds the training time for each answer, however often things change."""
_SUFFICIENT = 0.25
"""No head is trained while the model's own disagreement is under this share of the budget."""
_DRAFT_GROWTH = 3
"""Its hyperparameters are chosen again when the answers have grown so, or all rows are new."""
_DRAFT_ROWS = 1000
_SHARPNESS = 6.0
"""The same for every head, so that one head's confidences can calibrate the next."""


class Answer(msgspec.Struct, frozen=True, kw_only=True, array_like=True, gc=False):
    """A fresh answer from the cloud, beside the model's own. A head's answer has no part in it."""

    chance: float
    """The chance with which the cloud was asked."""
    confidence: float | None
    """The model's raw confidence. None if it has none, or gave no answer."""
    agrees: bool
    """Whether the model's own answer was judged equal to the cloud's."""
    cloud_class: ClassValue | None = None
    """Spelt as the head should answer it. None for other kinds of answer."""
    features: bytes | None = None
    """From `pack_features`. None if no head is to be learned."""
    input_key: int | None = None
    """A 64-bit hash of the whole question, to notice a cloud that disagrees with itself."""
    cloud_version: str | None = None


class _Row(msgspec.Struct, frozen=True, array_like=True, gc=False):
    number: int
    answer: Answer
    head_confidence: float | None = None
    head_class: str | None = None
    """From a head that had not trained on this row. None if there was no head."""


class Fit(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """All that has been learned, as it is stored. Serve `head` and `calibrator` together."""

    version: int = 1
    calibrator: Beta | None = None
    """For the raw confidence of `head`, or without one the model's. None with too few answers."""
    head_is_better: bool = False
    outlook: Outlook | None = None
    latest_head: HeadFile | None = None
    head_calibrator: Beta | None = None
    rows: tuple[_Row, ...] = ()
    evidence: dict[str, ClassEvidence] = {}
    answers: int = 0
    """How many there have been. The three counts below are its value at an event."""
    changed_at: int = 0
    trained_at: int = 0
    drafted_at: int = 0

    @property
    def head(self) -> HeadFile | None:
        """The head to serve. It is the same object from one fit to the next, until it changes."""
        return self.latest_head if self.head_is_better else None


def pack_features(values: Array) -> bytes | None:
    """One request's features, or None if a head could not read them."""
    with np.errstate(over="ignore"):
        packed = values.astype("<f4")
    usable = 0 < packed.size <= MAX_FEATURES and not np.isnan(packed).all()
    return packed.tobytes() if usable and not np.isinf(packed).any() else None


class Learner:
    """Collects answers between refits. Call `start`, run its result anywhere, then set `fit`."""

    def __init__(
        self, budget: float, model_hash: str = "", features: str = "", fit: Fit | None = None
    ) -> None:
        """`model_hash` and `features` say what a head reads; see `HeadFile`."""
        self.fit = fit or Fit()
        self._budget, self._model_hash, self._features = budget, model_hash, features
        self._new: deque[Answer] = deque(maxlen=_RECENT)

    def add(self, answer: Answer) -> None:
        self._new.append(answer)

    @property
    def waiting(self) -> int:
        """The answers that no refit has taken yet."""
        return len(self._new)

    @property
    def due(self) -> bool:
        fewest, most = _REFIT_EVERY
        since_change = self.fit.answers - self.fit.changed_at
        return len(self._new) >= min(max(fewest, since_change * _QUICK_GROWTH / 2), most)

    def start(self) -> "Refit":
        """Hands over the new answers. Start no other refit until this one has ended."""
        new = tuple(self._new)
        self._new.clear()
        return Refit(self.fit, new, self._budget, self._model_hash, self._features)


class Refit(msgspec.Struct, frozen=True):
    """A pure function of its fields, so it can run on any thread."""

    fit: Fit
    new: tuple[Answer, ...]
    budget: float
    model_hash: str
    features: str

    def run(self) -> Fit:
        fit = self.fit
        new = _answered_by(fit.latest_head, self.new, fit.answers)
        fit = changed(fit, rows=_bounded((*fit.rows, *new)), answers=fit.answers + len(new))
        fit = _forget_changed_classes(fit, new)
        if _head_has_drifted(fit):
            fit = changed(fit, changed_at=fit.answers, drafted_at=0)
        if _training_is_due(fit) and not _model_suffices(fit, self.budget):
            fit = self._train(fit)
        return self._calibrate(fit)

    def _train(self, fit: Fit) -> Fit:
        rows = [row for row in fit.rows if _can_train_on(row.answer)]
        # Features of another width came from before a change of the model's input.
        width = len(rows[-1].answer.features or b"") if rows else 0
        answers = [row.answer for row in rows if len(row.answer.features or b"") == width]
        names = [class_name(answer.cloud_class) for answer in answers]
        learned = sorted(name for name, _ in Counter(names).most_common(MAX_CLASSES))
        if len(answers) < _MIN_ANSWERS:
            return fit
        column = {name: index for index, name in enumerate(learned)}
        target = np.array([column.get(name, -1) for name in names])
        # With full weights, a few audits would dominate the fit.
        values, weight = _features(answers), np.array([each.chance for each in answers]) ** -0.5
        kernel = None if fit.latest_head is None else fit.latest_head.kernel()
        if (
            kernel is None
            or len(kernel.space.centre) != values.shape[1]
            or fit.answers >= min(_DRAFT_GROWTH * fit.drafted_at, fit.drafted_at + MAX_ANSWERS)
        ):
            last = slice(-_DRAFT_ROWS, None)
            episode = np.arange(len(target))[last]
            draft = draft_head(values[last], target[last], len(learned), weight[last], episode)
            kernel, fit = draft.finish(), changed(fit, drafted_at=fit.answers)
        kernel = refit_head(
            replace(kernel, sharpness=_SHARPNESS), values, target, len(learned), weight
        )
        spelling: dict[str, Any] = {n: a.cloud_class for n, a in zip(names, answers, strict=True)}
        classes = [spelling[name] for name in learned]
        head = HeadFile.of(
            kernel, classes, model_hash=self.model_hash, features=self.features, source="cloud"
        )
        return changed(fit, latest_head=head, trained_at=fit.answers)

    def _calibrate(self, fit: Fit) -> Fit:
        recent = fit.rows[-_RECENT:]
        by_head = [row for row in recent if row.head_class is not None]
        head_calibrator = _calibrator(by_head, *_head_answers(by_head))
        better = head_calibrator is not None and _head_is_better(by_head, fit.head_is_better)
        rows = by_head if better else recent
        confidence, agrees = _head_answers(rows) if better else _model_answers(rows)
        calibrator = head_calibrator if better else _calibrator(rows, confidence, agrees)
        if calibrator is not None:
            confidence = calibrator.confidence(Scores(confidence))
        else:
            confidence = np.full(len(rows), np.nan)
        return changed(
            fit,
            calibrator=calibrator,
            head_calibrator=head_calibrator,
            head_is_better=better,
            outlook=outlook(confidence, agrees, _weights(rows), _repeats(fit.rows), self.budget),
        )


def _training_is_due(fit: Fit) -> bool:
    growth = _QUICK_GROWTH if len(fit.rows) <= _QUICK_ROWS else _GROWTH
    interval = max(growth * (fit.trained_at - fit.changed_at), _MIN_NEW_SHARE * len(fit.rows))
    return fit.answers - fit.trained_at >= min(interval, MAX_ANSWERS)


def _model_suffices(fit: Fit, budget: float) -> bool:
    """Whether the model's own answers differ so rarely that a head could keep no more."""
    rows = fit.rows[-_RECENT:]
    differs = np.average(~_model_answers(rows)[1], weights=_weights(rows) * _recency(rows))
    return bool(differs < _SUFFICIENT * budget)


def _can_train_on(answer: Answer) -> bool:
    return answer.features is not None and answer.cloud_class is not None


def _features(answers: Sequence[Answer]) -> Array:
    packed = b"".join(answer.features or b"" for answer in answers)
    return np.frombuffer(packed, "<f4").reshape(len(answers), -1)


def _answered_by(head: HeadFile | None, answers: Sequence[Answer], first: int) -> list[_Row]:
    rows = [_Row(number, answer) for number, answer in enumerate(answers, first)]
    if head is None:
        return rows
    size = len(head.centre.float32)
    readable = [
        index
        for index, answer in enumerate(answers)
        if _can_train_on(answer) and len(answer.features or b"") == size
    ]
    if readable:
        columns, confidences = head.kernel().answer(_features([answers[i] for i in readable]))
        for index, column, value in zip(readable, columns, confidences.tolist(), strict=True):
            confidence = None if math.isnan(value) else value
            name = class_name(head.classes[column])
            rows[index] = changed(rows[index], head_confidence=confidence, head_class=name)
    return rows


def _bounded(rows: tuple[_Row, ...]) -> tuple[_Row, ...]:
    """The newest rows. Inputs that a head forgets lose confidence, and are soon asked again."""
    widest = max((len(row.answer.features or b"") for row in rows), default=0)
    return rows[-min(MAX_ANSWERS, MAX_FEATURE_BYTES // max(widest, 1)) :]


def _forget_changed_classes(fit: Fit, new: Sequence[_Row]) -> Fit:
    """Drops the old rows of each class that the cloud has stopped giving to its usual inputs."""
    if fit.head_calibrator is None:
        return fit
    new = [row for row in new if row.head_class is not None]
    raw, agrees = _head_answers(new)
    confidence = fit.head_calibrator.confidence(Scores(raw))
    sizes = Counter(class_name(row.answer.cloud_class) for row in fit.rows)
    evidence = {name: each for name, each in fit.evidence.items() if name in sizes}
    numbers, names = [row.number for row in new], [row.head_class or "" for row in new]
    answers = zip(numbers, names, confidence.tolist(), agrees.tolist(), strict=True)
    since = changed_classes(evidence, answers, sizes, fit.answers / MAX_ANSWERS)
    if not since:
        return changed(fit, evidence=evidence)
    rows = tuple(
        # The next head will not repeat these answers, so they must not calibrate it.
        _Row(row.number, row.answer) if row.head_class in since else row
        for row in fit.rows
        if row.number >= since.get(class_name(row.answer.cloud_class), 0)
    )
    return changed(fit, rows=rows, evidence=evidence, changed_at=fit.answers)


def _head_has_drifted(fit: Fit) -> bool:
    """Whether the head differs from the cloud clearly more often since it was trained."""
    rows = [row for row in fit.rows[-_RECENT:] if row.head_class is not None]
    is_new = np.array([row.number for row in rows]) >= max(fit.trained_at, fit.answers - 200)
    if min(is_new.sum(), (~is_new).sum()) < 100:
        return False
    differs, weight = ~_head_answers(rows)[1], _weights(rows)
    new, old = (np.average(differs[part], weights=weight[part]) for part in (is_new, ~is_new))
    return bool(new > 2 * old + 0.02)


def _head_is_better(rows: Sequence[_Row], is_serving: bool) -> bool:
    """Whether it agrees more often. A change needs one standard error, so that it is rare."""
    gain = _head_answers(rows)[1].astype(float) - _model_answers(rows)[1]
    gain *= _weights(rows) * _recency(rows)
    error = math.sqrt(gain @ gain)
    return bool(gain.sum() > (-error if is_serving else error))


def _model_answers(rows: Sequence[_Row]) -> tuple[Floats, Bools]:
    confidence = np.array([row.answer.confidence for row in rows], float)
    return confidence, np.array([row.answer.agrees for row in rows], bool)


def _head_answers(rows: Sequence[_Row]) -> tuple[Floats, Bools]:
    agrees = [row.head_class == class_name(row.answer.cloud_class) for row in rows]
    return np.array([row.head_confidence for row in rows], float), np.array(agrees, bool)


def _weights(rows: Sequence[_Row]) -> Floats:
    """How many requests each row stands for."""
    return np.array([1 / row.answer.chance for row in rows], np.float64)


def _recency(rows: Sequence[_Row]) -> Floats:
    weight: Floats = np.exp2(-np.arange(len(rows))[::-1] / _HALF_LIFE)
    return weight


def _calibrator(rows: Sequence[_Row], confidence: Floats, agrees: Bools) -> Beta | None:
    """The chance of being asked follows the confidence, so the fit needs no weights for it."""
    known = np.isfinite(confidence)
    if known.sum() < _MIN_ANSWERS:
        return None
    scores = Scores(confidence[known].clip(0, 1))
    return Beta.fit(Examples.of(scores, agrees[known], _recency(rows)[known]))


def _repeats(rows: Sequence[_Row]) -> Bools:
    """For each input that the present cloud answered again, whether its answer was another one."""
    last: dict[int, Answer] = {}
    differs = []
    for answer in (row.answer for row in rows):
        if answer.input_key is not None and answer.cloud_version == rows[-1].answer.cloud_version:
            if (before := last.get(answer.input_key)) is not None:
                differs.append(
                    before.agrees != answer.agrees or before.cloud_class != answer.cloud_class
                )
            last[answer.input_key] = answer
    return np.array(differs, bool)
