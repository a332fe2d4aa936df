"""`init --cloud` and `check --cloud`: finding an endpoint's format, and naming wrong classes."""

import json

import numpy as np
import pytest
from PIL import Image

from keepgate import Cascade
from keepgate.config.load import load_config
from keepgate.core.errors import RequestError
from keepgate.offline.probe.formats import likely_paths
from support.chat import ChatMock, local_server
from support.clouds import reply, usual_kind
from support.commands import keepgate, refusal, succeed
from support.gateway import write_config
from support.onnx_models import linear_model, node, save_model, tensor

PETS = ["cat", "dog", "barn_owl"]
MODEL = ("model.onnx", "--scores", "logits")
NAMED = (*MODEL, "--labels", ",".join(PETS))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    linear_model(tmp_path / "model.onnx", np.eye(3))


def endpoint(answer, read=lambda body: body["input"], refusal=None):
    """Calls `answer` with the position of the input's largest number, which the edge gives too."""

    async def behave(call, writer):
        try:
            row = np.array(read(json.loads(call.body)), float)
            response = reply(answer(int(row.reshape(3).argmax())))
        except (KeyError, TypeError, ValueError, IndexError):
            response = refusal or reply({"error": "bad request"}, 400)
        await response(call, writer)

    return behave


def served(value=(0, 5, 0)):
    with Cascade("keepgate.yaml") as cascade:
        answer = cascade.predict(list(value))
    return answer.outcome, answer.prediction


@pytest.mark.parametrize(
    ("behaviour", "keys"),
    [
        (endpoint(lambda at: {"prediction": PETS[at]}), None),
        (
            endpoint(
                lambda at: {"predictions": [{"label": PETS[at], "score": 0.9}]},
                lambda body: body["instances"][0],
            ),
            {"request": {"instances": ["$input"]}, "confidence": "predictions[0].score"},
        ),
        (
            endpoint(
                lambda at: {"probabilities": np.eye(3)[at].tolist()},
                lambda body: body["row"],
                reply({"detail": [{"type": "missing", "loc": ["body", "row"]}]}, 422),
            ),
            {"request": {"row": "$input"}, "prediction": "probabilities"},
        ),
        (
            endpoint(lambda at: [PETS[at]], lambda body: body["features"], reply({"error": "no"})),
            {"request": {"features": "$input"}, "prediction": "[0]"},
        ),
        (
            endpoint(lambda at: {"prediction": PETS[at].replace("_", " ").title()}),
            {"labels": {"Cat": "cat", "Dog": "dog", "Barn Owl": "barn_owl"}},
        ),
    ],
)
def test_init_writes_an_autopilot_config_that_serves(cloud, behaviour, keys):
    cloud.behave(behaviour)
    said = succeed("init", *NAMED, "--cloud", cloud.url, "--target", "0.05").out
    assert "\nreply       " in said and "not truth" in said and "Warning" not in said
    assert said.endswith(""" -d '{"input": [0, 0, 0]}'\n""")
    config = load_config("keepgate.yaml")
    assert config.autopilot.budget == 0.05
    written = config.cloud.json_format
    assert (written and written.model_dump(include=set(keys))) == keys
    assert served() == ("escalated", "dog")
    checked = succeed("check", "--cloud").out
    assert "autopilot   at most 5%" in checked and "warning" not in checked


@pytest.mark.parametrize(
    ("body", "path"),
    [
        ({"id": "a1", "model": "cat", "result": {"name": "dog", "p": 0.9}}, "result.name"),
        ({"text": "barn_owl", "top-class": "dog"}, '"top-class"'),
        ([[{"n": "cat", "prob": 0.1}, {"n": "dog", "prob": 0.9}]], "max_by([0], &prob).n"),
        ({"labels": ["dog", "cat"], "scores": [0.9, 0.1]}, "[labels, scores]"),
        ({"scores": {"cat": 0.1, "dog": 0.9}, "took": 3}, "scores"),
        ({"class_id": 1, "class_name": "dog"}, "class_name"),
        ({"label": 1, "score": 0.9}, "label"),
        ({"predictions": [[0.1, 0.8, 0.1]]}, "predictions[0]"),
        ("dog", "@"),
        ({"status": "queued", "job": "a1"}, None),
        ([{"name": "cat", "value": 0.1}, {"name": "dog", "value": 0.9}], "max_by(@, &value).name"),
        ([{"label": "cat", "distance": 4.1}, {"label": "dog", "distance": 0.2}], None),
        ({"predictions": [1, 2, 0]}, None),
        ({"second_label": "cat", "label": "dog"}, None),
        ({"label": "dog", "all": [{"n": "cat", "prob": 0.1}, {"n": "dog", "prob": 0.9}]}, "label"),
    ],
)
def test_the_path_is_suggested(body, path):
    paths = [each["prediction"] for each in likely_paths(body, usual_kind(PETS), "barn_owl")]
    assert next(iter(paths), None) == path


def test_check_shows_the_reply_and_a_section_that_works(cloud):
    cloud.behave(endpoint(lambda at: {"out": [{"label": PETS[at]}]}, lambda b: b["instances"][0]))
    edge = {"model": "model.onnx", "scores": "logits", "labels": PETS}
    start = f"edge: {json.dumps(edge)}\npolicy: {{high: never}}\ncloud:\n  url: {cloud.url}\n"
    write_config("keepgate.yaml", start)
    ran = keepgate("check", "--cloud")
    assert ran.code == 2 and 'reply       {"error": "bad request"}' in ran.out
    write_config("keepgate.yaml", start + ran.err.splitlines()[-1])
    assert served() == ("escalated", "dog")


@pytest.mark.parametrize(
    ("model", "name", "remedy"),
    [
        (NAMED, lambda at: at, '{"0": "cat", "1": "dog", "2": "barn_owl"}'),
        (NAMED, lambda at: f"L_{2 - at}", '{"L_0": "barn_owl", "L_1": "dog", "L_2": "cat"}'),
        (MODEL, lambda at: at + 1, '{"1": 0, "2": 1, "3": 2}'),
        (MODEL, lambda at: (at + 1) % 3, '{"0": 2, "1": 0, "2": 1}'),
        (MODEL, lambda at: PETS[at], '{"barn_owl": 2, "cat": 0, "dog": 1}'),
    ],
)
def test_classes_that_do_not_match_are_named_with_their_remedy(cloud, model, name, remedy):
    cloud.behave(endpoint(lambda at: {"prediction": name(at)}))
    said = succeed("init", *model, "--cloud", cloud.url, "--target", "5%").out
    assert f"set cloud.json.labels to {remedy}" in said.partition("Warning: ")[2]
    assert remedy in succeed("check", "--cloud").out.partition("warning")[2]


@pytest.mark.parametrize(
    ("answer", "labels"),
    [
        (lambda at: {"scores": np.eye(3)[2 - at].tolist()}, None),
        (lambda at: {"id": 2 - at}, PETS),
        (lambda at: {"label": "ABC"[at]}, {"A": "dog", "B": "cat"}),
    ],
)
def test_the_suggested_table_gives_the_right_classes(cloud, answer, labels):
    cloud.behave(endpoint(answer))
    form = {"prediction": next(iter(answer(0))), "labels": labels}
    config = {
        "edge": {"model": "model.onnx", "scores": "logits", "labels": PETS},
        "cloud": {"url": cloud.url, "json": form},
        "autopilot": {"budget": 0.05},
    }
    write_config("keepgate.yaml", json.dumps(config))
    form["labels"] = json.loads(succeed("check", "--cloud").out.partition("json.labels to ")[2])
    write_config("keepgate.yaml", json.dumps(config))
    assert "on 12 of 12" in succeed("check", "--cloud").out


def test_two_places_for_the_answer_are_named_and_neither_is_served(cloud):
    answer = {"default_class": "cat", "predicted_class": "dog"}
    cloud.behave(endpoint(lambda at: answer, lambda body: body["instances"][0]))
    said = succeed("init", *NAMED, "--cloud", cloud.url, "--target", "0.05").out
    assert "could be default_class or predicted_class" in said
    assert load_config("keepgate.yaml").cloud.json_format.request == {"instances": ["$input"]}
    assert served() == ("abstained", None)
    assert "could be default_class or predicted_class" in keepgate("check", "--cloud").err


def test_a_guessed_path_whose_answer_never_changes_is_doubted(cloud):
    cloud.behave(endpoint(lambda at: {"result": 0, "data": {"y": at}}))
    assert "'0' to every made-up input" in succeed("init", *MODEL, "--cloud", cloud.url).out


@pytest.mark.parametrize(
    ("answer", "path"),
    [
        (lambda at: {"prediction": 0.1 + 0.8 * at}, "prediction"),
        (lambda at: {"probability": 0.1 + 0.8 * at}, "probability"),
        (lambda at: {"predictions": [[float(at)]]}, "predictions[0][0]"),
    ],
)
def test_a_lone_probability_is_not_taken_for_a_class(cloud, answer, path):
    linear_model("two.onnx", np.eye(3)[:, :2])
    cloud.behave(endpoint(lambda at: answer(at == 1)))
    flags = ("--scores", "logits", "--labels", "ham,spam", "--cloud", cloud.url)
    warning = succeed("init", "two.onnx", *flags).out.partition("Warning")[2]
    assert (
        f"""'{path} > `0.5`' and cloud.json.labels to {{false: "ham", true: "spam"}}""" in warning
    )


def test_a_strange_name_among_the_scores_is_named_from_one_reply(cloud):
    cloud.behave(reply({"scores": {"cat": 0.9, "dog": 0.1, "owl": 0.0}}))
    said = succeed("init", *NAMED, "--cloud", cloud.url, "--input", "[9, 0, 0]").out
    assert "answers 'owl', which is none of the edge's labels" in said


def test_examples_show_a_cloud_that_ignores_its_input(cloud):
    np.savez("inputs.npz", input=np.random.default_rng(0).normal(size=(200, 3)))
    cloud.behave(endpoint(lambda at: {"prediction": PETS[at]}))
    said = succeed("init", *NAMED, "--cloud", cloud.url, "--examples", "inputs.npz").out
    assert "on 50 of 50 examples" in said and "Warning" not in said and len(cloud.calls) == 50
    assert load_config("keepgate.yaml").autopilot is None
    cloud.behave(reply({"prediction": "cat"}))
    assert "'cat' to every example" in succeed("check", "--cloud", "--examples", "inputs.npz").out


def test_one_number_from_the_cloud_leads_to_no_guessed_table(cloud):
    cloud.behave(reply({"prediction": 2}))
    warning = succeed("init", *NAMED, "--cloud", cloud.url).out.partition("Warning")[2]
    assert """{"2": "THE-EDGE'S-NAME"}""" in warning and "--examples" in warning


def test_a_photo_finds_an_upload_form_and_a_model_that_cannot_read_it_is_named(cloud):
    async def takes_uploads(call, writer):
        missing = reply({"detail": [{"type": "missing", "loc": ["body", "picture"]}]}, 422)
        await (reply({"label": "dog"}) if b'name="picture"' in call.body else missing)(call, writer)

    cloud.behave(takes_uploads)
    Image.new("L", (8, 8)).save("photo.png")
    said = succeed("init", *NAMED, "--cloud", cloud.url, "--input", "@photo.png").out
    assert load_config("keepgate.yaml").cloud.json_format.request == {"picture": "$file"}
    assert "edge.image" in said.partition("Warning")[2]


def test_a_plain_folder_of_photos_is_tried_and_the_missing_preprocessing_is_named(cloud, tmp_path):
    cloud.behave(reply({"prediction": "dog"}))
    (tmp_path / "photos").mkdir()
    Image.new("L", (8, 8)).save("photos/one.png")
    flags = ("--cloud", cloud.url, "--target", "0.05", "--examples", "photos")
    assert "edge.image" in succeed("init", *NAMED, *flags).out.partition("Warning")[2]
    with Cascade("keepgate.yaml") as cascade, pytest.raises(RequestError, match=r"set edge\.image"):
        cascade.predict(json.loads(cloud.calls[0].body)["input"])


def test_a_cloud_that_is_down_is_named_and_the_config_is_written(cloud):
    cloud.behave(None)
    said = succeed("init", *NAMED, "--cloud", cloud.url, "--target", "0.05").out
    assert "Warning: the cloud gave no usable answer (cloud_unreachable" in said
    assert load_config("keepgate.yaml").cloud.url == cloud.url


def test_the_flags_give_a_format_that_cannot_be_guessed(cloud):
    cloud.behave(endpoint(lambda at: {"a": "cat", "b": PETS[at]}, lambda body: body["q"]["v"]))
    form = ("--cloud-request", "{q: {v: $input}}", "--cloud-prediction", "b")
    succeed("init", *NAMED, "--cloud", cloud.url, "--target", "0.05", *form, "--model", "pets")
    assert served() == ("escalated", "dog")


def test_the_reply_shows_no_key_and_no_control_character(cloud, monkeypatch):
    monkeypatch.setenv("KEY", "sk-secret")
    cloud.behave(reply(b"\x1b[2J you sent sk-secret"))
    said = succeed("init", *NAMED, "--cloud", cloud.url, "--cloud-key-env", "KEY").out
    assert "reply       \\x1b[2J you sent [hidden]" in said


def test_an_embedding_model_and_a_chat_server_go_on_autopilot(cloud):
    inputs, outputs = [tensor("x", ("n", 3))], [tensor("embedding", ("n", 3))]
    save_model("embed.onnx", [node("Identity", "x", "embedding")], inputs, outputs)
    cloud.behave(endpoint(lambda at: {"intent": PETS[at]}))
    succeed("init", "embed.onnx", "--cloud", cloud.url, "--target", "0.05")
    assert served() == ("escalated", "dog")
    with ChatMock(local_server()) as chat:
        flags = ("--cloud", chat.base_url, "--cloud-model", "small", "--target", "0.1", "-c")
        assert "--labels" in refusal("init", "embed.onnx", *flags, "other.yaml")
        assert "Warning" not in succeed("init", chat.base_url, *flags, "chat.yaml").out
    assert load_config("chat.yaml").autopilot.budget == 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--target", "0.05"), "--target needs a cloud"),
        (("--cloud", "http://127.0.0.1/", "--target", "5"), "write 5% as 0.05"),
        (("--cloud", "ftp://127.0.0.1/"), "not an HTTP address"),
        (("--cloud", "http://127.0.0.1/v1/chat/completions"), "--cloud-model"),
        (("--cloud", "http://127.0.0.1/", "--cloud-request", "{a: [x]}"), "no placeholder"),
    ],
)
def test_a_bad_command_writes_nothing(tmp_path, flags, message):
    assert message in refusal("init", *MODEL, *flags)
    assert not (tmp_path / "keepgate.yaml").exists()
