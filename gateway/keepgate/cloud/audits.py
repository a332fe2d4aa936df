"""Sends a share of kept answers to the cloud, from a durable queue in the ledger.

The queue also holds the escalations whose two answers a judging model is to compare.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgspec
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from keepgate.cloud import protocol
from keepgate.cloud.link import CloudLink
from keepgate.cloud.llm_judge import ask_judge_with_retries, comparison
from keepgate.cloud.protocol import CloudFailure, CloudRequest
from keepgate.cloud.settings import AuditSettings
from keepgate.cloud.version import cloud_version
from keepgate.core.activity import Activity
from keepgate.core.decision import Decision
from keepgate.core.errors import Unavailable
from keepgate.core.logs import Throttle, error_location
from keepgate.core.memo import Memo
from keepgate.kinds.judging import add_cloud_answer, add_judge_answer
from keepgate.ledger.protocol import AuditQueue, QueuedAudit

log = logging.getLogger(__name__)
_judge_logs = Throttle()

QUEUE_FORMAT = 1

_MAX_ROUND_SIZE = 64
_PAUSE_SECONDS = 0.05
_IDLE_SECONDS = 1.0
_INHERIT_SECONDS = 10.0
_MAX_BACKOFF = 4.0
_LEASE_MARGIN = 2.0
_MAX_LONE_FAILURES = 5
_MAX_FAILING_AUDITS = 10_000
# An admitted audit reaches the ledger within this long, or never.
_COMMIT_SECONDS = 10.0
_ROWS_COUNTED_PER_SECOND = 10_000
_DROP_REASONS = ("queue_full", "no_cloud", "no_answer")

_Result = tuple[str, Any, float | None]


class _StoredRequest(msgspec.Struct, omit_defaults=True):
    format: int
    input: msgspec.Raw = msgspec.Raw(b"null")
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    via: tuple[str, ...] = ()
    options: dict[str, Any] | None = None
    edge: Any = None
    """The edge's answer, where a model judges."""
    cloud: Any = None
    """An escalation's answer, so that only the judge is left to ask."""


class Auditor:
    """An audit with no answer leaves its decision without a cloud label: never an agreement."""

    def __init__(
        self, link: CloudLink, ledger: AuditQueue, settings: AuditSettings, autopilot: bool = False
    ) -> None:
        self._link = link
        self._ledger = ledger
        self._cascades = (link.scope.cascade,)
        self._next_inheritance = 0.0
        self._woken = asyncio.Event()
        self._queued: int | None = None
        self._bytes = 0
        self._counted_at = 0.0
        self._recently_admitted: deque[tuple[float, int]] = deque()
        self._arrivals = 0
        self._credit = 1.0
        """How many audits may be sent now."""
        self._credited_at = time.monotonic()
        self._round_size = 1
        self._backoff = 0.0
        self._lone_failures: dict[str, tuple[int, int]] = {}
        """By audit: how often it failed while other calls succeeded, and `answered` at the time."""
        self._unsaved: list[_Result] = []
        self._failures: dict[str, str] = {}
        """Why each of the unsaved audits has no answer."""
        self._cloud_version: str | None = None
        """The cloud that the unsaved answers came from."""
        self._offered_tools: set[str] = set()
        self._judge_answers: dict[str, bool] = {}
        self._answered = 0
        self._dropped = dict.fromkeys(_DROP_REASONS, 0)
        self._metrics: Memo[Metric] = Memo()
        self.configure(settings, autopilot)
        # Before the first `admit`, so that the cap holds across a restart.
        with contextlib.suppress(Unavailable):
            self._queued, self._bytes = ledger.audit_backlog(self._cascades)

    def configure(self, settings: AuditSettings, autopilot: bool = False) -> None:
        """Autopilot's audits are not queued, but they use the same reserve."""
        self._settings = settings
        self._link.reserve_for_audits(self._enabled or autopilot)

    @property
    def _enabled(self) -> bool:
        return self._settings.rate > 0 or self._link.has_judge

    def admit(self, request: CloudRequest, edge: Any = None, cloud: Any = None) -> bytes | None:
        """What to store with the decision, or None if the audit is dropped."""
        if self._link.switched_off:
            self._dropped["no_cloud"] += 1
            return None
        stored = msgspec.json.encode(
            _StoredRequest(
                QUEUE_FORMAT,
                msgspec.Raw(request.input_json),
                request.messages,
                request.tools,
                request.via,
                request.options,
                edge if self._link.has_judge else None,
                cloud,
            )
        )
        if self._bytes + len(stored) > self._settings.max_queue:
            self._dropped["queue_full"] += 1
            return None
        self._bytes += len(stored)
        self._recently_admitted.append((time.monotonic(), len(stored)))
        self._arrivals += 1
        return stored

    def admit_kept(self, decision: Decision, request: CloudRequest) -> None:
        """Adds the audit to the decision, or the reason why it was dropped."""
        decision.audit_request = self.admit(request, decision.edge_prediction)
        if decision.audit_request is None:
            off = self._link.switched_off
            decision.audit_failure = "cloud_not_configured" if off else "audit_queue_full"

    def wake(self) -> None:
        """An admitted audit has been committed."""
        self._woken.set()

    async def run(self, activity: Activity | None = None) -> None:
        """Until cancelled. Audits in flight then stay queued, and are sent again later."""
        while True:
            self._woken.clear()
            try:
                await self._inherit()
                sent = await self._send_round()
                await self._count_backlog()
            except Exception as error:
                # The recorder reports a failing ledger already.
                if not isinstance(error, Unavailable):
                    log.exception("a round of audits failed")
                await asyncio.sleep(_IDLE_SECONDS)
                continue
            if self._backoff and sent:
                await asyncio.sleep(self._backoff)
            elif self._queued and self._enabled:
                await asyncio.sleep(0 if sent and self._credit >= 1 else 2 * _PAUSE_SECONDS)
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_SECONDS):
                        await self._woken.wait()
                if activity is not None and not self._expects_work():
                    await activity.wait()
                # Audits that arrive meanwhile share one round's two ledger writes.
                await asyncio.sleep(_PAUSE_SECONDS)

    def _expects_work(self) -> bool:
        inherits = self._enabled and self._link.scope.inherits is not None
        return bool(self._recently_admitted) or inherits

    async def _inherit(self) -> None:
        """Repeated, since the cascade may still serve under its former name for a while."""
        scope = self._link.scope
        if scope.inherits is None or not self._enabled or time.monotonic() < self._next_inheritance:
            return
        self._next_inheritance = time.monotonic() + _INHERIT_SECONDS
        # Only for the same cloud: an input must not go to another cascade's.
        if version := cloud_version(self._link.settings):
            await asyncio.to_thread(self._ledger.inherit_audits, scope, version)

    def _sendable_now(self) -> int:
        """How many audits may go now: those just arrived, and a paced part of the backlog."""
        now, pace = time.monotonic(), self._settings.catch_up_per_second
        arrivals, self._arrivals = self._arrivals, 0
        elapsed, self._credited_at = now - self._credited_at, now
        if not self._enabled or not self._link.can_audit():
            self._credit = 1.0
            return 0
        catch_up = min(elapsed * pace, max(max(pace, 1.0) - self._credit, 0.0))
        self._credit += arrivals + catch_up
        return min(int(self._credit), self._round_size)

    async def _send_round(self) -> bool:
        await self._store_answers()
        room = self._sendable_now()
        if not room:
            return False
        lease = self._link.settings.deadline + _LEASE_MARGIN
        audits = await asyncio.to_thread(self._ledger.claim_audits, self._cascades, room, lease)
        if not audits:
            # Credit for audits that were never committed, or that another replica sent.
            self._credit = min(self._credit, len(self._recently_admitted) + 1)
            return False
        self._credit -= len(audits)
        self._cloud_version = cloud_version(self._link.settings)
        results = await asyncio.gather(*map(self._send, audits))
        finished = [audit for audit, result in zip(audits, results, strict=True) if result]
        self._unsaved = [result for result in results if result]
        if len(finished) == len(audits):
            max_size = min(_MAX_ROUND_SIZE, max(self._link.settings.max_in_flight // 4, 1))
            self._round_size = min(self._round_size + len(audits), max_size)
        else:
            self._round_size = max(len(finished) // 2, 1)
        if finished:
            self._backoff = 0.0
        else:
            self._backoff = min(2 * self._backoff + _PAUSE_SECONDS, _MAX_BACKOFF)
            self._credit = 1.0
        await self._store_answers()
        self._bytes -= sum(len(audit.request) for audit in finished)
        return True

    async def _store_answers(self) -> None:
        # Answers wait here while the ledger is away, so that none is paid for twice.
        if not self._unsaved:
            return
        unanswered = {id for id, prediction, _ in self._unsaved if prediction is None}

        def judge(decision: Decision, prediction: Any, confidence: float | None) -> None:
            kind = self._link.kind
            try:
                problem = kind.mismatch(prediction, decision.edge_prediction)
                if problem and decision.id not in self._offered_tools:
                    raise ValueError(problem)
                if decision.cloud_prediction is None:
                    add_cloud_answer(kind, decision, prediction, confidence)
                    # The config may have changed while the audit was queued.
                    if decision.cloud_version is not None:
                        decision.cloud_version = self._cloud_version
                if decision.id in self._judge_answers:
                    add_judge_answer(decision, self._judge_answers[decision.id])
            except Exception as error:
                # A user's kind, or one that a reload swapped, must not hold up the other audits.
                unanswered.add(decision.id)
                self._failures[decision.id] = "cloud_bad_prediction"
                extra = {"decision_id": decision.id}
                where = error_location(error)
                log.warning("an audit that cannot be judged was dropped: %s", where, extra=extra)

        await asyncio.to_thread(self._ledger.finish_audits, self._unsaved, judge, self._failures)
        self._answered += len(self._unsaved) - len(unanswered)
        self._dropped["no_answer"] += len(unanswered)
        self._unsaved, self._offered_tools, self._judge_answers = [], set(), {}
        self._failures = {}

    async def _send(self, audit: QueuedAudit) -> _Result | None:
        """What to store for this audit, or None to leave it queued."""
        decision_id = audit.decision_id
        try:
            stored = msgspec.json.decode(audit.request, type=_StoredRequest)
        except (ValueError, msgspec.DecodeError):
            log.warning("a damaged audit was dropped", extra={"decision_id": decision_id})
            self._failures[decision_id] = "audit_damaged"
            return decision_id, None, None
        if stored.format > QUEUE_FORMAT:
            log.warning(
                "a newer keepgate queued this audit; upgrade this one",
                extra={"decision_id": decision_id},
            )
            return None
        request = CloudRequest(
            decision_id,
            bytes(stored.input),
            stored.messages,
            stored.tools,
            stored.via,
            stored.options,
        )
        if stored.cloud is not None:
            await self._ask_judge(request, stored.edge, stored.cloud)
            return decision_id, stored.cloud, None
        if not self._settings.rate:
            return None
        try:
            answer = await self._link.audit(request)
        except CloudFailure as failure:
            if not self._should_give_up(decision_id, failure):
                return None
            self._failures[decision_id] = failure.reason
            result: _Result = (decision_id, None, None)
        else:
            result = (decision_id, answer.prediction, answer.confidence)
            await self._ask_judge(request, stored.edge, answer.prediction)
            if request.tools:
                self._offered_tools.add(decision_id)
        self._lone_failures.pop(decision_id, None)
        return result

    async def _ask_judge(self, request: CloudRequest, edge: Any, cloud: Any) -> None:
        """The round waits for the judge, since storing matches first would understate errors."""
        if not self._link.kind.needs_model_judge(edge, cloud):
            return
        same = await ask_judge_with_retries(self._link, comparison(request, edge, cloud))
        if same is not None:
            self._judge_answers[request.id] = same
        elif _judge_logs.allows():
            log.warning(
                "the judge gave no ruling, so two texts count as different; check judge.llm",
                extra={"decision_id": request.id},
            )

    def _should_give_up(self, decision_id: str, failure: CloudFailure) -> bool:
        """An outage drops nothing. An audit that keeps failing while others succeed is dropped."""
        if failure.reason in protocol.ABOUT_THE_QUESTION:
            return True
        if failure.reason in protocol.NOT_ASKED or failure.reason == "cloud_rate_limited":
            return False
        answered = self._link.metrics.answered
        failures, answered_then = self._lone_failures.pop(decision_id, (0, answered))
        failures += answered > answered_then
        if len(self._lone_failures) < _MAX_FAILING_AUDITS:
            self._lone_failures[decision_id] = (failures, answered)
        return failures >= _MAX_LONE_FAILURES

    async def _count_backlog(self) -> None:
        """Correct our own count of bytes for other replicas' work and for lost commits."""
        now = time.monotonic()
        # Counting reads the whole queue, so a long one is counted less often.
        if now - self._counted_at < (self._queued or 0) / _ROWS_COUNTED_PER_SECOND:
            return
        self._counted_at, horizon = now, now - _COMMIT_SECONDS
        self._queued, stored = await asyncio.to_thread(self._ledger.audit_backlog, self._cascades)
        recent = self._recently_admitted
        while recent and recent[0][0] < horizon:
            recent.popleft()
        self._bytes = min(max(self._bytes, stored), stored + sum(size for _, size in recent))

    def health(self) -> dict[str, Any]:
        return {
            "rate": self._settings.rate,
            "queued": self._queued,
            "queued_bytes": self._bytes,
            "max_queue": self._settings.max_queue,
            "answered": self._answered,
            "dropped": self._dropped.copy(),
        }

    def collect(self) -> Iterable[Metric]:
        return self._metrics.get(self.health(), self._collect)

    def _collect(self) -> Iterable[Metric]:
        queued = float("nan") if self._queued is None else self._queued
        yield GaugeMetricFamily("keepgate_audits_queued", "Audits waiting, fleet-wide.", queued)
        yield GaugeMetricFamily(
            "keepgate_audits_queued_bytes", "The size of the audit queue, fleet-wide.", self._bytes
        )
        yield CounterMetricFamily(
            "keepgate_audits_answered", "Audits that the cloud answered.", self._answered
        )
        dropped = CounterMetricFamily(
            "keepgate_audits_dropped", "Audits given up, which enter no figure.", labels=["reason"]
        )
        for reason, count in self._dropped.items():
            dropped.add_metric([reason], count)
        yield dropped
