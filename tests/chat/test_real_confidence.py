"""The ways to a confidence against real llama.cpp and Ollama."""

import json

import pytest

from support.commands import answer, succeed, write_rows
from support.gateway import write_config
from support.model_servers import MODEL, model_server  # noqa: F401

OPENING = [
    {"role": "user", "content": "Capital of Italy? One word."},
    {"role": "assistant", "content": "Rome"},
]


@pytest.mark.slow
def test_every_way_gives_a_confidence(model_server, tmp_path):  # noqa: F811
    chat = {"url": model_server.url, "model": MODEL, "deadline": "4m", "samples": 1}
    chat["options"] = {"temperature": 0, "max_tokens": 12}
    config = write_config(tmp_path / "k.yaml", {"edge": {"chat": chat}, "policy": {"high": 0.8}})
    asked = [*OPENING, {"role": "user", "content": "Capital of France? One word."}]
    examples = write_rows(tmp_path / "q.jsonl", [{"input": asked, "label": "Paris"}])
    succeed("score", examples, "-c", config, "-o", records := tmp_path / "records.jsonl")
    methods = answer("report", records)["confidences"]["methods"]
    assert [(each["rows"], each["tokens"] > 0) for each in methods.values()] == [
        (1, 0),
        (1, 1),
        (1, 1),
    ]
    row = json.loads(records.read_text())
    assert 0 < row["confidence_by_verify"] < 1
    assert len(row["output:token_quantiles"]) == 6
