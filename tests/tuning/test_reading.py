"""A calibrator holds for one way of reading its model. The records are synthetic."""

import json

import pytest

from support.commands import refusal, succeed, write_rows
from support.onnx_models import echo_model

EDGE = {"model": "m.onnx", "labels": ["cat", "dog"]}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading")
    echo_model(folder / "m.onnx", op="Softmax")
    config = folder / "keepgate.yaml"
    config.write_text(f"edge: {json.dumps(EDGE)}\npolicy: {{high: never}}\n")
    rows = [{"confidence": 0.9 + n / 5000, "correct": n % 100 > 0} for n in range(400)]
    records = write_rows(folder / "records.jsonl", rows)
    succeed("tune", records, "--target", 0.1, "-c", config, "--write")
    rest = config.read_text().split("\n", 1)[1]

    def run(command, **edit):
        config.write_text(f"edge: {json.dumps(EDGE | edit)}\n{rest}")
        return command("check", "-c", config)

    return run


@pytest.mark.parametrize(
    "edit", [{"scores": "logits"}, {"labels": ["dog", "cat"]}, {"features": ["a", "b"]}]
)
def test_a_change_under_a_calibrator_is_refused_by_name(check, edit):
    assert f"edge.{min(edit)} changed since the calibrator" in check(refusal, **edit)


def test_spelling_out_what_was_in_force_is_no_change(check):
    assert "is valid" in check(succeed, scores="probabilities", threads=2).out
