"""The error account against known truth, and its controller. All streams are synthetic."""

import math
from collections import deque

import msgspec
import numpy as np
import pytest

from keepgate_calibrators.audit_controller import AuditController
from keepgate_calibrators.error_account import (
    DELTA,
    MAX_HEADROOM,
    STAGES,
    AccountState,
    ErrorAccount,
    debit,
    replica_share,
)
from keepgate_loadtest.studies.autopilot.streams import STREAMS, Stream, steady

BUDGET = 0.05


def save(account):
    checkpoint = account.checkpoint()
    account.stored(checkpoint)
    return checkpoint


def funded(requests, share=1.0):
    account = ErrorAccount.new(BUDGET, share)
    for _ in range(requests):
        account.earn()
    save(account)
    return account


def test_the_stages_and_the_replicas_share_one_delta():
    assert sum(share for _, share in STAGES) == pytest.approx(1)
    assert sum(map(replica_share, range(10_000))) < 1
    reserves = ErrorAccount.new(BUDGET, 0.5).close().spent
    risks = [math.exp(-lam * reserve) for (lam, _), reserve in zip(STAGES, reserves, strict=True)]
    assert sum(risks) == pytest.approx(DELTA / 2)


def test_stored_accounts_keep_their_meaning():
    assert [lam for lam, _ in STAGES] == [0.16, 0.07, 0.028, 0.01]
    state = funded(1000).close()
    assert msgspec.json.decode(msgspec.json.encode(state), type=AccountState) == state
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        ErrorAccount(msgspec.structs.replace(state, version=2))


@pytest.mark.parametrize("chance", [0.16, 0.3, 0.9, 0.999])
def test_a_difference_is_a_fair_bet_in_every_stage(chance):
    debits = funded(1100).ask(chance)
    for (lam, _), amount in zip(STAGES, debits, strict=True):
        expected = (1 - chance) * math.exp(lam) + chance * math.exp(-lam * amount)
        assert expected == pytest.approx(1, abs=1e-12)
    assert sorted(debits, reverse=True) == debits


def test_the_smallest_chance_takes_the_whole_balance_until_the_audit_agrees():
    account = funded(800)
    before, chance = account.balance, account.min_chance
    assert debit(chance, account.lam) == pytest.approx(before)
    for refused in (0.99 * chance, math.nan):
        with pytest.raises(ValueError, match="cannot pay"):
            account.ask(refused)
    debits = account.ask(chance)
    assert account.min_chance == pytest.approx(1)
    account.settle(debits, agrees=True)
    assert account.balance == pytest.approx(before)
    account.settle(account.ask(chance), agrees=False)
    assert (account.balance, account.pending) == pytest.approx((0, 0), abs=1e-9)


def test_nothing_is_kept_unless_the_stored_state_allows_for_it():
    assert funded(400).min_chance == 1
    account = funded(1000)
    restored = ErrorAccount(account.close())
    assert account.min_chance == restored.min_chance == 1
    save(restored)
    assert restored.min_chance < 0.2
    while not restored.checkpoint_due:
        restored.earn()
    checkpoint = restored.checkpoint()
    assert (checkpoint.stage, restored.min_chance) == (1, 1)
    restored.stored(checkpoint)
    assert restored.min_chance < 1 - math.exp(-STAGES[0][0])


def test_good_traffic_saves_no_more_than_the_cap():
    account = funded(100_000)
    for _ in range(10_000):
        account.earn()
    assert account.balance == pytest.approx(400, abs=BUDGET)
    assert account.differing_bound == 0


def test_refunds_do_not_lift_the_balance_over_the_cap():
    account, in_flight = funded(100_000), []
    for _ in range(10):
        in_flight.append(account.ask(account.min_chance))
        for _ in range(10_000):
            account.earn()
    for debits in in_flight:
        account.settle(debits, agrees=True)
        assert account.balance == pytest.approx(account.cap)


@pytest.mark.parametrize("seed", range(20))
def test_a_checkpoint_of_any_age_restores_no_more_than_is_left(seed):
    random = np.random.default_rng(seed)
    account, pending = funded(int(random.choice([300, 900, 2000, 6000]))), []
    checkpoint = save(account)
    for action, size in random.random((1500, 2)).tolist():
        if action < 0.01:
            checkpoint = save(account)
        elif action < 0.1:
            pending.append(account.ask(account.min_chance ** min(2 * size, 1)))
        elif action < 0.2 and pending:
            account.settle(pending.pop(int(size * len(pending))), agrees=action < 0.19)
        else:
            account.earn()
        # What audits in flight owe is unknown at a crash, so they count as differences.
        for stage in range(checkpoint.stage, len(STAGES)):
            left = BUDGET * account.requests - account._spent[stage]
            assert BUDGET * checkpoint.requests - checkpoint.spent[stage] <= left + 1e-6


def breaks_promise(seed, *, requests=3000, replicas=1, delay=0, crash_every=0, reserve=1.0):
    """The worst controller on the worst traffic: it spends all it can, and every answer differs.

    Gives whether the budget was ever passed, whether the bound was, and the share served.
    """
    shares = [1.0] if replicas == 1 else list(map(replica_share, range(replicas)))
    states = [ErrorAccount.new(BUDGET, share).close() for share in shares]
    accounts = [
        ErrorAccount(msgspec.structs.replace(each, spent=[reserve * r for r in each.spent]))
        for each in states
    ]
    stored, flight = list(map(save, accounts)), deque()
    served, over_budget, over_bound = 0, False, False
    for count, coin in enumerate(np.random.default_rng(seed).random(requests).tolist(), 1):
        index = count % replicas
        if crash_every and count % crash_every == 0:
            accounts[index] = ErrorAccount(stored[index])
        account = accounts[index]
        if account.checkpoint_due or count % 97 == 0:
            stored[index] = save(account)
        # Waiting for a balance allows the rarest audits.
        chance = account.min_chance if account.balance * account.lam > 0.5 else 1
        if coin < chance:
            flight.append((count + delay, account, account.ask(chance)))
        else:
            account.keep()
            served += 1
            known = sum(each.requests for each in accounts)
            bound = sum((each.differing_bound or 0) * each.requests for each in accounts)
            over_budget |= served > BUDGET * count
            over_bound |= served > bound + BUDGET * (count - known) + 1e-9
        while flight and flight[0][0] <= count:
            _, owner, debits = flight.popleft()
            owner.settle(debits, agrees=False)
            owner.earn()
    return over_budget, over_bound, served / requests


@pytest.mark.slow
@pytest.mark.parametrize(
    "world",
    [{}, {"delay": 64}, {"crash_every": 450}, {"replicas": 2, "requests": 5000}],
    ids=["plain", "in flight", "crashes", "replicas"],
)
def test_the_promise_holds_against_the_worst_controller(world):
    over_budget, over_bound, served = np.mean([breaks_promise(s, **world) for s in range(200)], 0)
    assert over_budget <= over_bound <= DELTA
    assert served > 0.2 * BUDGET


def test_that_simulation_breaks_an_account_with_no_reserve():
    assert np.mean([breaks_promise(seed, reserve=0)[0] for seed in range(40)]) > 3 * DELTA


def controlled(stream, seed=0, delay=0):
    """Which requests are kept, if the raw confidence is taken as calibrated."""
    account, flight, kept = ErrorAccount.new(BUDGET), deque(), []
    controller = AuditController(account)
    coins = np.random.default_rng([seed, 1]).random(len(stream.differs))
    columns = (stream.confidence, stream.differs, stream.fails, coins)
    for count, row in enumerate(zip(*(each.tolist() for each in columns), strict=True)):
        confidence, differs, fails, coin = row
        if account.checkpoint_due:
            save(account)
        chance = controller.chance(confidence)
        assert chance == 1 or confidence >= controller.high
        kept.append(coin >= chance)
        if kept[-1]:
            account.keep()
        else:
            flight.append((count + delay, account.ask(chance), differs, fails))
        while flight and flight[0][0] <= count:
            _, debits, differs, fails = flight.popleft()
            account.settle(debits, not (differs or fails))
            if not fails:
                account.earn()
    return np.array(kept), controller


@pytest.mark.slow
@pytest.mark.parametrize("name", STREAMS)
def test_the_controller_keeps_the_promise_with_a_confidence_that_misleads_it(name):
    broken = 0
    for seed in range(40):
        stream = STREAMS[name](np.random.default_rng(seed), 4000)
        kept, _ = controlled(stream, seed)
        answered = np.cumsum(kept | ~stream.fails)
        broken += (np.cumsum(kept & stream.differs) > BUDGET * answered).any()
        assert kept.mean() > 0.03
    assert broken <= DELTA * 40


@pytest.mark.parametrize(("delay", "least"), [(0, 0.7), (200, 0.65)])
def test_the_controller_comes_near_the_best_threshold(delay, least):
    """With no audits and in hindsight, 85% could be kept."""
    kept, controller = controlled(steady(np.random.default_rng(0), 30_000), delay=delay)
    assert kept[15_000:].mean() > least
    sure, unsure = controller.chance(0.999), controller.chance(controller.high + 0.02)
    assert sure < unsure < 1


def test_many_audits_in_flight_raise_the_cap_only_while_they_last():
    never = np.zeros(60_000, bool)
    stream = Stream(confidence=np.full(len(never), 0.999), differs=never, fails=never)
    kept, controller = controlled(stream, delay=1000)
    account = controller.account
    assert kept[-10_000:].mean() > 0.9
    assert account.cap < account.balance <= account.cap + MAX_HEADROOM
    account.settle([0, 0, 0, account.pending], agrees=True)
    for _ in range(10_000):
        controller.chance(None)
        account.earn()
    assert account.balance == pytest.approx(account.cap)


@pytest.mark.parametrize("confidence", [None, math.nan, 0.49, -1.0])
def test_an_answer_with_no_usable_confidence_is_never_kept(confidence):
    controller = AuditController(funded(50_000))
    assert {controller.chance(confidence) for _ in range(100)} == {1}
    assert controller.chance(1.0) < 0.02
