"""The online learner, on synthetic streams."""

import msgspec
import numpy as np
import pytest

from keepgate.autopilot import learner as module
from keepgate.autopilot.learner import Answer, Fit, Learner, pack_features
from keepgate_calibrators import ece
from keepgate_loadtest.studies.autopilot.replay import Traffic, replay
from keepgate_loadtest.studies.autopilot.streams import no_signal, steady


@pytest.fixture(autouse=True)
def small_heads(monkeypatch):
    monkeypatch.setattr(module, "_QUICK_ROWS", 200)
    monkeypatch.setattr(module, "_DRAFT_ROWS", 200)


def clusters(count, classes=10, spread=0.28):
    random = np.random.default_rng(0)
    cloud = random.integers(classes, size=count)
    features = np.eye(classes)[cloud] + spread * random.standard_normal((count, classes))
    return cloud, features.astype(np.float32)


def recorded(stream, power=1):
    return Traffic(
        stream.differs.astype(int), np.zeros(len(stream.differs), int), stream.confidence**power
    )


def taught(answers):
    learner = Learner(0.05)
    for answer in answers:
        learner.add(answer)
        if learner.due:
            learner.fit = learner.start().run()
    return learner.fit


def lesson(name, values):
    features = pack_features(np.asarray(values))
    return Answer(chance=1, confidence=None, agrees=False, cloud_class=name, features=features)


def test_it_calibrates_from_the_answers_that_were_asked():
    traffic = recorded(steady(np.random.default_rng(0), 5000), power=0.2)
    run = replay(traffic, 0.05, 0)
    assert ece(traffic.confidence, ~run.differs) > 0.08
    assert ece(run.confidence[1000:], ~run.differs[1000:]) < 0.025
    assert run.fit.head is None
    assert run.fit.outlook.problem is None
    assert run.fit.outlook.differing == pytest.approx(run.differs.mean(), abs=0.03)


@pytest.mark.parametrize(("model_errs", "head_serves"), [(0.3, True), (0.04, False)])
def test_a_head_serves_only_if_it_beats_the_model(model_errs, head_serves):
    cloud, features = clusters(700)
    own = np.where(np.random.default_rng(1).random(700) < model_errs, -1, cloud)
    fit = replay(Traffic(cloud, own, np.full(700, 0.9), features), 0.05, 0).fit
    assert fit.latest_head is not None
    assert (fit.head is not None) == head_serves


def test_no_head_is_trained_until_the_model_needs_one():
    cloud, features = clusters(2500, spread=0.2)
    own, confidence = cloud.copy(), np.full(len(cloud), 0.9)
    steady = replay(Traffic(cloud, own, confidence, features), 0.05, 0)
    assert steady.fit.latest_head is None and steady.kept[-500:].mean() > 0.8
    cloud[1500:] = (cloud[1500:] + 1) % 10
    changed = replay(Traffic(cloud, own, confidence, features), 0.05, 0)
    assert changed.fit.head is not None and changed.differing_share.max() <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("change", ["swapped classes", "moved inputs"])
def test_it_recovers(change):
    cloud, features = clusters(9000)
    if change == "swapped classes":
        cloud[5000:] = np.array([1, 2, 3, 0, 4, 5, 6, 7, 8, 9])[cloud[5000:]]
    else:
        features[5000:] = 3 * features[5000:] + 10
    run = replay(Traffic(cloud, features=features), 0.05, 0)
    assert run.differing_share.max() <= 0.05
    assert run.differs[5000:5100].mean() > 0.25
    assert run.differs[6000:7000].mean() < run.differs[4000:5000].mean() + 0.04
    assert run.kept[8000:].mean() > run.kept[4000:5000].mean() - 0.1 > 0.6


@pytest.mark.slow
def test_on_steady_traffic_it_forgets_only_the_oldest_and_trains_ever_less(monkeypatch):
    monkeypatch.setattr(module, "MAX_ANSWERS", 1000)
    trained, train = [], module.Refit._train
    monkeypatch.setattr(
        module.Refit, "_train", lambda job, fit: trained.append(fit.answers) or train(job, fit)
    )
    cloud, features = clusters(60_000, spread=0.35)
    fit = replay(Traffic(cloud, features=features), 0.05, 0).fit
    assert [row.number for row in fit.rows] == list(range(fit.answers - 1000, fit.answers))
    assert sum(each > fit.answers / 2 for each in trained) <= fit.answers / 2 / 400


def test_wide_features_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(module, "MAX_FEATURE_BYTES", 50 * 40)
    assert len(taught(map(lesson, range(120), clusters(120)[1])).rows) == 50


def test_odd_features_and_classes_do_not_stop_it():
    cloud, features = clusters(200)
    features[[5, 100]], features[101, 0], features[102] = 3e38, np.nan, np.inf
    names = [("a", 1, True, 2.5, "None")[each % 5] for each in cloud]
    fit = taught([*map(lesson, names, features), *[lesson("a", [0.0, 0.0])] * 100])
    assert fit.latest_head.classes == ["a"]
    assert fit.latest_head.centre.shape == [2]
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(fit), type=Fit) == fit


@pytest.mark.slow
def test_it_says_when_the_edge_cannot_rank_and_names_a_budget_that_keeps_half():
    traffic = recorded(no_signal(np.random.default_rng(0), 5000))
    outlook = replay(traffic, 0.02, 0).fit.outlook
    assert outlook.problem == "cannot_rank"
    assert outlook.cloud_inconsistency is None
    assert 0.5 < replay(traffic, outlook.budget_for_half, 0).kept[2500:].mean() < 0.75


@pytest.mark.slow
def test_it_says_when_the_budget_is_too_small_for_a_model_that_ranks():
    random = np.random.default_rng(0)
    risk = random.uniform(0, 0.7, 5000)
    traffic = Traffic((random.random(5000) < risk).astype(int), np.zeros(5000, int), 1 - risk)
    outlook = replay(traffic, 0.02, 0).fit.outlook
    assert outlook.problem == "budget_too_small"
    assert 0.45 < replay(traffic, outlook.budget_for_half, 0).kept[2500:].mean() < 0.65


def test_it_says_when_the_cloud_disagrees_with_itself():
    agrees = (np.random.default_rng(0).random(600) < 0.8).tolist()
    answers = (
        Answer(chance=1, confidence=0.9, agrees=each, input_key=index // 2)
        for index, each in enumerate(agrees)
    )
    outlook = taught(answers).outlook
    assert outlook.problem == "cloud_inconsistent"
    assert outlook.cloud_inconsistency == pytest.approx(2 * 0.8 * 0.2, abs=0.06)


def test_answers_of_an_earlier_cloud_are_no_repeats():
    answers = (
        Answer(chance=1, confidence=0.9, agrees=cloud == "new", input_key=key, cloud_version=cloud)
        for cloud in ("old", "new", "new")
        for key in range(200)
    )
    assert taught(answers).outlook.cloud_inconsistency == 0
