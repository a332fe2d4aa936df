import os
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

from support.commands import answer, refusal, succeed, write_rows
from support.toolcalls import call


@pytest.fixture
def report(tmp_path):
    def report(*flags, **columns):
        np.savez(tmp_path / "records.npz", **columns)
        return answer("report", tmp_path / "records.npz", *flags)

    return report


def synthetic(rows, seed=0, bend=1.0):
    rng = np.random.default_rng(seed)
    confidence = rng.beta(4, 1.5, rows)
    return {"confidence": confidence, "correct": rng.random(rows) < confidence**bend}


def test_bins_close_on_the_left_and_the_last_holds_one(report):
    found = report("--bins", 10, confidence=[0.92, 1.0, 0.0], correct=[1, 0, 0])
    assert found["ece"] == pytest.approx(0.3067, abs=5e-5)
    assert [b["rows"] for b in found["reliability"]] == [1] + [0] * 8 + [2]
    assert (found["at_zero"], found["at_one"]) == ({"rows": 1, "right": 0},) * 2


def test_a_constant_confidence_is_honest_and_useless(report):
    found = report(confidence=np.full(1000, 0.8), correct=np.arange(1000) < 800)
    assert (found["ece"], found["auroc"]) == (pytest.approx(0, abs=1e-12), 0.5)
    assert "No threshold of the scan meets 5%" in found["verdict"]
    assert [p["escalated"] for p in found["scan"]] == [0] * 17 + [1] * 4
    assert found["scan"][16]["kept_error"] == pytest.approx(0.2)
    assert found["scan"][17]["kept_error"] is None


def test_weighted_figures_match_scikit_learn_and_a_plain_scan(report):
    rows = synthetic(500, bend=2)
    confidence, correct = rows["confidence"].round(2).clip(0.01, 0.99), rows["correct"]
    weight = np.where(confidence > 0.8, 10.0, 1.0)
    found = report(confidence=confidence, correct=correct, weight=weight)
    for name, metric in (("auroc", roc_auc_score), ("nll", log_loss), ("brier", brier_score_loss)):
        assert found[name] == pytest.approx(metric(correct, confidence, sample_weight=weight))
    assert [p["threshold"] for p in found["scan"]] == [i / 20 for i in range(21)]
    for point in found["scan"][:20]:
        kept = confidence >= point["threshold"]
        assert point["escalated"] == pytest.approx(weight[~kept].sum() / weight.sum())
        assert point["kept_error"] == pytest.approx(
            np.average(~correct[kept], weights=weight[kept])
        )


@pytest.mark.parametrize(
    ("rows", "bend", "words"),
    [
        (5000, 1, "is honest"),
        (5000, 2, "overstates"),
        (5000, 0.5, "understates"),
        (30, 1, "too few"),
    ],
)
def test_the_verdict_says_which_way_the_confidence_errs(report, rows, bend, words):
    assert words in report(**synthetic(rows, bend=bend))["verdict"]


def test_a_small_gap_in_every_bin_adds_up_to_more_than_noise(report):
    confidence = np.repeat(np.arange(1, 15) / 16, 200)
    found = report(
        confidence=confidence, correct=np.tile(np.arange(200), 14) < 200 * confidence + 5
    )
    assert found["ece"] < found["ece_noise_limit"]
    assert "understates the accuracy by 2.6 points" in found["verdict"]


def test_figures_that_cannot_be_known_are_null(report):
    found = report(confidence=[0.9] * 20, correct=[True] * 20)
    assert found["auroc"] is None
    assert found["band"] is None
    assert found["scan"][0]["kept_error_high"] > 0.13
    assert "may be luck" in found["verdict"]


def test_an_answer_without_a_confidence_is_always_escalated(report):
    found = report(confidence=[np.nan, 1.0], correct=[False, True])
    assert (found["rows"], found["accuracy"], found["ece"]) == (2, 0.5, 0)
    assert (found["scan"][0]["escalated"], found["scan"][0]["kept_error"]) == (0.5, 0)


def test_each_slice_has_the_figures_of_its_own_rows(report):
    first, second = synthetic(300, 1), synthetic(200, 2, bend=3)
    both = {key: np.concatenate([first[key], second[key]]) for key in first}
    slices = report(**both, slice=["a"] * 300 + ["b"] * 200)["slices"]
    alone = report(**second)
    assert slices["b"] == {key: alone[key] for key in slices["b"]}


def test_the_order_of_rows_changes_no_finding(report):
    rows = synthetic(600, bend=2) | {"slice": np.array(["a", "b"] * 300)}
    order = np.random.default_rng(1).permutation(600)
    one, other = report(**rows), report(**{key: value[order] for key, value in rows.items()})
    assert one["verdict"] == other["verdict"]
    assert (one["band"], one["transfer"]) == (other["band"], other["transfer"])


def test_overall_accuracy_lets_the_cloud_answer_what_is_escalated(report):
    columns = {"confidence": [0.2, 0.6, 0.9, 0.9], "prediction": [1, 1, 0, 0], "label": [0] * 4}
    scan = report(**columns, cloud_prediction=[0, 0, 0, 1])["scan"]
    assert [scan[i]["overall_accuracy"] for i in (0, 5, 13, 20)] == [0.5, 0.75, 1, 0.75]
    scan = report(**columns, cloud_prediction=[0, 0, np.nan, np.nan])["scan"]
    assert [scan[i]["overall_accuracy"] for i in (13, 20)] == [1, None]


def test_tool_calls_show_both_levels_five_results_and_both_kinds_of_answer(tmp_path):
    alarm, later = [call("alarm", time=7)], [call("alarm", time=8)]
    pairs = (
        [(alarm, alarm)] * 4 + [(alarm, later)] * 2 + [(alarm, []), ([], alarm), *[([], [])] * 2]
    )
    rows = [{"confidence": 0.9, "prediction": p, "label": y} for p, y in pairs]
    path = write_rows(tmp_path / "calls.jsonl", rows)
    found = answer("report", path)
    assert (found["accuracy"], found["levels"]["tool"]["accuracy"]) == (0.6, 0.8)
    assert [result["rows"] for result in found["results"].values()] == [4, 2, 1, 2, 1]
    assert found["answers"]["calls"]["accuracy"] == pytest.approx(4 / 7)
    assert found["answers"]["no_tool"]["accuracy"] == pytest.approx(2 / 3)
    assert answer("report", path, "--correctness", "tool")["accuracy"] == 0.8
    assert "full call  tool level" in succeed("report", path).out


def test_against_the_cloud_nothing_is_called_an_error(tmp_path):
    rows = synthetic(400, bend=2)
    path = tmp_path / "records.npz"
    np.savez(
        path,
        confidence=rows["confidence"],
        prediction=np.ones(400, int),
        cloud_prediction=rows["correct"].astype(int),
        slice=["a", "b"] * 200,
    )
    assert "use --source cloud" in refusal("report", path)
    ran = succeed("report", path, "--source", "cloud")
    assert "disagreement" in ran.out
    assert not {"error", "accuracy", "wrong"} & set(ran.out.lower().replace(",", " ").split())


@pytest.mark.parametrize("flags", [("--bins", "0"), ("--target", "5"), ("--column", "score")])
def test_bad_flags_are_named(tmp_path, flags):
    assert flags[0] in refusal("report", tmp_path / "records.csv", *flags)


def test_the_page_never_replaces_the_records(tmp_path):
    path = write_rows(tmp_path / "records.jsonl", [{"confidence": 0.9, "correct": 1}])
    assert "also an input" in refusal("report", path, "--html", path)


def outside_data(name):
    if "KEEPGATE_DATA" not in os.environ:
        pytest.skip("set KEEPGATE_DATA to the folder of outside data sets")
    return Path(os.environ["KEEPGATE_DATA"]) / name


@pytest.mark.parametrize(
    ("name", "published"),
    [("imagenet-cascade", 6.70), ("cifar10-resnet110", 4.75), ("cifar100-resnet110", 18.48)],
)
def test_published_eces(name, published):
    found = answer("report", outside_data(f"{name}.csv"), "--bins", 10)
    assert round(100 * found["ece"], 2) == published


def test_a_synthetic_pool_gives_the_table_that_it_was_built_to_give():
    levels = answer("report", outside_data("tool-pool-synthetic.csv"), "--bins", 10)["levels"]
    tool, full = levels["tool"], levels["call"]

    def row(level, key):
        return [round(100 * level["scan"][i][key], 2) for i in (2, 6, 10, 14, 18)]

    assert (round(tool["accuracy"], 4), round(full["accuracy"], 4)) == (0.8297, 0.6560)
    assert (round(tool["ece"], 4), round(full["ece"], 4)) == (0.1782, 0.1310)
    assert row(full, "escalated") == [13.32, 18.72, 26.98, 43.84, 64.25]
    assert row(tool, "kept_error") == [12.26, 11.41, 10.16, 9.01, 4.25]
    assert row(full, "kept_error") == [27.04, 25.73, 23.79, 19.82, 9.43]
    assert (full["histogram"][0]["rows"], full["histogram"][19]["rows"]) == (72, 173)
    assert tool["at_zero"] == {"rows": 19, "right": 6}
    assert full["modes"] is not None
