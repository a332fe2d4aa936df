import io
import json
from pathlib import Path

import numpy as np
import pytest

from keepgate.cascade.edge import load_edge
from keepgate.cli.main import main
from keepgate.config.load import load_config
from keepgate.core.policy import NEVER
from keepgate_models.bundled import FASHION_LABELS, model_path
from support.onnx_models import answer, echo_model, flatten_model, linear_model, word_model

MODEL, CONFIG = Path("model.onnx"), Path("keepgate.yaml")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(*arguments, config=CONFIG):
    assert main(["init", *map(str, arguments), "-c", str(config)]) == 0
    return load_config(config)


def test_it_reads_the_model_and_starts_in_shadow_mode(capsys):
    config = init(model_path("fashion-yat"))
    assert (config.policy.low, config.policy.high) == (NEVER, NEVER)
    assert (config.edge.scores, config.edge.labels) == ("logits", list(FASHION_LABELS))
    assert len(CONFIG.read_text().splitlines()) < 25
    printed = capsys.readouterr().out
    assert "pixels, FP32 [any, 784]" in printed
    assert "keepgate tune" in printed


def test_with_no_model_it_is_for_callers_with_their_own_engine():
    config = init()
    assert (config.edge.model, config.edge.version, config.policy.high) == (None, "1", NEVER)


def test_it_never_overwrites(capsys):
    CONFIG.write_text("mine")
    assert main(["init"]) == 2
    assert CONFIG.read_text() == "mine"
    assert "already exists" in capsys.readouterr().err


def test_a_softmax_is_recognised():
    assert init(echo_model(MODEL, op="Softmax")).edge.scores == "probabilities"


def test_without_a_terminal_it_names_the_flag_and_writes_nothing(capsys):
    assert main(["init", str(echo_model(MODEL))]) == 2
    assert "--scores logits or --scores probabilities" in capsys.readouterr().err
    assert not CONFIG.exists()
    assert init(MODEL, "--scores", "probabilities").edge.scores == "probabilities"


def test_at_a_terminal_it_asks_until_it_understands(monkeypatch):
    keyboard = io.StringIO("what?\nlogits\n")
    keyboard.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", keyboard)
    assert init(echo_model(MODEL)).edge.scores == "logits"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["model.onnx", "--labels", "a,b,c"], "names 3 classes"),
        (["model.onnx", "--labels", "a,a"], "labels: 'a' appears twice"),
        (["--scores", "logits"], "--scores needs a model"),
    ],
)
def test_bad_input_writes_nothing(capsys, arguments, cause):
    linear_model(MODEL, np.eye(2))
    assert main(["init", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert not CONFIG.exists()


def test_awkward_names_and_paths_survive_the_yaml():
    labels = ["no", "1e3", "007", "a, b: #c", "日本", "🙂", 'say "x"', "two\nlines", " ", "null", 4]
    labels += [f"a rather long class name {index}" for index in range(30)]
    Path("my models").mkdir()
    path = Path("my models/#1.onnx")
    linear_model(path, np.eye(len(labels)), metadata={"labels": json.dumps(labels)})
    config = init(path, config=Path("etc/gate.yaml"))
    assert load_edge(config).model.labels == labels
    assert "model: ../my models/#1.onnx" in Path("etc/gate.yaml").read_text()


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("{0: 'cat', 1: 'dog'}", ["cat", "dog"]),
        ('["cat"]', None),
        ('["a", "a"]', ["a", "a (1)"]),
        ("{", None),
    ],
)
def test_class_names_in_the_metadata_are_used_if_they_fit(names, labels):
    assert init(linear_model(MODEL, np.eye(2), metadata={"names": names})).edge.labels == labels


def test_a_hugging_face_folder_gives_its_tokenizer_and_class_names(tmp_path):
    Path("config.json").write_text('{"id2label": {"1": "POSITIVE", "0": "NEGATIVE"}}')
    Path("tokenizer_config.json").write_text('{"model_max_length": 128}')
    config = init(word_model(tmp_path))
    assert config.edge.text.max_length == 128
    assert answer(load_edge(config).model, "good", "bad").predictions == ["POSITIVE", "NEGATIVE"]


def test_a_tool_caller_is_recognised():
    assert init(model_path("home-tools")).edge.task == "tools"


def test_the_commented_keys_are_valid_once_uncommented():
    init(flatten_model(MODEL, ("n", 3, 4, 4)), "--scores", "logits")
    text = CONFIG.read_text()
    for key in ("image:", "labels:", "cloud:", "  kind:", "  url:", "  deadline:", "audit:"):
        assert f"# {key}" in text
        text = text.replace(f"# {key}", key)
    CONFIG.write_text(text)
    assert load_config(CONFIG).edge.image.resize == 256
