"""The examples on /docs, for gateways whose callers run their own engine."""

import json

import numpy as np
import pytest

from support.commands import succeed, write_rows
from support.gateway import Gateway, write_config
from support.toolcalls import TOOLS


def with_tools(folder):
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    return {"edge": {"task": "tools", "catalog": "tools.json"}, "policy": {"high": 0.8}}


def with_a_calibrator_of_logits(folder):
    """Fitted to synthetic records."""
    logits = np.random.default_rng(0).normal(0, 4, (600, 3))
    rows = [
        {"logits": row.tolist(), "label": int(row.argmax() if n % 20 else row.argmin())}
        for n, row in enumerate(logits)
    ]
    config = write_config(folder / "keepgate.yaml", {"policy": {"high": 0.8}})
    records = write_rows(folder / "records.jsonl", rows)
    succeed(
        "tune", records, "-c", config, "--target", "0.3", "--calibrator", "temperature", "--write"
    )


@pytest.mark.slow
@pytest.mark.parametrize("configure", [with_tools, with_a_calibrator_of_logits])
def test_every_example_is_accepted_in_the_order_of_the_page(tmp_path, configure):
    with Gateway(tmp_path, configure(tmp_path)) as gateway:
        paths = gateway.http.get("/openapi.json").json()["paths"]
        assert not [path for path in paths if path.endswith("/infer")]
        for path in ("/v1/predict", "/v1/predict/batch", "/v1/feedback"):
            examples = paths[path]["post"]["requestBody"]["content"]["application/json"]["examples"]
            for example in examples.values():
                response = gateway.http.post(path, json=example["value"])
                assert response.status_code == 200, response.text
