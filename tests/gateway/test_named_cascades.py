"""Several cascades in one gateway."""

import copy
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from keepgate import Cascade, ConfigError, RequestError, UnknownDecision
from keepgate.cascade.following import CascadeFollower
from keepgate.config.load import validate_file
from support.clouds import FaultyCloud, reply
from support.commands import keepgate
from support.gateway import Gateway, eventually, own, samples, write_config

STRICT, LAX = {"policy": {"high": 0.9}}, {"policy": {"high": 0.5}}
TWO = {"cascades": {"strict": STRICT, "lax": LAX}}
UNSURE = {"prediction": "cat", "confidence": 0.7}

# A model that waits for a file, while it loads or while it answers.
GATED = """
import pathlib, time
import numpy as np
from keepgate_models import ModelOutput

HERE = pathlib.Path(__file__).parent

def wait_for(name):
    (HERE / f"waiting-{name}").touch()
    while not (HERE / name).exists():
        time.sleep(0.01)

class Gated:
    fingerprint, labels = "gated", None
    def prepare(self, example):
        return example
    def run(self, prepared):
        wait_for("answer")
        return ModelOutput(["cat"] * len(prepared), np.ones(len(prepared)))

def make(settings):
    wait_for("load")
    return Gated()
"""


def ask(gateway, model):
    return gateway.http.post("/v1/predict", json=own("cat", 0.7, model=model))


def stats(gateway, model):
    return gateway.http.get("/v1/stats", params={"model": model}).json()


def truth(figures):
    return figures["sources"]["truth"]


@pytest.fixture
def two(tmp_path):
    with Cascade(write_config(tmp_path / "keepgate.yaml", TWO)) as cascade:
        yield cascade


def test_each_has_its_own_policy_keys_and_figures(two):
    strict = two.predict("x", edge=UNSURE, model="strict", key="k")
    lax = two.predict("x", edge=UNSURE, model="lax", key="k")
    assert (strict.outcome, lax.outcome) == ("abstained", "kept")
    two.feedback(key="k", label="dog", model="strict")
    assert (two.decision(strict.id).label, two.decision(lax.id).label) == ("dog", None)
    assert two.decision(strict.id).model == "strict"
    assert (truth(two.stats("strict"))["labels"], truth(two.stats("lax"))["labels"]) == (1, 0)
    with pytest.raises(UnknownDecision):
        two.feedback(key="other", label="dog", model="lax")


def test_a_call_that_could_mean_either_is_refused_with_the_names(two):
    made = two.predict("x", edge=UNSURE, model="lax", key="k")
    for call in (
        lambda: two.predict("x", edge=UNSURE),
        lambda: two.predict("x", edge=UNSURE, model="other"),
        lambda: two.feedback(key="k", label="cat"),
        two.stats,
    ):
        with pytest.raises(RequestError, match="strict, lax"):
            call()
    with pytest.raises(RequestError, match="one model"):
        two.predict_batch([own("cat", 1, model="lax"), own("cat", 1, model="strict")])
    with pytest.raises(RequestError, match="not made by strict"):
        two.feedback(made.id, "cat", model="strict")


def test_right_or_wrong_in_place_of_a_label_enters_the_figures(two):
    replies = two.predict_batch([own("cat", 0.7)] * 4, model="lax")
    two.feedback_batch([{"id": r.id, "correct": i > 0} for i, r in enumerate(replies)])
    assert [two.decision(r.id).correct for r in replies] == [False, True, True, True]
    assert truth(two.stats("lax"))["kept_error"] == pytest.approx(0.25)
    with pytest.raises(RequestError, match="could disagree"):
        two.feedback(replies[0].id, "cat", correct=False)


def test_right_or_wrong_speaks_of_the_answer_that_was_served(tmp_path):
    with FaultyCloud(reply({"prediction": "dog"})) as cloud:
        config = write_config(tmp_path / "keepgate.yaml", STRICT | {"cloud": {"url": cloud.url}})
        with Cascade(config) as cascade:
            replies = cascade.predict_batch([own("cat", 0.7)] * 3)
            said = [{"correct": True}, {"correct": False}, {"correct": True, "about": "edge"}]
            cascade.feedback_batch([{"id": r.id} | s for r, s in zip(replies, said, strict=True)])
            # That the cloud's dog was wrong does not make the edge's cat right.
            assert [cascade.decision(r.id).correct for r in replies] == [False, None, True]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TWO | LAX, "policy stands beside `cascades`"),
        ({"cascades": {}}, "from 1 to 100 names"),
        ({"cascades": ["a"]}, "from 1 to 100 names"),
        ({"cascades": {"a/b": LAX}}, "cannot name a cascade"),
        ({"cascades": {"a": None}}, "cascades.a must hold"),
        ({"cascades": {"a": {"polcy": {}}}}, "cascades.a.polcy .*did you mean policy"),
        ({"cascades": {"a": LAX | {"server": {}}}}, "shared by all cascades"),
        ({"cascades": {"a": LAX | {"edge": {"name": "b"}}}}, "edge.name differs"),
        ({"cascade": {"a": LAX}}, "did you mean cascades"),
    ],
)
def test_mistakes_are_named(config, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        validate_file(config, tmp_path).choose()


@pytest.mark.slow
def test_a_flat_config_keeps_its_figures_under_a_name_and_back(tmp_path):
    first, second = (LAX | {"edge": {"version": version}} for version in "12")
    with Gateway(tmp_path, first) as gateway:
        gateway.feedback({"id": ask(gateway, None).json()["id"], "label": "dog"})
        unlabelled = ask(gateway, "edge").json()["id"]
        write_config(gateway.config, {"cascades": {"new": second, "edge": first, "twin": first}})
        eventually(lambda: ask(gateway, "new").status_code == 200)
        gateway.feedback({"id": unlabelled, "label": "cat"})
        gateway.feedback({"id": ask(gateway, "edge").json()["id"], "label": "cat"})
        labels = [truth(stats(gateway, name))["labels"] for name in ("new", "edge", "twin")]
        assert labels == [0, 3, 0]
        write_config(gateway.config, first)
        eventually(lambda: ask(gateway, None).status_code == 200)
        assert truth(gateway.stats())["labels"] == 3
        assert "cascade=" not in gateway.http.get("/metrics").text


@pytest.mark.slow
def test_the_log_names_the_cascade_of_an_alarm_and_of_a_request(tmp_path):
    cascades = {"quiet": LAX, "loud": LAX | {"guard": {"limit": 0.05}}}
    with Gateway(tmp_path, {"server": {"log_level": "debug"}, "cascades": cascades}) as gateway:
        ask(gateway, "quiet")
        gateway.feedback(
            [{"id": ask(gateway, "loud").json()["id"], "label": "dog"} for _ in range(30)]
        )
        eventually(lambda: "kept_error, alarm" in gateway.log)
        lines = [json.loads(line) for line in gateway.log.splitlines()]

    def named(words):
        return [line.get("cascade") for line in lines if words in line["message"]]

    assert named("kept_error, alarm") == ["loud"]
    assert named("kept (confident)") == ["quiet"] + 30 * ["loud"]
    assert named("listening") == [None]


@pytest.mark.slow
def test_they_come_change_and_go_live_and_a_broken_one_disturbs_no_other(tmp_path):
    config = copy.deepcopy(TWO)
    cascades = config["cascades"]
    cascades["late"] = LAX | {"calibrator": "missing.json"}
    with Gateway(tmp_path, config) as gateway:
        assert [ask(gateway, name).status_code for name in cascades] == [200, 200, 503]
        assert "missing.json" in gateway.log
        checked = keepgate("check", "-c", gateway.config)
        assert "lax in" in checked.out and "cascade late:" in checked.err
        untouched = stats(gateway, "lax")["config_version"]

        cascades |= {"strict": {"policy": {"high": 7}}, "late": LAX, "new": STRICT}
        write_config(gateway.config, config)
        eventually(lambda: all(ask(gateway, name).status_code == 200 for name in cascades))
        assert "cascades.strict.policy" in eventually(
            lambda: stats(gateway, "strict")["config_error"]
        )
        assert ask(gateway, "strict").json()["outcome"] == "abstained"
        lax = stats(gateway, "lax")
        assert (lax["config_version"], lax["config_error"]) == (untouched, None)
        reloaded = "keepgate_config_last_reload_successful"
        assert [gateway.metric(reloaded, cascade=name) for name in cascades] == [0, 1, 1, 1]
        shown = samples(gateway.http.get("/metrics").text)
        unlabelled = {name for name, labels in shown if "cascade" not in dict(labels)}
        assert "keepgate_decisions_total" not in unlabelled
        assert gateway.metric("keepgate_decisions_total", cascade="new", outcome="abstained") > 0

        made = ask(gateway, "new").json()["id"]
        del cascades["new"]
        cascades["strict"] = LAX
        write_config(gateway.config, config)
        eventually(lambda: ask(gateway, "new").status_code == 404)
        eventually(lambda: ask(gateway, "strict").json()["outcome"] == "kept")
        assert gateway.decision(made)["model"] == "new"
        refused = gateway.http.post("/v1/feedback", json={"id": made, "label": "cat"})
        assert refused.status_code == 400 and "no model is named 'new'" in refused.text

        write_config(gateway.config, {"cascades": {"only": {"policy": {}}}})
        assert "cascades.only" in eventually(lambda: stats(gateway, "lax")["config_error"])
        assert ask(gateway, "lax").status_code == 200


@pytest.mark.slow
def test_one_that_is_slow_to_load_or_to_answer_holds_up_no_other(tmp_path):
    (tmp_path / "gated.py").write_text(GATED)
    slow = LAX | {"edge": {"plugin": "gated.py:make"}}
    limits = {"server": {"max_pending": 1}}

    def ask_slow():
        return gateway.http.post("/v1/predict", json={"input": "x", "model": "slow"})

    with Gateway(tmp_path, {"cascades": {"a": STRICT}}) as gateway, ThreadPoolExecutor() as pool:
        try:
            write_config(gateway.config, {"cascades": {"a": STRICT, "slow": slow}})
            eventually((tmp_path / "waiting-load").exists)
            assert "loading" in ask_slow().text
            write_config(gateway.config, limits | {"cascades": {"a": LAX, "slow": slow}})
            eventually(lambda: ask(gateway, "a").json()["outcome"] == "kept")

            (tmp_path / "load").touch()
            eventually(lambda: "config_version" in stats(gateway, "slow"))
            waiting = pool.submit(ask_slow)
            eventually((tmp_path / "waiting-answer").exists)
            assert ask(gateway, "a").status_code == 200

            write_config(gateway.config, {"cascades": {"a": LAX}})
            eventually(lambda: "no model is named" in stats(gateway, "slow").get("error", ""))
        finally:
            (tmp_path / "load").touch()
            (tmp_path / "answer").touch()
        assert gateway.decision(waiting.result().json()["id"])["prediction"] == "cat"


@pytest.mark.slow
def test_stopping_waits_for_a_cascade_that_was_just_removed(tmp_path, monkeypatch, caplog):
    saving, saved = threading.Event(), []
    save = CascadeFollower._save

    def save_late(self, setup):
        if setup.scope.cascade == "lax":
            saving.set()
            # Long enough for a stop that does not wait to close the ledger.
            time.sleep(0.5)
        save(self, setup)
        saved.append(setup.scope.cascade)

    monkeypatch.setattr(CascadeFollower, "_save", save_late)
    with Cascade(config := write_config(tmp_path / "keepgate.yaml", TWO)) as gate:
        gate.predict("x", edge=UNSURE, model="lax")
        write_config(config, {"cascades": {"strict": STRICT}})
        assert saving.wait(20)
    assert sorted(saved) == ["lax", "strict"]
    assert "the ledger is closed" not in caplog.text
