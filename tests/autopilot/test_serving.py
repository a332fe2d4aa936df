"""Autopilot through the request path. All traffic here is synthetic."""

import asyncio
import json
import threading

import numpy as np
import pytest

from keepgate import AsyncCascade
from keepgate.autopilot.autopilot import MAX_REPEATS
from keepgate.cascade.setup import load
from keepgate.cloud.protocol import CloudFailure
from keepgate.config.load import validate_file
from keepgate.core.errors import ConfigError, RequestError, Unavailable
from keepgate.core.messages import FeedbackRequest, PredictRequest, reply_to
from support.autopilot import BUDGET, autopiloted, count, told
from support.chat import ChatMock, answering, chat_config, says, waits_for, whole
from support.clouds import until
from support.commands import refusal, succeed
from support.detectors import box
from support.gateway import Gateway, eventually, write_config
from support.learning import NAMES, blobs
from support.onnx_models import echo_model, linear_model
from support.toolcalls import call

PLUGIN = {"kind": "plugin"}


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"autopilot": {}}, "autopilot.budget is missing"),
        ({"autopilot": {"budget": 0}}, "use one such as 0.05"),
        ({"autopilot": {"budget": 5}}, "not a fraction"),
        ({"audit": {"rate": 0.1}}, "remove audit.rate"),
        ({"learn": {"target": 0.05}}, "remove the `learn` section"),
        ({"autopilot": None}, "policy is missing"),
    ],
)
def test_a_bad_config_names_its_remedy(tmp_path, sections, words):
    with pytest.raises(ConfigError, match=words):
        validate_file({"autopilot": {"budget": 0.05}} | sections, tmp_path)


async def test_it_does_not_start_without_a_cloud(tmp_path):
    with pytest.raises(ConfigError, match="add `cloud"):
        async with AsyncCascade(write_config(tmp_path / "k.yaml", {"autopilot": {"budget": 0.1}})):
            pass


async def test_it_goes_from_nothing_kept_to_most_and_holds_the_budget_through_a_change(tmp_path):
    async with autopiloted(tmp_path) as rig:
        first = await rig.send(50)
        assert count(first, "escalated") == 50
        assert "more before any is kept" in (await rig.verdict())["next_step"]
        good = await rig.send(750)
        assert count(good[-200:], "kept") > 120
        assert (await rig.service.stats())["policy"]["high"] < 1
        changed = await rig.send(400, "dog")
        audits = [reply_to(each) for each in changed if each.cloud_drawn and each.cloud_chance < 1]
        assert {(r.outcome, r.reason, r.prediction) for r in audits} == {
            ("escalated", "audit", "dog")
        }
        assert count(changed[-100:], "kept") < 10
        account, verdict = await rig.account(), await rig.verdict()
        assert (account["requests"], account["cloud_calls"]) == (1200, len(rig.cloud.requests))
        assert account["kept"] == count(good + changed, "kept")
        assert 0 < count(changed, "kept") / 1200 <= account["differing_bound"] <= BUDGET
        assert verdict["state"] == "holding"
        assert "not truth" in verdict["detail"]


@pytest.mark.parametrize(
    ("task", "answer", "other"),
    [
        ("tools", [call("dim", level=3)], [call("dim", level=4)]),
        ("boxes", [box(0.9)], []),
        ("labels", ["cat", "dog"], ["cat"]),
        ("text", "Paris", "Lyon"),
    ],
)
async def test_every_kind_of_answer_is_judged_in_its_own_way(tmp_path, task, answer, other):
    async with autopiloted(tmp_path, edge={"task": task}) as rig:
        assert count(await rig.send(300, answer, answer), "kept") > 50
        assert count((await rig.send(300, other, answer))[-100:], "kept") < 20


@pytest.mark.slow
async def test_a_written_high_is_a_floor_and_never_stops_keeping(tmp_path):
    async with autopiloted(tmp_path, policy={"high": 0.9999999}) as rig:
        assert not count(await rig.send(300), "kept")
        for policy, keeps in (({}, True), ({"high": "never"}, False)):
            before = rig.autopilot
            config = {"policy": policy, "autopilot": {"budget": BUDGET}}
            write_config(tmp_path / "keepgate.yaml", json.dumps(config))
            await until(lambda before=before: rig.autopilot is not before)
            assert (count(await rig.send(100), "kept") > 0) == keeps
        assert (await rig.account())["requests"] == 500
        assert "never" in (await rig.verdict())["next_step"]


async def test_local_only_requests_are_counted_apart_and_earn_nothing(tmp_path):
    async with autopiloted(tmp_path) as rig:
        await rig.send(400)
        before, calls = await rig.account(), len(rig.cloud.requests)
        replies = map(reply_to, await rig.send(100, "dog", local_only=True))
        assert {each.prediction for each in replies} == {"cat"}
        assert await rig.account() == before | {"local_only": 100}
        assert len(rig.cloud.requests) == calls
        assert (await rig.verdict())["state"] == "qualified"


async def test_an_audit_with_no_answer_falls_back_and_stays_debited(tmp_path):
    async with autopiloted(tmp_path) as rig:
        await rig.send(400)
        before = await rig.account()
        rig.cloud.answer = CloudFailure("cloud_no_prediction")
        decisions = await rig.send(300)
        audits = [each for each in decisions if each.cloud_drawn and each.cloud_chance < 1]
        assert {(each.outcome, reply_to(each).prediction) for each in audits} == {
            ("fallback", "cat")
        }
        # The balance runs out, and a failure that is no outage serves nothing unchecked.
        assert count(decisions[-100:], "abstained") > 90
        after = await rig.account()
        assert after["fallbacks"] == after["unanswered_audits"] == len(audits)
        assert after["requests"] == before["requests"] + count(decisions, "kept")
        assert after["differing_bound"] > before["differing_bound"]


async def test_audits_that_fail_on_hard_inputs_leave_kept_error_unknown(tmp_path):
    def answer(request):
        return "cat" if told(request) == "cat" else CloudFailure("cloud_no_prediction")

    async with autopiloted(tmp_path, answer) as rig:
        differs = np.random.default_rng(0).random(500) < 0.08
        decisions = await rig.decide([rig.request("dog" if each else "cat") for each in differs])
        true = differs[[each.outcome == "kept" for each in decisions]].mean()
        stats = await rig.service.stats()
        assert true > 0.05 and stats["sources"]["cloud"]["outcomes"]["kept"]["labels"] > 20
        assert stats["sources"]["cloud"]["kept_error"] is None
        assert any("audits got no answer" in each for each in stats["verdict"]["doubts"])


@pytest.mark.parametrize("asked", [False, True])
async def test_a_cancelled_batch_ends_its_audits_as_differences(tmp_path, monkeypatch, asked):
    async with autopiloted(tmp_path) as rig:
        await rig.send(400)
        before, draw = await rig.account(), rig.autopilot.draw
        rig.cloud.delay = 600
        batch = [PredictRequest(**rig.request()) for _ in range(30)]
        deciding = asyncio.create_task(rig.service.decide(batch))

        def draw_and_cancel(*arguments):
            asyncio.get_running_loop().call_soon(deciding.cancel)
            return draw(*arguments)

        if asked:
            await until(lambda: len(rig.cloud.requests) > before["cloud_calls"])
            deciding.cancel()
        else:
            monkeypatch.setattr(rig.autopilot, "draw", draw_and_cancel)
        with pytest.raises(asyncio.CancelledError):
            await deciding
        after = await rig.account()
        assert after["unanswered_audits"] > 0
        assert after["balance"] < before["balance"]
        assert rig.autopilot.account.controller.account.pending == pytest.approx(0)
        assert after["cloud_calls"] == len(rig.cloud.requests)


async def test_a_batch_with_an_input_that_cannot_be_sent_books_nothing(tmp_path):
    async with autopiloted(tmp_path) as rig:
        await rig.send(400)
        before = await rig.account()
        with pytest.raises(RequestError, match="cannot be sent as JSON"):
            await rig.decide([rig.request()] * 9 + [rig.request(confidence=0.1, input=object())])
        assert await rig.account() == before


async def test_rulings_that_come_after_a_change_of_model_are_still_booked(tmp_path):
    ruled = threading.Event()

    async def judge(call, writer):
        await waits_for(ruled)(call, writer)
        await says("same")(call, writer)

    with ChatMock(judge) as mock:
        llm = {"model": "judge", "url": mock.base_url, "deadline": "60s"}
        sections = {"edge": {"task": "text"}, "cloud": PLUGIN, "judge": {"kind": "llm", "llm": llm}}
        async with autopiloted(tmp_path, **sections) as rig:
            await rig.send(400)
            await rig.send(30, "a cat")
            account = rig.autopilot.account.controller.account
            assert account.pending > 1
            sections |= {"edge": {"task": "text", "version": "2"}, "autopilot": {"budget": BUDGET}}
            await rig.service.cascade().switch_to(load(validate_file(sections, tmp_path).choose()))
            ruled.set()
            await until(lambda: account.pending < 1e-9)
            assert account.balance > 20


@pytest.mark.parametrize("trouble", ["down", "over its cap"])
async def test_without_the_cloud_nothing_is_kept_and_confident_answers_fall_back(tmp_path, trouble):
    limits = {"retries": 0, "breaker_cooldown": "1h"}
    if trouble == "over its cap":
        limits = {"spend": {"limit": 300, "per_call": 1, "head_start": 1}}
    async with autopiloted(tmp_path, cloud=PLUGIN | limits) as rig:
        await rig.send(400)
        if trouble == "down":
            rig.cloud.answer = CloudFailure("cloud_unreachable")
        while rig.service.cascade().link.can_ask():
            await rig.send(50)
        before = await rig.account()
        assert count(await rig.send(100), "fallback") == 100
        after = await rig.account()
        # With no audit in flight, the cap falls back.
        assert after.pop("balance") <= before.pop("balance")
        assert after == before | {"fallbacks": before["fallbacks"] + 100}
        verdict = await rig.verdict()
        assert verdict["state"] == "qualified"
        assert "Mend the cloud" in verdict["next_step"]


async def test_the_verdict_is_unknown_while_the_ledger_cannot_be_read(tmp_path, monkeypatch):
    def down():
        raise Unavailable("the database is down")

    async def state_is(state):
        return (await rig.verdict())["state"] == state

    async with autopiloted(tmp_path) as rig:
        await rig.send(50)
        with monkeypatch.context() as patch:
            patch.setattr(rig.service.ledger, "log_ends", down)
            await until(lambda: state_is("unknown"))
            assert "the database is down" in (await rig.verdict())["detail"]
        await until(lambda: state_is("holding"))


async def test_a_cached_answer_is_no_audit(tmp_path):
    async with autopiloted(tmp_path, cloud=PLUGIN | {"cache": {}}) as rig:
        same = rig.request()
        await rig.send(400)
        await rig.decide([same | {"edge": {"prediction": "cat", "confidence": None}}])
        rig.cloud.answer = "dog"
        decisions = await rig.decide([same] * 300)
        audits = [each for each in decisions if each.cloud_drawn and each.cloud_chance < 1]
        assert {(each.cached, each.cloud_prediction) for each in audits} == {(False, "dog")}
        assert count(decisions, "kept") / 701 <= BUDGET


@pytest.mark.slow
async def test_confidence_and_live_figures_are_right_with_no_labels(tmp_path):
    random = np.random.default_rng(0)
    async with autopiloted(tmp_path) as rig:
        raw = random.uniform(0.5, 1, 3000)
        differs = random.random(3000) > raw**2
        clouds = np.where(differs, "dog", "cat").tolist()
        requests = [rig.request(c, "cat", r) for c, r in zip(clouds, raw.tolist(), strict=True)]
        decisions = await rig.decide(requests)
        confidence = np.array([each.confidence for each in decisions])
        assert np.abs(confidence - raw**2)[1000:].mean() < 0.05
        stats = await rig.service.stats()
        cloud, kept = stats["sources"]["cloud"], np.array([d.outcome == "kept" for d in decisions])
        assert cloud["labels"] == stats["decisions"]["escalated"]
        monitor = rig.service.cascade().setup.monitor
        assert monitor.what_if(0, 0)["sources"]["cloud"]["labels"] == cloud["labels"]
        for diagram in monitor.reliability()["cloud"].values():
            assert sum(each["labels"] for each in diagram["bins"]) == cloud["labels"]
        assert cloud["ece"] < 0.07
        assert cloud["kept_error_low"] < differs[kept].mean() < cloud["kept_error_high"]
        assert cloud["edge_error"] == pytest.approx(differs.mean(), abs=0.04)


async def test_true_error_is_shown_once_there_are_labels(tmp_path):
    async with autopiloted(tmp_path) as rig:
        decisions = await rig.send(400)
        assert "Label about 100" in (await rig.verdict())["next_step"]
        labels = [
            FeedbackRequest(id=each.id, label="cat" if n % 4 else "dog")
            for n, each in enumerate(decisions)
        ]
        await rig.service.feedback(labels)
        verdict = await rig.verdict()
        assert "By true labels, 25.0% of all answers" in verdict["detail"]
        assert verdict["next_step"] is None


@pytest.mark.parametrize("cause", ["disagrees with itself", "cannot rank"])
async def test_it_says_why_little_is_kept_and_what_budget_would_do(tmp_path, cause):
    random = np.random.default_rng(0)

    def noisy(request):
        return "dog" if random.random() < 0.3 else "cat"

    answer = told if cause == "cannot rank" else noisy
    async with autopiloted(tmp_path, answer, autopilot={"budget": 0.02}) as rig:
        raw = random.uniform(0.8, 1, 800).tolist()
        await rig.decide([rig.request(noisy(None), "cat", each) for each in raw])
        next_step = (await rig.verdict())["next_step"]
        assert cause in next_step
        assert 0.12 < float(next_step.rpartition("about ")[2].rstrip(".")) < 0.3
        assert (await rig.account())["cloud_calls"] == len(rig.cloud.requests)


async def test_a_cloud_that_is_only_somewhat_random_is_tested_too(tmp_path):
    random = np.random.default_rng(0)

    def noisy(request):
        return "dog" if random.random() < 0.2 else "cat"

    async with autopiloted(tmp_path, noisy, autopilot={"budget": 0.08}) as rig:
        raw = random.uniform(0.8, 1, 1000).tolist()
        await rig.decide([rig.request("cat", "cat", each) for each in raw])
        outlook = (await rig.account())["outlook"]
        assert outlook["budget_for_half"] < 2 * 0.08 and outlook["cloud_inconsistency"] > 0.1


async def test_the_edge_alone_is_not_blamed_while_the_cloud_is_untested(tmp_path):
    random = np.random.default_rng(0)
    async with autopiloted(tmp_path, told, autopilot={"budget": 0.02}) as rig:
        rig.autopilot._repeats = MAX_REPEATS
        answers = np.where(random.random(500) < 0.3, "dog", "cat").tolist()
        await rig.decide([rig.request(each, "cat", random.uniform(0.8, 1)) for each in answers])
        assert "or else the cloud's answers vary" in (await rig.verdict())["next_step"]


def nearest(request):
    x, y = json.loads(request.input_json)
    return NAMES[int(np.argmax([x, y, -x]))]


async def test_an_embedding_model_learns_a_head_that_survives_a_restart(tmp_path):
    echo_model(tmp_path / "encoder.onnx")
    edge = {"model": "encoder.onnx", "embedding": {"normalize": False}}
    requests = [{"input": point} for point in blobs(700)[0]]
    async with autopiloted(tmp_path, nearest, edge=edge) as rig:
        decisions = await rig.decide(requests[:600])
        assert (decisions[0].reason, decisions[0].outcome) == ("not_learned", "escalated")
        assert count(decisions[-200:], "kept") > 100
        assert sum((await rig.service.stats())["decisions"].values()) == 600
    async with autopiloted(tmp_path, nearest, edge=edge) as rig:
        assert count(await rig.decide(requests[600:]), "kept") > 25
        assert sum((await rig.service.stats())["decisions"].values()) == 700
    written = {path.name for path in tmp_path.iterdir() if not path.name.startswith("keepgate.db")}
    assert written == {"encoder.onnx", "keepgate.yaml"}


@pytest.mark.slow
@pytest.mark.parametrize("learn", [True, False])
async def test_a_head_replaces_a_poor_classifier_unless_learning_is_off(tmp_path, learn):
    # It has the first two classes the wrong way round.
    linear_model(tmp_path / "model.onnx", np.float32([[0, 1, -1], [1, 0, 0]]))
    edge, autopilot = {"model": "model.onnx", "labels": NAMES[:3]}, {"budget": 0.1, "learn": learn}
    async with autopiloted(tmp_path, nearest, edge=edge, autopilot=autopilot) as rig:
        last = (await rig.decide([{"input": point} for point in blobs(800)[0]]))[-200:]
        assert (await rig.account())["learning"]["head"] == learn
        assert (count(last, "kept") > 100) == learn
        fingerprint = rig.service.cascade().setup.edge.fingerprint
    # A head's answers must not certify the model that they replaced.
    config, records = tmp_path / "keepgate.yaml", tmp_path / "records.csv"
    succeed("export", "-c", config, "-o", records)
    assert (fingerprint in records.read_text()) != learn
    if not learn:
        assert "cannot be replayed" in refusal("replay", records, "-c", config, "--source", "cloud")


@pytest.mark.slow
def test_a_chat_model_is_kept_where_the_judge_finds_the_same_meaning(tmp_path):
    def respond(body):
        if body["model"] == "judge":
            return whole("same")
        return whole("It is Paris" if body["model"] == "small" else "Paris", 0.95)

    with ChatMock(answering(respond)) as mock:
        sections = {
            "autopilot": {"budget": 0.5},
            "judge": {"kind": "llm", "llm": {"model": "judge"}},
        }
        config = chat_config(mock, mock, **sections) | {"policy": {}}
        with Gateway(tmp_path, config) as gateway:

            def ask():
                body = {"model": "m", "messages": [{"role": "user", "content": "The capital?"}]}
                response = gateway.http.post("/v1/chat/completions", json=body)
                text = response.json()["choices"][0]["message"]["content"]
                return response.headers["x-keepgate-outcome"], text

            eventually(lambda: [ask() for _ in range(20)].count(("kept", "It is Paris")) > 10, 90)
            # Audits are rare by now, and the gateway tosses its own coin.
            seen = {ask() for _ in range(20)}
            eventually(lambda: seen.add(ask()) or len(seen) > 1, 90)
            assert seen == {("kept", "It is Paris"), ("escalated", "Paris")}
            assert gateway.stats()["autopilot"]["audits"] > 0
            assert "Traceback" not in gateway.log
