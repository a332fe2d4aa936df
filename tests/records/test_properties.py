"""Seeded property tests of the reader and the writer."""

import contextlib
import csv
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from keepgate.core.errors import RequestError
from keepgate.data.escape import escape, unescape
from keepgate.data.read import read_records
from keepgate.data.write import write_records
from keepgate.kinds.judging import grade
from keepgate.offline.report.build import build_report
from keepgate.offline.report.render import as_json, as_text

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
TRICKY = [
    "=1+1",
    "-5",
    "+",
    "@a",
    "'=x",
    "''",
    "007",
    "3.0",
    "1e5",
    "TRUE",
    "NA",
    "[]",
    " a ",
    "5%",
]
TRICKY += ["#REF!", "3E+00", "-", "1.500"]
TRICKY += [
    "{",
    "a\r\nb",
    'a,"b";c',
    "\tx",
    "1,5",
    "label",
    "123456789012345678901",
    "x\xa0",
    "\x1a",
]
texts = st.sampled_from(TRICKY) | st.text(
    st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=6
)
fractions = st.floats(0, 1) | st.floats(0, 1, width=32)
numbers = st.integers(-(2**53), 2**53)
arguments = st.dictionaries(texts, texts | numbers | st.booleans() | fractions, max_size=2)
calls = st.lists(st.fixed_dictionaries({"name": texts, "arguments": arguments}), max_size=2)
classes = texts | numbers | st.booleans()


def rows_of(answers):
    logits = st.lists(st.floats(-1e6, 1e6), min_size=3, max_size=3)
    row = st.tuples(fractions, answers, answers, st.none() | texts, st.floats(1, 1e9), logits)
    return st.lists(row, min_size=1, max_size=6)


@seeded
@given(texts)
def test_escaping_is_undone_exactly_and_leaves_no_formula(text):
    assert unescape(escape(text)) == text
    assert escape(text)[0] not in "=+-@\t\r\n "


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "npz"])
@settings(seeded, max_examples=60)
@given(rows=rows_of(classes) | rows_of(calls))
def test_what_is_written_reads_back_the_same(tmp_path, suffix, rows):
    names = ("confidence", "prediction", "label", "slice", "weight", "logits")
    columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    halves = [{k: v[part] for k, v in columns.items()} for part in (slice(2), slice(2, None))]
    write_records(path := tmp_path / f"records.{suffix}", [h for h in halves if h["label"]])
    records = read_records(path)

    assert records.confidence.tolist() == columns["confidence"]
    assert records.weight.tolist() == columns["weight"]
    if records.scores.logits is None:
        assert any("not the likeliest" in note for note in records.notes)
    else:
        assert records.scores.logits.tolist() == columns["logits"]
    assert (records.slices or [None] * len(rows)) == columns["slice"]
    for read, written in ((records.predictions, "prediction"), (records.labels, "label")):
        assert all(
            grade(records.kind, *pair).correct for pair in zip(read, columns[written], strict=True)
        )


@seeded
@given(
    rows=st.lists(st.tuples(fractions, st.booleans()), min_size=1, max_size=8),
    delimiter=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    words=st.sampled_from([("0", "1"), ("FALSE", "TRUE"), ("no", "Yes")]),
    title=st.sampled_from([[], [["Run 7; confidence, by day"], []]]),
)
def test_any_mix_of_dialects_gives_the_same_records(
    tmp_path, rows, delimiter, decimal, newline, encoding, quoting, words, title
):
    text = io.StringIO(newline="")
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([*title, ["Correct ", "CONFIDENCE"]])
    writer.writerows([words[right], repr(value).replace(".", decimal)] for value, right in rows)
    (path := tmp_path / "records.csv").write_bytes(text.getvalue().encode(encoding))
    records = read_records(path)
    assert list(zip(records.confidence, records.correct, strict=True)) == rows


HEADS = [
    b"",
    b"confidence,correct\n",
    b"confidence,prediction,label,slice,weight\n0.9,a,a,s,1\n",
    b"logits,label\n",
    b"probabilities;label;cloud_prediction\n",
    b'{"confidence": 0.5, "correct": 1}\n{"confidence":',
    b'{"label": 0, "logits": [',
    b"PK\x03\x04",
    b"\x1f\x8b",
    b"\xff\xfe",
]
PIECES = [
    b",",
    b";",
    b"\n",
    b'"',
    b"[",
    b"]",
    b"{",
    b"}",
    b"0",
    b"1",
    b"0.5",
    b"nan",
    b"1e999",
    b" ",
]
PIECES += [b"null", b"-", b"%", b"a", b"\0", b"\xff", b"[]", b"true", b'"\\ud800"', b"9" * 400]


@settings(seeded, max_examples=400)
@given(st.sampled_from(HEADS), st.lists(st.sampled_from(PIECES), max_size=12))
def test_any_bytes_give_sound_records_or_a_refusal(tmp_path, head, pieces):
    (path := tmp_path / "records").write_bytes(head + b"".join(pieces))
    with contextlib.suppress(RequestError):
        records = read_records(path)
        assert len(records) == len(records.confidence) == len(records.correct) > 0
        assert not ((records.confidence < 0) | (records.confidence > 1)).any()
        assert records.weight is None or np.isfinite(records.weight).all()


@pytest.mark.slow
@settings(seeded, max_examples=30)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["0", "1", "0.5", "0.05", "1e-30", ""]),
            st.sampled_from("01"),
            st.sampled_from(["a", "b", ""]),
            st.sampled_from(["1", "0.1", "1e6"]),
        ),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([1, 70]),
)
def test_any_records_have_a_report(tmp_path, rows, repeats):
    lines = ["confidence,correct,slice,weight", "1,1,a,1", *map(",".join, rows * repeats)]
    (path := tmp_path / "records.csv").write_text("\n".join(lines))
    report = build_report(read_records(path))
    assert 0 <= report.ece <= 1
    assert [p.escalated for p in report.scan] == sorted(p.escalated for p in report.scan)
    assert "nan" not in as_text(report).lower().split()
    assert "NaN" not in as_json(report)
