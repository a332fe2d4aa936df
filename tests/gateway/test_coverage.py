"""Evidence counts only for the prompt, model, cloud and cascade that it came from."""

import csv
import json

import pytest

from keepgate import Cascade
from keepgate.core.context import context_of
from keepgate_loadtest.bench.peers import free_ports
from keepgate_models import ModelSettings, load_model
from support.chat import HELLO, WEATHER, ChatMock, answering, chat_config, says, whole
from support.clouds import reply
from support.commands import succeed
from support.gateway import Gateway, own, write_config
from support.learning import blobs, head_for
from support.onnx_models import echo_model

SYSTEM = {"role": "system", "content": "Be brief."}
POLICY = {"low": 0.3, "high": 0.8}


def opened(folder, config):
    return Cascade(write_config(folder / "keepgate.yaml", config))


def test_what_the_certificate_never_saw_escalates(tmp_path):
    model = ["small"]
    certificate = {"time": "2026-01-01T00:00:00Z", "rows": 9, "parts": {}}
    certificate["contexts"] = [context_of([SYSTEM])]
    with (
        ChatMock(answering(lambda _: whole("Hi", 0.99) | {"model": model[0]})) as edge,
        ChatMock(says("Hello")) as cloud,
        opened(tmp_path, chat_config(edge, cloud, certificate=certificate)) as cascade,
    ):
        certified = {"messages": [SYSTEM, *HELLO]}
        assert cascade.predict(**certified).outcome == "kept"
        assert cascade.predict(certified).outcome == "kept"
        replies = [
            cascade.predict(messages=[SYSTEM | {"content": "Be rude."}, *HELLO]),
            cascade.predict(messages=HELLO),
            cascade.predict(**certified, tools=[WEATHER]),
        ]
        model[0] = "small-v2"
        replies.append(cascade.predict(**certified))
    assert {(each.outcome, each.reason) for each in replies} == {("escalated", "new_context")}


def test_a_certificate_for_any_context_covers_every_prompt(tmp_path):
    certificate = {"time": "2026-01-01T00:00:00Z", "rows": 9, "parts": {}, "contexts": "any"}
    with (
        ChatMock(says("Hi", 0.99)) as edge,
        ChatMock(says("Hello")) as cloud,
        opened(tmp_path, chat_config(edge, cloud, certificate=certificate)) as cascade,
    ):
        replies = [cascade.predict(messages=each) for each in (HELLO, [SYSTEM, *HELLO])]
    assert [(each.outcome, each.reason) for each in replies] == [("kept", "confident")] * 2


@pytest.mark.parametrize(("source", "outcome"), [("cloud", "escalated"), ("truth", "kept")])
def test_agreement_with_one_callers_model_does_not_vouch_for_another(tmp_path, source, outcome):
    def ask(cascade, model):
        return cascade.predict({"model": model, "messages": HELLO})

    with ChatMock(says("Hi", 0.99)) as edge, ChatMock(says("Hello")) as cloud:
        config = chat_config(edge, cloud, guard={"source": source})
        config["cloud"]["openai"] = {}
        with opened(tmp_path, config) as cascade:
            ask(cascade, "mini")
        (tmp_path / "in.jsonl").write_text(
            json.dumps({"input": {"model": "mini", "messages": HELLO}, "label": "Hi"})
        )
        path = tmp_path / "keepgate.yaml"
        scored = succeed("score", tmp_path / "in.jsonl", "-c", path, "--compare", 0)
        contexts = {
            row["context"]
            for ran in (scored, succeed("export", "-c", path))
            for row in rows_of(ran)
        }
        assert len(contexts) == 1
        certificate = {"time": "2026-01-01T00:00:00Z", "rows": 9, "parts": {}}
        config["certificate"] = certificate | {"contexts": list(contexts)}
        with opened(tmp_path, config) as cascade:
            assert [ask(cascade, name).outcome for name in ("mini", "large")] == ["kept", outcome]


@pytest.mark.parametrize("mark", [{"system_fingerprint": "fp_ollama"}, {"timings": {}}])
def test_new_weights_behind_the_same_name_are_not_certified(tmp_path, mark):
    size = [1]

    async def serve(call, writer):
        listed = {"name": "small:latest", "id": "small", "context_length": 4096}
        if size[0]:
            listed |= {"digest": str(size[0]), "meta": {"n_params": 9, "size": size[0]}}
        answer = whole("Hi", 0.99) | mark | {"model": "small"}
        await reply(answer if call.body else {"models": [listed], "data": [listed]})(call, writer)

    with ChatMock(serve) as edge, ChatMock(says("Hello")) as cloud:
        with opened(tmp_path, config := chat_config(edge, cloud)) as cascade:
            cascade.predict(messages=HELLO)
        [row] = rows_of(succeed("export", "-c", tmp_path / "keepgate.yaml"))
        certificate = {"time": "2026-01-01T00:00:00Z", "rows": 9, "parts": {}}
        config["certificate"] = certificate | {"contexts": [row["context"] or None]}
        with opened(tmp_path, config) as cascade:
            # At 0, the server does not say.
            reasons = [cascade.predict(messages=HELLO).reason for size[0] in (1, 0, 2)]
    assert reasons == ["confident", "confident", "new_context"]


def test_a_new_temperature_in_the_config_is_a_new_model(tmp_path):
    with ChatMock(says("Hi", 0.99)) as edge:
        for temperature, earlier in ((0, 0), (0, 1), (1, 0)):
            config = chat_config(edge, chat={"options": {"temperature": temperature}})
            with opened(tmp_path, config) as cascade:
                assert cascade.stats()["decisions"]["kept"] == earlier
                cascade.predict(messages=HELLO)


def rows_of(ran):
    return csv.DictReader(ran.out.lstrip("\ufeff").splitlines())


@pytest.mark.parametrize("key", ["labels", "labels_file", None])
def test_a_deleted_class_is_neither_served_nor_offered_to_the_cloud(tmp_path, key):
    edge = {"model": "encoder.onnx", "embedding": {"normalize": False}, "head": "head.json"}
    base = load_model(
        ModelSettings(model=echo_model(tmp_path / "encoder.onnx"), embedding=edge["embedding"])
    )
    (tmp_path / "head.json").write_bytes(head_for(base, "embedding", *blobs(200)).to_json())
    openai = {"model": "large", "labels": {"billing": "money", "login": "passwords"}}
    if key:
        (tmp_path / "labels.txt").write_text("billing\nlogin\n")
        edge[key] = list(openai["labels"]) if key == "labels" else "labels.txt"
        del openai["labels"]
    with ChatMock(says("login")) as server:
        cloud = {"kind": "openai", "url": server.base_url, "openai": openai}
        config = {"edge": edge, "policy": POLICY, "cloud": cloud, "guard": {"source": "cloud"}}
        with opened(tmp_path, config) as cascade:
            listed, removed = cascade.predict([3, 0]), cascade.predict([-3, 0])
    assert (listed.prediction, listed.outcome) == ("billing", "kept")
    assert "login" in str(server.bodies) and "shipping" not in str(server.bodies)
    assert removed.edge.prediction == "shipping"
    assert (removed.prediction, removed.reason) == ("login", "removed_class")


@pytest.mark.slow
def test_a_site_whose_cloud_is_down_teaches_the_device_nothing(tmp_path):
    echo_model(tmp_path / "model.onnx")
    down = {"policy": POLICY, "cloud": {"url": f"http://127.0.0.1:{free_ports(1)[0]}/"}}
    with ChatMock(says("Site", 0.6)) as edge:
        cascades = {
            "json": down | {"edge": {"model": "model.onnx", "scores": "probabilities"}},
            "chat": chat_config(edge) | down,
        }
        with Gateway(tmp_path, {"cascades": {"json": cascades["json"]}}) as site:
            assert site.predict({"input": [0.4, 0.6]})["outcome"] == "fallback"
            for cloud in (
                {"url": f"{site.url}/v1/predict"},
                {"kind": "oip", "url": f"{site.url}/v2/models/json"},
            ):
                check_device(tmp_path / cloud.get("kind", "json"), cloud, 0, input=[0.4, 0.6])
            assert sum(site.stats()["decisions"].values()) == 3
        with Gateway(tmp_path, cascades["chat"]) as site:
            cloud = {"kind": "openai", "url": f"{site.url}/v1", "openai": {"model": "edge"}}
            check_device(tmp_path / "chat", cloud, "Hi", {"task": "text"}, input="Hello")
            assert edge.calls


def check_device(folder, cloud, answer, edge=None, **fields):
    with opened(folder, {"edge": edge or {}, "policy": POLICY, "cloud": cloud}) as device:
        reply = device.predict(**own(answer, 0.5, **fields))
        assert (reply.outcome, reply.prediction) == ("fallback", answer)
        assert device.decision(reply.id).cloud is None


def test_no_edit_moves_a_flat_configs_decisions_to_another_cascade(tmp_path):
    flat = {"policy": POLICY}
    with opened(tmp_path, flat) as cascade:
        cascade.predict(**own("cat", 0.9))
    for cascades, expected in (
        ({"a": flat, "b": flat}, [1, 0]),
        ({"a": flat | {"edge": {"version": "2"}}, "b": flat}, [0, 0]),
        ({"b": flat, "a": flat}, [1, 0]),
    ):
        with opened(tmp_path, {"cascades": cascades}) as cascade:
            assert [cascade.stats(name)["decisions"]["kept"] for name in "ab"] == expected
        for name, count in zip("ab", expected, strict=True):
            exported = succeed("export", "-c", tmp_path / "keepgate.yaml", "--model", name)
            assert f"wrote {count} decisions" in exported.err
