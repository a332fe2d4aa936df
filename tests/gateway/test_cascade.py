import asyncio
import json
import math
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from keepgate import (
    AsyncCascade,
    Cascade,
    CloudFailure,
    ConfigError,
    KeepgateError,
    RequestError,
    Unavailable,
    UnknownDecision,
)
from keepgate_models import ModelOutput
from support.clouds import StubBackend, until
from support.echo_model import EchoModel

SURE, UNSURE, GUESS = [0.1, 0.9], [0.3, 0.7], [0.45, 0.55]


@pytest.fixture
def config(tmp_path):
    return {"policy": {"low": 0.6, "high": 0.8}, "ledger": {"url": f"sqlite:///{tmp_path}/l.db"}}


def test_all_four_outcomes(config):
    cloud = StubBackend("cat")
    with Cascade(config, model=EchoModel(), cloud=cloud) as cascade:
        kept, escalated = cascade.predict(SURE), cascade.predict(UNSURE)
        cloud.answer = CloudFailure("cloud_timeout")
        fallback, abstained = cascade.predict(UNSURE), cascade.predict(GUESS)
        assert cascade.stats()["decisions"] == dict.fromkeys(
            ["kept", "escalated", "fallback", "abstained"], 1
        )
    shown = [
        (r.outcome, r.prediction, r.confidence) for r in (kept, escalated, fallback, abstained)
    ]
    assert shown == [
        ("kept", "dog", 0.9),
        ("escalated", "cat", None),
        ("fallback", "dog", 0.7),
        ("abstained", None, None),
    ]
    assert (abstained.reason, abstained.escalation_reason) == ("cloud_timeout", "low_confidence")
    assert abstained.edge.prediction == "dog"
    assert (cloud.requests[0].id, json.loads(cloud.requests[0].input_json)) == (
        escalated.id,
        UNSURE,
    )


def test_a_local_only_input_never_leaves_even_as_an_audit(config):
    cloud = StubBackend("cat")
    with Cascade(config | {"audit": {"rate": 1}}, model=EchoModel(), cloud=cloud) as cascade:
        replies = [cascade.predict(row, local_only=True) for row in (SURE, UNSURE, GUESS)]
        audited = cascade.predict(np.array([0.0, 1.0]))
        asyncio.run(until(lambda: cascade.decision(audited.id).cloud))
    assert [reply.outcome for reply in replies] == ["kept", "fallback", "abstained"]
    assert [request.input_json for request in cloud.requests] == [b"[0.0,1.0]"]


def test_an_own_answer_without_an_input_is_local_only(config):
    cloud = StubBackend()
    with Cascade(config, cloud=cloud) as cascade:
        reply = cascade.predict(edge={"prediction": 3, "confidence": 0.7})
    assert (reply.outcome, reply.reason, reply.prediction) == ("fallback", "local_only", 3)
    assert not cloud.requests


async def test_audits_and_reviews_are_drawn_at_their_rates(config):
    config |= {"audit": {"rate": 0.2}, "review": {"rate": 0.5}}
    async with AsyncCascade(config, model=EchoModel(), cloud=StubBackend()) as cascade:
        replies = await cascade.predict_batch([{"input": SURE}] * 1000)
        stored = list(cascade._service.ledger.scan())
    assert {(row.cloud_chance, row.review_chance) for row in stored} == {(0.2, 0.5)}
    # Six standard deviations: the draws are not seeded.
    assert abs(sum(row.cloud_drawn for row in stored) - 200) < 6 * math.sqrt(160)
    assert abs(sum(reply.review for reply in replies) - 500) < 6 * math.sqrt(250)


async def test_waiting_requests_share_a_batch_and_a_bad_one_harms_no_other(config):
    model = EchoModel()
    async with AsyncCascade(config, model=model, cloud=StubBackend("cat")) as cascade:
        inputs = [SURE, "unreadable", [0.95, 0.05], "crash", [math.nan, math.nan]]
        first, refused, second, crashed, nan = await asyncio.gather(
            *map(cascade.predict, inputs), return_exceptions=True
        )
    assert model.batches[0] == 4
    assert (first.prediction, first.confidence, second.confidence) == ("dog", 0.9, 0.95)
    assert str(refused) == "this input is unreadable; send two probabilities"
    assert (crashed.outcome, crashed.reason) == ("escalated", "edge_failed")
    assert (nan.outcome, nan.reason, nan.edge.confidence) == ("escalated", "no_confidence", None)


def test_a_batch_with_a_bad_item_is_refused_whole(config):
    with Cascade(config, model=EchoModel()) as cascade:
        with pytest.raises(RequestError, match="item 1: this input is unreadable"):
            cascade.predict_batch([{"input": SURE}, {"input": "unreadable"}])
        assert sum(cascade.stats()["decisions"].values()) == 0


async def test_a_reply_waits_for_its_commit(config, tmp_path):
    async with AsyncCascade(config, model=EchoModel()) as cascade:
        ledger, release, reached = cascade._service.ledger, threading.Event(), threading.Event()
        append = ledger.append
        ledger.append = lambda decisions: (reached.set(), release.wait(), append(decisions))
        reply = asyncio.create_task(cascade.predict(SURE))
        await until(reached.is_set)
        await cascade.stats()  # a whole later call ends first
        assert not reply.done()
        release.set()
        await reply
        with sqlite3.connect(tmp_path / "l.db") as outsider:
            assert outsider.execute("select count(*) from keepgate_decisions").fetchone() == (1,)


async def test_overload_is_refused_not_queued(config, tmp_path):
    gate = tmp_path / "gate"
    async with AsyncCascade(config | {"server": {"max_pending": 2}}, model=EchoModel()) as cascade:
        held = [asyncio.create_task(cascade.predict({"until": str(gate)})) for _ in range(2)]
        await until(gate.with_suffix(".reached").exists)
        with pytest.raises(Unavailable, match="overloaded"):
            await cascade.predict(SURE)
        gate.touch()
        await asyncio.gather(*held)
        assert (await cascade.predict(SURE)).outcome == "kept"


def test_the_last_label_wins_across_a_restart(config):
    with Cascade(config, model=EchoModel()) as cascade:
        cascade.predict(SURE, key=7)
        rows = cascade.predict_batch([{"input": SURE, "key": key} for key in ("a", 7, "c")])
    with Cascade(config, model=EchoModel()) as cascade:
        for label in ("dog", "dog"):
            cascade.feedback(rows[1].id, label)
        assert cascade.feedback(key="7", label=np.str_("cat")).accepted == 1
        with pytest.raises(UnknownDecision):
            cascade.feedback("nobody", "cat")
        truth = cascade.stats()["sources"]["truth"]
        assert (truth["labels"], truth["kept_error"]) == (1, 1.0)
        assert cascade.decision(rows[1].id).label == "cat"


@pytest.mark.parametrize(
    ("label", "meant"), [("Dog", "dog"), (" cat", "cat"), (1, "dog"), ("0", "cat")]
)
def test_a_nearly_right_label_is_refused_not_counted_wrong(config, label, meant):
    with Cascade(config, model=EchoModel()) as cascade:
        with pytest.raises(RequestError, match=f"did you mean '{meant}'"):
            cascade.feedback(cascade.predict(SURE).id, label)
        assert cascade.stats()["sources"]["truth"]["labels"] == 0


def test_a_class_that_the_model_lacks_counts_as_wrong_with_a_warning(config):
    with Cascade(config, model=EchoModel()) as cascade:
        receipt = cascade.feedback(cascade.predict(SURE).id, "bird")
        assert cascade.stats()["sources"]["truth"]["kept_error"] == 1
    assert "no class 'bird'" in receipt.warnings[0]


async def test_a_label_after_the_window_is_stored_with_a_warning(config):
    async with AsyncCascade(
        config | {"monitor": {"window": "100ms"}}, model=EchoModel()
    ) as cascade:
        reply = await cascade.predict(SURE)
        expiry = time.time() + 0.1
        await until(lambda: time.time() > expiry)
        assert "older than monitor.window" in (await cascade.feedback(reply.id, "cat")).warnings[0]
        assert (await cascade.decision(reply.id)).label == "cat"


def test_a_closed_cascade_says_so_and_leaves_no_thread(config):
    before = set(threading.enumerate())
    with Cascade(config, model=EchoModel()) as cascade:
        cascade.predict(SURE)
    with pytest.raises(KeepgateError, match="closed"):
        cascade.predict(SURE)
    asyncio.run(until(lambda: set(threading.enumerate()) <= before))


@pytest.mark.parametrize(("label", "meant"), [("1.0", "1"), ("00", "0")])
def test_another_spelling_of_a_numbered_class_is_refused(config, label, meant):
    with Cascade(config | {"edge": {"labels": [0, 1]}}) as cascade:
        reply = cascade.predict(edge={"prediction": 1, "confidence": 0.9})
        with pytest.raises(RequestError, match=f"did you mean '{meant}'"):
            cascade.feedback(reply.id, label)


@pytest.mark.parametrize(("label", "cause"), [("", "blank"), (" ", "blank"), ("x" * 5000, "over")])
def test_a_blank_or_endless_label_is_refused_not_counted_wrong(config, label, cause):
    with Cascade(config, model=EchoModel()) as cascade, pytest.raises(RequestError, match=cause):
        cascade.feedback(cascade.predict(SURE).id, label)


def test_an_own_answer_may_hold_numpy_values(config):
    edge = {"prediction": np.int64(3), "confidence": np.float32(0.875)}
    with Cascade(config) as cascade:
        replies = [
            cascade.predict(edge=edge, key=np.int64(7)),
            *cascade.predict_batch([{"edge": edge}]),
        ]
        assert cascade.decision(replies[0].id).key == "7"
    assert [(r.prediction, r.confidence, r.outcome) for r in replies] == [(3, 0.875, "kept")] * 2


@pytest.mark.parametrize(
    "output",
    [
        ModelOutput([], np.array([])),
        ModelOutput(["cat", "dog"], np.array([0.9, 0.9])),
        ModelOutput(["cat"], np.array([30.0])),
        ModelOutput([["cat", "dog"]], np.array([0.9])),
    ],
)
def test_an_own_model_that_breaks_the_protocol_is_never_kept(config, output):
    model = EchoModel()
    with Cascade(config, model=model) as cascade:
        model.run = lambda prepared: output
        assert cascade.predict(SURE).escalation_reason == "edge_failed"
        model.run = lambda prepared: ModelOutput([np.str_("cat")], [0.9])
        assert cascade.predict(SURE).outcome == "kept"


def test_an_own_model_that_cannot_be_used_is_refused_by_name(config):
    with pytest.raises(ConfigError, match="ProbabilityModel"):
        Cascade(config, model=object())
    with pytest.raises(ConfigError, match=r"edge\.labels differ"):
        Cascade(config | {"edge": {"labels": ["dog", "cat"]}}, model=EchoModel())


def test_closing_lets_a_call_from_another_thread_finish(config, tmp_path):
    gate = tmp_path / "gate"
    cascade = Cascade(config, model=EchoModel())
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(cascade.predict, {"until": str(gate)})
        asyncio.run(until(gate.with_suffix(".reached").exists))
        threading.Timer(0.3, gate.touch).start()
        cascade.close()
    with Cascade(config, model=EchoModel()) as reopened:
        assert reopened.decision(reply.result().id).outcome == "kept"


@pytest.mark.parametrize("steady", [True, False])
async def test_only_a_model_known_to_be_quick_runs_on_the_event_loop(config, steady):
    on_the_loop = []

    class Timed(EchoModel):
        def run(self, prepared):
            on_the_loop.append(threading.current_thread() is threading.main_thread())
            end = time.thread_time() + (0.02 if prepared == [UNSURE] else 0)
            while time.thread_time() < end:
                pass
            return super().run(prepared)

    Timed.steady = steady
    async with AsyncCascade(config, model=Timed()) as cascade:
        for example in [UNSURE] * 3 + [SURE] * 20:
            await cascade.predict(example)
    assert not any(on_the_loop[:4])
    assert any(on_the_loop[4:]) == steady


async def test_a_label_for_a_decision_behind_a_stalled_commit_is_put_off_not_lost(config):
    config["ledger"]["timeout"] = "200ms"
    async with AsyncCascade(config, model=EchoModel()) as cascade:
        service, release = cascade._service, threading.Event()
        append = service.ledger.append
        service.ledger.append = lambda decisions: (release.wait(), append(decisions))
        try:
            reply = await cascade.predict(SURE)
            with pytest.raises(Unavailable):
                await cascade.feedback(reply.id, "dog")
        finally:
            release.set()
        await until(lambda: service.ledger.get(reply.id))
        assert (await cascade.feedback(reply.id, "dog")).accepted == 1
