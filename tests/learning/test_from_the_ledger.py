import numpy as np
import pytest

from keepgate.config.load import load_config
from support.commands import keepgate, refusal, succeed
from support.gateway import write_config
from support.learning import NAMES
from support.onnx_models import linear_model


def kept_and_wrong(replies, truth):
    kept = [(r, label) for r, label in zip(replies, truth, strict=True) if r.outcome == "kept"]
    return len(kept) / len(replies), np.mean([r.prediction != label for r, label in kept] or [0])


def test_from_nothing_kept_to_most_and_never_twice_on_the_same_rows(site):
    assert {reply.outcome for reply in site.send(*site.traffic(600))} == {"escalated"}
    before = site.config.read_bytes()
    dry = site.learn()
    assert (site.config.read_bytes(), dry["head_file"]) == (before, None)

    found = site.learn("--write")
    assert (found["try"], found["high"], found["classes"]) == (1, dry["high"], NAMES[:3])
    assert found["fitted_rows"] + found["pilot_rows"] + found["tested_rows"] == 600
    config = load_config(site.config)
    assert (str(config.edge.head), config.policy.high) == (found["head_file"], found["high"])
    assert (config.guard.limit, config.guard.source) == (0.1, "cloud")
    assert site.learn("--write")["cause"] == "no_new_rows"

    points, truth = site.traffic(300)
    kept, wrong = kept_and_wrong(site.send(points, truth), truth)
    assert kept > 0.8 and wrong < 0.1


def test_with_the_cloud_as_the_source_nothing_speaks_of_error(site):
    site.send(*site.traffic(500))
    for flags in ([], ["--json"]):
        out = succeed("learn", "-c", site.config, "--target", 0.1, "--source", "cloud", *flags).out
        assert "agreement with the cloud" in out and "error" not in out


def test_a_candidate_leaves_the_config_alone_and_spends_its_rows(site):
    site.send(*site.traffic(500))
    before = site.config.read_bytes()
    assert site.learn("--candidate")["head_file"]
    assert site.config.read_bytes() == before
    assert site.learn()["cause"] == "no_new_rows"


def test_escalations_alone_certify_nothing_for_the_kept_traffic(site):
    """The old model keeps the lower half, with a class that the cloud is never asked about."""

    def traffic(count):
        points, labels = site.traffic(count)
        return points, ["refund" if y < 0 else c for (_, y), c in zip(points, labels, strict=True)]

    linear_model(site.folder / "old.onnx", [[0, 0], [0, -900]])
    edge = {"model": "old.onnx", "scores": "logits", "labels": ["other", "refund"]}
    config = {"edge": edge, "policy": {"high": 0}, "ledger": {"store_inputs": True}}
    write_config(site.config, config | {"policy": {"high": 0, "always_escalate": ["other"]}})
    site.send(*traffic(1200))
    write_config(site.config, config | {"policy": {"high": "never"}})
    assert "refund" not in site.learn("--features", "input", "--write")["classes"]
    points, truth = traffic(600)
    kept, wrong = kept_and_wrong(site.send(points, truth), truth)
    assert kept < 0.7 and wrong < 0.1


def test_a_set_whose_kept_answers_nobody_checked_is_not_taken_for_broken(site):
    """It keeps two thirds, all right. A head can be certified only for the other third."""
    points, labels = site.traffic(1500, spread=0.3, classes=2)
    points = [[x, y + 9 if row % 3 == 0 else y - 30] for row, (x, y) in enumerate(points)]
    linear_model(site.folder / "old.onnx", [[0, 0], [0, -900]])
    edge = {"model": "old.onnx", "scores": "logits", "labels": ["other", "refund"]}
    policy = {"high": 0, "always_escalate": ["other"]}
    write_config(site.config, {"edge": edge, "policy": policy, "ledger": {"store_inputs": True}})
    site.send(points, labels)
    found = site.learn("--features", "input", "--write")
    assert found["kept_before"] == pytest.approx(2 / 3, abs=0.02)
    assert (found["cause"], found["head_file"]) == ("not_better", None)


def test_no_head_is_certified_for_requests_that_the_cloud_may_never_see(site):
    site.send(*site.traffic(900), local_only=[row % 3 == 0 for row in range(900)])
    found = site.learn()
    assert found["cause"] == "unseen_traffic" and "33%" in found["message"]


def test_a_drifted_classifier_is_replaced_though_it_keeps_more(site):
    linear_model(site.folder / "old.onnx", [[-9, 9, 0], [0, 0, 9]])
    edge = {"model": "old.onnx", "scores": "logits", "labels": NAMES[:3]}
    write_config(
        site.config, {"edge": edge, "policy": {"high": 0}, "ledger": {"store_inputs": True}}
    )
    points, truth = site.traffic(500)
    site.send(points, truth, labels=truth)
    found = site.learn("--write", source="truth")
    assert found["kept_before"] == 1 and found["kept_error"] < 0.1
    points, truth = site.traffic(200)
    assert kept_and_wrong(site.send(points, truth), truth)[1] < 0.1


def test_a_head_that_is_no_better_is_not_written_and_each_try_gets_less_risk(site):
    points, truth = site.traffic(400, spread=0.3)
    site.send(points, truth, labels=truth)
    assert site.learn("--write", source="truth")["kept"] > 0.97
    before = site.config.read_bytes()
    for number in (1, 2):
        points, truth = site.traffic(400, spread=0.3)
        site.send(points, truth, labels=truth)
        found = site.learn("--write", source="truth")
        assert (found["cause"], found["try"], found["high"]) == ("not_better", number, None)
    assert site.config.read_bytes() == before


@pytest.mark.parametrize("broken", [True, False])
def test_true_labels_decide_whether_the_teacher_may_be_copied(site, broken):
    points, truth = site.traffic(600, classes=4, spread=0.6)
    said = ["login" if broken and label in NAMES[2:] else label for label in truth]
    site.send(
        points, said, labels=[label if row % 15 == 0 else None for row, label in enumerate(truth)]
    )
    found = site.learn("--write")
    assert found["cause"] == ("bad_teacher" if broken else None)
    assert found["kept_disagreement"] < 0.05
    assert (load_config(site.config).edge.head is None) == broken


def test_a_teacher_that_broke_lately_is_not_excused_by_its_past(site):
    points, truth = site.traffic(900, spread=0.4)
    site.send(points, truth, labels=truth)
    points, truth = site.traffic(500, spread=0.4)
    # The cloud has not noticed that some of the traffic has changed its meaning.
    now = ["refund" if label == "login" and row % 2 else label for row, label in enumerate(truth)]
    site.send(points, truth, labels=now)
    assert site.learn()["cause"] == "bad_teacher"


def test_frames_of_one_episode_stay_on_one_side(site):
    """Each episode's class is random, so only a head that saw the episode could know it."""
    random = np.random.default_rng(0)
    places, names = random.uniform(-50, 50, (150, 2)), random.choice(NAMES, 150)
    episode = random.permutation(np.arange(900) % 150)
    points = (places[episode] + 0.01 * random.standard_normal((900, 2))).round(4).tolist()
    site.send(points, names[episode].tolist(), episode=episode.tolist())
    found = site.learn()
    assert not found["feasible"] and found["tested_episodes"] < 55


def test_a_rare_class_escalates_until_it_is_learned(make_site):
    site = make_site()
    points, truth = site.traffic(500, spread=0.5)
    rare = [[0, -3.0], [0.1, -3.0], [0, -3.1]]
    site.send(rare + points, ["refund"] * 3 + truth)
    assert site.learn("--write")["rare_classes"] == ["refund"]
    assert site.send([[0.05, -3.05]], ["refund"])[0].outcome == "escalated"
    points, truth = site.traffic(600, classes=4, spread=0.5)
    site.send(points, truth, labels=truth)
    assert "refund" in site.learn("--write", source="truth")["classes"]
    assert site.send([[0.05, -3.05]], ["other"])[0].prediction == "refund"


def test_a_flawless_head_still_escalates_a_new_class_and_a_borderline_input(site):
    site.send(*site.traffic(500, spread=0.3))
    assert site.learn("--write")["kept_disagreement"] == 0
    replies = site.send([[3, 0], [0, -3], [40, 40], [1.5, 1.5]], ["other"] * 4)
    assert [reply.outcome for reply in replies] == ["kept"] + ["escalated"] * 3


def test_traffic_that_has_only_just_changed_cannot_be_certified_yet(site):
    site.send(*site.traffic(300))
    points, truth = site.traffic(168)
    site.send([[x, y + 900] for x, y in points], truth)
    assert site.learn()["cause"] == "unfamiliar"


def test_labels_that_reviewers_skipped_count_as_wrong(site):
    points, truth = site.traffic(900, spread=0.5)
    site.send(points, truth, labels=[label if row % 2 else None for row, label in enumerate(truth)])
    assert not site.learn(source="truth")["feasible"]
    found = site.learn("--missing", "random", source="truth")
    assert found["feasible"] and found["fitted_rows"] > 500


def test_too_little_to_go_on_is_said_plainly(site):
    site.send(*site.traffic(40))
    assert site.learn()["cause"] == "too_few_rows"
    ran = keepgate("learn", "-c", site.config, "--target", 0.1)
    assert ran.code == 3 and "--source cloud" in ran.out
    assert "--target 0.05" in refusal("learn", "-c", site.config)


def test_without_stored_inputs_the_remedy_is_named(make_site):
    site = make_site(ledger={})
    site.send(*site.traffic(10))
    assert "store_inputs" in refusal("learn", "-c", site.config, "--target", 0.1)
