"""`cloud.kind: oip`, against scripted replies and against a real MLServer."""

import base64
import io
import json
import struct

import numpy as np
import pytest
from PIL import Image

from keepgate.cloud.protocol import CloudAnswer, CloudRequest
from keepgate.core.errors import ConfigError
from keepgate_models.bundled import FASHION_LABELS, fashion_test_sample, model_path
from keepgate_models.fashion import to_pixels
from support.clouds import QUESTION, failure_of, link_to, reply, result_of
from support.gateway import Gateway
from support.onnx_models import answer, load, word_model
from support.peers import mlserver

PETS = ["cat", "dog"]


def tensor(name, datatype, data, shape=None):
    return {"name": name, "datatype": datatype, "shape": shape or [1, len(data)], "data": data}


def serving(cloud, *outputs, inputs=(), labels=PETS, **oip):
    async def behave(call, writer):
        body = {"outputs": outputs} if call.body else {"inputs": inputs}
        await reply(body)(call, writer)

    cloud.behave(behave)
    url = f"http://127.0.0.1:{cloud.port}/v2/models/big"
    return link_to(url, kind="oip", oip=oip, labels=labels)


def question(value):
    return CloudRequest("q", json.dumps(value).encode())


DOG = tensor("y", "FP32", [0.25, 0.75])


@pytest.mark.parametrize(
    ("outputs", "settings", "expected"),
    [
        ([DOG], {}, CloudAnswer("dog", None)),
        ([DOG], {"scores": "probabilities"}, CloudAnswer("dog", 0.75)),
        ([DOG], {"scores": "logits"}, CloudAnswer("dog", pytest.approx(0.62246, abs=1e-5))),
        ([DOG], {"labels": None}, CloudAnswer(1)),
        ([tensor("y", "FP32", [0.25])], {"scores": "probabilities"}, CloudAnswer("cat", 0.75)),
        ([tensor("a", "FP32", [9, 0]), DOG], {"output": "y"}, CloudAnswer("dog")),
        ([tensor("y", "INT64", [1])], {}, CloudAnswer("dog")),
        ([tensor("y", "INT64", [1])], {"labels": [7, 3, 1]}, CloudAnswer(1)),
        ([tensor("y", "BYTES", ["7"])], {"labels": [7, 3, 1]}, CloudAnswer(7)),
        (
            [tensor("y", "BYTES", ['[{"name": "stop"}]'])],
            {"labels": None},
            CloudAnswer([{"name": "stop", "arguments": {}}]),
        ),
    ],
)
async def test_reading_an_answer(cloud, outputs, settings, expected):
    async with serving(cloud, *outputs, **settings) as link:
        assert await link.ask(QUESTION, False) == expected


async def test_the_cloud_has_its_own_labels(cloud):
    async with serving(cloud, tensor("y", "FP32", [0, 1, 5])) as link:
        assert "3 classes, and there are 2 labels" in str(await failure_of(link))
        settings = link.settings.oip.model_copy(update={"labels": ["dog", "dog", "cat"]})
        link.configure(link.settings.model_copy(update={"oip": settings}), kind=link.kind)
        assert await result_of(link) == "cat"


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([tensor("y", "FP32", [None, 1])], "cloud_bad_prediction.*NaN"),
        ([tensor("y", "BYTES", [""])], "cloud_no_prediction"),
        ([tensor("y", "INT64", [-1])], "class -1 has no label"),
        ([tensor("y", "FP32", [0.3])], "set cloud.oip.scores"),
        ([tensor("y", "FP32", [1, 2, 3, 4], [2, 2])], "one row of scores"),
        ([tensor("y", "FP32", [1], [1, 2])], "cloud_bad_reply.*not shape"),
        ([tensor("a", "FP32", [9, 0]), DOG], "name one in cloud.oip.output"),
        ([{"name": "y"}], "check cloud.kind"),
    ],
)
async def test_a_reply_that_is_no_answer(cloud, outputs, message):
    async with serving(cloud, *outputs) as link:
        with pytest.raises(Exception, match=message):
            await link.ask(QUESTION, False)


async def test_the_servers_metadata_shapes_the_input_and_is_read_once(cloud):
    inputs = [{"name": "image", "datatype": "INT16", "shape": [-1, 2, 2]}]
    async with serving(cloud, DOG, inputs=inputs) as link:
        assert [await result_of(link, question([1, 2, 3, 4])) for _ in range(2)] == ["dog"] * 2
        assert await result_of(link, question([1, 2, 3])) == "cloud_rejected"
    assert [call.target for call in cloud.calls] == [
        "/v2/models/big",
        *["/v2/models/big/infer"] * 2,
    ]
    sent = tensor("image", "INT16", [1, 2, 3, 4], [1, 2, 2])
    assert json.loads(cloud.calls[1].body) == {"id": "q", "inputs": [sent]}


@pytest.mark.parametrize(
    ("value", "sent"),
    [
        ([[1, 2]], [tensor("input", "FP32", [1, 2], [1, 1, 2])]),
        ("hello", [tensor("input", "BYTES", ["hello"], [1])]),
        (
            {"age": 3, "town": "Ulm"},
            [tensor("age", "FP32", [3], [1]), tensor("town", "BYTES", ["Ulm"], [1])],
        ),
    ],
)
async def test_without_metadata_the_input_keeps_its_own_shape(cloud, value, sent):
    async with serving(cloud, DOG) as link:
        await link.ask(question(value), False)
    assert json.loads(cloud.calls[-1].body)["inputs"] == sent


def png():
    file = io.BytesIO()
    Image.new("L", (8, 8), 51).save(file, "PNG")
    return file.getvalue()


async def test_the_cloud_has_its_own_image_size(cloud):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 1, 2, 2]}]
    async with serving(cloud, DOG, inputs=inputs, image={"mean": [0.1]}) as link:
        await link.ask(question(base64.b64encode(png()).decode()), False)
    [sent] = json.loads(cloud.calls[-1].body)["inputs"]
    assert (sent["shape"], sent["data"]) == ([1, 1, 2, 2], pytest.approx([0.1] * 4))


async def test_the_cloud_has_its_own_tokenizer(cloud, tmp_path):
    word_model(tmp_path)
    inputs = [{"name": "input_ids", "datatype": "INT64", "shape": [-1, -1]}]
    text = {"tokenizer": tmp_path / "tokenizer.json"}
    async with serving(cloud, DOG, inputs=inputs, text=text) as link:
        await link.ask(question("good bad"), False)
    assert json.loads(cloud.calls[-1].body)["inputs"] == [tensor("input_ids", "INT64", [2, 4, 3])]


async def test_a_file_goes_as_a_binary_tensor(cloud):
    async with serving(cloud, DOG, send_file=True, binary=True) as link:
        await link.ask(question(base64.b64encode(png()).decode()), False)
    sent = cloud.calls[-1]
    length = int(sent.headers["inference-header-content-length"])
    assert sent.body[length:] == struct.pack("<I", len(png())) + png()


@pytest.mark.parametrize(
    ("path", "oip", "message"),
    [
        ("/v2", {}, "must name the model"),
        ("/v2/models/a", {"labels_file": "absent.txt"}, "cloud.oip.labels_file"),
        ("/v2/models/a", {"text": {"tokenizer": "absent.json"}}, "cloud.oip.text.tokenizer"),
        (
            "/v2/models/a",
            {"inputs": [{"name": "x", "shape": [-1, 3]}], "features": ["a"]},
            "cloud.oip.features",
        ),
    ],
)
async def test_a_bad_section_is_refused_at_the_start(cloud, path, oip, message):
    with pytest.raises(ConfigError, match=message):
        async with link_to(f"http://127.0.0.1:{cloud.port}{path}", kind="oip", oip=oip):
            pass


@pytest.mark.slow
def test_the_gateway_escalates_to_a_real_mlserver(tmp_path):
    pixels = to_pixels(fashion_test_sample()[0][:60])
    expected = answer(load(model_path("fashion-cnn"), labels=list(FASHION_LABELS)), *pixels)
    described = {"inputs": [{"name": "pixels", "datatype": "FP32", "shape": [-1, 784]}]}
    edge = {"model": model_path("fashion-relu"), "labels": FASHION_LABELS}
    models = {"described": described, "bare": {}}
    with mlserver(tmp_path, model_path("fashion-cnn"), models) as url:
        for name in models:
            cloud = {"kind": "oip", "url": f"{url}/v2/models/{name}", "deadline": "60s"}
            cloud["oip"] = {"scores": "logits"}
            config = {"edge": edge, "policy": {"high": "never"}, "cloud": cloud}
            with Gateway(tmp_path / f"gateway-{name}", config) as gateway:
                replies = gateway.batch([{"input": row} for row in pixels.tolist()])
            assert {reply["outcome"] for reply in replies} == {"escalated"}
            assert [reply["prediction"] for reply in replies] == expected.predictions
            confidence = [reply["confidence"] for reply in replies]
            np.testing.assert_allclose(confidence, expected.confidence, atol=1e-5)
