import json

import jsonschema
import pytest

from keepgate.cli.main import main
from keepgate_models.bundled import model_path
from support.clouds import FaultyCloud, reply
from support.gateway import write_config

POLICY = {"policy": {"low": 0.5, "high": "never"}}
MODEL = {"edge": {"model": model_path("fashion-relu"), "scores": "logits"}}


def check(tmp_path, config, *flags):
    return main(["check", "-c", str(write_config(tmp_path / "keepgate.yaml", config)), *flags])


def test_a_good_config_is_described_and_nothing_is_created(tmp_path, capsys):
    assert check(tmp_path, POLICY | MODEL) == 0
    printed = capsys.readouterr().out
    assert "10 classes" in printed
    assert "keep nothing; fall back from 0.5" in printed
    assert [path.name for path in tmp_path.iterdir()] == ["keepgate.yaml"]


def test_a_ledger_in_a_read_only_folder_is_named(tmp_path, capsys, monkeypatch):
    check(tmp_path, POLICY)
    assert "CANNOT write" not in capsys.readouterr().out
    # Permission bits would not stop root.
    monkeypatch.setattr("os.access", lambda path, mode: path != tmp_path)
    check(tmp_path, POLICY)
    assert "CANNOT write; set ledger.url" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"edge": {"model": "absent.onnx"}}, "absent.onnx"),
        ({"calibrator": "absent.json"}, "absent.json"),
        ({"cloud": {"url": "http://127.0.0.1/", "api_key_env": "UNSET_KEY"}}, "UNSET_KEY"),
        ({"autopilot": {"budget": 0.05}}, "autopilot checks answers against the cloud"),
        (MODEL | {"calibrator": "three.json"}, "three.json does not fit"),
        (MODEL | {"policy": {"high": 0.9, "always_escalate": [11]}}, "policy.always_escalate"),
        (MODEL | {"monitor": {"max_miss": {"defect": 0.1}}}, "monitor.max_miss names 'defect'"),
    ],
)
def test_what_would_fail_at_start_fails_here(tmp_path, capsys, section, named):
    calibrator = {"kind": "temperature", "temperature": 1.5, "classes": 3}
    (tmp_path / "three.json").write_text(json.dumps({"version": 1, "calibrator": calibrator}))
    assert check(tmp_path, POLICY | section) == 2
    assert named in capsys.readouterr().err


def test_the_cloud_is_asked_only_on_request(tmp_path, capsys):
    with FaultyCloud(reply({"prediction": 7, "confidence": 0.5})) as cloud:
        config = POLICY | MODEL | {"cloud": {"url": cloud.url, "deadline": "30s"}}
        assert check(tmp_path, config) == 0
        assert not cloud.calls
        assert check(tmp_path, config, "--cloud", "--input", "[1, 2]") == 0
        assert json.loads(cloud.calls[0].body) == {"input": [1, 2]}
        assert "prediction  7" in capsys.readouterr().out
        cloud.behave(reply(b"<html>"))
        assert check(tmp_path, config, "--cloud") == 2


@pytest.mark.parametrize(
    ("config", "valid"),
    [
        (POLICY | {"monitor": {"window": "7d"}, "server": {"max_body": "1MB"}}, True),
        ({"policy": {"high": 90}}, False),
        ({"policy": {"high": 0.9, "lwo": 0.1}}, False),
        ({}, False),
        ({"autopilot": {"budget": 0.05}, "cloud": {"url": "http://127.0.0.1:9/"}}, True),
    ],
)
def test_the_schema_agrees_with_the_loader(tmp_path, capsys, config, valid):
    assert main(["check", "--schema"]) == 0
    schema = json.loads(capsys.readouterr().out)
    jsonschema.Draft202012Validator.check_schema(schema)
    assert jsonschema.Draft202012Validator(schema).is_valid(config) == valid
    assert (check(tmp_path, config) == 0) == valid
