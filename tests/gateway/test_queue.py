"""The wait for a slow edge model, and the memory that requests hold meanwhile."""

import asyncio
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from keepgate import AsyncCascade
from keepgate.core.errors import RequestError, Unavailable
from keepgate.core.memory import Caller, HeldBytes, MemoryBudget, RequestMemory
from keepgate.edge import batcher
from support.clouds import until
from support.echo_model import PLUGIN, EchoModel
from support.gateway import Gateway, eventually

MIB = 2**20
CONFIG = {"policy": {"low": 0.5, "high": 0.8}, "ledger": {"url": "sqlite:///:memory:"}}


class SlowModel(EchoModel):
    def run(self, prepared):
        time.sleep(0.11)
        return super().run(prepared)


async def test_a_wait_has_a_deadline_and_so_has_a_stuck_model(tmp_path, monkeypatch):
    gate, model = tmp_path / "gate", EchoModel()
    async with AsyncCascade(CONFIG | {"server": {"max_wait": "200ms"}}, model=model) as cascade:
        try:
            stuck = asyncio.create_task(cascade.predict({"until": str(gate)}))
            await until(gate.with_suffix(".reached").exists)
            with pytest.raises(Unavailable, match=r"server\.max_wait"):
                await cascade.predict([0, 1])
            assert not stuck.done()
            monkeypatch.setattr(batcher, "STUCK_SECONDS", 0)
            with pytest.raises(Unavailable, match="has not answered"):
                await stuck
        finally:
            monkeypatch.undo()
            gate.touch()


async def test_a_hopeless_wait_is_refused_at_once():
    config = CONFIG | {"edge": {"max_batch": 1}, "server": {"max_wait": "60s"}}
    async with AsyncCascade(config, model=(model := SlowModel())) as cascade:
        waiting = [asyncio.create_task(cascade.predict([0, 1])) for _ in range(1000)]
        await waiting[0]
        with pytest.raises(Unavailable, match=r"server\.max_wait"):
            await cascade.predict([0, 1])
        assert not waiting[-1].done()
        for call in waiting:
            call.cancel()
        await until(lambda: all(call.done() for call in waiting))
        await asyncio.sleep(2 * batcher.SWEEP_SECONDS)
        assert (await cascade.predict([0, 1])).prediction == "dog"
        assert sum(model.batches) < 100


async def test_one_stalled_turn_refuses_nobody():
    class Stalls(EchoModel):
        """The second turn stalls, and the third is still running when one more request comes."""

        def run(self, prepared):
            output = super().run(prepared)
            if len(self.batches) in (2, 3):
                time.sleep(0.4)
            return output

    config = CONFIG | {"edge": {"max_batch": 1}, "server": {"max_wait": "60s"}}
    async with AsyncCascade(config, model=(model := Stalls())) as cascade:
        model.batches.clear()
        await cascade.predict([0, 1])
        waiting = [asyncio.create_task(cascade.predict([0, 1])) for _ in range(300)]
        await until(lambda: len(model.batches) > 2)
        waiting.append(asyncio.create_task(cascade.predict([0, 1])))
        assert {reply.prediction for reply in await asyncio.gather(*waiting)} == {"dog"}


async def test_a_long_batch_takes_turns_with_other_callers():
    rows = [[1 - index / 100, index / 100] for index in range(16)]
    async with AsyncCascade(CONFIG | {"edge": {"max_batch": 2}}, model=SlowModel()) as cascade:
        long = asyncio.create_task(cascade.predict_batch([{"input": row} for row in rows]))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        await cascade.predict([0, 1])
        assert not long.done()
        assert [reply.edge.raw_confidence for reply in await long] == [row[0] for row in rows]


async def test_requests_an_iteration_behind_share_the_batch():
    async def predict_after(iterations):
        for _ in range(iterations):
            await asyncio.sleep(0)
        await cascade.predict([0, 1])

    async with AsyncCascade(CONFIG, model=(model := EchoModel())) as cascade:
        model.batches.clear()
        await asyncio.gather(*map(predict_after, [0, 0, 1, 2]))
    assert model.batches == [4]


async def test_a_batch_is_bounded_in_bytes():
    class Swelling(EchoModel):
        def prepare(self, example):
            return np.zeros(batcher.MAX_BATCH_BYTES // 4, np.uint8)

        def run(self, prepared):
            return super().run([[0, 1]] * len(prepared))

    async with AsyncCascade(CONFIG, model=(model := Swelling())) as cascade:
        assert len(await cascade.predict_batch([{"input": 1}] * 30)) == 30
    assert 1 < max(model.batches) <= 4


async def test_a_bad_item_late_in_a_batch_refuses_it_whole():
    async with AsyncCascade(CONFIG | {"edge": {"max_batch": 2}}, model=EchoModel()) as cascade:
        with pytest.raises(RequestError, match="item 5: this input is unreadable"):
            await cascade.predict_batch([{"input": [0, 1]}] * 5 + [{"input": "unreadable"}])
        assert sum((await cascade.stats())["decisions"].values()) == 0


def send_and_wait(gateway, request):
    body, caller = (
        json.dumps(request).encode(),
        socket.create_connection(("127.0.0.1", gateway.port)),
    )
    caller.sendall(b"POST /v1/predict HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
    return caller


def post(gateway, request):
    return httpx.post(f"{gateway.url}/v1/predict", json=request, trust_env=False, timeout=60)


@pytest.mark.slow
def test_work_whose_caller_left_is_skipped(tmp_path):
    gate = tmp_path / "gate"
    config = CONFIG | {"edge": {"plugin": PLUGIN}, "server": {"max_wait": "5m"}}
    with Gateway(tmp_path, config) as gateway, ThreadPoolExecutor() as pool:
        try:
            first = pool.submit(post, gateway, {"input": {"until": str(gate)}})
            eventually(gate.with_suffix(".reached").exists)
            inputs = [[0, 1]] * 99 + ["x" * 500_000]
            callers = [send_and_wait(gateway, {"input": each}) for each in inputs]
            eventually(lambda: gateway.metric("keepgate_pending_examples") == 101)
            for caller in callers:
                caller.close()
            eventually(lambda: gateway.metric("keepgate_pending_examples") == 1)
        finally:
            gate.touch()
        assert first.result().status_code == 200
        gateway.predict({"input": [0, 1]})
        assert sum(gateway.stats()["decisions"].values()) == 2


@pytest.mark.slow
def test_one_stuck_cascade_cannot_take_the_memory_of_another(tmp_path):
    gate, echo = tmp_path / "gate", {"policy": CONFIG["policy"], "edge": {"plugin": PLUGIN}}
    config = {"cascades": {"a": echo, "b": echo}, "server": {"max_body": "2MiB", "max_wait": "5m"}}
    large = {"input": "x" * (MIB - 100), "model": "a"}
    with Gateway(tmp_path, config) as gateway, ThreadPoolExecutor(9) as pool:
        try:
            held = [pool.submit(post, gateway, {"input": {"until": str(gate)}, "model": "a"})]
            eventually(gate.with_suffix(".reached").exists)
            held += [pool.submit(post, gateway, large) for _ in range(8)]
            eventually(lambda: gateway.metric("keepgate_pending_examples", cascade="a") == 9)
            assert "this model is overloaded" in post(gateway, large).json()["error"]
            assert post(gateway, large | {"model": "b"}).status_code == 200
        finally:
            gate.touch()
        assert [call.result().status_code for call in held] == [200] * 9
        assert post(gateway, large).status_code == 200


def test_large_requests_and_one_address_each_leave_room():
    def fill(address, size):
        with pytest.raises(Unavailable):
            while True:
                requests.append(RequestMemory(budget, Caller(address)))
                requests[-1].hold(size)
        return budget.held / budget.size

    budget, requests, one = MemoryBudget(), [], HeldBytes()
    assert [fill(one, MIB), fill(one, 1024), fill(HeldBytes(), 1024)] == [0.75, 0.875, 1]
    for request in requests:
        request.release()
        request.hold(1)
    assert budget.held == one.held == 0


@pytest.mark.slow
def test_sigterm_with_a_stuck_model_gives_503_and_exits_cleanly(tmp_path):
    gate = tmp_path / "gate"
    config = CONFIG | {"edge": {"plugin": PLUGIN}, "server": {"max_wait": "5m"}}
    with Gateway(tmp_path, config) as gateway, ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(post, gateway, {"input": {"until": str(gate)}}) for _ in range(8)]
        eventually(lambda: gateway.metric("keepgate_pending_examples") == 8)
        assert gateway.stop(signal.SIGTERM) == 0
        assert [call.result().status_code for call in calls] == [503] * 8
        assert "Traceback" not in gateway.log
