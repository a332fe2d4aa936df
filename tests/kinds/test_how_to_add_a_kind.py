"""Follow docs/reference/answer-kind.md from an empty folder. Its examples are synthetic."""

import json
import re
import runpy
import shlex

import pytest

from support.commands import answer, refusal, succeed
from support.gateway import Gateway, eventually
from support.pages import HOW_TO, files_on

PAGE = "../reference/answer-kind.md"


@pytest.mark.slow
def test_the_page_takes_spans_from_one_small_file_to_the_review_queue(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = files_on(PAGE)
    assert len(files["spans.py"].splitlines()) < 100
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    script = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", (HOW_TO / PAGE).read_text()))
    before, after = script.replace("\\\n", "").split("keepgate serve\n")
    for program, *arguments in map(shlex.split, before.splitlines()):
        succeed(*arguments) if program == "keepgate" else runpy.run_path(*arguments)

    quito = (tmp_path / "examples.jsonl").read_text().count("Quito")
    assert (
        answer("report", "records.csv", "-c", "keepgate.yaml")["accuracy"] == (2000 - quito) / 2000
    )
    assert answer("report", "records.csv")["accuracy"] == (2000 - quito) / 2000
    misses = ("tune", "records.csv", "--target", 0.05, "--max-miss", "PLACE=0.05")
    assert "add -c" in refusal(*misses, "--no-config")
    succeed(*misses, "-c", "keepgate.yaml")

    with Gateway(tmp_path) as gateway:
        replies = []
        for url, *_, body in map(shlex.split, after.split("curl ")[1:]):
            path = url.removeprefix("http://127.0.0.1:8000")
            replies.append(gateway.http.post(path, json=json.loads(body)).raise_for_status().json())
        assert [each["outcome"] for each in replies[:3]] == ["kept", "abstained", "kept"]
        assert [span["type"] for span in replies[0]["prediction"]] == ["PERSON", "PLACE"]
        eventually(lambda: gateway.stats()["sources"]["truth"]["labels"] == 2)
        assert gateway.stats()["sources"]["truth"]["kept_error"] == 0
        queue = gateway.http.post("/dashboard/review", json={"reviewer": "one"}).text
        assert [each["id"] in queue for each in replies[:3]] == [False, False, True]
        assert "PERSON 0-1, PLACE 3-4" in queue
