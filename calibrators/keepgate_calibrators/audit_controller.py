"""Spends an error account's balance: the `high` threshold, and each request's chance of an audit.

An answer's risk is 1 minus its calibrated confidence. For a price μ, the chance p that minimises
p + μ × risk × p × debit(p) gives the fewest cloud calls for what it spends. The price is set so
that recent traffic would spend at a rate that grows with the balance. The promise rests on the
account alone: a mistake here only costs cloud calls.
"""

import math
from functools import cache

import numpy as np

from keepgate_calibrators.error_account import ErrorAccount, chance_for, debit
from keepgate_calibrators.scores import Floats

_MAX_RISK = 0.5
"""An answer that more likely differs than agrees is never kept."""
_BINS_PER_LOG = 16
_BINS = 128
"""Risks are counted in bins, from `_MAX_RISK` down. Each is 6% lower than the one before."""
_SPARE_PRICES = 64
"""Prices so low that even the riskiest bin is kept, with ever fewer audits."""
_RISKS = _MAX_RISK * np.exp(-(np.arange(_BINS) + 0.5) / _BINS_PER_LOG)
_UPDATE_EVERY = 16
_MEMORY = 400
"""About this many recent requests stand for the traffic."""
_TARGET = 2.2
"""The balance to hold, in square roots of what has been earned. There, spending equals earning."""
_MAX_TARGET = 0.75
"""As a share of the cap."""
_PENDING_AUDITS = 30
"""When audits in flight hold the whole balance, each is kept small enough for this many to fit."""
_HEADROOM = 4
"""The cap is raised by this many times what audits in flight usually hold."""
_GAIN = 0.7
"""The rate of spending goes with this power of the balance."""
_REFUNDED = 0.2
"""Audits are planned as if λ were smaller by this share, as the next stage books them for less."""
_CAUTION = 0.2
"""Audits are planned as if λ were larger by this over the balance, so that no one difference takes
most of the balance. With none left, even the safest answers would have to go to the cloud."""


class AuditController:
    def __init__(self, account: ErrorAccount) -> None:
        self.account = account
        self.high = math.inf
        """Every answer under this confidence goes to the cloud."""
        self._chances: list[float] = []
        self._first_kept = _BINS
        """The riskiest bin that may be kept. Under zero, all may be, with fewer audits."""
        self._counts = np.zeros(_BINS + 1)
        self._new_bins: list[int] = []
        self._usual_pending = self._least_chance = 0.0

    def chance(self, confidence: float | None) -> float:
        """The chance of asking the cloud. Call it once for each request that may be sent there.

        `confidence` is calibrated. Give None for an answer that must not be kept.
        """
        if len(self._new_bins) >= _UPDATE_EVERY:
            self._update()
        if confidence is None or not confidence >= 1 - _MAX_RISK:
            self._new_bins.append(_BINS)
            return 1.0
        index = int(_BINS_PER_LOG * math.log(_MAX_RISK / max(1 - confidence, 1e-9)))
        index = min(index, _BINS - 1)
        self._new_bins.append(index)
        if index < self._first_kept:
            return 1.0
        return max(
            self._chances[index - self._first_kept], self._least_chance, self.account.min_chance
        )

    def _update(self) -> None:
        self._counts *= 1 - _UPDATE_EVERY / _MEMORY
        self._counts += np.bincount(self._new_bins, minlength=_BINS + 1)
        self._new_bins.clear()
        account = self.account
        # Most pending audits will agree, so the price counts them in. The target grows to match.
        balance = account.balance + account.pending
        self._usual_pending += (account.pending - self._usual_pending) * _UPDATE_EVERY / _MEMORY
        account.headroom = _HEADROOM * self._usual_pending
        if balance < 1:
            self._first_kept, self.high = _BINS, math.inf
            return
        largest_debit = balance**2 / (_PENDING_AUDITS * max(self._usual_pending, 1e-9))
        self._least_chance = min(chance_for(largest_debit, account.lam), 0.5)
        # Rounded to a power of √2, so that few plans are ever computed.
        self._chances, costs = _plan(account.lam, 2 ** (round(2 * math.log2(balance)) / 2))
        earned = account.budget * account.requests
        target = min(_TARGET * math.sqrt(earned), _MAX_TARGET * account.cap) + self._usual_pending
        allowed = account.budget * (balance / target) ** _GAIN * self._counts.sum()
        # What recent traffic would spend at each price, from the highest price down.
        spending = np.convolve((self._counts[:_BINS] * _RISKS)[::-1], costs)[: len(costs)]
        first = self._first_kept = _BINS - int(np.searchsorted(spending, allowed, side="right"))
        risk = _MAX_RISK * math.exp(-max(first, 0) / _BINS_PER_LOG)
        self.high = 1 - risk if first < _BINS else math.inf


@cache
def _plan(lam: float, balance: float) -> tuple[list[float], Floats]:
    """For a risk so many bins under the threshold: the best chance, and chance × debit."""
    planned = (1 - _REFUNDED) * lam + _CAUTION / balance
    options = np.geomspace(-1.05 * math.expm1(-max(planned, lam)), 1, 200).tolist()
    cost = np.array([chance * debit(chance, planned) for chance in options])
    steps = np.arange(_BINS + _SPARE_PRICES)
    priced_risk = np.exp(-(steps + 0.5) / _BINS_PER_LOG) * planned / math.expm1(planned)
    chances = [options[each] for each in np.argmin(options + priced_risk[:, None] * cost, axis=1)]
    return chances, np.array([chance * debit(chance, lam) for chance in chances])
