"""Sends a recorded stream through a running gateway, with no HTTP on either side.

Only the model and the cloud are lookups. Requests come one at a time, and none comes during a
refit, so the figures are those of traffic that is slower than the training.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keepgate.cloud.protocol import CloudAnswer, CloudRequest
from keepgate.config.load import validate_file
from keepgate.core.decision import Decision
from keepgate.core.errors import KeepgateError
from keepgate.core.messages import PredictRequest
from keepgate.service import Service
from keepgate_calibrators.scores import Floats
from keepgate_loadtest.studies.autopilot.replay import Outcomes, Traffic
from keepgate_models import ModelOutput
from keepgate_models.loaded_model import LoadedModel


@dataclass(frozen=True, slots=True)
class Served(Outcomes):
    confidence: Floats
    """Calibrated."""
    repeats: int
    """Cloud calls that asked a question again."""

    @property
    def calls_avoided(self) -> float:
        return float(self.kept.sum() - self.repeats) / len(self.kept)


class _Model(LoadedModel):
    """An input is a position in the stream."""

    fingerprint, gives_classes, steady = "recorded", True, True

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self.can_answer = traffic, traffic.prediction is not None

    def prepare(self, example: Any) -> Any:
        return example

    def run(self, prepared: Sequence[Any]) -> ModelOutput:
        rows, traffic = list(prepared), self._traffic
        features = None if traffic.features is None else traffic.features[rows]
        if traffic.prediction is None or traffic.confidence is None:
            return ModelOutput([None] * len(rows), np.full(len(rows), np.nan), features=features)
        answers = traffic.prediction[rows].tolist()
        return ModelOutput(answers, traffic.confidence[rows], features=features)


class _Cloud:
    def __init__(self, traffic: Traffic) -> None:
        self._answers = traffic.cloud.tolist()

    async def ask(self, request: CloudRequest) -> CloudAnswer:
        return CloudAnswer(self._answers[int(request.input_json)])


async def _decide_all(service: Service, count: int, seed: int) -> tuple[list[Decision], int]:
    await service.start()
    try:
        autopilot, decisions = service.cascade().setup.autopilot, []
        assert autopilot is not None
        autopilot.random.seed(seed)
        for position in range(count):
            decisions += await service.decide([PredictRequest(input=position)])
            while autopilot.learning.busy or not autopilot.account.next_sync_in:
                await autopilot.step(service.ledger)
                await asyncio.sleep(0.002)
        return decisions, autopilot.account.repeats
    finally:
        await service.aclose()


def serve(traffic: Traffic, budget: float, seed: int) -> Served:
    config = {
        "edge": {"model": "recorded", "embedding": {}} if traffic.prediction is None else {},
        "autopilot": {"budget": budget, "learn": traffic.features is not None},
        "ledger": {"url": "sqlite:///:memory:"},
    }
    file = validate_file(config, Path.cwd())
    service = Service(file, model=_Model(traffic), backend=_Cloud(traffic))
    decisions, repeats = asyncio.run(_decide_all(service, len(traffic.cloud), seed))
    if {each.outcome for each in decisions} - {"kept", "escalated"}:
        raise KeepgateError("some requests were neither kept nor escalated, so the run is void")
    answers = zip(decisions, traffic.cloud.tolist(), strict=True)
    return Served(
        np.array([each.outcome == "kept" for each in decisions]),
        np.array([each.edge_prediction != cloud for each, cloud in answers]),
        np.array([each.confidence for each in decisions], float),
        repeats,
    )
