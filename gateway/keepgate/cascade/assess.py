"""The first half of a request's path: edge model, calibrator, policy."""

import logging
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from keepgate.cascade.edge import scores_of
from keepgate.cascade.setup import Setup
from keepgate.core.errors import RequestError
from keepgate.core.logs import Throttle
from keepgate.core.messages import PredictRequest
from keepgate.core.parsing import check_nesting, input_of
from keepgate.core.policy import Reason, decide
from keepgate.kinds.catalog import Catalog
from keepgate.kinds.engines import read_edge_answer
from keepgate_calibrators import CalibrationError, Scores
from keepgate_models import InputError, Model

log = logging.getLogger(__name__)
_fault_logs = Throttle()


class Assessment(msgspec.Struct, gc=False):
    """The edge's answer to one request, and the policy's verdict on it."""

    reason: int
    prediction: Any = None
    raw_confidence: float | None = None
    confidence: float | None = None
    margin: float | None = None
    novelty: float | None = None
    logits: bytes | None = None
    outputs: dict[str, NDArray[Any]] | None = None


def catalog_for(setup: Setup, request: PredictRequest) -> Catalog | None:
    return setup.catalog if request.tools is None else Catalog.from_tools(request.tools)


def prepare(setup: Setup, model: Model, request: PredictRequest) -> Any:
    """Check one request for the model, before it joins a batch that it could harm."""
    if request.edge is not None:
        raise RequestError(
            "this gateway runs its own model, and its thresholds hold for that model alone; "
            "leave out `edge`, or use a config without `edge.model`"
        )
    if request.input is None:
        raise RequestError('`input` is missing; send {"input": <one example>}')
    if request.messages is not None or request.tools is not None:
        check_nesting(request.messages, request.tools)
        catalog_for(setup, request)
    example = input_of(request)
    try:
        return model.prepare(example)
    except InputError as error:
        check_nesting(example)
        raise RequestError(str(error)) from None
    except Exception as error:
        check_nesting(example)
        raise RequestError(f"the model cannot read this input ({error}); check its form") from None


def run_model(
    setup: Setup,
    model: Model,
    requests: Sequence[PredictRequest],
    prepared: Sequence[Any],
    keep_outputs: bool,
) -> list[Assessment]:
    """Assess a batch. A row that breaks the model fails alone, and is escalated."""
    try:
        output = model.run(prepared)
        if output.fault and _fault_logs.allows():
            log.warning("the edge model failed: %s", output.fault)
        flagged = None
        if setup.catalog is not None or any(request.tools is not None for request in requests):
            flagged = np.array(
                [
                    _breaks_catalog(setup, *row)
                    for row in zip(requests, output.predictions, strict=True)
                ]
            )
        rows = _judge(
            setup, scores_of(output, [request.slice_name for request in requests]), flagged
        )
        if len(rows) != len(requests):
            raise ValueError(f"it gave {len(rows)} answers to {len(requests)} examples")
        if keep_outputs:
            for index, row in enumerate(rows):
                row.outputs = {name: values[index] for name, values in output.outputs.items()}
    except Exception as error:
        if len(requests) > 1:
            return [
                run_model(setup, model, [request], [example], keep_outputs)[0]
                for request, example in zip(requests, prepared, strict=True)
            ]
        if _fault_logs.allows():
            log.warning("the edge model failed: %s", error)
        return [Assessment(Reason.EDGE_FAILED)]
    return rows


def _breaks_catalog(setup: Setup, request: PredictRequest, prediction: Any) -> bool:
    catalog = catalog_for(setup, request)
    return (
        catalog is not None and isinstance(prediction, list) and bool(catalog.problem(prediction))
    )


def assess_own_answer(setup: Setup, request: PredictRequest) -> Assessment:
    """Assess the answer of an engine that the caller ran."""
    if request.edge is None:
        raise RequestError(
            "this gateway has no `edge.model`, so each request needs your engine's answer; "
            'add "edge": {"prediction": …, "confidence": 0.93}'
        )
    check_nesting(input_of(request), request.edge, request.messages, request.tools)
    answer = read_edge_answer(
        request.edge,
        catalog_for(setup, request),
        tools=setup.config.edge.task == "tools",
        labels=setup.labels,
    )
    scores = Scores(
        np.array([np.nan if answer.confidence is None else answer.confidence]),
        None if answer.logits is None else np.array([answer.logits], dtype=np.float64),
        [answer.prediction],
        [request.slice_name],
    )
    try:
        return _judge(setup, scores, np.array([answer.flagged]))[0]
    except CalibrationError as error:
        raise RequestError(str(error)) from None


def _judge(setup: Setup, scores: Scores, flagged: NDArray[np.bool_] | None) -> list[Assessment]:
    policy, stored = setup.guard.policy, None
    if scores.logits is not None and setup.config.ledger.stores_logits(scores.logits.shape[1]):
        stored = [row.tobytes() for row in scores.logits.astype("<f8", copy=False)]
    # Stored logits give the margin again whenever a replay needs it.
    evidence = setup.edge.evidence(scores, flagged, margin=policy.min_margin > 0 or not stored)
    return list(
        map(
            Assessment,
            decide(policy, evidence).tolist(),
            scores.predictions or (),
            _known(evidence.raw_confidence),
            _known(evidence.confidence),
            _known(evidence.margin),
            _known(evidence.novelty),
            stored or repeat(None),
        )
    )


def _known(values: NDArray[np.float64] | None) -> Any:
    if values is None:
        return repeat(None)
    # Only a finite number minus itself is zero.
    return [value if value - value == 0 else None for value in values.tolist()]
