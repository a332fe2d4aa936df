"""Bytes to text, for files as people save them."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepgate.cli.main import COMMANDS
from keepgate.config.load import load_config
from keepgate.core.errors import RequestError
from keepgate.data.read import read_records
from keepgate_models.text_encoding import decode_text
from support.commands import keepgate, refusal, succeed
from support.onnx_models import echo_model


def files_of(names):
    rows = "".join(f"0.{n},{names[n % 2]},{names[n % 3 % 2]}\r\n" for n in range(60))
    return [
        "\n".join(names),
        f"edge:\n  labels: [{', '.join(names)}]\npolicy: {{low: 0.5, high: 0.8}}\n",
        f"confidence,prediction,label\r\n{rows}",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("names", ["5°C 9°C", "🙂 🙁", "猫 犬cat", "→ ✓", "żółć kot", "é a"])
def test_unicode_is_never_taken_for_a_code_page(names, encoding):
    for text in files_of(names.split()):
        assert decode_text(text.encode(encoding)) == text


@pytest.mark.slow
@settings(derandomize=True, deadline=None)
@given(
    st.text(
        st.characters(codec="utf-8", exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff")
    )
)
def test_any_printable_utf8_is_read_as_utf8(text):
    assert decode_text(text.encode()) == text


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        ("café thé", "cp1252"),
        ("Größe Tür", "cp1252"),
        ("błąd dobrze", "cp1250"),
        ("їжак кіт", "cp1251"),
        ("кошка собака", "cp1251"),
        ("Брак Годен", "cp1251"),
    ],
)
def test_windows_code_pages_are_told_apart(names, encoding):
    for text in files_of(names.split()):
        assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("rows", [1000, 1_000_000])
def test_one_accent_late_among_numbers(rows):
    half = "0.123456,1,\n" * (rows // 2)
    text = f"confidence,correct,slice\n{half}0.5,1,café\n{half}"
    assert "café" in decode_text(text.encode()).split(",")[rows + 4]


def test_cyrillic_classes_in_windows_1251_records(tmp_path):
    path = tmp_path / "records.csv"
    path.write_bytes(files_of(["кошка", "собака"])[2].encode("cp1251"))
    records = read_records(path)
    assert set(records.scores.predictions) == {"кошка", "собака"}
    assert "not UTF-8" in records.table.notes[0]


def test_utf16_records_without_a_mark_are_refused_by_name(tmp_path):
    (path := tmp_path / "records.csv").write_text("confidence,correct\n0.5,1\n", "utf-16-le")
    with pytest.raises(RequestError, match="no byte-order mark"):
        read_records(path)


def test_binary_data_is_refused():
    with pytest.raises(UnicodeError, match="save it as UTF-8"):
        decode_text(random.Random(0).randbytes(1000))


@pytest.fixture
def score(tmp_path, monkeypatch):
    """Scores a perfect model, with its config and its examples each in an encoding."""
    # `--encoding` sets the variable, and this restores it.
    monkeypatch.setenv("KEEPGATE_ENCODING", "")
    monkeypatch.chdir(tmp_path)
    echo_model(tmp_path / "m.onnx")

    def score(names, config, examples):
        edge = f"edge:\n  model: m.onnx\n  scores: logits\n  labels: [{', '.join(names)}]\n"
        (tmp_path / "keepgate.yaml").write_text(edge + "policy: {high: 0.8}\n", config)
        rows = "".join(f'"[{1 - n % 2},{n % 2}]",{names[n % 2]}\n' for n in range(20))
        (tmp_path / "examples.csv").write_text(f"input,label\n{rows}", examples)
        return "score", "examples.csv", "-o", "records.csv"

    return score


@pytest.mark.parametrize(
    ("names", "encoding"),
    [("kyllä ääni", "cp1252"), ("błąd dobrze", "cp1250"), ("їжак кіт", "cp1251")],
)
def test_a_perfect_model_is_perfect_in_a_code_page(score, names, encoding):
    said = succeed(*score(names.split(), "utf-8", encoding)).err
    assert "20 of 20" in said and "--encoding" in said


@pytest.mark.parametrize("config", ["utf-8", "utf-16", "shift_jis"])
def test_a_wrong_guess_is_not_scored_and_the_flag_overrules_it(score, config):
    command = score(["猫", "dog"], config, "shift_jis")
    if config != "shift_jis":
        assert "--encoding" in refusal(*command, "--encoding", "cp1251")
    assert "20 of 20" in succeed(*command, "--encoding", "shift_jis").err


def test_a_config_in_a_code_page_is_never_guessed_in_silence(score, tmp_path, caplog):
    score(["kyllä", "ääni"], "cp1252", "utf-8")
    load_config(tmp_path / "keepgate.yaml")
    assert "keepgate.yaml is not UTF-8" in caplog.text
    succeed("check", "--encoding", "cp1252")
    assert load_config(tmp_path / "keepgate.yaml").edge.labels == ["kyllä", "ääni"]


def test_every_command_takes_an_encoding():
    for command in (*map(str.split, COMMANDS), ["rollout", "start"]):
        assert "--encoding" in keepgate(*command, "--help").out
    assert "is not an encoding" in refusal("check", "--encoding", "ansi-ish")


@pytest.mark.parametrize("key", ["D+dxludzNb", "x~{<:Ky~}"])
def test_a_key_is_not_taken_for_an_escape_sequence(key):
    assert decode_text(key.encode()) == key


@pytest.mark.parametrize("line", ["```json", "// exported"])
def test_a_line_before_json_lines_is_named(tmp_path, line):
    (path := tmp_path / "r.jsonl").write_text(f'{line}\n{{"confidence": 0.5, "correct": 1}}\n')
    with pytest.raises(RequestError, match="code fence or a comment"):
        read_records(path)
