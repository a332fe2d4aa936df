"""The path of a request: edge, calibrator, policy, cloud if needed, ledger."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from random import Random
from typing import Any
from zlib import crc32

import msgspec
import numpy as np

from keepgate.autopilot.autopilot import CloudCall
from keepgate.cascade.context import context_and_episode, note_local_only
from keepgate.cascade.coverage import Coverage
from keepgate.cascade.metrics import RequestMetrics
from keepgate.cascade.setup import Setup
from keepgate.cloud.audits import Auditor
from keepgate.cloud.link import CloudLink
from keepgate.cloud.protocol import CloudAnswer, CloudFailure, CloudRequest
from keepgate.cloud.relay import CallerLeft, EarlyCall
from keepgate.core import clock
from keepgate.core.decision import Decision, id_prefix
from keepgate.core.errors import RequestError, Unavailable
from keepgate.core.local_only import without_text
from keepgate.core.logs import CASCADE, error_location
from keepgate.core.memory import REQUEST_MEMORY, HeldBytes
from keepgate.core.messages import PredictRequest
from keepgate.core.parsing import to_body, to_json
from keepgate.core.policy import NEVER, REASON_NAMES, Reason
from keepgate.edge.backend import Assessment
from keepgate.edge.chat_server import ChatRequest
from keepgate.kinds.judging import add_cloud_answer
from keepgate.ledger.recorder import Recorder
from keepgate.monitor.sampling import LabelSampler

log = logging.getLogger(__name__)

_FINGERPRINT_BYTES = 4096
"""Over 5 KiB, zlib would release the GIL in the middle of a batch."""
_FINGERPRINT_ITEMS = 32
_FINGERPRINT_MASK = 0xFFFF
"""So few bits that a fingerprint cannot identify its input."""
_MAY_FALL_BACK = ("uncertain", "confident")
"""A confident answer waits for the cloud only when autopilot audits it."""
_SENDABLE = (msgspec.Raw, bytes, np.ndarray)
"""Inputs of these types are taken to be valid as JSON, with no check."""

_Fetched = tuple[CloudAnswer, bool, str | None]
"""An answer, whether it came from the cache, and the decision that put it there."""
_Escalation = tuple[Decision, CloudRequest, CloudCall | None]


class RequestPath:
    review_factor = 1.0
    """A fleet's hub multiplies the review rate by this."""

    def __init__(
        self, link: CloudLink, auditor: Auditor, recorder: Recorder, gateway_name: str
    ) -> None:
        self.request_metrics = RequestMetrics()
        self.pending = 0
        """The number of examples being answered."""
        self.shadow: Callable[[Sequence[PredictRequest], list[Decision]], None] | None = None
        """Called with each answered batch, while there is a candidate."""
        self._via = (gateway_name,)
        self._origin = socket.gethostname()
        self._link = link
        self._auditor = auditor
        self._recorder = recorder
        self._held_bytes = HeldBytes()
        self._coverage: Coverage | None = None
        # Its own generator: a host program that seeds the global one must not repeat our ids.
        self._random = Random()
        self._sampler = LabelSampler(self._random)

    async def decide(
        self,
        setup: Setup,
        requests: Sequence[PredictRequest],
        via: tuple[str, ...],
        outputs: list[Any] | None,
    ) -> list[Decision]:
        """Answers and records. `outputs`, if given, receives the model's tensors for each row."""
        limits, count = setup.config.server, len(requests)
        if count > limits.max_batch:
            raise RequestError(
                f"{count} examples are too many; send at most {limits.max_batch} at once "
                "(server.max_batch)"
            )
        if self.pending and self.pending + count > limits.max_pending:
            raise Unavailable("the gateway is overloaded (server.max_pending); try again shortly")
        if not count:
            return []
        if setup.scope.cascade and (memory := REQUEST_MEMORY.get()) is not None:
            memory.join(self._held_bytes)
        started = time.perf_counter()
        via += self._via
        self.pending += count
        if cascade := setup.scope.cascade:
            CASCADE.set(cascade)
        early = self._ask_at_once(setup, requests[0], via)
        try:
            rows = await setup.backend.assess(requests, via, outputs is not None)
            if early is not None:
                # The guard may have lowered the threshold since.
                rows[0].reason = max(rows[0].reason, Reason.UNCERTAIN)
            if outputs is not None:
                outputs.extend(row.outputs or {} for row in rows)

            decisions, escalations = self._keep_or_escalate(setup, requests, rows, via)
            try:
                if escalations:
                    await self._escalate_all(setup, escalations)
            finally:
                # Also when a shutdown cancels the request, since the cloud may bill for it.
                for decision in decisions:
                    decision.latency = time.perf_counter() - started
                    # The caller is a gateway, which would take a fallback for its cloud's answer.
                    if len(via) > 1 and decision.outcome == "fallback":
                        decision.outcome = "abstained"
                # PostgreSQL may be on another machine.
                is_local = setup.config.ledger.is_local
                stored = decisions if is_local else list(map(without_text, decisions))
                await self._recorder.record(stored)
            seconds = time.perf_counter() - started
            for decision in decisions:
                self.request_metrics.count(decision, seconds)
                if decision.audit_request is not None:
                    self._auditor.wake()
                if log.isEnabledFor(logging.DEBUG):
                    extra = {"decision_id": decision.id}
                    log.debug("%s (%s)", decision.outcome, decision.reason, extra=extra)
        finally:
            if early is not None and not early.cancel() and not early.cancelled():
                # If the edge refused the request, nothing has read the cloud's failure.
                early.exception()
            self.pending -= count
            if cascade:
                CASCADE.set("")
        if self.shadow is not None:
            # A candidate's answer would carry the text that was withheld into the ledger.
            shown = [at for at, decision in enumerate(stored) if not decision.withheld]
            self.shadow([requests[at] for at in shown], [decisions[at] for at in shown])
        return decisions

    def _ask_at_once(
        self, setup: Setup, request: PredictRequest, via: tuple[str, ...]
    ) -> asyncio.Task[_Fetched] | None:
        """Where no chat answer can be kept, the cloud works beside the edge, and not after it.

        The edge still answers, since its answers are the evidence for keeping any.
        """
        if not isinstance(request, ChatRequest) or request.local_only or setup.autopilot:
            return None
        if setup.guard.policy.high != NEVER or not self._link.can_ask():
            return None
        relay, decision_id = request.relay, self._new_id(clock.now())
        fields = request.messages, request.tools, via, request.options, relay
        question = CloudRequest(decision_id, b"null", *fields)
        relay.early = EarlyCall(decision_id, asyncio.create_task(self._fetch(question, True)))
        return relay.early.task

    def _new_id(self, now: float) -> str:
        return f"{id_prefix(now)}{self._random.getrandbits(68):017x}"

    def _keep_or_escalate(
        self,
        setup: Setup,
        requests: Sequence[PredictRequest],
        rows: list[Assessment],
        via: tuple[str, ...],
    ) -> tuple[list[Decision], list[_Escalation]]:
        decisions, escalations, coverage = [], [], self._coverage
        if coverage is None or coverage.config is not setup.config:
            coverage = self._coverage = Coverage(setup)
        review_rate = min(
            setup.monitor.review_probability(setup.config.review) * self.review_factor, 1.0
        )
        autopilot = setup.autopilot
        can_ask = autopilot is not None and self._link.can_ask()
        if autopilot is not None:
            _check_sendable(requests)
        for request, row in zip(requests, rows, strict=True):
            decision = self._new_decision(setup, request, row)
            unvetoed = row.reason <= Reason.LOW_CONFIDENCE
            if unvetoed and (veto := coverage.veto(decision.context, row.prediction)):
                row.reason, decision.reason = veto, REASON_NAMES[veto]
            decisions.append(decision)
            self._link.note_decision()
            may_send = not request.local_only and (
                request.input is not None or request.messages is not None
            )
            kept = row.reason == Reason.CONFIDENT
            self._sampler.review(decision, review_rate, kept)
            if request.tools and decision.review and setup.config.ledger.store_inputs:
                decision.messages = to_json([{"tools": request.tools}, *(request.messages or ())])
            call = None
            if autopilot is not None and may_send:
                must_ask = isinstance(request, ChatRequest) and request.relay.must_ask
                call = autopilot.draw(decision, row, can_ask and not must_ask)
                kept = call is None
            elif autopilot is not None:
                kept = autopilot.apply_thresholds(decision, row, may_keep=True)
            if kept:
                auditable = autopilot is None and may_send and self._link.configured
                audit_rate = setup.config.audit.rate
                if auditable and self._sampler.audit(decision, audit_rate, review_rate):
                    question = _cloud_request(decision, request, via)
                    self._auditor.admit_kept(decision, question)
            elif may_send:
                question = _cloud_request(decision, request, via)
                if row.shortlist and question.relay is None and not question.tools:
                    question = replace(question, shortlist=row.shortlist)
                escalations.append((decision, question, call))
            else:
                _fall_back_or_abstain(decision, "local_only")
        return decisions, escalations

    async def _escalate_all(self, setup: Setup, escalations: list[_Escalation]) -> None:
        try:
            if len(escalations) == 1:
                await self._escalate(setup, *escalations[0])
                return
            # Requests with no fallback have first claim on the budget.
            escalations.sort(key=lambda each: each[0].reason in _MAY_FALL_BACK)
            await asyncio.gather(*(self._escalate(setup, *each) for each in escalations))
        finally:
            for decision, question, call in escalations:
                if decision.outcome == "kept":
                    decision.outcome, decision.cloud_failure = "abstained", "cancelled"
                # An escalation that was cancelled before it began has not settled its debit.
                if setup.autopilot is not None and call is not None and not decision.cloud_drawn:
                    setup.autopilot.settle(call, decision, question, self._link)

    def _new_decision(self, setup: Setup, request: PredictRequest, row: Assessment) -> Decision:
        now, edge = clock.now(), setup.edge
        early = request.relay.early if isinstance(request, ChatRequest) else None
        # The other fields are set below, since a call with over 15 keywords is slower.
        decision = Decision(
            id=early.decision_id if early else self._new_id(now),
            time=now,
            cascade=setup.scope.cascade,
            origin=self._origin,
            edge_version=edge.version,
            config_version=setup.config_version,
            cloud_version=setup.cloud_version,
            outcome="kept",
            reason=REASON_NAMES[row.reason],
            edge_prediction=row.prediction,
            raw_confidence=row.raw_confidence,
            confidence=row.confidence,
            margin=row.margin,
            novelty=row.novelty,
            logits=row.logits,
        )
        decision.slice, decision.free_text = request.slice_name, edge.writes_text
        if request.messages or request.tools or row.server_model or edge.kind.is_chat:
            note_local_only(edge, request)
            decision.server_model = row.server_model
            decision.context, decision.episode = context_and_episode(
                edge, request, row.server_model
            )
        if request.episode is not None:
            decision.episode = str(request.episode)
        if request.key is not None:
            decision.key = str(request.key)
        if setup.autopilot is not None:
            decision.budget = setup.autopilot.budget
        if request.local_only:
            decision.local_only, decision.names_classes = True, not decision.free_text
        decision.fingerprint = fingerprint(request)
        if setup.config.ledger.store_inputs:
            decision.input = None if request.input is None else to_json(request.input)
            decision.messages = to_json(request.messages) if request.messages else None
        return decision

    async def _escalate(
        self, setup: Setup, decision: Decision, question: CloudRequest, call: CloudCall | None
    ) -> None:
        decision.cloud_chance, decision.cloud_drawn = 1.0 if call is None else call.chance, True
        try:
            await self._ask_cloud(setup, decision, question)
        finally:
            if setup.autopilot is not None and call is not None:
                setup.autopilot.settle(call, decision, question, self._link)

    async def _fetch(
        self, question: CloudRequest, urgent: bool, edge: Any = None, audit: bool = False
    ) -> _Fetched:
        relay, cache = question.relay, self._link.cache
        # An audit must show what the cloud says now.
        cached, source = (cache and not audit and cache.get(question)) or (None, None)
        async with nullcontext() if relay is None else relay.while_caller_waits():
            answer = cached or await self._link.ask(question, urgent, edge, audit)
        return answer, cached is not None, source

    async def _ask_cloud(self, setup: Setup, decision: Decision, question: CloudRequest) -> None:
        relay, cache, audit = question.relay, self._link.cache, decision.cloud_chance < 1
        urgent = decision.reason not in _MAY_FALL_BACK
        try:
            answer, cached, source = await (
                relay.early.task
                if relay is not None and relay.early
                else self._fetch(question, urgent, decision.edge_prediction, audit)
            )
            add_cloud_answer(setup.edge.kind, decision, answer.prediction, answer.confidence)
        except CallerLeft:
            decision.outcome, decision.cloud_failure = "abstained", "caller_left"
            return
        except CloudFailure as failure:
            _fall_back_or_abstain(decision, failure.reason)
            if relay is not None:
                relay.failure = str(failure)
                if relay.refusal is not None and failure.reason == "cloud_rejected":
                    # The caller must mend its request, and a fallback would hide that.
                    decision.outcome = "abstained"
        except RequestError as error:
            log.warning("the cloud's answer cannot be judged: %s", error_location(error))
            _fall_back_or_abstain(decision, "cloud_bad_prediction")
        else:
            decision.outcome, decision.cached = "escalated", cached
            if cache is not None and not cached and cache.put(question, answer):
                source = decision.id
            decision.cache_source = source
            answers = decision.edge_prediction, decision.cloud_prediction
            if setup.edge.kind.needs_model_judge(*answers):
                decision.audit_request = self._auditor.admit(question, *answers)
            return
        if relay is not None and relay.started:
            # The caller has part of the cloud's answer, so it is too late for the edge's.
            decision.outcome, decision.cloud_failure = "abstained", "cloud_cut_off"
        elif relay is not None and relay.transparent:
            decision.outcome = "abstained"


def _check_sendable(requests: Sequence[PredictRequest]) -> None:
    """Raises RequestError before any audit is drawn, so that a refused batch books nothing."""
    for request in requests:
        if not (request.local_only or isinstance(request.input, _SENDABLE)):
            to_body(request.input)


def _cloud_request(
    decision: Decision, request: PredictRequest, via: tuple[str, ...]
) -> CloudRequest:
    input_json = decision.input or to_json(request.input)
    chat = (request.options, request.relay) if isinstance(request, ChatRequest) else ()
    return CloudRequest(decision.id, input_json, request.messages, request.tools, via, *chat)


def _fall_back_or_abstain(decision: Decision, failure: str) -> None:
    decision.outcome = "fallback" if decision.reason in _MAY_FALL_BACK else "abstained"
    decision.cloud_failure = failure


def fingerprint(request: PredictRequest) -> int | None:
    """A checksum that equal inputs share, if sent in the same way. A large input is sampled."""
    value = request.messages if request.input is None else request.input
    if value is None or request.local_only:
        return None
    if not isinstance(value, msgspec.Raw | bytes):
        try:
            value = _sampled_bytes(value)
        except RequestError:
            return None
    start = max(len(value) - _FINGERPRINT_BYTES, 0) // 2
    middle = memoryview(value)[start : start + _FINGERPRINT_BYTES]
    return crc32(middle, len(value)) & _FINGERPRINT_MASK


def _sampled_bytes(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        # A view takes longer to make than a small copy.
        small = value.nbytes <= _FINGERPRINT_BYTES
        return value.tobytes() if small else value.ravel().view(np.uint8).data
    while isinstance(value, list) and value and isinstance(value[0], list):
        value = value[len(value) // 2]
    if isinstance(value, list) and len(value) > _FINGERPRINT_ITEMS:
        # From the end, where a conversation has its newest message.
        value = value[:: -(len(value) // _FINGERPRINT_ITEMS)]
    return to_body(value)
