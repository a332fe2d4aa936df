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


def figures(recorder):
    return [family.samples[0].value for family in recorder.collect()]


async def test_callers_wait_for_their_commit_and_share_the_next():
    recorder = Recorder(ledger := Gate(), timeout=60)
    first = recorder.submit([decision()])
    await asyncio.to_thread(ledger.entered.wait)
    rest = [recorder.submit([decision()]) for _ in range(9)]
    assert not any(future.done() for future in [first, *rest])
    rest.pop().cancel()
    ledger.open.set()
    assert await asyncio.gather(first, *rest) == [True] * 9
    assert ledger.commits == [1, 9]
    await recorder.aclose()


async def test_failures_are_counted_and_it_recovers():
    recorder = Recorder(ledger := Gate(), timeout=60)
    ledger.open.set()
    ledger.failing = True
    assert not await recorder.record([decision(), decision()])
    assert (figures(recorder), recorder.problem) == ([2, 0], "disk full")
    ledger.failing = False
    assert await recorder.record([decision()])
    assert figures(recorder) == [2, 1]
    await recorder.aclose()


async def test_a_stalled_commit_lets_callers_go_and_a_bounded_backlog_waits(monkeypatch):
    monkeypatch.setattr("keepgate.ledger.recorder._MAX_BACKLOG", 3)
    recorder = Recorder(ledger := Gate(), timeout=0.05)
    first = recorder.submit([decision()])
    await asyncio.to_thread(ledger.entered.wait)
    assert await asyncio.gather(first, recorder.record([decision()])) == [False, False]
    assert [recorder.submit([decision()]).result() for _ in range(4)] == [False] * 4
    assert figures(recorder) == [2, 0]
    ledger.open.set()
    await until(lambda: len(ledger.commits) == 2)
    assert (ledger.commits, recorder.unrecorded) == ([1, 3], 2)
    await recorder.aclose()


async def test_one_unstorable_decision_does_not_sink_its_group():
    recorder = Recorder(sqlite_ledger(), timeout=60)
    groups = [[decision(edge_prediction=object() if n == 5 else "cat")] for n in range(10)]
    assert await asyncio.gather(*map(recorder.submit, groups)) == [n != 5 for n in range(10)]
    await recorder.aclose()


async def test_closing_commits_what_waits():
    recorder = Recorder(ledger := sqlite_ledger(), timeout=60)
    waiting = [recorder.submit([decision()]) for _ in range(50)]
    await recorder.aclose()
    assert all(await asyncio.gather(*waiting)) and ledger.log_ends()[0] == 50
    assert not await recorder.record([decision()])
