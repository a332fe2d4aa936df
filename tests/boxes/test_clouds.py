"""Boxes from JSON, OIP and chat clouds."""

import json

import numpy as np
import pytest

from keepgate import ConfigError
from keepgate.cloud.protocol import CloudRequest
from keepgate.kinds.boxes.kind import Boxes
from keepgate_models.settings import BoxSettings
from support.clouds import FaultyCloud, failure_of, link_to, reply, result_of
from support.detectors import DETR, FOUND, LAYOUTS, NAMES, box, photo
from support.toolcalls import completion

PHOTO = CloudRequest("q", json.dumps(photo()).encode())
SOMEONE, A_DOG = ({"label": name, "box": None} for name in NAMES)


@pytest.fixture(scope="module")
def cloud():
    with FaultyCloud() as running:
        yield running


def kind(question="presence", classes=("person",), labels=None):
    return Boxes(BoxSettings(question=question, classes=classes), labels)


async def test_a_json_clouds_weak_boxes_are_dropped_too(cloud):
    async with link_to(cloud, task=kind()) as link:
        for sent, answer in ((FOUND, FOUND[:1]), ([], []), ("person", "cloud_bad_prediction")):
            cloud.behave(reply({"prediction": sent}))
            assert await result_of(link, PHOTO) == answer


def test_boxes_from_a_scaled_picture_are_mapped_back():
    mapped = kind().rescaled([box(0.9), SOMEONE], 4, 2)
    assert mapped == [box(0.9, corners=(40, 20, 200, 180)), SOMEONE]


def oip(cloud, outputs, **settings):
    tensors = [
        {"name": name, "shape": values.shape, "data": values.ravel().tolist()}
        | {"datatype": "BYTES" if values.dtype.kind == "U" else "FP32"}
        for name, values in zip(outputs, map(np.array, outputs.values()), strict=True)
    ]
    cloud.behave(reply({"outputs": tensors}))
    shape = [1, 3, 64, 64] if "image" in settings else [1]
    inputs = [{"name": "x", "shape": shape, "datatype": "FP32" if "image" in settings else "BYTES"}]
    url = f"http://127.0.0.1:{cloud.port}/v2/models/big"
    return link_to(url, kind="oip", oip={"inputs": inputs, **settings}, task=kind(labels=NAMES))


@pytest.mark.parametrize(
    ("outputs", "settings"),
    [
        *((each, {"image": {"letterbox": True}}) for each in LAYOUTS.values()),
        (DETR, {"image": {}}),
        ({"found": [[[32, 32, 96, 96, 0.9, 2]]]}, {"labels": ["car", "bus", "person"]}),
        ({"boxes": [[32, 32, 96, 96]], "scores": [0.9], "labels": ["person"]}, {}),
        ({"prediction": [json.dumps(FOUND)], "confidence": [0.7]}, {}),
    ],
)
async def test_an_oip_cloud_gives_boxes_in_the_callers_pixels(cloud, outputs, settings):
    async with oip(cloud, outputs, **settings) as link:
        assert await result_of(link, PHOTO) == FOUND[:1]


async def test_an_oip_cloud_may_find_nothing_or_need_its_preprocessing(cloud):
    async with oip(cloud, {"found": np.empty((1, 0, 6))}) as link:
        assert await result_of(link, PHOTO) == []
    async with oip(cloud, LAYOUTS["yolo"]) as link:
        assert "needs cloud.oip.image" in str(await failure_of(link, PHOTO))


def chat(cloud, task, **settings):
    return link_to(cloud, kind="openai", openai={"model": "large", **settings}, task=task)


@pytest.mark.parametrize(
    ("task", "said", "expected"),
    [
        (kind(), "Yes.", [SOMEONE]),
        (kind(), "**No**", []),
        (kind(), '```json\n{"Person": "yes"}\n```', [SOMEONE]),
        (kind(), json.dumps([box()]), [SOMEONE]),
        (kind(), "I cannot say yes or no", "cloud_bad_prediction"),
        (kind("count"), "2", [SOMEONE] * 2),
        (kind("count"), "0", []),
        (kind("count"), "yes", "cloud_bad_prediction"),
        (kind("count"), "-1", "cloud_bad_prediction"),
        (kind("count", NAMES), '{"person": 0, "dog": 1}', [A_DOG]),
        (kind("count", NAMES), '{"dog": 1}', "cloud_bad_prediction"),
        (kind("count", NAMES), "1", "cloud_bad_prediction"),
    ],
)
async def test_a_chat_cloud_answers_with_no_geometry(cloud, task, said, expected):
    cloud.behave(reply(completion(content=said)))
    async with chat(cloud, task) as link:
        assert await result_of(link, PHOTO) == expected


async def test_a_chat_cloud_is_shown_the_photo_and_asked_the_question(cloud):
    cloud.behave(reply(completion(content='{"person": 1}')))
    described = {"person": "not one on a poster"}
    async with chat(cloud, kind("count"), structured=True, labels=described) as link:
        await link.ask(PHOTO, False)
    sent = json.loads(cloud.calls[-1].body)
    system, user = (message["content"] for message in sent["messages"])
    assert "How many" in system and "- person: not one on a poster" in system
    assert user[0]["image_url"]["url"].startswith("data:image/jpeg")
    assert sent["response_format"]["json_schema"]["schema"]["required"] == ["person"]


@pytest.mark.parametrize(
    ("task", "cause"), [(kind("frame"), "no corners"), (kind(classes=None), "what to look for")]
)
async def test_a_question_that_chat_cannot_answer_is_refused_at_start(cloud, task, cause):
    with pytest.raises(ConfigError, match=cause):
        async with chat(cloud, task):
            pass
