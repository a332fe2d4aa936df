"""The error account behind autopilot's promise. The proof is in docs/evidence/autopilot.md.

With 95% confidence, at every moment, at most `budget` of the requests so far got a kept answer that
differs from the cloud's. This needs only that each request is sent to the cloud by a private coin,
with a chance of at least `min_chance` that is fixed before the toss.
"""

import math
from collections.abc import Sequence

import msgspec

from keepgate_calibrators.scores import check_fraction

DELTA = 0.05
"""The probability that the promise ever fails."""
STAGES = ((0.16, 0.3), (0.07, 0.55), (0.028, 0.1), (0.01, 0.05))
"""Each stage's λ and share of δ. A smaller λ needs a larger reserve, and then fewer audits.
Stored accounts depend on these values, so a change needs a new version of `AccountState`."""
_CAP = 4.0
"""A balance is at most this over λ, so good traffic cannot pay for much bad."""
MAX_HEADROOM = 3600.0
"""The most that is added to the cap for audits in flight."""
_NEXT_STAGE_AT = 0.6
"""The next stage takes over when its balance is this share of the current one."""

Debits = Sequence[float]
"""What one audit took from each stage."""


def debit(chance: float, lam: float) -> float:
    """The cost of a difference that an audit finds, for the unseen ones that it stands for."""
    return -math.log1p(-(1 - chance) / chance * math.expm1(lam)) / lam


def chance_for(amount: float, lam: float) -> float:
    """The chance at which a difference is debited this amount: the inverse of `debit`."""
    return 1 / (1 - math.expm1(-lam * amount) / math.expm1(lam))


def replica_share(index: int) -> float:
    """The share of δ for replica 0, 1, 2 and so on. However many there are, the sum is under 1."""
    return 1 / ((index + 1) * (index + 2))


class AccountState(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An account as it is stored. Only one process at a time may run an account from it."""

    version: int = 1
    budget: float
    stage: int
    requests: int
    kept: int | None
    """None after a crash, which may have lost some."""
    spent: tuple[float, ...]
    """Each stage's reserve and debits: an upper bound on the differences served."""
    forfeited: float
    """What the cap kept out of the balance."""


class ErrorAccount:
    """Every stage books every audit from the start, and the current stage's balance pays.

    Nothing can be kept until `checkpoint()` has been stored and passed to `stored()`. Do that
    whenever `checkpoint_due` is true, and now and then besides, to save the count of requests.
    """

    def __init__(self, state: AccountState) -> None:
        if state.version != 1:
            raise ValueError(
                f"the error account has format version {state.version}, and this keepgate reads 1; "
                "upgrade keepgate"
            )
        self.budget, self.stage = state.budget, state.stage
        self.requests = state.requests
        """Those that were kept or that the cloud answered."""
        self._kept, self._forfeited = state.kept, state.forfeited
        self._spent = list(state.spent)
        self._pending = [0.0] * len(STAGES)
        self._stored_stage: int | None = None
        self.headroom = 0.0
        """Added to the cap. Audits in flight are debited about 1 for each answer kept meanwhile,
        so the cap alone would limit how many answers a busy gateway can keep."""
        self._apply_cap()

    @classmethod
    def new(cls, budget: float, share: float = 1.0) -> "ErrorAccount":
        """Accounts whose shares of δ sum to at most 1 keep the promise together."""
        check_fraction("the budget", budget)
        check_fraction("the share of δ", share * DELTA)
        reserves = tuple(-math.log(DELTA * share * part) / lam for lam, part in STAGES)
        return cls(
            AccountState(budget=budget, stage=0, requests=0, kept=0, spent=reserves, forfeited=0)
        )

    @property
    def lam(self) -> float:
        return STAGES[self.stage][0]

    @property
    def cap(self) -> float:
        return _CAP / STAGES[self.stage][0]

    @property
    def balance(self) -> float:
        """In differences. It starts at minus the reserve, and once above zero it stays there."""
        return self.budget * self.requests - self._forfeited - self._spent[self.stage]

    @property
    def pending(self) -> float:
        """What the balance would gain if every audit in flight agreed."""
        return self._pending[self.stage]

    @property
    def min_chance(self) -> float:
        """The smallest chance of asking the cloud whose debit the balance could pay."""
        balance, lam = self.balance, STAGES[self.stage][0]
        if balance <= 0 or self._stored_stage != self.stage:
            return 1.0
        return chance_for(balance, lam)

    @property
    def differing_bound(self) -> float | None:
        """The share of `requests` that got a differing kept answer is at most this."""
        if not self.requests:
            return None
        bound = min(self._spent[self.stage :])
        if self._kept is not None:
            bound = min(bound, self._kept)
        return min(bound / self.requests, self.budget)

    def keep(self) -> None:
        """Books a request whose coin said to keep the edge's answer."""
        if self._kept is not None:
            self._kept += 1
        self.earn()

    def ask(self, chance: float) -> Debits:
        """Books a request whose coin said to ask. It counts as a difference until `settle`.

        Call this or `keep` straight after the toss, before the next request gets its chance.
        """
        if chance >= 1:
            return ()
        if not chance >= self.min_chance:
            raise ValueError(f"the balance cannot pay for an audit with a chance of {chance}")
        debits = [0.0] * len(STAGES)
        for stage in range(self.stage, len(STAGES)):
            debits[stage] = debit(chance, STAGES[stage][0])
            self._spent[stage] += debits[stage]
            self._pending[stage] += debits[stage]
        return debits

    def earn(self) -> None:
        """Books a request that got the cloud's answer. A fallback earns nothing."""
        self.requests += 1
        self._apply_cap()

    def settle(self, debits: Debits, agrees: bool) -> None:
        """Ends an audit, once. `agrees` is true only for a fresh answer that was judged equal."""
        for stage, amount in enumerate(debits):
            self._pending[stage] -= amount
            if agrees:
                self._spent[stage] -= amount
        # Requests went on earning while this debit held the balance down.
        self._apply_cap()

    @property
    def checkpoint_due(self) -> bool:
        return self._stored_stage != self.stage or self._next_stage_is_ready()

    def checkpoint(self) -> AccountState:
        """A state that is safe to restore after a crash, however much later that comes.

        It assumes the worst: every pending audit agreed, and then the whole balance was spent. A
        later stage's debits are smaller, so it lost no more than the current one. Requests that
        came after the checkpoint must count as having spent their whole budget.
        """
        while self._next_stage_is_ready():
            self.stage += 1
            self._forfeited = 0.0
            self._apply_cap()
        lost = max(self.balance + self.pending, 0.0)
        pairs = zip(self._spent, self._pending, strict=True)
        return self._state([spent - pending + lost for spent, pending in pairs], None)

    def stored(self, checkpoint: AccountState) -> None:
        """Says that this checkpoint is now the stored state."""
        self._stored_stage = checkpoint.stage

    def close(self) -> AccountState:
        """The exact state, for a clean stop. The account keeps nothing after this."""
        self._stored_stage = None
        return self._state(self._spent, self._kept)

    def _apply_cap(self) -> None:
        self._forfeited += max(self.balance - self.cap - min(self.headroom, MAX_HEADROOM), 0.0)

    def _next_stage_is_ready(self) -> bool:
        if self.stage + 1 == len(STAGES):
            return False
        # Pending audits would make the balance look small, and the next stage ready too soon.
        stage = self.stage + 1
        balance = self.budget * self.requests - self._spent[stage]
        return balance >= 0 and balance + self._pending[stage] >= _NEXT_STAGE_AT * (
            self.balance + self.pending
        )

    def _state(self, spent: Sequence[float], kept: int | None) -> AccountState:
        return AccountState(
            budget=self.budget,
            stage=self.stage,
            requests=self.requests,
            kept=kept,
            spent=tuple(spent),
            forfeited=self._forfeited,
        )
