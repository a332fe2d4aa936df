import csv
import json

import pytest

from keepgate.offline.tune.repeated_tries import share_of_risk
from support.commands import answer, refusal, succeed, write_rows
from support.gateway import write_config
from support.onnx_models import linear_model


def examples(path, points, labels):
    rows = [{"input": point, "label": label} for point, label in zip(points, labels, strict=True)]
    return write_rows(path, rows)


def score(site, data):
    succeed("score", "-c", site.config, data, "-o", site.folder / "records.csv")
    return site.folder / "records.csv"


def test_all_tries_together_take_no_more_than_the_risk():
    assert 0.9999 < sum(map(share_of_risk, range(1, 10_000))) < 1


def test_tune_refuses_the_examples_that_a_head_learned_from(site):
    old, new = site.traffic(500), site.traffic(200)
    # Arranged by class, as files often are.
    rows = sorted(zip(*old, strict=True), key=lambda row: row[1])
    data = examples(site.folder / "old.jsonl", *zip(*rows, strict=True))
    assert "no head yet" in refusal("score", "-c", site.config, data, "-o", site.folder / "r.csv")
    assert site.learn(data, "--write", source="truth")["kept"] > 0.8
    assert site.learn(data, source="truth")["cause"] == "no_new_rows"

    # The head alone knows its rows, even in another form of file.
    next(site.folder.glob("*.learning")).unlink()
    with (site.folder / "old.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["a", "b", "label"], *([*point, name] for point, name in rows)])
    assert "used for training" in refusal(
        "tune", score(site, site.folder / "old.csv"), "--target", 0.1
    )
    both = examples(site.folder / "both.jsonl", old[0] + new[0], old[1] + new[1])
    assert answer("tune", score(site, both), "--target", 0.2)["rows"] == 200


def test_copies_of_one_example_cannot_vouch_for_each_other(site):
    points, _ = site.traffic(150, spread=20)
    data = examples(site.folder / "copies.jsonl", points * 6, site.traffic(150)[1] * 6)
    assert not site.learn(data, source="truth")["feasible"]


def test_an_export_of_the_training_rows_certifies_nothing_but_a_repeated_input_does(site):
    points, truth = site.traffic(500)
    site.send(points, truth, labels=truth)
    site.learn("--write", source="truth")
    export = site.folder / "all.jsonl"
    succeed("export", "-c", site.config, "--all-models", "-o", export)
    assert "used for training" in refusal("tune", score(site, export), "--target", 0.1)
    bare = examples(site.folder / "bare.jsonl", points, truth)
    assert "used for training" in refusal("tune", score(site, bare), "--target", 0.1)

    site.send(points[:150], truth[:150], labels=truth)
    succeed("export", "-c", site.config, "--all-models", "-o", export)
    assert answer("tune", score(site, export), "--target", 0.2)["rows"] == 150


def test_a_training_split_protects_a_model_that_was_trained_elsewhere(site):
    points, truth = site.traffic(600, spread=0.5)
    site.send(points, truth, labels=truth, episode=[row // 2 for row in range(600)])
    export = site.folder / "split.jsonl"
    succeed("export", "-c", site.config, "--training-split", 0.6, "-o", export)
    rows = [json.loads(line) for line in export.read_text().splitlines()]
    marks = [row["used_for_training"] for row in rows]
    assert marks[::2] == marks[1::2] and 300 < sum(marks) < 420
    assert site.learn(export, source="truth")["new_answers"] == 600 - sum(marks)

    linear_model(site.folder / "new.onnx", [[1, 0, -1], [0, 1, 0]])
    edge = {"model": "new.onnx", "scores": "logits", "labels": ["billing", "login", "shipping"]}
    write_config(site.config, {"edge": edge, "policy": {"high": "never"}})
    for data in (export, examples(site.folder / "bare.jsonl", points, truth)):
        assert answer("tune", score(site, data), "--target", 0.1)["rows"] == 600 - sum(marks)


def test_a_file_of_cloud_answers_is_learned_by_its_own_column_names(site):
    rows = [{"x1": point, "reply": label} for point, label in zip(*site.traffic(400), strict=True)]
    data = write_rows(site.folder / "log.jsonl", rows)
    columns = ["--column", "input=x1", "--column", "cloud_prediction=reply"]
    assert site.learn(data, *columns)["source"] == "cloud"
    assert site.learn(data, *columns, source="truth")["cause"] == "no_answers"
    assert "--column label=" in refusal(
        "learn", "-c", site.config, data, *columns[:2], "--target", 0.1
    )


def test_two_spellings_of_a_class_are_pointed_out(site):
    points, labels = site.traffic(300)
    data = examples(site.folder / "data.jsonl", points, ["Login"] * 4 + labels[4:])
    assert "'login' and 'Login' count as two" in site.learn(data, source="truth")["warnings"][0]


@pytest.mark.parametrize("content", ["{", '{"version": 2}'])
def test_a_damaged_memory_is_never_taken_for_an_empty_one(site, content):
    (site.folder / "keepgate.yaml.learning").write_text(content)
    data = examples(site.folder / "data.jsonl", *site.traffic(50))
    assert "Restore it" in refusal("learn", "-c", site.config, data, "--target", 0.1)
