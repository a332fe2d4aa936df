import asyncio
import threading

from keepgate.core.errors import Unavailable
from keepgate.ledger.recorder import Recorder
from support.clouds import until
from support.decisions import decision, sqlite_ledger


class Gate:
    """A ledger whose commits wait, or fail, when told to."""

    def __init__(self):
        self.open, self.entered = threading.Event(), threading.Event()
        self.failing, self.commits = False, []

    def append(self, decisions):
        self.entered.set()
        assert self.open.wait(60)
        if self.failing:
            raise Unavailable("disk full")
        self.commits.append(len(decisions))

    def note_lost(self, decisions):
        pass


def figures(recorder):
    return [family.samples[0].value for family in recorder.collect()]


async def test_callers_wait_for_their_commit_and_share_the_next():
    recorder = Recorder(ledger := Gate(), timeout=60)
    first = recorder.record([decision()])
    await asyncio.to_thread(ledger.entered.wait)
    rest = [recorder.record([decision()]) for _ in range(9)]
    assert not any(future.done() for future in [first, *rest])
    rest.pop().cancel()
    ledger.open.set()
    assert await asyncio.gather(first, *rest) == [True] * 9
    assert ledger.commits == [1, 9]
    await recorder.aclose()


async def test_while_the_ledger_fails_decisions_are_held_and_no_caller_waits():
    recorder = Recorder(ledger := Gate(), timeout=60)
    ledger.open.set()
    ledger.failing = True
    assert not await recorder.record([decision(), decision()])
    assert not recorder.record([later := decision()]).result()
    assert (figures(recorder), recorder.problem) == ([0, 0, 3], "disk full")
    assert recorder.find_held(later.id) is later
    assert not await recorder.stored_so_far(0.01)
    ledger.failing = False
    assert await recorder.stored_so_far(60)
    assert await recorder.record([decision()])
    assert (figures(recorder), sum(ledger.commits), recorder.held_bytes) == ([0, 1, 0], 4, 0)
    await recorder.aclose()


async def test_a_stalled_commit_lets_callers_go_and_only_what_overflows_is_lost(monkeypatch):
    monkeypatch.setattr("keepgate.ledger.recorder.MAX_HELD_BYTES", 3_500_000)
    recorder = Recorder(ledger := Gate(), timeout=0.05)
    first = recorder.record([decision()])
    await asyncio.to_thread(ledger.entered.wait)
    assert await asyncio.gather(first, recorder.record([decision()])) == [False, False]
    for size in [1_000_000] * 5 + [10]:
        assert not recorder.record([decision(input=b"x" * size)]).result()
    assert figures(recorder) == [2, 0, 6]
    ledger.open.set()
    await until(lambda: not recorder.held)
    assert (sum(ledger.commits), figures(recorder)) == (6, [2, 1, 0])
    await recorder.aclose()


async def test_closing_gives_up_on_a_dead_ledger_and_says_what_is_lost(monkeypatch, caplog):
    monkeypatch.setattr("keepgate.ledger.recorder.CLOSING_SECONDS", 0.01)
    recorder = Recorder(ledger := Gate(), timeout=60)
    ledger.open.set()
    ledger.failing = True
    await recorder.record([decision(), decision()])
    await recorder.aclose()
    assert "stopping with 2 decisions unrecorded: disk full" in caplog.text


async def test_a_value_that_the_database_refuses_does_not_block_the_queue(ledger):
    recorder = Recorder(ledger, timeout=60)
    groups = [[decision(edge_version="v1", time=None if n == 1 else 1.0)] for n in range(3)]
    assert await asyncio.gather(*map(recorder.record, groups)) == [True, False, True]
    assert figures(recorder) == [1, 1, 0]
    await recorder.aclose()


async def test_one_unstorable_decision_does_not_sink_its_group():
    recorder = Recorder(sqlite_ledger(), timeout=60)
    groups = [[decision(edge_prediction=object() if n == 5 else "cat")] for n in range(10)]
    assert await asyncio.gather(*map(recorder.record, groups)) == [n != 5 for n in range(10)]
    await recorder.aclose()


async def test_closing_commits_what_waits():
    recorder = Recorder(ledger := sqlite_ledger(), timeout=60)
    waiting = [recorder.record([decision()]) for _ in range(50)]
    await recorder.aclose()
    assert all(await asyncio.gather(*waiting)) and ledger.log_ends()[0] == 50
    assert not await recorder.record([decision()])
