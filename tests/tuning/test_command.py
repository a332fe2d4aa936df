"""`keepgate tune` as a user runs it. All records are synthetic."""

import json

import numpy as np
import pytest

from keepgate_calibrators.fitting import KINDS
from support.commands import answer, keepgate, refusal, succeed, write_rows
from support.synthetic import honest_confidence, inspection, overconfident, save


def infeasible(*arguments):
    ran = keepgate("tune", *arguments, "--json")
    assert ran.code == 3, ran.err + ran.out
    result = json.loads(ran.out)
    assert (result["feasible"], result["low"], result["high"]) == (False, None, None)
    return result


@pytest.fixture
def honest(tmp_path):
    confidence, correct = honest_confidence(8000, seed=1)
    return save(tmp_path, confidence=confidence, correct=correct)


@pytest.mark.parametrize("kind", [*KINDS, "auto", "support.own_calibrator:Power"])
def test_every_calibrator_gives_thresholds_near_the_best(tmp_path, kind):
    logits, labels = overconfident(4000)
    records = save(tmp_path, logits=logits, label=labels)
    result = answer("tune", records, "--target", "10%", "--calibrator", kind)
    assert result["feasible"]
    assert 0 <= result["low"] < result["high"] < 1
    assert result["kept_error"] < 0.1
    assert 0.5 < result["kept"] < result["served_in_outage"]
    reorders = kind not in ("none", "platt", "beta", "isotonic")
    assert (result["pilot_rows"], result["tested_rows"]) == (
        (1000, 3000) if reorders else (0, 4000)
    )


def test_a_confidence_that_cannot_rank_leaves_the_config_untouched(tmp_path):
    records = save(tmp_path, confidence=[0.8] * 1000, correct=[True] * 800 + [False] * 200)
    config = tmp_path / "keepgate.yaml"
    config.write_text("policy: {high: 0.9}\n")
    ran = keepgate("tune", records, "--target", 0.05, "-c", config, "--write")
    assert ran.code == 3
    assert "no threshold meets this" in ran.out
    assert "cannot rank" in ran.out
    assert config.read_text() == "policy: {high: 0.9}\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["keepgate.yaml", "records.npz"]
    [nearest] = infeasible(records, "--target", 0.05)["nearest"]
    assert 0.2 < nearest["target"] < 0.26
    assert answer("tune", records, "--target", nearest["target"])["kept"] == nearest["kept"] == 1


@pytest.mark.parametrize("kind", ["auto", "isotonic"])
@pytest.mark.parametrize(("rows", "every"), [(1, 0), (5, 0), (30, 0), (100, 34), (600, 25)])
def test_the_rows_that_it_asks_for_would_do(tmp_path, rows, every, kind):
    def records(count):
        correct = np.arange(count) % every != 1 if every else np.ones(count, bool)
        return save(tmp_path, confidence=np.full(count, 0.9), correct=correct)

    flags = ("--target", 0.05, "--calibrator", kind)
    result = infeasible(records(rows), *flags)
    assert result["cause"] == "too_few_rows"
    assert f"about {result['rows_needed']:,}" in result["message"]
    assert answer("tune", records(result["rows_needed"]), *flags)["feasible"]
    infeasible(records(result["rows_needed"] // 4), *flags)


def test_a_few_plainly_bad_rows_are_not_too_few(tmp_path):
    records = save(tmp_path, confidence=[0.9] * 30, correct=[True, False] * 15)
    assert infeasible(records, "--target", 0.05)["cause"] == "cannot_rank"


def test_the_cap_is_met_or_both_ways_out_are_offered(honest):
    assert answer("tune", honest, "--target", 0.1, "--max-escalation", 0.75)["kept"] > 0.25
    result = infeasible(honest, "--target", 0.1, "--max-escalation", 0.3)
    assert result["cause"] == "cannot_rank"
    looser_target, looser_cap = result["nearest"]
    assert looser_target["target"] == pytest.approx(0.19, abs=0.021)
    assert looser_cap["max_escalation"] == pytest.approx(0.66, abs=0.06)
    for goal in result["nearest"]:
        flags = ("--target", goal["target"], "--max-escalation", goal["max_escalation"])
        assert answer("tune", honest, *flags)["kept"] == goal["kept"]


def test_low_follows_its_own_target(honest):
    flags = ("tune", honest, "--target", 0.1, "--calibrator", "none")
    # Error above t is (1 − t) / 2.
    assert answer(*flags)["low"] == pytest.approx(0.63, abs=0.03)
    assert answer(*flags, "--fallback-target", 0.15)["low"] == pytest.approx(0.73, abs=0.03)
    assert answer(*flags, "--fallback-target", 1)["low"] == 0
    single = answer(*flags, "--fallback-target", 0.1)
    assert single["low"] == single["high"]


def test_low_equals_high_when_nothing_lower_is_safe(tmp_path):
    records = save(tmp_path, confidence=[0.9, 0.4] * 200, correct=[True, False] * 200)
    result = answer("tune", records, "--target", 0.05, "--calibrator", "none")
    assert result["low"] == result["high"] == 0.9


def test_a_majority_answer_that_meets_the_target_is_pointed_out(tmp_path):
    labels = ["defect"] * 40 + ["good"] * 1960
    records = save(tmp_path, confidence=[0.98] * 2000, prediction=["good"] * 2000, label=labels)
    text = succeed("tune", records, "--target", 0.05).out
    assert "majority answer alone meets this target" in text
    assert "--max-miss defect=0.05" in text
    infeasible(records, "--target", 0.05, "--max-miss", "defect=0.05")


def test_a_miss_goal_raises_the_bar_for_the_class_that_hides_defects(tmp_path):
    records = save(tmp_path, **inspection(20_000))
    result = answer("tune", records, "--target", 0.05, "--max-miss", "defect=0.05")
    assert list(result["high_by_class"]) == ["good"]
    assert result["high"] < 0.7 < 0.97 < result["high_by_class"]["good"]
    assert 0.02 < result["missed"]["defect"] < 0.05
    assert result["kept"] > 0.65
    assert result["low_certified"]


def test_too_few_defects_is_too_few_rows(tmp_path):
    flags = ("--target", 0.05, "--max-miss", "defect=0.05", "--calibrator", "beta")
    result = infeasible(save(tmp_path, **inspection(1000)), *flags)
    assert result["cause"] == "too_few_rows"
    assert answer("tune", save(tmp_path, **inspection(result["rows_needed"])), *flags)["feasible"]
    assert result["nearest"][-1]["max_miss"]["defect"] > 0.05


def test_a_class_without_labels_is_named(tmp_path):
    records = save(tmp_path, logits=[[3, 1, 0], [0, 1, 3]] * 100, label=[0, 2] * 100)
    assert "No row is of class 1." in succeed("tune", records, "--target", 0.05).out


def test_a_temperature_at_its_bound_is_reported(tmp_path):
    records = save(tmp_path, logits=[[2, 0]] * 20, label=[1] * 20)
    result = infeasible(records, "--target", 0.05, "--calibrator", "temperature")
    assert any("hit its bound of 20" in warning for warning in result["warnings"])


@pytest.mark.parametrize("flags", [["0.1"], ["0.001"], ["0.1", "--max-miss", "0=0.2"]])
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_against_the_cloud_nothing_says_error(tmp_path, flags, form):
    logits, labels = overconfident(2000)
    rows = [
        {"logits": z, "cloud_prediction": y}
        for z, y in zip(logits.tolist(), labels.tolist(), strict=True)
    ]
    records = write_rows(
        tmp_path / "records.jsonl", [*rows, {"logits": [1, 0, 0, 0]}][: 2001 - len(flags) // 3]
    )
    ran = keepgate("tune", records, "--source", "cloud", "--target", *flags, *form)
    assert "disagreement with the cloud" in ran.out
    assert "error" not in (ran.out + ran.err).replace(str(tmp_path), "").lower()


def test_rows_that_nothing_stands_for_count_as_wrong(tmp_path):
    def records(**weight):
        labelled = [{"confidence": 0.7 + i / 1e4, "correct": True, **weight} for i in range(300)]
        unlabelled = [{"confidence": 0.9 + i / 1e4} for i in range(300)]
        return write_rows(tmp_path / "records.jsonl", labelled + unlabelled)

    for weight in ({}, {"weight": 2}):
        result = infeasible(records(**weight), "--target", 0.05)
        assert result["cause"] == "missing_labels"
        assert "300 rows have no label" in result["warnings"][0]


def test_weights_let_labelled_rows_stand_for_the_others(tmp_path):
    label = {"correct": True, "weight": 5}
    rows = [{"confidence": 0.9 + i / 1e4, **({} if i % 5 else label)} for i in range(500)]
    result = answer("tune", write_rows(tmp_path / "records.jsonl", rows), "--target", 0.05)
    assert (result["tested_rows"], result["warnings"]) == (100, [])


def test_answers_without_a_confidence_or_with_a_warning_are_escalated(tmp_path):
    rows = [{"confidence": 0.9, "correct": True, "flagged": False}] * 200
    rows += [{"confidence": 0.99, "correct": False, "flagged": True}] * 100
    rows += [{"confidence": None, "correct": False, "flagged": False}] * 100
    records = write_rows(tmp_path / "records.jsonl", rows)
    result = answer("tune", records, "--target", 0.05)
    assert (result["kept"], result["kept_error"]) == (0.5, 0)
    assert infeasible(records, "--target", 0.05, "--max-escalation", 0.4)["cause"] == "vetoes"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "5"], "--target is 5"),
        (["--target", "0"], "--target is 0"),
        (["--target", "nan"], "--target is nan"),
        (["--target", "few"], "not a share"),
        (["--level", "0.05"], "did you mean 0.95"),
        (["--fallback-target", "0.01"], "--fallback-target is 0.01"),
        (["--max-escalation", "30"], "--max-escalation is 30"),
        (["--max-miss", "defect"], "CLASS=SHARE"),
        (["--max-miss", "Defect=0.05"], "its classes are defect, good"),
        (["--calibrator", "sigmoid"], "no calibrator called 'sigmoid'"),
        (["--by-slice"], "no slice"),
        (["--novelty", "energy"], "needs the model's logits"),
        (["--novelty-share", "0.1"], "add --novelty"),
        (["--write"], "add -c"),
    ],
)
def test_bad_input_is_named(tmp_path, flags, message):
    assert message in refusal("tune", save(tmp_path, **inspection(300)), "--target", 0.05, *flags)


def test_a_lucky_run_at_the_top_of_a_useless_confidence_is_not_too_few_rows(tmp_path):
    correct = (np.arange(900) % 11 != 0) | (np.arange(900) < 45)
    records = save(tmp_path, confidence=np.linspace(1, 0.5, 900), correct=correct)
    assert infeasible(records, "--target", 0.05)["cause"] == "cannot_rank"


def test_a_wrong_row_without_a_label_counts_as_a_miss(tmp_path):
    right = [{"prediction": name, "label": name, "correct": 1} for name in ("good", "defect")]
    rows = right * 2000 + [{"prediction": "good", "correct": 0}] * 150
    records = write_rows(tmp_path / "r.jsonl", [row | {"confidence": 0.9} for row in rows])
    found = answer("tune", records, "--target", 0.1, "--max-miss", "defect=0.05")
    # Keeping every "good" could miss 150 of 2,150 defects, so only "defect" is kept.
    assert found["kept"] == pytest.approx(2000 / 4150, abs=0.02)
    assert any("150 rows are wrong and have no label" in each for each in found["warnings"])
