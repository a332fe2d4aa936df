"""Editing a config, and replacing a file."""

import codecs
import json
import os
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from keepgate.config.load import parse_config
from keepgate.config.rewrite import edit_config
from keepgate.core.errors import ConfigError, RequestError
from keepgate.core.files import write_atomically

PATH = Path("keepgate.yaml")


SHARING = [
    "doors: {policy: &p {low: 0.1, high: 0.9}} # note\n  gates: {policy: *p}",
    "doors: &d\n    policy:\n      high: 0.9 # note\n      high_by_class: {a: 1}\n  gates: *d",
    "doors: &d\n    policy: {high: 0.9} # note\n  gates:\n    <<: *d\n    audit: {rate: 0.1}",
    "doors:\n    policy: &p\n      high: &h 0.9 # note\n      high_by_class: &c {a: 1, b: *h}\n"
    "  gates:\n    policy:\n      <<: *p\n      high_by_class: {<<: *c, c: 0.5}",
]


@pytest.mark.parametrize("name", ["doors", "gates"])
@pytest.mark.parametrize("cascades", SHARING)
def test_an_edit_reaches_no_other_cascade_through_an_anchor(cascades, name):
    def values(content):
        return json.loads(json.dumps(YAML(typ="safe").load(content)))

    before = f"cascades:\n  {cascades}\n".encode()
    changes = {"high": 0.7, "high_by_class": {"b": 0.8}}
    edited = edit_config(
        before, PATH, {("cascades", name, "policy", key): value for key, value in changes.items()}
    )
    expected = values(before)
    expected["cascades"][name]["policy"] |= changes
    assert values(edited) == expected
    assert b"# note" in edited


def test_a_rewrite_changes_only_the_values():
    before = (
        "# Line 3\n"
        "policy:\n"
        "    high: 0.9   # Anna's guess\n"
        "    high_by_class:\n"
        "        cat: 0.95  # often a dog\n"
        "        3: 0.99\n"
        "    always_escalate:\n"
        "    - 'knife'\n"
        "\n"
        "# Alarms\n"
        "guard: { action: alert }  # for now"
    )
    changes = {
        ("policy", "high"): 0.8,
        ("policy", "low"): 1e-05,
        ("policy", "high_by_class"): {"cat": "never", "no: 1": 0.9},
        ("guard", "limit"): 0.05,
        ("monitor", "max_miss"): {"3": 0.1},
    }
    assert edit_config(before.encode(), PATH, changes).decode() == (
        "# Line 3\n"
        "policy:\n"
        "    low: 1e-05\n"
        "    high: 0.8   # Anna's guess\n"
        "    high_by_class:\n"
        "        'no: 1': 0.9\n"
        "        cat: never # often a dog\n"
        "    always_escalate:\n"
        "    - 'knife'\n"
        "\n"
        "# Alarms\n"
        "guard: {action: alert, limit: 0.05} # for now\n"
        "monitor:\n"
        "    max_miss:\n"
        "        '3': 0.1\n"
    )


@pytest.mark.parametrize(
    "text",
    [
        '{"policy": {"high": 0.9}, "guard": {}} # note\n',
        "---\npolicy: {high: 0.9,} # note\n...\n",
        "policy: {low: &same 0.5, high: *same} # note\n",
        "policy:\n  <<: {low: 0.1, high: 0.2} # note\n",
        "calibrator: # note\npolicy:\n  high: never\n",
        "# note é 日本 🙂\npolicy:\n  high: 0.9\n  high_by_class:\n    a: 1\n",
    ],
)
def test_any_layout_is_rewritten(text):
    changes = {
        ("calibrator",): "c.json",
        ("policy", "low"): 0.6,
        ("policy", "high"): 0.7,
        ("guard", "limit"): 0.05,
    }
    edited = edit_config(text.encode(), PATH, changes | {("policy", "high_by_class"): {}})
    config = parse_config(edited, PATH)
    assert (config.policy.low, config.policy.high, config.guard.limit) == (0.6, 0.7, 0.05)
    assert (config.calibrator.name, config.policy.high_by_class) == ("c.json", {})
    assert b"# note" in edited


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (b"", "cp1252")],
)
def test_a_rewrite_keeps_the_encoding_and_line_ends(mark, encoding):
    before = "# café\r\npolicy:\r\n  high: 1\r\n"
    edited = edit_config(mark + before.encode(encoding), PATH, {("policy", "high"): 0.5})
    assert edited == mark + before.replace("1", "0.5").encode(encoding)


def test_a_broken_config_is_not_rewritten():
    with pytest.raises(ConfigError, match="line 2"):
        edit_config(b"policy:\n\thigh: 1\n", PATH, {("policy", "high"): 0.5})


def test_a_swap_follows_links_and_keeps_the_mode(tmp_path):
    real = tmp_path / PATH
    real.touch()
    real.chmod(0o640)
    (tmp_path / "link.yaml").symlink_to(real)
    write_atomically(tmp_path / "link.yaml", b"new")
    assert (tmp_path / "link.yaml").is_symlink()
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (b"new", 0o640)


def test_a_full_disk_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    config = tmp_path / PATH
    config.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RequestError, match="No space left"):
        write_atomically(config, b"new")
    assert (list(tmp_path.iterdir()), config.read_text()) == ([config], "old")
