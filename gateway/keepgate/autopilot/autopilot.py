"""Autopilot on the request path: the threshold, the coin for each request, and the booking.

The request path calls `draw` for each request that may be sent to the cloud, and `settle` when
the cloud has answered or failed. Both run on the event loop, and never wait.
"""

import asyncio
import contextlib
import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

from keepgate.autopilot.account import StoredAccount
from keepgate.autopilot.learning import Learning
from keepgate.cloud.link import CloudLink
from keepgate.cloud.protocol import CloudFailure, CloudRequest, is_outage
from keepgate.core.decision import MODEL, Decision
from keepgate.core.errors import RequestError
from keepgate.core.policy import NEVER, Policy, Reason
from keepgate.edge.backend import Assessment
from keepgate.kinds.judging import grade
from keepgate.ledger.protocol import Decisions
from keepgate_calibrators.agreement import Outlook
from keepgate_calibrators.error_account import Debits, ErrorAccount

log = logging.getLogger(__name__)

MAX_AWAITING_JUDGE = 256
JUDGE_SECONDS = 600.0
"""An answer that the judging model has not ruled on by then counts as a difference."""
MAX_REPEATS = 32
"""The most questions that are asked twice under one config, to test the cloud against itself."""
_ANSWERS_FOR_ADVICE = {False: 400, True: 1000}
"""By whether a head is being trained, which needs time to become good."""


@dataclass(slots=True)
class CloudCall:
    """A request on its way to the cloud. An audit has been debited as a difference."""

    row: Assessment
    chance: float
    account: ErrorAccount | None
    debits: Debits
    cloud_version: str | None


class Autopilot:
    """One for each `Setup`. A reload hands on the account, and the learning where it still fits."""

    def __init__(
        self,
        account: StoredAccount,
        learning: Learning,
        floor: Policy,
        previous: "Autopilot | None" = None,
    ) -> None:
        """`floor` is the policy as the config has it."""
        self.account, self.learning, self.budget = account, learning, account.budget
        self.floor, learning.budget = floor, account.budget
        self._own_low = "low" in floor.model_fields_set
        # Its own generator, so that nothing which a caller sees can foretell a toss.
        self.random = Random()
        self._repeating: set[asyncio.Task[None]] = set()
        self._repeats = 0
        self._awaiting_judge: OrderedDict[str, tuple[float, Decision, Callable[[Decision], None]]]
        """By decision id. After a reload, each answer is still booked to its own account."""
        self._awaiting_judge = previous._awaiting_judge if previous else OrderedDict()

    @property
    def outlook(self) -> Outlook | None:
        """What a budget can buy. None while it is too early to say."""
        fit = self.learning.fit
        return (
            fit.outlook if fit.answers >= _ANSWERS_FOR_ADVICE[self.learning.trains_head] else None
        )

    def thresholds(self, floor: Policy) -> tuple[float, float]:
        """`low` and `high` as they are now, given the guard's policy. Safe from any thread."""
        controller = self.account.controller
        high = max(floor.high, NEVER if controller is None else controller.high)
        if self._own_low:
            return floor.low, high
        if self.learning.fit.calibrator is None:
            return high, high
        # An outage earns nothing, so what it serves must not depend on the balance.
        return max(floor.low, min(high, 1 - self.budget)), high

    def draw(self, decision: Decision, row: Assessment, can_ask: bool) -> CloudCall | None:
        """None if the answer is kept. `can_ask` says that a call would be let through now."""
        controller, allowed = self.account.controller, row.reason == Reason.CONFIDENT
        chance = (
            1.0 if controller is None else controller.chance(row.confidence if allowed else None)
        )
        if not can_ask:
            # An answer that could not have been audited is never kept.
            chance = 1.0
        decision.cloud_chance = chance
        if chance == 1:
            self.apply_thresholds(decision, row, may_keep=False)
        if controller is None:
            return CloudCall(row, chance, None, (), decision.cloud_version)
        account = controller.account
        if chance < 1 and self.random.random() >= chance:
            account.keep()
            return None
        return CloudCall(row, chance, account, account.ask(chance), decision.cloud_version)

    def apply_thresholds(self, decision: Decision, row: Assessment, may_keep: bool) -> bool:
        """Whether the answer is kept. The row's reason came from the floor and the vetoes alone.

        The thresholds are applied here, since they move while a batch is with the model.
        """
        if row.reason > Reason.UNCERTAIN or row.confidence is None:
            return False
        low, high = self.thresholds(self.floor)
        if may_keep and row.reason == Reason.CONFIDENT and row.confidence >= high:
            return True
        decision.reason = "uncertain" if row.confidence >= low else "low_confidence"
        return False

    def settle(
        self, call: CloudCall, decision: Decision, question: CloudRequest, link: CloudLink
    ) -> None:
        """Call it once for each `CloudCall`, however the escalation ended."""
        if decision.outcome != "escalated":
            unchecked = decision.outcome == "fallback" and call.chance == 1
            # A failure that is no outage may be the input's doing, and such inputs are hard.
            if unchecked and not self._own_low and not is_outage(decision.cloud_failure):
                decision.outcome = "abstained"
            if call.account is not None:
                call.account.settle(call.debits, False)
            return
        if call.account is not None:
            call.account.earn()
        if decision.cached:
            return
        if decision.audit_request is None:
            self._book(call, question, decision)
            self._test_cloud(call, question, link)
            return
        book = partial(self._book, call, question)
        self._awaiting_judge[decision.id] = time.monotonic(), decision, book
        if len(self._awaiting_judge) > MAX_AWAITING_JUDGE:
            _, (_, oldest, book_oldest) = self._awaiting_judge.popitem(last=False)
            book_oldest(oldest)

    def _book(self, call: CloudCall, question: CloudRequest, decision: Decision) -> None:
        agrees = decision.agreement is not None and decision.agreement.grade.correct
        if call.account is not None:
            call.account.settle(call.debits, agrees)
        self._learn(call, question, decision.cloud_prediction, agrees)

    def _learn(self, call: CloudCall, question: CloudRequest, cloud: Any, agrees: bool) -> None:
        answer = self.learning.answer_of(
            call.row, question, cloud, agrees, call.chance, call.cloud_version
        )
        self.learning.add(answer)

    @property
    def next_step_in(self) -> float:
        """The seconds for which `step` can wait if no request comes."""
        return 0.0 if self._awaiting_judge or self.learning.busy else self.account.next_sync_in

    async def step(self, ledger: Decisions) -> None:
        """The background work. Call it a few times a second. Raises Unavailable."""
        self.learning.step()
        await self.account.sync()
        await self._read_rulings(ledger)

    async def _read_rulings(self, ledger: Decisions) -> None:
        """From the ledger, since any replica may have asked the judging model."""
        if not (waiting := list(self._awaiting_judge)):
            return
        stored = await asyncio.to_thread(lambda: list(map(ledger.get, waiting)))
        for id, found in zip(waiting, stored, strict=True):
            if (entry := self._awaiting_judge.get(id)) is None:
                continue
            since, decision, book = entry
            if found is not None and found.agreement and found.agreement.judge == MODEL:
                decision = found
            elif time.monotonic() - since < JUDGE_SECONDS:
                continue
            del self._awaiting_judge[id]
            book(decision)

    def _test_cloud(self, call: CloudCall, question: CloudRequest, link: CloudLink) -> None:
        """Where little can be kept, asks a few questions twice, to see if the cloud is at fault."""
        if question.relay is not None and question.relay.transparent:
            return
        outlook = self.outlook
        if outlook is None or outlook.problem is None or outlook.cloud_inconsistency is not None:
            return
        far_off = outlook.budget_for_half is None or outlook.budget_for_half > 2 * self.budget
        # A cloud that answers at random looks like an edge that cannot rank.
        suspect = far_off or outlook.problem == "cannot_rank"
        if suspect and self._repeats < MAX_REPEATS and not link.has_judge and link.can_audit():
            self._repeats += 1
            # Under the same id, a cloud might give its first reply again.
            again = replace(question, id=f"{question.id}-again", relay=None)
            self._repeating.add(task := asyncio.create_task(self._ask_again(call, again, link)))
            task.add_done_callback(self._repeating.discard)

    async def _ask_again(self, call: CloudCall, question: CloudRequest, link: CloudLink) -> None:
        with contextlib.suppress(CloudFailure, RequestError):
            cloud = (await link.audit(question)).prediction
            self.account.repeats += 1
            self._learn(call, question, cloud, grade(link.kind, call.row.prediction, cloud).correct)

    async def aclose(self, successor: "Autopilot | None" = None) -> None:
        """Stores and closes the parts that the successor does not go on with."""
        for task in self._repeating:
            task.cancel()
        await asyncio.gather(*self._repeating, return_exceptions=True)
        for part in (self.account, self.learning):
            if successor is None or part not in (successor.account, successor.learning):
                try:
                    await part.aclose()
                except Exception as error:
                    log.error("autopilot's state was not saved: %s", error)
