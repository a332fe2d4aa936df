"""The plug-ins of the released manual, copied to `plugins` word for word. Never edit those."""

import json
import shutil

import numpy as np
import pytest

from keepgate import Cascade, CloudAnswer, CloudRequest
from released import figures
from released.installation import HERE, body, write_config


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(HERE / "plugins", tmp_path, dirs_exist_ok=True)


@pytest.mark.slow
def test_a_model(keepgate, folder):
    joblib, linear = (pytest.importorskip(name) for name in ("joblib", "sklearn.linear_model"))
    classifier = linear.LogisticRegression().fit([[0, 1], [1, 0], [2, 0]], ["cat", "dog", "dog"])
    joblib.dump(classifier, folder / "classifier.joblib")
    edge = {"plugin": "own_model.py:load", "model": "classifier.joblib"}
    with keepgate.serving(write_config(folder, {"edge": edge, "policy": {"high": 0}})) as http:
        reply = body(http.post("/v1/predict", json={"input": [3, 0]}))
    assert (reply["outcome"], reply["prediction"]) == ("kept", "dog")
    assert reply["confidence"] == pytest.approx(classifier.predict_proba([[3, 0]]).max())


@pytest.mark.slow
def test_a_cloud_backend(keepgate, folder):
    cloud = {"plugin": "rules.py:Rules", "options": {"otherwise": "other"}}
    edge = {"prediction": "shipping", "confidence": 0.1}
    items = [{"input": text, "edge": edge} for text in ("a refund, please", "hello", 7)]
    with keepgate.serving(write_config(folder, {"cloud": cloud, "policy": {"high": 0.9}})) as http:
        replies = body(http.post("/v1/predict/batch", json={"items": items}))["items"]
    assert [reply["prediction"] for reply in replies] == ["billing", "other", None]
    assert replies[2]["reason"] == "cloud_rejected"


def test_a_cloud_backend_in_process(folder):
    class AskTheWarehouse:
        async def ask(self, request: CloudRequest) -> CloudAnswer:
            pixels = json.loads(request.input_json)
            return CloudAnswer("bag" if sum(pixels) > 100 else "sandal")

    config = write_config(folder, {"policy": {"high": "never"}})
    with Cascade(str(config), cloud=AskTheWarehouse()) as cascade:
        reply = cascade.predict(np.ones(784), edge={"prediction": "coat", "confidence": 0.9})
    assert (reply.outcome, reply.prediction) == ("escalated", "bag")


@pytest.mark.slow
def test_a_calibrator(keepgate, folder):
    keepgate = keepgate.importing(folder)
    edge = {"plugin": "synthetic.py:Overconfident"}
    config = write_config(folder, {"edge": edge, "policy": {"high": "never"}})
    records = HERE / "30fa083" / "model" / "records.npz"
    options = ("--calibrator", "my_module:Power", "--write")
    keepgate.spawn("tune", *figures.TARGET, "-c", config, records, *options)
    with keepgate.serving(config) as http:
        inputs = ([1, 0, 0], [2, 0, 0])
        edges = [body(http.post("/v1/predict", json={"input": x}))["edge"] for x in inputs]
    first, second = (np.log(e["confidence"]) / np.log(e["raw_confidence"]) for e in edges)
    # The model is overconfident, so its power is above 1.
    assert first == pytest.approx(second) and first > 1.1
