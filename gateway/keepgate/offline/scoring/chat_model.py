"""The edge's chat server as a model that `score` can run."""

import asyncio
import math
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keepgate.cascade.chat_server import ChatServer
from keepgate.cascade.edge import Edge
from keepgate.cloud.protocol import CloudRequest
from keepgate.core.parsing import to_body
from keepgate.kinds.base import AnswerKind
from keepgate.kinds.engines import EdgeAnswer
from keepgate_models import ModelOutput
from keepgate_models.loaded_model import LoadedModel


class ServerModel(LoadedModel):
    takes_text = True

    def __init__(self, server: ChatServer, kind: AnswerKind, fingerprint: str) -> None:
        self._server, self._kind = server, kind
        self.fingerprint, self.labels = fingerprint, kind.classes

    def prepare(self, example: Any) -> CloudRequest:
        return CloudRequest(uuid.uuid4().hex, to_body(example))

    def run(self, prepared: Sequence[CloudRequest]) -> ModelOutput:
        answers = asyncio.run(self._ask_each(prepared))
        # A vetoed answer has no confidence, so no threshold keeps it.
        confidence = [
            math.nan if each.flagged or each.confidence is None else each.confidence
            for each in answers
        ]
        fault = next((each.warning for each in answers if each.prediction is None), None)
        return ModelOutput([each.prediction for each in answers], np.array(confidence), fault=fault)

    async def _ask_each(self, requests: Sequence[CloudRequest]) -> list[EdgeAnswer]:
        # One at a time: a local server queues the rest, and their deadlines would run meanwhile.
        try:
            return [(await self._server.answer(self._kind, each)).answer for each in requests]
        finally:
            await self._server.endpoint.aclose()


def runnable(edge: Edge) -> Edge:
    """The edge with a `model`, even where a server holds it."""
    if edge.server is None:
        return edge
    return replace(edge, model=ServerModel(edge.server, edge.kind, edge.fingerprint))
