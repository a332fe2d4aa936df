"""One gateway with the bundled image model, the bundled tool caller and a user's own kind.

The images and their labels are real. The feedback on tool calls is synthetic: all are called wrong.
"""

import json

import pytest
from playwright.sync_api import expect
from ruamel.yaml import YAML

from keepgate import Client, RequestError, UnknownDecision
from keepgate.core.errors import UnknownModel
from keepgate_loadtest.demo import images, tools
from keepgate_models.bundled import FASHION_LABELS, fashion_input, fashion_test_sample
from support.browser import PHONE, open_tab, visit
from support.gateway import Gateway, eventually, write_config
from support.reviewing import go_back, press

ALARM = "set an alarm for seven am"
WORDS_KIND = """
import numpy as np
from keepgate import AnswerKind
from keepgate_models import ModelOutput

class Words(AnswerKind):
    example = {"words": ["hello"]}

    def __init__(self, settings):
        pass

    def read(self, value):
        if not isinstance(value, dict):
            raise ValueError('give an object with "words"')
        return {"words": value["words"]}

    def describe(self, answer):
        return " + ".join(answer["words"])

class Splitter:
    fingerprint, labels, takes_text = "splitter", None, True

    def __init__(self, settings):
        pass

    def prepare(self, example):
        return str(example)

    def run(self, texts):
        return ModelOutput([{"words": text.split()} for text in texts], np.ones(len(texts)))
"""


def shipped(demo, folder):
    cascade = YAML(typ="safe").load(demo.write_gateway_config(folder, None))
    cascade.pop("ledger", None)
    (folder / "keepgate.yaml").unlink()
    return cascade


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    (folder / "words.py").write_text(WORDS_KIND)
    words = {"task": "words.py:Words", "plugin": "words.py:Splitter"}
    cascades = {
        "clothes": shipped(images, folder) | {"guard": {"limit": 0.2}},
        "home": shipped(tools, folder),
        "words": {"edge": words, "policy": {"high": 0.5}},
    }
    config = {"ledger": {"store_inputs": True}, "cascades": cascades}
    with Gateway(folder, config) as gateway:
        pictures, labels = (part[:200] for part in fashion_test_sample())
        with Client(gateway.url, model="clothes") as client:
            items = [{"input": fashion_input(each), "key": n} for n, each in enumerate(pictures)]
            client.predict_batch(items)
            client.feedback_batch(
                [{"key": n, "label": FASHION_LABELS[each]} for n, each in enumerate(labels)]
            )
        # The same keys, which must not reach the images' decisions.
        with Client(gateway.url, model="home") as client:
            client.predict_batch([{"input": ALARM, "key": n} for n in range(40)])
            for n in range(40):
                client.feedback(key=n, correct=False)

        cascades["lost"] = {"edge": {"model": "absent.onnx"}, "policy": {"high": 0.5}}
        write_config(gateway.config, config)
        eventually(lambda: "could not be loaded" in gateway.http.get("/v1/stats?model=lost").text)
        yield gateway


def infer(gateway, name, datatype, row):
    tensor = {"name": "input", "datatype": datatype, "shape": [1, len(row)], "data": row}
    return gateway.http.post(f"/v2/models/{name}/infer", json={"inputs": [tensor]})


@pytest.mark.slow
def test_each_cascade_has_its_own_figures(gateway):
    with Client(gateway.url, model="home") as client:
        home, clothes = client.stats(), client.stats("clothes")
    assert (home["sources"]["truth"]["labels"], home["sources"]["truth"]["kept_error"]) == (40, 1)
    assert clothes["sources"]["truth"]["labels"] == 200
    assert clothes["sources"]["truth"]["kept_error_high"] < 0.2
    assert (home["guard"]["alarm"], clothes["guard"]["alarm"]) == (True, False)


def test_a_missing_or_unknown_name_is_told_the_names(gateway):
    for path, status in [("/v1/stats", 400), ("/v1/stats?model=hom", 404), ("/v2/models/x", 404)]:
        response = gateway.http.get(path)
        assert response.status_code == status
        assert "clothes, home, words" in response.json()["error"].replace("'", "")
    with Client(gateway.url) as client:
        with pytest.raises(RequestError, match="clothes"):
            client.predict(ALARM)
        with pytest.raises(UnknownModel, match="clothes"):
            client.predict(ALARM, model="hom")
        with pytest.raises(UnknownDecision):
            client.feedback(key="nobody", correct=True, model="home")


def test_a_broken_cascade_leaves_the_others_ready(gateway):
    ready = ["/readyz", "/v2/health/ready", "/v2/models/clothes/ready", "/v2/models/home/ready"]
    assert [gateway.http.get(path).status_code for path in ready] == [200] * 4
    for response in gateway.http.get("/v2/models/lost/ready"), infer(gateway, "lost", "FP32", [1]):
        assert response.status_code == 503 and "could not be loaded" in response.json()["error"]


@pytest.mark.slow
def test_the_page_follows_the_chosen_cascade(browser, gateway):
    with visit(browser, gateway.url, PHONE) as page:
        expect(page.locator("#headline")).to_have_text("Yes, the budget is holding")
        expect(page).to_have_url(f"{gateway.url}/?model=clothes")
        expect(page.locator("#cascades span")).to_have_text(
            [
                "Yes, the budget is holding",
                "No, the alarm is firing",
                "No decisions in this window yet",
                "This cascade is not running",
            ]
        )
        open_tab(page, "Thresholds")
        expect(page.locator("#what-if-result")).to_contain_text("of 200 decisions")
        open_tab(page, "Errors")
        expect(page.locator("#tools")).to_be_hidden()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        page.get_by_role("link", name="home").click()
        expect(page.locator("#headline")).to_have_text("No, the alarm is firing")
        expect(page.locator("#cascades [aria-current] strong")).to_have_text("home")
        open_tab(page, "Errors")
        expect(page.locator("#tools")).to_be_visible()
        open_tab(page, "Thresholds")
        expect(page.locator("#what-if-result")).to_contain_text("of 40 decisions")
        assert page.inner_text("#config-lines").startswith("    policy:\n      low: 0.4876\n")
        expect(page.locator("#config-how")).to_contain_text("section of the cascade home")

        page.get_by_role("link", name="lost").click()
        expect(page.locator("#detail")).to_contain_text("absent.onnx")
        expect(page.locator("#figures")).to_be_hidden()


@pytest.mark.slow
def test_a_users_kind_is_judged_right_or_wrong_or_given_a_label(browser, gateway):
    others = gateway.predict({"model": "home", "input": ALARM})
    made = gateway.predict({"model": "words", "input": "good day"})["id"]
    with visit(browser, gateway.url) as page:
        page.get_by_role("link", name="words").click()
        expect(page.locator("#cascades [aria-current] strong")).to_have_text("words")
        page.click("#to-review")
        page.click("#review-start")

        def judged(key, saved):
            expect(page.locator("#review-item")).to_contain_text("good + day")
            press(page, key, saved)
            go_back(page)
            return gateway.decision(made)

        assert judged("y", "Saved: right")["correct"] is True
        assert judged("n", "Changed from right to wrong")["correct"] is False
        page.locator("#review textarea").fill('{"words": ["good day"]}')
        assert judged("Enter", "to good day")["label"] == {"words": ["good day"]}
    assert others["review"] and "correct" not in gateway.decision(others["id"])


def test_each_is_a_model_of_the_open_inference_protocol(gateway):
    def prediction(name, datatype, row):
        [described] = gateway.http.get(f"/v2/models/{name}").json()["inputs"]
        assert described["datatype"] == datatype
        outputs = infer(gateway, name, datatype, row).json()["outputs"]
        found = {output["name"]: output["data"][0] for output in outputs}
        assert gateway.decision(found["decision_id"])["model"] == name
        return found["prediction"]

    pixels = fashion_input(fashion_test_sample()[0][1])
    native = gateway.predict({"model": "clothes", "input": pixels})["prediction"]
    assert prediction("clothes", "FP32", pixels) == native in FASHION_LABELS
    calls = [{"name": "alarm_set", "arguments": {"time": "seven am"}}]
    assert json.loads(prediction("home", "BYTES", [ALARM])) == calls
    assert json.loads(prediction("words", "BYTES", ["a b"])) == {"words": ["a", "b"]}


def test_the_api_page_has_examples_that_work_for_each_cascade(gateway):
    paths = gateway.http.get("/openapi.json").json()["paths"]
    for path in ("/v1/predict", "/v1/predict/batch", "/v1/feedback"):
        examples = paths[path]["post"]["requestBody"]["content"]["application/json"]["examples"]
        assert {name.partition(":")[0] for name in examples} == {"clothes", "home", "words"}
        for name, example in examples.items():
            assert gateway.http.post(path, json=example["value"]).status_code == 200, name
    for path in ("/v2/models/clothes/infer", "/v2/models/home/infer"):
        examples = paths[path]["post"]["requestBody"]["content"]["application/json"]["examples"]
        assert gateway.http.post(path, json=examples["one row"]["value"]).status_code == 200
