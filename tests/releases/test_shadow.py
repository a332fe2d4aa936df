"""Candidates on live traffic, by hand and under `learn:`. All traffic is synthetic."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from keepgate import Cascade
from keepgate.cloud.protocol import CloudAnswer
from keepgate.config.load import load_config
from keepgate.core.errors import ConfigError, RequestError
from keepgate.releases import auto_learn, controller
from keepgate.releases.store import ReleaseChange, ReleaseStore
from support.commands import answer, keepgate, refusal, succeed
from support.echo_model import PLUGIN
from support.gateway import eventually, write_config
from support.synthetic import inspection, save

CONFIG = {"edge": {"plugin": PLUGIN}, "policy": {"high": 0.9}, "guard": {"limit": 0.1}}


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(controller, "PACE_SECONDS", 0.05)
    monkeypatch.setattr(controller, "_COMPARE_PAUSE_FACTOR", 1)
    monkeypatch.setattr("keepgate.config.watcher.SETTLE_SECONDS", 0.1)


class Teacher:
    def __init__(self, says="cat"):
        self.says = says

    async def ask(self, request):
        return CloudAnswer(self.says)


def send(cascade, count=200, wrong_under=0.7, label=True, **fields):
    """The model says cat, and is wrong below a confidence."""
    sure = np.random.default_rng(count).uniform(0.55, 1, count).tolist()
    replies = cascade.predict_batch([{"input": [p, 1 - p], **fields} for p in sure])
    if label:
        truths = ("dog" if p < wrong_under else "cat" for p in sure)
        cascade.feedback_batch(
            [{"id": r.id, "label": t} for r, t in zip(replies, truths, strict=True)]
        )
    return replies


def trial(cascade, **expected):
    def found():
        shown = cascade.stats()["sets"]["candidate"]
        return shown if shown and expected.items() <= shown.items() else None

    return eventually(found)


def events(path):
    return [step.event for step in ReleaseStore(path).read().history.steps]


def shadowing(folder, high, **sections):
    path = write_config(folder / "keepgate.yaml", CONFIG | sections)
    other = write_config(folder / "next.yaml", CONFIG | sections | {"policy": {"high": high}})
    succeed("shadow", other, "-c", path)
    return path


def test_a_candidate_answers_nothing_until_the_labels_promote_it_and_can_be_undone(tmp_path):
    path = shadowing(tmp_path, 0.7)
    with Cascade(path) as cascade:
        trial(cascade, requests=0)
        assert keepgate("promote", "-c", path).code == 3
        replies = send(cascade)
        assert all((r.outcome == "kept") == (r.edge.confidence >= 0.9) for r in replies)
        shown = trial(cascade, labels=200)
        assert (shown["state"], shown["finding"]) == ("better", "keeps_more")
        share = np.mean([r.edge.confidence >= 0.7 for r in replies])
        assert shown["candidate"]["kept_share"] == pytest.approx(share)
        assert answer("shadow", "-c", path)["candidate"]["candidate"] == shown["candidate"]

        assert answer("promote", "-c", path)["promoted"]
        eventually(lambda: cascade.stats()["policy"]["high"] == 0.7)
        succeed("rollback", "-c", path, "--reason", "second thoughts")
        eventually(lambda: cascade.stats()["policy"]["high"] == 0.9)
    assert events(path) == ["shadowed", "promoted", "rolled_back"]
    told = succeed("shadow", "-c", path).out
    assert "On 200 labels" in told
    assert "second thoughts" in told


def test_a_candidate_over_the_budget_is_promoted_only_by_force(tmp_path):
    path = shadowing(tmp_path, 0.5)
    with Cascade(path) as cascade:
        trial(cascade)
        send(cascade)
        trial(cascade, state="worse", finding="over_budget")
    refused = keepgate("promote", "-c", path)
    assert (refused.code, load_config(path).policy.high) == (3, 0.9)
    succeed("promote", "-c", path, "--force")
    assert load_config(path).policy.high == 0.5


def test_a_candidate_keeps_nothing_that_its_certificate_does_not_cover(tmp_path):
    certificate = {"time": "2026-01-01T00:00:00Z", "rows": 9, "parts": {}}
    with Cascade(shadowing(tmp_path, 0.7, certificate=certificate)) as cascade:
        trial(cascade)
        replies = send(cascade, messages=[{"role": "system", "content": "A new prompt."}])
        assert {each.outcome for each in replies} == {"abstained"}
        shown = trial(cascade, labels=200)
        assert (shown["candidate"]["kept_share"], shown["state"]) == (0, "undecided")
        covered = send(cascade)
        share = sum(each.edge.confidence >= 0.7 for each in covered) / 400
        assert trial(cascade, labels=400)["candidate"]["kept_share"] == pytest.approx(share)


def test_labels_on_right_answers_alone_promote_nothing(tmp_path):
    with Cascade(shadowing(tmp_path, 0.5)) as cascade:
        trial(cascade)
        right = [r for r in send(cascade, label=False) if r.edge.confidence >= 0.7]
        cascade.feedback_batch([{"id": r.id, "correct": True} for r in right])
        shown = trial(cascade, requests=200, labels=len(right))
    assert shown["state"] == "undecided"
    assert "count as wrong" in shown["message"]


@pytest.mark.parametrize(
    ("audits", "wrong_under", "finding"),
    [(1, 0, "keeps_more"), (1, 1, "bad_teacher"), (0, 0, "unreachable")],
)
def test_agreeing_with_the_cloud_needs_audits_and_a_sound_teacher(
    tmp_path, audits, wrong_under, finding
):
    guard = {"limit": 0.1, "source": "cloud"}
    audit = {"rate": audits, "catch_up_per_second": 1000}
    path = shadowing(tmp_path, 0.7, guard=guard, audit=audit)
    with Cascade(path, cloud=Teacher()) as cascade:
        trial(cascade)
        send(cascade, wrong_under=wrong_under)
        state = {"keeps_more": "better", "bad_teacher": "worse"}.get(finding, "undecided")
        message = trial(cascade, finding=finding, state=state)["message"]
    assert ("differing from the cloud" if audits else "set audit.rate") in message


def test_a_candidate_that_hangs_holds_up_no_reply(tmp_path):
    path = write_config(tmp_path / "keepgate.yaml", CONFIG | {"edge": {"version": "v1"}})
    ReleaseStore(path).put_in_shadow(ReleaseChange({"edge.version": None, "edge.plugin": PLUGIN}))
    gate, said = tmp_path / "gate", {"prediction": "dog", "confidence": 1}
    with Cascade(path) as cascade:
        trial(cascade)
        try:
            cascade.predict({"until": str(gate)}, edge=said)
            eventually(gate.with_suffix(".reached").exists)
            assert cascade.predict("unreadable", edge=said).prediction == "dog"
        finally:
            gate.touch()
        shown = trial(cascade, requests=2)
    assert (shown["candidate"]["kept_share"], shown["in_force"]["kept_share"]) == (0.5, 1)
    assert shown["problem"]


def test_tune_can_put_its_result_in_shadow(tmp_path):
    path = write_config(tmp_path / "keepgate.yaml", "policy: {high: never}\n")
    succeed("tune", save(tmp_path, **inspection(500)), "--target", 0.1, "-c", path, "--candidate")
    assert ReleaseStore(path).read().candidate().certified
    assert "serve first" in refusal("promote", "-c", path)
    succeed("shadow", "--stop", "-c", path)
    assert "no candidate" in refusal("promote", "-c", path)
    assert path.read_text() == "policy: {high: never}\n"


LEARN = {"learn": {"answers": 100, "every": 0}}


def learning_by(monkeypatch, code):
    monkeypatch.setattr(auto_learn, "COMMAND", (sys.executable, "-S", "-c", code))


def test_the_gateway_promotes_by_itself_and_rolls_back_on_an_alarm(tmp_path):
    path = shadowing(tmp_path, 0.7, learn={"answers": 10**6})
    with Cascade(path) as cascade:
        trial(cascade)
        send(cascade)
        eventually(lambda: cascade.stats()["policy"]["high"] == 0.7)
        send(cascade, wrong_under=0.9)
        eventually(lambda: cascade.stats()["policy"]["high"] == 0.9)
        steps = eventually(lambda: cascade.stats()["sets"]["history"][2:])
    assert [(step["event"], step["automatic"]) for step in steps] == [("rolled_back", True)]
    assert "alarm" in steps[0]["reason"]


def test_the_gateway_promotes_nothing_over_an_edit(tmp_path):
    path = write_config(tmp_path / "keepgate.yaml", CONFIG | {"learn": {"answers": 10**6}})
    with Cascade(path) as cascade:
        eventually(lambda: cascade.stats()["sets"]["in_force"])
        path.write_text(path.read_text().replace("0.9", "never"))
        eventually(lambda: cascade.stats()["policy"]["high"] is None)
        eventually(lambda: cascade.stats()["sets"]["edit"])
        ReleaseStore(path, automatic=True).put_in_shadow(ReleaseChange({"policy.high": 0.7}))
        trial(cascade)
        send(cascade)
        trial(cascade, state="better")
        with pytest.raises(RequestError, match="never by hand"):
            ReleaseStore(path, automatic=True).promote("proved")
        assert (cascade.stats()["sets"]["problem"], events(path)) == (None, ["shadowed"])
        succeed("promote", "-c", path)
        assert ReleaseStore(path).read().edit is None


def test_a_candidate_that_misses_a_class_is_refused(tmp_path):
    path = shadowing(tmp_path, 0.55, monitor={"max_miss": {"dog": 0.05}})
    with Cascade(path) as cascade:
        trial(cascade)
        send(cascade, 600, wrong_under=0.565)
        shown = trial(cascade, labels=600)
    assert shown["candidate"]["kept_error"] < 0.05 and shown["state"] == "worse"
    assert "cases of dog were missed" in shown["message"]
    assert keepgate("promote", "-c", path).code == 3


def test_a_cloud_that_is_unusable_on_hard_inputs_promotes_nothing(tmp_path):
    class Stumped:
        async def ask(self, request):
            return CloudAnswer(None if json.loads(request.input_json)[0] < 0.64 else "cat")

    audit = {"rate": 1, "catch_up_per_second": 1000}
    path = shadowing(tmp_path, 0.55, guard={"limit": 0.1, "source": "cloud"}, audit=audit)
    with Cascade(path, cloud=Stumped()) as cascade:
        trial(cascade)
        for p in np.random.default_rng(0).uniform(0.55, 0.89, 200).tolist():
            cascade.predict([p, 1 - p])
        shown = trial(cascade, requests=200)
    assert shown["labels"] > 100 and shown["candidate"]["kept_error"] == 0
    assert shown["state"] == "undecided" and "count as wrong" in shown["message"]


def test_an_earlier_release_that_is_gone_is_named_and_holds_nothing_up(tmp_path):
    model = tmp_path / "old.py"
    model.write_bytes(Path(PLUGIN.rpartition(":")[0]).read_bytes())
    sections = {"edge": {"plugin": "old.py:EchoModel"}, "learn": {"answers": 10**6}}
    releases = ReleaseStore(write_config(tmp_path / "keepgate.yaml", CONFIG | sections))
    releases.put_in_shadow(ReleaseChange({"edge.plugin": PLUGIN}))
    releases.promote("forced")
    releases.put_in_shadow(ReleaseChange({"edge.plugin": "old.py:EchoModel"}))
    model.unlink()
    with Cascade(releases.path) as cascade:
        send(cascade, wrong_under=1)
        eventually(lambda: events(releases.path)[-2:] == ["dropped", "not_rolled_back"])
        eventually(lambda: (cascade.stats()["sets"]["learning"] or {}).get("answers") == 200)


def test_a_model_in_shadow_sees_a_frame_as_it_was_sent(tmp_path):
    frame = np.array([0.8, 0.2])
    with Cascade(shadowing(tmp_path, 0.7)) as cascade:
        trial(cascade)
        cascade.predict(frame)
        frame[:] = 0.5
        assert trial(cascade, requests=1)["candidate"]["kept_share"] == 1


def test_rounds_run_at_the_lowest_priority_and_grow_rare_while_they_find_nothing(
    tmp_path, monkeypatch
):
    learning_by(
        monkeypatch,
        "import json, os, sys\n"
        "while os.nice(0) < 19: pass\n"
        "print(json.dumps({'message': ' '.join(sys.argv[3:])})); sys.exit(3)",
    )
    path = write_config(tmp_path / "keepgate.yaml", CONFIG | LEARN)
    waiting = {"state": "waiting", "source": "truth", "answers": 0, "needed": 200}
    with Cascade(path) as cascade:
        send(cascade, 100)
        eventually(lambda: cascade.stats()["sets"]["learning"] == waiting, 120)
    (step,) = ReleaseStore(path).read().history.steps
    assert (step.event, step.reason) == (
        "not_learned",
        "--target 0.1 --source truth --candidate --json",
    )
    with Cascade(path) as cascade:
        assert eventually(lambda: cascade.stats()["sets"]["learning"]) == waiting


def test_a_round_that_hangs_is_stopped_and_named(tmp_path, monkeypatch):
    learning_by(monkeypatch, "import time; time.sleep(600)")
    path = write_config(tmp_path / "k.yaml", CONFIG | {"learn": {"answers": 1, "timeout": 0.1}})
    with Cascade(path) as cascade:
        send(cascade, 1)
        (step,) = eventually(lambda: cascade.stats()["sets"]["history"])
    assert "learn.timeout" in step["reason"]


def test_learning_needs_a_budget_and_a_file(tmp_path):
    path = write_config(tmp_path / "keepgate.yaml", {"policy": {"high": 1}} | LEARN)
    assert "no error budget" in refusal("check", "-c", path)
    in_memory = CONFIG | LEARN | {"ledger": {"url": "sqlite:///:memory:"}}
    with pytest.raises(ConfigError, match="start from a file"), Cascade(in_memory):
        pass
