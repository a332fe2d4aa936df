"""The error account in the ledger: one slot for each gateway that serves a cascade.

A running gateway stores only checkpoints, in which its balance is given up. So a crash can lose
balance but never gain any, and no request waits for a write.
"""

import asyncio
import logging
import secrets

import msgspec

from keepgate.core import clock
from keepgate.core.decision import Scope
from keepgate.ledger.protocol import Ledger
from keepgate.ledger.state_store import StateCell
from keepgate_calibrators.audit_controller import AuditController
from keepgate_calibrators.error_account import AccountState, ErrorAccount, replica_share

log = logging.getLogger(__name__)

SAVE_SECONDS = 2.0
LEASE_SECONDS = 30.0
"""A slot that was not saved for this long may be taken by a gateway that starts."""
_LONE_RENEWAL_SECONDS = 600.0


class _Slot(msgspec.Struct, frozen=True):
    owner: str
    """Empty after a clean stop."""
    saved: float
    account: AccountState
    repeats: int = 0


def _without_balance(slot: _Slot) -> _Slot:
    return msgspec.structs.replace(slot, account=ErrorAccount(slot.account).checkpoint())


class StoredAccount:
    """Use it from the event loop. Until `sync` has succeeded, it has no controller."""

    def __init__(self, ledger: Ledger, scope: Scope, budget: float, replicas: bool) -> None:
        """`replicas`: other gateways may share the ledger, so δ is split among them."""
        self.budget = budget
        self.controller: AuditController | None = None
        self.repeats = 0
        """Cloud calls that asked a question again, and so belong to no decision."""
        self._ledger, self._scope, self._replicas = ledger, scope, replicas
        # A changed budget is a new promise, with an account of its own.
        self._name = f"autopilot/{budget}"
        self._owner = secrets.token_hex(8)
        self._others: list[_Slot] = []
        self._saved_at, self._saved_requests = 0.0, 0
        self._ever_opened = self._closed = False
        self._lock = asyncio.Lock()

    def differing(self, requests: int) -> tuple[int, float | None]:
        """The requests of all gateways, and the bound on the share that got a differing answer.

        `requests` is the ledger's count. Those that no stored account knows of, as after a crash,
        count as if they had spent their whole budget.
        """
        # A gateway may have taken a stopped one's balance since these were read.
        accounts = [ErrorAccount(_without_balance(slot).account) for slot in self._others]
        if self.controller is not None:
            accounts.append(self.controller.account)
        known = sum(each.requests for each in accounts)
        if not (requests := max(requests, known)):
            return 0, None
        differing = sum((each.differing_bound or 0) * each.requests for each in accounts)
        return requests, min((differing + self.budget * (requests - known)) / requests, self.budget)

    @property
    def all_repeats(self) -> int:
        return self.repeats + sum(slot.repeats for slot in self._others)

    async def sync(self) -> None:
        """Opens the account, or saves it if that is due. Raises Unavailable."""
        async with self._lock:
            if self._closed:
                return
            if self.controller is not None and not self.next_sync_in:
                await self._save(self.controller.account)
            if self.controller is None:
                slot = await asyncio.to_thread(self._claim)
                self.controller = AuditController(ErrorAccount(slot.account))
                self.repeats, self._ever_opened = slot.repeats, True
                await self._save(self.controller.account)

    async def aclose(self) -> None:
        """Stores the whole balance, for the next gateway that starts."""
        async with self._lock:
            self._closed = True
            if self.controller is not None:
                last = _Slot("", clock.now(), self.controller.account.close(), self.repeats)
                await asyncio.to_thread(self._replace_own, last)

    @property
    def next_sync_in(self) -> float:
        """The seconds until `sync` has work, if no request comes."""
        if self.controller is None or (account := self.controller.account).checkpoint_due:
            return 0.0
        # With no replicas, a gateway that starts takes the slot whatever its lease.
        renewal = LEASE_SECONDS / 3 if self._replicas else _LONE_RENEWAL_SECONDS
        wait = SAVE_SECONDS if account.requests != self._saved_requests else renewal
        return max(wait - abs(clock.now() - self._saved_at), 0.0)

    async def _save(self, account: ErrorAccount) -> None:
        slot = _Slot(self._owner, clock.now(), account.checkpoint(), self.repeats)
        if await asyncio.to_thread(self._replace_own, slot):
            account.stored(slot.account)
            self._saved_at, self._saved_requests = slot.saved, slot.account.requests
        else:
            log.warning("another gateway took over this one's error account; opening another")
            account.close()
            self.controller = None

    def _load(self) -> tuple[StateCell[list[_Slot]], list[_Slot]]:
        cell = StateCell(self._ledger, self._scope.state_name(self._name), list[_Slot])
        return cell, cell.load_or_discard() or self._former_slots()

    def _former_slots(self) -> list[_Slot]:
        """The slots under the cascade's former name, if the same model served under that name.

        The balance stays behind, since that name may serve again.
        """
        if self._scope.inherits is None:
            return []
        former = Scope(self._scope.edge_version, self._scope.inherits)
        slots = StateCell(
            self._ledger, former.state_name(self._name), list[_Slot]
        ).load_or_discard()
        if not slots or self._ledger.first_sequence(former, 0.0) is None:
            return []
        return list(map(_without_balance, slots))

    def _claim(self) -> _Slot:
        """Blocks. Returns the slot as it was, and leaves a checkpoint of it in the ledger."""
        while True:
            cell, slots = self._load()
            now = clock.now()
            free = [n for n, slot in enumerate(slots) if self._is_free(slot, now)]
            # Its own slot comes first: a claim that raised may still have been stored.
            index = min(free, key=lambda n: slots[n].owner != self._owner, default=len(slots))
            if index == len(slots):
                share = replica_share(index) if self._replicas or index else 1.0
                slots.append(_Slot("", now, ErrorAccount.new(self.budget, share).close()))
            found = slots[index]
            checkpoint = ErrorAccount(found.account).checkpoint()
            slots[index] = _Slot(self._owner, now, checkpoint, found.repeats)
            if cell.save(slots):
                self._others = slots[:index] + slots[index + 1 :]
                return found

    def _is_free(self, slot: _Slot, now: float) -> bool:
        # With no replicas, an owner that is found at the start has crashed. If it still runs, the
        # checkpoint holds none of its balance, so nothing is spent twice.
        crashed = not (self._replicas or self._ever_opened)
        return crashed or slot.owner in ("", self._owner) or now - slot.saved > LEASE_SECONDS

    def _replace_own(self, own: _Slot) -> bool:
        """Blocks. False if the slot is no longer this gateway's."""
        while True:
            cell, slots = self._load()
            others = [slot for slot in slots if slot.owner != self._owner]
            if len(others) == len(slots):
                return False
            if cell.save([own if slot.owner == self._owner else slot for slot in slots]):
                self._others = others
                return True
