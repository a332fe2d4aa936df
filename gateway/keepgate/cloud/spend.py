"""A paced cap on cloud spending, shared by replicas and safe against a crash.

Each call reserves the most that it can cost, and gets back what the provider did not bill.

Spending is recorded before it happens: a replica draws an advance from the ledger, reserves out
of it, and gives back the rest. A crash forfeits the advance, so it can only make the gateway
spend less.
"""

import asyncio
import calendar
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from keepgate.cloud.protocol import CloudFailure
from keepgate.cloud.rate_limits import Priority
from keepgate.cloud.settings import SpendSettings
from keepgate.cloud.usage import Meter, Usage
from keepgate.core.clock import now as current_time
from keepgate.core.decision import Scope
from keepgate.core.errors import ConfigError, Unavailable
from keepgate.ledger.protocol import StateStore
from keepgate.ledger.state_store import StateCell

STATE_NAME = "cloud-spend"

# Whole units, so that ten calls at 0.1 fit a limit of 1 exactly.
_UNITS = 10**12
_ADVANCES_PER_LIMIT = 1000
_PERIODS_KEPT = 40
_HELD_FOR_URGENT = 0.02
# The output of a plug-in's call that has no limit, until a reply has shown what calls cost.
_GUESSED_TOKENS = 500

# What has been drawn in each period: for escalations, and for audits.
Drawn = dict[str, list[int]]


class _State(msgspec.Struct):
    drawn: Drawn


@dataclass(frozen=True, slots=True)
class Charge:
    period: str
    account: int
    """0 for escalations, 1 for audits."""
    amount: int
    allowed: Usage


def _units(money: float) -> int:
    return round(money * _UNITS)


def _period_at(now: float, per: str) -> tuple[str, float]:
    """The period's name, and the share of it that has passed."""
    moment = datetime.fromtimestamp(now, UTC)
    of_day = now % 86400 / 86400
    if per == "day":
        return moment.date().isoformat(), of_day
    days = calendar.monthrange(moment.year, moment.month)[1]
    return moment.date().isoformat()[:7], (moment.day - 1 + of_day) / days


class SpendCap:
    def __init__(
        self,
        settings: SpendSettings,
        ledger: StateStore,
        scope: Scope,
        audit_reserve: float,
        clock: Callable[[], float] = current_time,
    ) -> None:
        self.settings = settings
        self.audit_reserve = audit_reserve
        self._ledger = ledger
        self._names = [Scope("", name).state_name(STATE_NAME) for name in scope.cascades]
        self._clock = clock
        self._period = ""
        self._drawn: list[int] | None = None
        self._balances = [0, 0]
        """What is left of this replica's advances; negative for a debt."""
        self._unrecorded: dict[str, list[int]] = {}
        self._reserved = 0
        """The money reserved for this replica's calls in flight."""
        self._wanted = [0, 0]
        """The money that the calls which wait for an advance need."""
        self._settled = asyncio.Event()
        self._usual_cost = 0
        """The recent cost of calls that were billed for more than their requests allowed."""
        self._syncing: asyncio.Task[None] | None = None
        self._problem = "the ledger has not been read yet"

    @property
    def _limit(self) -> int:
        return _units(self.settings.limit or 0)

    @property
    def output_limit(self) -> int | None:
        """The token limit for a request that has none. A small cap must still pay for one call."""
        if not (price := self.settings.per_million_output_tokens):
            return None
        affordable = int((self.settings.limit or 0) / 2 / price * 1e6)
        return max(min(self.settings.max_output_tokens, affordable), 1)

    def spent(self) -> float | None:
        """The spending of this period, with reservations and other replicas' advances, if known."""
        period, _ = _period_at(self._clock(), self.settings.per)
        if self._drawn is None or period != self._period:
            return None
        return max(sum(self._drawn) - sum(self._balances), 0) / _UNITS

    @property
    def next_sync_in(self) -> float:
        """The seconds for which `sync` can wait if no replica spends. Periods begin at midnight."""
        return 0.0 if self._problem or self.spent() is None else -self._clock() % 86400

    def allows(self, priority: Priority) -> bool:
        """Whether a usual call is affordable, as far as is known without asking the ledger."""
        return self._affordable(priority, max(self._usual_cost, _units(self.settings.per_call)))

    async def charge(self, allowed: Usage, priority: Priority, wait: float = 0.0) -> Charge:
        """Reserve the most that the call can cost, or raise CloudFailure.

        Where calls in flight have reserved the money, it waits up to `wait` seconds for them.
        """
        cost, account = self._most(allowed), int(priority is Priority.AUDIT)
        give_up = asyncio.get_running_loop().time() + wait
        while True:
            if not self._affordable(priority, cost):
                await self._wait_for_money(priority, cost, give_up)
            elif self._balances[account] >= cost and self._drawn is not None:
                self._balances[account] -= cost
                self._reserved += cost
                return Charge(self._period, account, cost, allowed)
            else:
                self._wanted[account] += cost
                try:
                    await self.sync(priority, cost)
                finally:
                    self._wanted[account] -= cost
                if self._problem:
                    raise CloudFailure("cloud_spend_unknown", self._problem)

    async def _wait_for_money(self, priority: Priority, cost: int, give_up: float) -> None:
        early = asyncio.get_running_loop().time() < give_up
        if early and self.settings.by_token and self._affordable(priority, cost - self._reserved):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(give_up):
                    await self._settled.wait()
                return
        problem = f"the call may cost {cost / _UNITS:.4g}, which is more than cloud.spend has left"
        raise CloudFailure("cloud_over_spend", problem)

    def refund(self, charge: Charge) -> None:
        self._release(charge, 0)

    def settle(self, charge: Charge, meter: Meter) -> None:
        """Replace the reservation by the cost. What the provider did not count is estimated."""
        counted = meter.counted
        used = counted._replace(
            input_tokens=counted.input_tokens or charge.allowed.input_tokens,
            output_tokens=counted.output_tokens or meter.estimated_output,
        )
        cost = self._price(used) if any(counted) else self._price_uncached(used)
        if not meter.ended or not (any(counted) or meter.estimated_output):
            # A provider may write on, and bill for it, after the connection is closed.
            cost = max(cost, charge.amount)
        elif any(counted):
            # A plug-in's limit is unknown, and a server may ignore one.
            unforeseen = cost if cost > self._price_uncached(charge.allowed) else 0
            unforeseen = unforeseen if charge.allowed.output_tokens else cost
            usual = max(unforeseen, self._usual_cost * 9 // 10)
            # Only a reply corrects it, so a figure that blocks every call would stay.
            self._usual_cost = min(usual, self._limit // 2)
        self._release(charge, cost)

    def _release(self, charge: Charge, cost: int) -> None:
        self._adjust(charge.period, charge.account, charge.amount - cost)
        self._reserved -= charge.amount
        self._settled.set()
        self._settled.clear()

    async def sync(self, priority: Priority = Priority.URGENT, needed: int = 0) -> None:
        """Record debts, learn what other replicas drew, and draw an advance if one is needed."""
        if self._syncing is None or self._syncing.done():
            self._syncing = asyncio.create_task(self._sync(priority, needed))
        # A caller's deadline must not lose track of a write that goes through.
        await asyncio.shield(self._syncing)

    async def aclose(self) -> None:
        if self._syncing is not None:
            await self._syncing
        self._start_period("")
        if self._unrecorded:
            with contextlib.suppress(Unavailable, ConfigError):
                await asyncio.to_thread(self._write, self._unrecorded, "", 0, lambda _: 0)
            self._unrecorded = {}

    def _price(self, usage: Usage) -> int:
        return _units(self.settings.cost(usage))

    def _price_uncached(self, usage: Usage) -> int:
        """With the input at its highest price, which may be that of a cache write."""
        written = usage._replace(cache_write_tokens=usage.input_tokens)
        return max(self._price(usage), self._price(written))

    def _most(self, allowed: Usage) -> int:
        cost = self._price_uncached(allowed)
        if not self.settings.by_token:
            return cost
        if allowed.output_tokens or self._usual_cost:
            return max(cost, self._usual_cost)
        guess = self._price_uncached(allowed._replace(output_tokens=_GUESSED_TOKENS))
        return max(cost, min(guess, self._limit // 2))

    def _adjust(self, period: str, account: int, amount: int) -> None:
        if period == self._period:
            self._balances[account] += amount
        else:
            self._unrecorded.setdefault(period, [0, 0])[account] -= amount

    def _start_period(self, period: str) -> None:
        old, balances = self._period, self._balances
        self._period, self._drawn, self._balances = period, None, [0, 0]
        for account, left in enumerate(balances):
            if left:
                self._adjust(old, account, left)

    def _elapsed_share(self) -> float:
        period, elapsed = _period_at(self._clock(), self.settings.per)
        if period != self._period:
            self._start_period(period)
        return elapsed

    def _available(self, priority: Priority, used: list[int], elapsed: float) -> int:
        """What this priority may still spend at this point of the period."""
        opened = round(self._limit * min(1.0, self.settings.head_start + elapsed))
        free = opened - sum(used)
        for_audits = max(round(opened * self.audit_reserve) - used[1], 0)
        for_urgent = round(opened * _HELD_FOR_URGENT)
        if priority is Priority.URGENT:
            return free - for_audits
        if priority is Priority.NORMAL:
            return free - for_audits - for_urgent
        return max(min(free, for_audits), free - opened // 2)

    def _affordable(self, priority: Priority, cost: int) -> bool:
        elapsed = self._elapsed_share()
        if self._drawn is None:
            return True
        used = [drawn - left for drawn, left in zip(self._drawn, self._balances, strict=True)]
        return cost <= self._available(priority, used, elapsed)

    async def _sync(self, priority: Priority, needed: int) -> None:
        elapsed = self._elapsed_share()
        period, account = self._period, int(priority is Priority.AUDIT)
        usual = self._limit // _ADVANCES_PER_LIMIT
        # Other replicas need what large reservations have left over.
        held = [
            max(left if needed else min(left, usual + wanted), 0)
            for left, wanted in zip(self._balances, self._wanted, strict=True)
        ]
        debts = [kept - left for kept, left in zip(held, self._balances, strict=True)]
        changes, self._unrecorded = self._unrecorded, {}
        changes[period] = [a + b for a, b in zip(changes.get(period, [0, 0]), debts, strict=True)]
        self._balances = held.copy()
        wanted = max(needed, usual, self._wanted[account] - held[account]) if needed else 0

        def advance(drawn: list[int]) -> int:
            used = [total - left for total, left in zip(drawn, held, strict=True)]
            available = self._available(priority, used, elapsed)
            return max(min(wanted, available - held[account]), 0) if available >= needed else 0

        try:
            drawn, granted = await asyncio.to_thread(self._write, changes, period, account, advance)
        except (Unavailable, ConfigError) as error:
            self._problem = f"spending cannot be recorded: {error}"
            for name, amounts in changes.items():
                for index, amount in enumerate(amounts):
                    self._adjust(name, index, -amount)
            return
        self._problem = ""
        self._adjust(period, account, granted)
        if period == self._period:
            self._drawn = drawn

    def _write(
        self, changes: Drawn, period: str, account: int, advance: Callable[[list[int]], int]
    ) -> tuple[list[int], int]:
        """Blocks. Applies `changes` and draws an advance, again if another replica was first."""
        cells = [StateCell(self._ledger, name, _State) for name in self._names]
        while True:
            # A cascade with no record yet starts from what it spent under its former name.
            periods = next((state.drawn for cell in cells if (state := cell.load())), {})
            for name, amounts in changes.items():
                before = periods.get(name, [0, 0])
                periods[name] = [max(a + b, 0) for a, b in zip(before, amounts, strict=True)]
            drawn = periods.get(period, [0, 0])
            granted = advance(drawn)
            if not granted and not any(map(any, changes.values())):
                return drawn, 0
            drawn[account] += granted
            kept = dict(list(periods.items())[-_PERIODS_KEPT:])
            if cells[0].save(_State(kept)):
                return drawn, granted
