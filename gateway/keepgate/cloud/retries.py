"""The attempts at one cloud request: each within the deadline and budgets, and each charged."""

import asyncio
import random
import time
from dataclasses import replace
from typing import NamedTuple

from keepgate.cloud import protocol
from keepgate.cloud.backends.load import CheckedBackend
from keepgate.cloud.breaker import CircuitBreaker
from keepgate.cloud.budgets import CloudBudgets
from keepgate.cloud.metrics import CloudMetrics
from keepgate.cloud.protocol import CloudAnswer, CloudFailure, CloudRequest
from keepgate.cloud.rate_limits import Priority, RetryBudget
from keepgate.cloud.settings import CloudSettings
from keepgate.cloud.usage import Meter, Usage

_FIRST_BACKOFF = 0.1
_MAX_BACKOFF = 2.0
_MAX_WAIT_FOR_MONEY = 2.0


class CloudTarget(NamedTuple):
    """The cloud or the judging model. They share the budgets, but each has its own breaker."""

    backend: CheckedBackend
    breaker: CircuitBreaker
    deadline: float


class Retrier:
    def __init__(
        self, settings: CloudSettings, budgets: CloudBudgets, metrics: CloudMetrics
    ) -> None:
        self.settings, self._budgets, self._metrics = settings, budgets, metrics
        self._retry_budget = RetryBudget()

    async def ask_again(self, backend: CheckedBackend, request: CloudRequest) -> None:
        """The breaker's control call. It counts as a retry."""
        end = time.monotonic() + self.settings.deadline
        await self._attempt(backend, request, Priority.NORMAL, end, retry=True)

    async def with_retries(
        self,
        target: CloudTarget,
        request: CloudRequest,
        priority: Priority,
        end: float,
        retries: int,
    ) -> CloudAnswer:
        self._retry_budget.earn(self.settings.retry_budget)
        attempt = 0
        last: CloudFailure | None = None
        while True:
            try:
                return await self._attempt(target.backend, request, priority, end, attempt > 0)
            except CloudFailure as failure:
                if last is not None and failure.reason in protocol.NOT_ASKED:
                    raise last from None
                if attempt >= retries or not failure.retryable or failure.retry_after:
                    raise
                if request.relay is not None and request.relay.started:
                    raise
                last = failure
            # A kept-alive connection that the cloud had closed says nothing about its health.
            if attempt > 0 or last.reason != "cloud_connection_lost":
                wait = random.uniform(0, min(_FIRST_BACKOFF * 2**attempt, _MAX_BACKOFF))
                if time.monotonic() + 2 * wait >= end or not self._retry_budget.take():
                    raise last
                await asyncio.sleep(wait)
            if target.breaker.state(time.monotonic()) != "closed":
                raise last
            attempt += 1

    async def _attempt(
        self,
        backend: CheckedBackend,
        request: CloudRequest,
        priority: Priority,
        end: float,
        retry: bool,
    ) -> CloudAnswer:
        spend, charge, sent, relay = self._budgets.spend, None, False, request.relay
        meter, allowed = Meter(), Usage()
        limit = spend.output_limit if spend else None
        request = replace(request, meter=meter, max_output_tokens=limit)
        if spend and spend.settings.by_token:
            allowed = backend.max_usage(request)
        left = end - time.monotonic()
        wait = 0.0 if priority is Priority.AUDIT else min(left / 2, _MAX_WAIT_FOR_MONEY)
        try:
            async with asyncio.timeout(left) as deadline:
                charge = await self._budgets.take(allowed, priority, retry, wait)
                sent = True
                self._metrics.attempts += 1
                self._metrics.retries += retry
                if relay is not None:
                    relay.set_token_deadline(
                        deadline, self.settings.token_deadline or self.settings.deadline
                    )
                return await backend.ask(request)
        except TimeoutError:
            if not sent:
                raise CloudFailure("cloud_spend_unknown", "the ledger is too slow") from None
            if relay is not None and relay.started:
                raise CloudFailure(
                    "cloud_timeout", "no token within cloud.token_deadline"
                ) from None
            raise CloudFailure("cloud_timeout", "no answer within cloud.deadline") from None
        except CloudFailure as failure:
            if spend and charge and failure.reason in protocol.NOT_BILLED and not meter.accepted:
                spend.refund(charge)
                charge = None
            raise
        finally:
            # Also when the caller hangs up, which cancels this task.
            self._metrics.note_tokens(meter.counted)
            if spend and charge:
                spend.settle(charge, meter)
