"""The audit queue, over a real ledger."""

import asyncio
import contextlib
import time

import pytest

from keepgate.cloud.audits import Auditor
from keepgate.cloud.protocol import CloudFailure, CloudRequest
from keepgate.cloud.settings import AuditSettings
from keepgate.core.errors import Unavailable
from support.clouds import StubBackend, link_to, until
from support.decisions import decision, sqlite_ledger

DOWN = CloudFailure("cloud_unreachable", retryable=True)


class Queue:
    """An auditor, with the request path's part played by `add`."""

    def __init__(self, link, ledger, **settings):
        self.link, self.ledger = link, ledger
        self.auditor = Auditor(link, ledger, AuditSettings(rate=1, **settings))

    def add(self, count=1, input_json=b'"x"', **fields):
        kept = [decision(cloud_drawn=True, cloud_chance=1.0) for _ in range(count)]
        for one in kept:
            one.audit_request = self.auditor.admit(CloudRequest(one.id, input_json, **fields))
        self.ledger.append(kept)
        self.auditor.wake()
        return [one.id for one in kept]

    def answers(self, ids):
        return [self.ledger.get(id).cloud_prediction for id in ids]

    async def emptied(self):
        await until(lambda: self.ledger.audit_backlog()[0] == self.auditor.health()["queued"] == 0)

    @contextlib.asynccontextmanager
    async def running(self):
        task = asyncio.create_task(self.auditor.run())
        try:
            yield self
        finally:
            task.cancel()
            await asyncio.wait([task])


@pytest.fixture
def ledger():
    # Its clock runs fast, so that the lease on a failed audit is soon over.
    with contextlib.closing(sqlite_ledger(clock=lambda: time.time() * 1000)) as ledger:
        yield ledger


async def test_the_cloud_gets_the_original_request_and_its_answer_is_stored(ledger):
    backend = StubBackend()
    fields = {"messages": [{"role": "user"}], "tools": [{"name": "a"}], "via": ("here",)}
    async with link_to(backend, ledger) as link, Queue(link, ledger).running() as queue:
        [id] = queue.add(input_json=b"[1, 2.50]", **fields)
        await queue.emptied()
    assert backend.requests == [CloudRequest(id, b"[1, 2.50]", **fields)]
    assert queue.answers([id]) == ["cloud"]


async def test_new_audits_are_not_held_to_the_catch_up_pace(ledger):
    async with (
        link_to(StubBackend(), ledger) as link,
        Queue(link, ledger, catch_up_per_second=0.001).running() as queue,
    ):
        ids = queue.add(300)
        await queue.emptied()
    assert queue.answers(ids) == ["cloud"] * 300


async def test_in_an_outage_the_queue_keeps_its_cap_and_later_drains_gently(ledger):
    backend = StubBackend(DOWN)
    async with (
        link_to(backend, ledger) as link,
        Queue(link, ledger, max_queue="3KB", catch_up_per_second=20).running() as queue,
    ):
        ids = []
        for _ in range(10):
            ids += queue.add(10, b'"%s"' % (b"x" * 77))
            await asyncio.sleep(0.02)
            assert ledger.audit_backlog()[1] <= 3000
        await until(lambda: len(backend.requests) >= 3)
        assert ledger.audit_backlog() == (30, 3000)
        backend.answer, healed = "cloud", time.monotonic()
        await queue.emptied()
        # A second's worth may go at once.
        assert time.monotonic() - healed >= (30 - 20 - 1) / 20
        assert queue.answers(ids) == ["cloud"] * 30 + [None] * 70
        assert queue.auditor.health()["dropped"]["queue_full"] == 70
        [later] = queue.add()
        await until(lambda: queue.answers([later]) == ["cloud"])


async def test_a_new_process_keeps_the_cap_and_resumes_what_was_in_flight(ledger):
    stuck = StubBackend(delay=60)
    async with link_to(stuck, ledger) as link, Queue(link, ledger).running() as queue:
        ids = queue.add(3)
        await until(lambda: stuck.requests)
    async with link_to(StubBackend(), ledger) as link:
        queue = Queue(link, ledger, max_queue=ledger.audit_backlog()[1])
        ids += queue.add()
        async with queue.running():
            await queue.emptied()
    assert queue.answers(ids) == ["cloud", "cloud", "cloud", None]


@pytest.mark.parametrize("reason", ["cloud_rejected", "cloud_error"])
async def test_an_audit_that_alone_keeps_failing_is_dropped(ledger, reason):
    backend = StubBackend(lambda r: CloudFailure(reason) if r.input_json == b"0" else "cloud")
    async with link_to(backend, ledger) as link, Queue(link, ledger).running() as queue:
        [poison] = queue.add(input_json=b"0")

        async def dropped():
            await link.ask(CloudRequest("other", b"1"), False)
            return queue.auditor.health()["dropped"]["no_answer"]

        await until(dropped)
    assert (queue.answers([poison]), ledger.audit_backlog()[0]) == ([None], 0)


async def test_retry_after_stops_audits_too(ledger):
    backend = StubBackend(CloudFailure("cloud_rate_limited", retryable=True, retry_after=3600))
    async with link_to(backend, ledger) as link, Queue(link, ledger).running() as queue:
        queue.add(20)
        await until(lambda: backend.requests)
        await asyncio.sleep(0.5)
    assert (len(backend.requests), ledger.audit_backlog()[0]) == (1, 20)


async def test_with_no_budget_no_input_is_stored(ledger):
    async with link_to(StubBackend(), ledger, max_share=0) as link:
        queue = Queue(link, ledger)
        queue.add()
    assert (ledger.audit_backlog()[0], queue.auditor.health()["dropped"]["no_cloud"]) == (0, 1)


async def test_an_answer_outlasts_a_failed_write_and_is_not_asked_for_twice(ledger, monkeypatch):
    def fail_once(answers):
        monkeypatch.undo()
        raise Unavailable("the disk is full")

    backend = StubBackend()
    monkeypatch.setattr(ledger, "finish_audits", fail_once)
    async with link_to(backend, ledger) as link, Queue(link, ledger).running() as queue:
        ids = queue.add()
        await queue.emptied()
    assert (queue.answers(ids), len(backend.requests)) == (["cloud"], 1)


async def test_a_damaged_audit_is_dropped_and_a_newer_one_is_left_alone(caplog):
    with contextlib.closing(sqlite_ledger()) as ledger:
        ledger.append([decision(audit_request=b"{"), decision(audit_request=b'{"format": 99}')])
        backend = StubBackend()
        async with link_to(backend, ledger) as link, Queue(link, ledger).running():
            await until(lambda: "a newer keepgate" in caplog.text)
        assert (ledger.audit_backlog()[0], backend.requests) == (1, [])
