"""The learner in a running gateway: it refits on a thread, serves the result, and stores it."""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

import msgspec
import numpy as np

from keepgate.autopilot.learner import Answer, Fit, Learner, pack_features
from keepgate.cloud.protocol import CloudRequest
from keepgate.core.class_names import class_name
from keepgate.core.decision import Scope
from keepgate.core.errors import Unavailable
from keepgate.core.logs import Throttle, error_location
from keepgate.core.parsing import to_json
from keepgate.core.policy import Evidence
from keepgate.core.threads import lower_priority
from keepgate.edge.backend import Assessment
from keepgate.kinds.base import AnswerKind
from keepgate.kinds.judging import grade
from keepgate.ledger.protocol import StateStore
from keepgate.ledger.state_store import StateCell
from keepgate_calibrators import Scores
from keepgate_models import ModelOutput
from keepgate_models.heads.kernel import KernelRidge
from keepgate_models.heads.model import read_features
from keepgate_models.tensors import Array

log = logging.getLogger(__name__)
_failure_logs = Throttle()

_SAVE_SECONDS = (2.0, 300.0)
"""The least time between two saves, and the most while there is something new."""
_SAVE_GROWTH = 1.25
"""In between, it is saved when the answers have grown by this factor."""
_TRAINER = ThreadPoolExecutor(1, "keepgate-trainer", initializer=lower_priority)
"""All cascades take turns, since one refit can take 150 MB."""


class _Stored(msgspec.Struct, frozen=True):
    edge_version: str
    features: list[str]
    fit: Fit


@dataclass(frozen=True, slots=True)
class _Serving:
    """A head and its calibrator switch together."""

    fit: Fit
    kernel: KernelRidge | None

    @classmethod
    def of(cls, fit: Fit) -> "_Serving":
        return cls(fit, None if fit.head is None else fit.head.kernel())


class Learning:
    """`apply` and the properties are safe from any thread. The rest is for the event loop."""

    def __init__(
        self,
        ledger: StateStore,
        scope: Scope,
        budget: float,
        kind: AnswerKind,
        features: Sequence[str],
    ) -> None:
        """Blocks. A head reads the first of `features` that the model gives; with none, no head."""
        self.identity = scope, list(features)
        self._version, self._features, self._kind = scope.edge_version, list(features), kind
        self._spelling = {class_name(each): each for each in kind.classes or ()}
        self._cell = StateCell(ledger, scope.state_name("autopilot-learning"), _Stored)
        self._learner = Learner(budget, scope.edge_version, "/".join(features))
        self.budget = budget
        """A reload may change it. Only the outlook depends on it."""
        self._loaded = False
        # A gateway must start without its ledger; the first save tries again.
        with suppress(Unavailable):
            self._load()
        self._serving = _Serving.of(self._learner.fit)
        self._saved_at, self._saved_answers = time.monotonic(), self.fit.answers
        self._work: asyncio.Task[None] | None = None
        self._closed = False

    @property
    def fit(self) -> Fit:
        return self._serving.fit

    @property
    def trains_head(self) -> bool:
        return bool(self._features)

    @property
    def busy(self) -> bool:
        return self._work is not None or self._learner.due

    def status(self) -> dict[str, Any]:
        fit = self.fit
        return {
            "answers": fit.answers,
            "calibrated": fit.calibrator is not None,
            "head": fit.head is not None,
        }

    def apply(self, scores: Scores, evidence: Evidence) -> tuple[Evidence, bool]:
        """The evidence with what has been learned, and whether its answers are the head's."""
        serving = self._serving
        calibrator, head = serving.fit.calibrator, serving.fit.head
        if head is not None and serving.kernel is not None:
            features = self._features_of(scores)
            if features is None or features.shape[1] != len(serving.kernel.space.centre):
                return evidence, False
            column, raw = serving.kernel.answer(features)
            missing = np.asarray(np.isnan(features).all(axis=1))
            rows = zip(column.tolist(), missing.tolist(), strict=True)
            answers = [None if failed else head.classes[index] for index, failed in rows]
            evidence = replace(evidence, predictions=answers, raw_confidence=raw, margin=None)
        if calibrator is not None:
            confidence = calibrator.confidence(Scores(evidence.raw_confidence))
            evidence = replace(evidence, confidence=confidence)
        return evidence, head is not None

    def answer_of(
        self,
        row: Assessment,
        question: CloudRequest,
        cloud: Any,
        agrees: bool,
        chance: float,
        cloud_version: str | None,
    ) -> Answer:
        """What the learner takes from a fresh cloud answer. `agrees` is about the answer served."""
        confidence, cloud_class, features = row.raw_confidence, None, None
        if self._features and row.scores is not None:
            # A head may have answered, and the learner wants the model's own answer.
            own = (row.scores.predictions or ())[row.index]
            value = float(row.scores.confidence[row.index])
            confidence = value if value == value and own is not None else None
            agrees = grade(self._kind, own, cloud).correct
            values = self._features_of(row.scores)
            if values is not None and isinstance(cloud, str | int | float):
                name = class_name(self._kind.normalise_label(own, cloud))
                cloud_class = self._spelling.get(name, cloud)
                features = pack_features(values[row.index])
        digest = blake2b(question.input_json, digest_size=7)
        if question.messages or question.tools or question.options:
            digest.update(to_json([question.messages, question.tools, question.options]))
        return Answer(
            chance=chance,
            confidence=confidence,
            agrees=agrees,
            cloud_class=cloud_class,
            features=features,
            input_key=int.from_bytes(digest.digest()),
            cloud_version=cloud_version,
        )

    def add(self, answer: Answer) -> None:
        self._learner.add(answer)
        self.step()

    def step(self) -> None:
        """Starts a refit or a save, if one is due and none is under way."""
        if self._work is None and not self._closed and (self._learner.due or self._save_is_due()):
            self._work = asyncio.create_task(self._refit_and_save())

    async def aclose(self) -> None:
        self._closed = True
        if self._work is not None:
            await self._work
        if self._learner.waiting:
            # A cascade with few requests between its stops would otherwise never learn.
            await self._refit()
        if self.fit.answers != self._saved_answers:
            await asyncio.to_thread(self._save)

    def _features_of(self, scores: Scores) -> Array | None:
        output = ModelOutput([], scores.confidence, scores.logits, scores.features, scores.outputs)
        found = (read_features(output, name) for name in self._features)
        return next((each for each in found if each is not None), None)

    async def _refit(self) -> None:
        refit = msgspec.structs.replace(self._learner.start(), budget=self.budget)
        self._serving = await asyncio.wrap_future(_TRAINER.submit(lambda: _Serving.of(refit.run())))
        self._learner.fit = self._serving.fit

    async def _refit_and_save(self) -> None:
        try:
            if self._learner.due:
                await self._refit()
            if self._save_is_due():
                await asyncio.to_thread(self._save)
        except Exception as error:
            if _failure_logs.allows():
                log.error("autopilot could not refit or save: %s", error_location(error))
        finally:
            self._work = None

    def _save_is_due(self) -> bool:
        if (answers := self.fit.answers) == self._saved_answers:
            return False
        least, most = _SAVE_SECONDS
        grown = answers >= _SAVE_GROWTH * self._saved_answers
        return time.monotonic() - self._saved_at >= (least if grown else most)

    def _load(self) -> None:
        stored, self._loaded = self._cell.load_or_discard(), True
        fits = stored and (stored.edge_version, stored.features) == (self._version, self._features)
        if stored and fits and stored.fit.answers > self._learner.fit.answers:
            self._learner.fit = stored.fit
            self._serving = _Serving.of(stored.fit)

    def _save(self) -> None:
        """Blocks. Each replica learns for itself, and one that starts takes the last saved."""
        self._saved_at = time.monotonic()
        if not self._loaded:
            self._load()
        stored = _Stored(self._version, self._features, self.fit)
        if not self._cell.save(stored):
            self._cell.overwrite(stored)
        self._saved_answers = stored.fit.answers
