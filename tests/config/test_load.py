import pytest

from keepgate.config.load import load_config
from keepgate.core.errors import ConfigError

POLICY = "policy: {low: 0.5, high: 0.8}\n"


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "keepgate.yaml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "keepgate.yaml")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "is empty"),
        ("- 1", "must hold sections"),
        ("audit: {rate: 0.1}", "policy is missing"),
        ("policy: {low: 0.5, hihg: 0.8}", "policy.hihg is not a known key (did you mean high?)"),
        (POLICY + "moniter: {bins: 3}", "did you mean monitor?"),
        (POLICY + "server: {keys: [{evn: A, rights: [admin]}]}", "did you mean env?"),
        ("policy:\n  high: 0.8\n  high: 0.9", 'line 3: the key "high" appears twice'),
        ("policy: {low: 0.5, high: 90}", "policy.high: 90 is not a fraction"),
        ("policy: {low: 0.5, high: .nan}", "policy.high: nan is not a fraction"),
        ("policy: {low: 0.5, high: true}", "policy.high: True is not a fraction"),
        ("policy:\n  low: 0.5\n  high:", "policy.high: None is not a fraction"),
        ("policy: {low: 0.9, high: 0.8}", "low (0.9) is above high (0.8)"),
        ("policy:\n\thigh: 0.8", "indent with spaces"),
        ("policy: {low: 0.5, high: 0.8", "not valid YAML"),
        (POLICY + "monitor: {window: 7 parsecs}", "monitor.window"),
        (POLICY + "version: 2", "upgrade keepgate"),
    ],
)
def test_a_bad_config_is_refused_by_name(tmp_path, text, named):
    with pytest.raises(ConfigError) as refusal:
        load(tmp_path, text)
    assert named in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    config = load(tmp_path, "# é\r\npolicy:\r\n  low: 0\r\n  high: 8e-1\r\n", encoding)
    assert (config.policy.low, config.policy.high) == (0, 0.8)


def test_yes_and_no_are_labels_not_booleans(tmp_path):
    assert list(load(tmp_path, POLICY + "edge: {labels: [no, yes]}").edge.labels) == ["no", "yes"]


def test_paths_are_relative_to_the_file(tmp_path):
    config = load(tmp_path, POLICY + "calibrator: fitted/c.json\nedge: {model: m.onnx}")
    assert config.calibrator == tmp_path / "fitted/c.json"
    assert config.edge.model == tmp_path / "m.onnx"
    assert config.ledger.url == f"sqlite:///{tmp_path}/keepgate.db"


@pytest.mark.parametrize(
    "section",
    [
        "ledger: {url: 'mysql://me:hunter2@db/x'}",
        "ledger: {url: 'postgresql://me:hunter2@db/x', url: 'postgresql://me:hunter2@db/y'}",
        "ledger: {url: 'postgresql://me:hunter2@db/x}",
        "cloud: {url: 'ftp://me:hunter2@cloud/x'}",
        "cloud: {url: 'http://127.0.0.1/', api_key: hunter2}",
    ],
)
def test_errors_never_quote_a_secret(tmp_path, section):
    with pytest.raises(ConfigError) as refusal:
        load(tmp_path, POLICY + section)
    assert "hunter2" not in str(refusal.value)
