"""Runs a recorded stream through the account, controller and learner alone, which is quick."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from keepgate.autopilot.learner import Answer, Fit, Learner, pack_features
from keepgate_calibrators import Scores
from keepgate_calibrators.audit_controller import AuditController
from keepgate_calibrators.error_account import ErrorAccount
from keepgate_calibrators.scores import Bools, Floats, Index
from keepgate_models.tensors import Array

_BATCH = 25
"""The edge answers this many requests at once, so a refit takes effect up to this much later."""


@dataclass(frozen=True, slots=True)
class Traffic:
    cloud: Index
    """The cloud's class for each request."""
    prediction: Index | None = None
    confidence: Floats | None = None
    """The model's own answers. An embedding model has none."""
    features: Array | None = None
    """None if no head is to be learned."""


@dataclass(frozen=True, slots=True)
class Outcomes:
    kept: Bools
    differs: Bools
    """Whether the edge's answer differs from the cloud's. Only kept ones count."""

    @property
    def calls_avoided(self) -> float:
        return float(self.kept.mean())

    @property
    def differing_share(self) -> Floats:
        """The promised figure, after each request."""
        return np.cumsum(self.kept & self.differs) / np.arange(1, len(self.kept) + 1)

    def local_share(self, window: int) -> Floats:
        """The share of the last `window` requests that was kept, after each request."""
        return np.convolve(self.kept, np.ones(window))[: len(self.kept)] / window

    @property
    def half_local_after(self) -> int | None:
        """The first request at which half of the last 200 were kept."""
        reached = np.flatnonzero(self.local_share(200) >= 0.5)
        return int(reached[0]) + 1 if len(reached) else None


@dataclass(frozen=True, slots=True)
class Run(Outcomes):
    confidence: Floats
    """Calibrated."""
    fit: Fit
    refit_seconds: Sequence[float]


def replay(
    traffic: Traffic,
    budget: float,
    seed: int,
    passes: int = 1,
    after_pass: Callable[[Bools, Fit, Sequence[float]], None] | None = None,
) -> Run:
    size, account = len(traffic.cloud), ErrorAccount.new(budget)
    controller, learner = AuditController(account), Learner(budget)
    coins, seconds = np.random.default_rng([seed, 1]).random((passes, size)), []
    own = np.full(size, -1) if traffic.prediction is None else traffic.prediction
    raw = np.full(size, np.nan) if traffic.confidence is None else traffic.confidence
    kept, differs = np.zeros((2, passes, size), bool)
    calibrated = np.full((passes, size), np.nan)
    kernel, classes, features = None, np.empty(0), traffic.features
    for turn in range(passes):
        for start in range(0, size, _BATCH):
            batch = slice(start, start + _BATCH)
            if account.checkpoint_due:
                account.stored(account.checkpoint())
            prediction, confidence = own[batch], raw[batch]
            if kernel is not None and features is not None:
                columns, confidence = kernel.answer(features[batch])
                prediction = classes[columns]
            differs[turn, batch] = prediction != traffic.cloud[batch]
            if learner.fit.calibrator is not None:
                scores = Scores(confidence, predictions=prediction.tolist())
                calibrated[turn, batch] = learner.fit.calibrator.confidence(scores)
            for row, value in enumerate(calibrated[turn, batch].tolist(), start):
                chance = controller.chance(value)
                if coins[turn, row] >= chance:
                    account.keep()
                    kept[turn, row] = True
                    continue
                account.settle(account.ask(chance), not differs[turn, row])
                account.earn()
                answer = Answer(
                    chance=chance,
                    confidence=None if traffic.confidence is None else float(raw[row]),
                    agrees=bool(own[row] == traffic.cloud[row]),
                    cloud_class=int(traffic.cloud[row]),
                    features=None if features is None else pack_features(features[row]),
                )
                learner.add(answer)
            if learner.due:
                started = time.process_time()
                learner.fit = learner.start().run()
                seconds.append(time.process_time() - started)
                head = learner.fit.head
                kernel = None if head is None else head.kernel()
                classes = np.array([] if head is None else head.classes)
        if after_pass is not None:
            after_pass(kept[: turn + 1].ravel(), learner.fit, seconds)
    return Run(kept.ravel(), differs.ravel(), calibrated.ravel(), learner.fit, seconds)
