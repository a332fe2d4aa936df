"""What a caller and an operator see when a model misbehaves or changes on disk."""

import json

import numpy as np
import pytest

from support.gateway import Gateway, eventually
from support.onnx_models import echo_model, linear_model

KEEP_ALL = {"low": 0, "high": 0}


@pytest.mark.slow
def test_a_bad_row_is_never_kept_and_harms_no_other(tmp_path):
    echo_model(tmp_path / "model.onnx", dtype="float16", op="Sqrt")
    edge = {"model": "model.onnx", "scores": "probabilities"}
    with Gateway(tmp_path, {"edge": edge, "policy": KEEP_ALL}) as gateway:
        too_large = gateway.http.post("/v1/predict", json={"input": [70000, 0]})
        assert too_large.is_client_error
        assert "float16" in too_large.json()["error"]

        assert gateway.predict({"input": [4, 0]})["outcome"] == "abstained"
        eventually(lambda: "declared as probabilities" in gateway.log)

        items = [{"input": row} for row in ([0.5625, 0.0625], [-1, 0], [0.0625, 0.5625])]
        text = gateway.http.post("/v1/predict/batch", json={"items": items}).text
        replies = json.loads(text, parse_constant=pytest.fail)["items"]
        assert [reply["outcome"] for reply in replies] == ["kept", "abstained", "kept"]
        assert [reply["confidence"] for reply in replies] == [0.75, None, 0.75]
        eventually(lambda: gateway.stats()["decisions"]["abstained"] == 2)
        assert gateway.metric("keepgate_kept_error_ratio", source="estimate") == pytest.approx(0.25)


@pytest.mark.slow
def test_new_external_weights_are_switched_in(tmp_path):
    weights, request = np.eye(100, dtype=np.float32), {"input": list(range(100))}
    linear_model(tmp_path / "model.onnx", weights, save_as_external_data=True, location="w.bin")
    with Gateway(tmp_path, {"edge": {"model": "model.onnx"}, "policy": KEEP_ALL}) as gateway:
        assert gateway.predict(request)["prediction"] == 99
        (tmp_path / "w.bin").write_bytes((-weights).tobytes())
        eventually(lambda: gateway.predict(request)["prediction"] == 0)
