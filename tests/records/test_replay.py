import json

import pytest

from support.commands import answer, refusal, succeed, write_rows
from support.gateway import write_config

CLOUD = {"url": "http://127.0.0.1:1/never-called"}


@pytest.fixture
def files(tmp_path):
    def files(rows, **config):
        config_path = write_config(tmp_path / "keepgate.yaml", config)
        return "replay", "-c", config_path, write_rows(tmp_path / "records.jsonl", rows)

    return files


def row(confidence, prediction="a", label="a", **more):
    return {"confidence": confidence, "prediction": prediction, "label": label, **more}


def test_both_thresholds_with_and_without_a_cloud(files):
    rows = [row(0.8), row(0.9, "b"), row(0.5, "b"), row(0.6, "b"), row(0.1, "b")]
    rows = [each | {"cloud_prediction": "a", "slice": each["prediction"]} for each in rows]
    policy = {"low": 0.5, "high": 0.8}
    found = answer(*files(rows, policy=policy, cloud=CLOUD))
    assert found["decisions"] == {"kept": 2, "escalated": 3, "fallback": 0, "abstained": 0}
    assert (found["kept"], found["kept_error"], found["outage_error"]) == (0.4, 0.5, 0.75)
    assert found["overall_accuracy"] == pytest.approx(0.8)
    assert (found["slices"]["a"]["kept_error"], found["slices"]["b"]["kept"]) == (0, 0.25)
    found = answer(*files(rows, policy=policy))
    assert found["decisions"] == {"kept": 2, "escalated": 0, "fallback": 2, "abstained": 1}
    assert "40.00%  error 50.00%" in succeed(*files(rows, policy=policy)).out


def test_vetoes_apply_as_they_are_served(files):
    rows = [row(1.0), row(0.9, "b"), row(0.9, flagged=True), row(None), row(0.9, margin=0.1)]
    policy = {"high": 0, "raw_ceiling": 0.99, "always_escalate": ["b"], "min_margin": 0.2}
    assert set(answer(*files(rows, policy=policy))["reasons"]) == {
        *("above_ceiling", "always_escalate", "edge_warning", "no_confidence", "small_margin")
    }


def test_without_labels_or_kept_rows_the_error_is_unknown(files):
    found = answer(*files([{"confidence": 0.9}], policy={"high": 0.8}))
    assert (found["kept"], found["kept_error"], found["kept_error_high"]) == (1, None, None)
    found = answer(*files([row(1.0)], policy={"high": "never"}))
    assert (found["kept"], found["kept_error"], found["policy"]["high"]) == (0, None, None)


def test_thresholds_apply_to_calibrated_confidence(files, tmp_path):
    calibrator = {"kind": "temperature", "temperature": 2, "classes": 2}
    (tmp_path / "c.json").write_text(json.dumps({"version": 1, "calibrator": calibrator}))
    config = {"policy": {"high": 0.8}, "calibrator": "c.json"}
    rows = [{"logits": [2, 0], "label": 0}, {"logits": [4, 0], "label": 0}]
    assert answer(*files(rows, **config))["kept"] == 0.5
    assert "lacks what the config's calibrator needs" in refusal(*files([row(0.9)], **config))


def test_records_that_cannot_show_what_the_config_would_do_are_refused(files):
    config = {"policy": {"high": 0.8}, "edge": {"version": "new"}}
    assert "model old" in refusal(*files([row(0.9, model_hash="old")], **config))
    policy = {"high": 0.8, "always_escalate": ["b"]}
    assert "has no prediction" in refusal(*files([{"confidence": 1, "correct": 1}], policy=policy))


def test_labels_on_only_one_range_of_confidence_say_nothing_about_the_rest(files):
    def rows(is_labelled):
        return [row(n / 400, label="a" if is_labelled(n) else None) for n in range(400)]

    command = files(rows(lambda n: n >= 360), policy={"low": 0, "high": 0.9})
    found = answer(*command)
    assert (found["kept_error"], found["outage_error"]) == (0, None)
    assert answer("report", command[-1])["unrepresented_rows"] == 360
    assert succeed("report", command[-1]).out.startswith("The judged rows are not a fair sample")

    command = files(rows(lambda n: n % 10 == 0), policy={"low": 0, "high": 0.9})
    assert answer(*command)["outage_error"] == 0
    assert answer("report", command[-1])["unrepresented_rows"] == 0


def test_tool_level_on_records_that_cannot_show_it_is_noted(files):
    command = files([{"confidence": 0.9, "correct": 1}], policy={"high": 0.8})
    assert "whole answers are judged" in succeed(*command, "--correctness", "tool").err


def test_the_level_of_correctness_is_named_for_tool_calls(files):
    command = files([{"confidence": 0.9, "correct": 0, "correct_tool": 1}], policy={"high": 0.8})
    assert "judged with their arguments" in succeed(*command).out
    assert "judged by tool alone" in succeed(*command, "--correctness", "tool").out
