import json

import numpy as np
import pytest

from keepgate import Cascade
from keepgate_loadtest.studies import photos as study
from support.chat import ChatMock, says
from support.clouds import FaultyCloud, healthy, in_turn, reply
from support.gateway import eventually, write_config
from support.photos import as_text, from_text, ramps, saved

SIDEWAYS = saved(ramps(600, 800), orientation=6)
DOUBTFUL = {"prediction": "cat", "confidence": 0.1}


def cascade(folder, cloud, edge=(), image=(), **sections):
    link = {"url": cloud.url, "deadline": "60s", "image": {"max_side": 200, **dict(image)}}
    link |= sections.pop("link", {})
    config = {"edge": dict(edge), "policy": {"high": 0.8}, "cloud": link, **sections}
    return Cascade(write_config(folder / "keepgate.yaml", config))


def sent(cloud):
    return [json.loads(call.body)["input"] for call in cloud.calls]


def test_a_photo_leaves_small_upright_and_bare_in_the_form_that_it_came_in(tmp_path):
    text = as_text(SIDEWAYS)
    small = saved(ramps(60, 80), "PNG", 8)
    forms = [SIDEWAYS, f"data:image/jpeg;base64,{text}", {"frame": [text]}, small]
    with FaultyCloud(healthy) as cloud, cascade(tmp_path, cloud) as gate:
        for form in forms:
            assert gate.predict(form, edge=DOUBTFUL).outcome == "escalated"
        plain, url, named, turned = sent(cloud)
    assert (url, named) == (f"data:image/jpeg;base64,{plain}", {"frame": [plain]})
    assert np.abs(np.asarray(from_text(plain), int) - ramps(150, 200)).mean() < 2
    assert (from_text(turned).size, dict(from_text(plain).getexif())) == ((60, 80), {})


def test_other_inputs_leave_as_they_came(tmp_path):
    inputs = [as_text(saved(ramps(200, 90), "WEBP")), as_text(SIDEWAYS[:300]), "data: 3", [1.5], {}]
    with FaultyCloud(healthy) as cloud, cascade(tmp_path, cloud) as gate:
        for each in inputs:
            gate.predict(each, edge=DOUBTFUL)
        assert sent(cloud) == inputs


def test_a_photo_over_the_cap_stays_here(tmp_path):
    with FaultyCloud(healthy) as cloud, cascade(tmp_path, cloud, image={"max_pixels": 99}) as gate:
        assert (gate.predict(SIDEWAYS, edge=DOUBTFUL).reason, sent(cloud)) == ("cloud_rejected", [])


def test_boxes_come_back_in_the_callers_pixels_also_from_an_audit(tmp_path):
    found = [{"label": "person", "score": 0.9, "box": [15, 20, 150, 100]}]
    whole = [found[0] | {"box": [60, 80, 600, 400]}]
    edge = {"task": "boxes", "boxes": {"question": "frame"}}
    with (
        FaultyCloud(reply({"prediction": found})) as cloud,
        cascade(tmp_path, cloud, edge, audit={"rate": 1}) as gate,
    ):
        assert gate.predict(SIDEWAYS, edge={"prediction": [], "confidence": 0}).prediction == whole
        kept = gate.predict(SIDEWAYS, edge={"prediction": whole})
        assert eventually(lambda: gate.decision(kept.id).cloud).prediction == whole
        assert [from_text(each).size for each in sent(cloud)] == [(150, 200)] * 2


NAMES = [f"class {number}" for number in range(1000)]
LOGITS = [{7: 3.0, 400: 2.0, 2: 1.0}.get(number, 0.0) for number in range(1000)]


def ask_chat(tmp_path, behaviour, edge=None, **sections):
    with ChatMock(behaviour) as cloud:
        link = {"kind": "openai", "url": cloud.base_url}
        link["openai"] = {
            "model": "m",
            "shortlist": 3,
            "labels": {"class 7": "odd", "class 9": "x"},
        }
        with cascade(tmp_path, cloud, {"labels": NAMES}, link=link, **sections) as gate:
            answer = gate.predict(SIDEWAYS, edge=edge or {"prediction": NAMES[7], "logits": LOGITS})
            eventually(lambda: cloud.calls)
        return answer, [body["messages"] for body in cloud.bodies]


def test_a_chat_cloud_gets_a_small_photo_and_the_likeliest_classes(tmp_path):
    answer, [(system, user)] = ask_chat(tmp_path, says("class 400"))
    assert answer.prediction == "class 400"
    offered = ["- class 2", "- class 7: odd", "- class 400", "- none of these"]
    assert system["content"].splitlines()[2:] == offered
    assert from_text(user["content"][0]["image_url"]["url"]).size == (150, 200)


def test_after_none_of_these_it_gets_every_class(tmp_path):
    answer, asked = ask_chat(tmp_path, in_turn(says("None of these."), says("class 999")))
    assert (answer.outcome, answer.prediction) == ("escalated", "class 999")
    assert [system["content"].count("\n- ") for system, _ in asked] == [4, 1000]


@pytest.mark.parametrize("confidence", [0.1, 0.9])
def test_an_audit_and_an_answer_without_logits_get_every_class(tmp_path, confidence):
    edge = {"prediction": NAMES[7], "confidence": confidence}
    edge |= {"logits": LOGITS} if confidence > 0.8 else {}
    _, [(system, _)] = ask_chat(tmp_path, says("class 7"), edge, audit={"rate": 1})
    assert system["content"].count("\n- ") == 1000


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path, capsys):
    (photo := tmp_path / "photo.jpg").write_bytes(study.synthetic_photo((2400, 1800)))
    study.main(["--photo", str(photo), "--rounds", "1"])
    printed = capsys.readouterr().out
    assert printed.count("x the reduced decode plus the model") == 3
    assert "escalated at 1024 pixels" in printed
