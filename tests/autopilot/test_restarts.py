"""The error account across restarts, kill -9 and replicas. All traffic here is synthetic."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import pytest

from keepgate.autopilot import account as stored_accounts
from keepgate.autopilot.account import StoredAccount
from keepgate.cascade import setup
from keepgate.core.decision import Scope
from keepgate.core.errors import Unavailable
from keepgate.service import Service
from support.autopilot import BUDGET, autopiloted, count
from support.clouds import FaultyCloud, hang, reply
from support.decisions import sqlite_ledger
from support.gateway import Gateway, eventually, own, write_config
from support.postgres import Postgres

CAT, DOG = reply({"prediction": "cat"}), reply({"prediction": "dog"})


def send(gateway, requests):
    batches = [gateway.batch([own("cat", 0.99)] * 20) for _ in range(requests // 20)]
    return [each["outcome"] for batch in batches for each in batch]


def warm_up(gateway):
    """Sends until most is kept, which depends on the gateway's own coin. Returns the count."""
    sent = len(send(gateway, 500))
    while send(gateway, 100).count("kept") <= 50:
        sent += 100
        assert sent < 5000
    return sent + 100


def charged(account):
    return account["differing_bound"] * account["requests"]


async def test_a_clean_restart_keeps_the_balance_and_the_counts(tmp_path):
    async with autopiloted(tmp_path) as rig:
        await rig.send(400)
        before = await rig.account()
    async with autopiloted(tmp_path) as rig:
        assert before["balance"] > 0
        # The stop learned from the last few answers.
        before["learning"]["answers"] = before["cloud_calls"]
        assert await rig.account() == before


async def test_a_new_budget_is_a_new_account(tmp_path):
    async with autopiloted(tmp_path) as rig:
        await rig.send(400)
    async with autopiloted(tmp_path, autopilot={"budget": 0.1}) as rig:
        account = await rig.account()
        assert (account["requests"], account["differing_bound"]) == (0, None)
        assert account["balance"] < 0


async def test_only_the_same_model_goes_on_with_a_flat_configs_account(tmp_path):
    async with autopiloted(tmp_path) as rig:
        await rig.send(400)
    with FaultyCloud(CAT) as cloud:
        same = {"autopilot": {"budget": BUDGET}, "cloud": {"url": cloud.url}}
        config = {"cascades": {"other": same | {"edge": {"version": "2"}}, "same": same}}
        service = Service.from_path(write_config(tmp_path / "keepgate.yaml", config))
        await service.start()
        other, same = [(await service.stats(name))["autopilot"] for name in config["cascades"]]
        await service.aclose()
    assert (other["requests"], other["differing_bound"]) == (0, None)
    assert other["balance"] < 0
    # The flat config can still spend the balance, if it comes back.
    assert (same["requests"], same["balance"]) == (400, pytest.approx(0))


@pytest.fixture
def as_replicas(monkeypatch):
    """Gateways on one SQLite file divide the account as they do on PostgreSQL."""
    monkeypatch.setattr(setup, "StoredAccount", lambda *own, replicas: StoredAccount(*own, True))


async def test_a_replicas_bound_covers_a_balance_that_another_has_just_taken(
    tmp_path, as_replicas, monkeypatch
):
    async with autopiloted(tmp_path) as idle:
        async with autopiloted(tmp_path) as stopped:
            await stopped.send(500)
        monkeypatch.setattr(stored_accounts, "SAVE_SECONDS", 0)
        await idle.send(10)
        async with autopiloted(tmp_path) as started:
            await started.send(100, "dog")
            # Neither knows how many of the other's requests were kept.
            assert charged(await idle.account()) > charged(await started.account()) - 11 * BUDGET


@pytest.mark.slow
async def test_a_replica_that_is_cut_off_and_loses_its_slot_goes_on(
    tmp_path, as_replicas, monkeypatch
):
    async with autopiloted(tmp_path) as first:
        await first.send(400)
        account = first.autopilot.account
        async with account._lock:
            # It can no longer save its slot, and another takes it.
            with monkeypatch.context() as patch:
                patch.setattr(account, "sync", lambda: asyncio.sleep(0))
                patch.setattr(stored_accounts, "LEASE_SECONDS", 0)
                async with autopiloted(tmp_path) as second:
                    assert (await second.account())["balance"] <= 1e-9
                    changed = await first.send(100, "dog") + await second.send(100, "dog")
        monkeypatch.setattr(stored_accounts, "SAVE_SECONDS", 0)
        assert count((await first.send(400))[-100:], "kept") > 20
        shown = await first.account()
        assert shown["requests"] == 1000
        assert 0 < count(changed, "kept") <= charged(shown)


async def test_a_claim_whose_reply_was_lost_gives_no_second_slot(monkeypatch):
    def saves_and_fails(*arguments):
        save(*arguments)
        raise Unavailable("the connection was lost")

    with closing(sqlite_ledger()) as ledger:
        first, second = (StoredAccount(ledger, Scope(""), BUDGET, True) for _ in range(2))
        await first.sync()
        save = ledger.save_state
        with monkeypatch.context() as patch, pytest.raises(Unavailable):
            patch.setattr(ledger, "save_state", saves_and_fails)
            await second.sync()
        await first.aclose()
        await second.sync()
        for _ in range(400):
            second.controller.account.earn()
        await second.aclose()
        await (third := StoredAccount(ledger, Scope(""), BUDGET, True)).sync()
        assert third.differing(0)[0] == 400


@pytest.mark.parametrize("replicas", [False, True])
async def test_no_balance_is_ever_held_by_two_gateways(replicas, monkeypatch):
    def balance(each):
        return each.controller.account.balance

    with closing(sqlite_ledger()) as ledger:
        first, *later = (StoredAccount(ledger, Scope(""), BUDGET, replicas) for _ in range(4))
        await first.sync()
        for _ in range(400):
            first.controller.account.earn()
        # Moves on to the stage that the next owner would, whose balance is another.
        first.controller.account.checkpoint()
        await first.aclose()
        await asyncio.gather(*(each.sync() for each in later))
        monkeypatch.setattr(stored_accounts, "SAVE_SECONDS", 0)
        held = [max(balance(each), 0) for each in later if each.controller]
        assert balance(first) > 1
        assert sum(held) <= balance(first) + 1e-9
        # Those that lost their slot find another, and then all three stay.
        for _ in range(2):
            for each in later:
                if each.controller:
                    each.controller.account.earn()
                await each.sync()
        controllers = [each.controller for each in later]
        for each in later:
            each.controller.account.earn()
            await each.sync()
        assert [each.controller for each in later] == controllers


@pytest.mark.slow
def test_kill_9_with_audits_in_flight_gains_nothing(tmp_path):
    with FaultyCloud(CAT) as cloud, ThreadPoolExecutor(1) as pool:
        config = {"autopilot": {"budget": BUDGET}, "cloud": {"url": cloud.url, "deadline": "60s"}}
        gateway, answered = Gateway(tmp_path, config), 0
        with gateway:
            for _ in range(2):
                answered += warm_up(gateway)
                rich = gateway.stats()["autopilot"]
                cloud.behave(hang)
                body = {"items": [own("cat", 0.99)] * 1000}
                url = f"{gateway.url}/v1/predict/batch"
                waiting = pool.submit(httpx.post, url, json=body, timeout=60, trust_env=False)
                eventually(lambda: gateway.metric("keepgate_cloud_in_flight") > 0)
                before = gateway.stats()["autopilot"]
                assert charged(before) > charged(rich)
                gateway.stop(signal.SIGKILL)
                with suppress(httpx.HTTPError):
                    waiting.result()
                cloud.behave(CAT)
                after = gateway.start().stats()["autopilot"]
                assert after["balance"] <= min(before["balance"], 1e-9) + 1e-9
                assert after["requests"] >= answered
                assert before["differing_bound"] * 0.99 <= after["differing_bound"] <= BUDGET


@pytest.mark.slow
def test_two_replicas_on_postgresql_hold_one_promise_when_one_is_killed(tmp_path):
    with Postgres() as postgres, FaultyCloud(CAT) as cloud:
        config = {
            "autopilot": {"budget": BUDGET},
            "cloud": {"url": cloud.url, "deadline": "60s"},
            "ledger": {"url": postgres.new_database(), "timeout": "30s"},
        }
        with Gateway(tmp_path / "a", config) as a, Gateway(tmp_path / "b", config) as b:
            first, second = (each.stats()["autopilot"]["balance"] for each in (a, b))
            # Each has a share of δ, and so a reserve, of its own.
            assert second < first < 0
            requests = warm_up(a) + warm_up(b) + 600
            cloud.behave(DOG)
            differing = sum(send(each, 100).count("kept") for each in (a, b))
            a.stop(signal.SIGKILL)
            assert a.start().stats()["autopilot"]["balance"] <= 1e-9
            differing += sum(send(each, 200).count("kept") for each in (a, b))
            for each in (a, b):
                account = each.stats()["autopilot"]
                assert account["requests"] == requests
                assert account["cloud_calls"] <= len(cloud.calls)
                assert 0 < differing / requests <= account["differing_bound"] <= BUDGET
                assert "Traceback" not in each.log
