"""Tool calls through a real gateway, with a chat-completions cloud on loopback."""

import json

import pytest

from keepgate_models.bundled import model_path
from support.clouds import FaultyCloud, reply
from support.gateway import Gateway, eventually
from support.toolcalls import START, TOOLS, call, completion, logprobs, needle_reply

STOP = call("control_vacuum", action="stop")


def config(cloud, **sections):
    return {
        "edge": {"task": "tools", "version": "needle-test", "catalog": "tools.json"},
        "policy": {"low": 0.5, "high": 0.8, "always_escalate": ["unlock_door"]},
        "cloud": {"kind": "openai", "url": cloud.url, "deadline": 30, "openai": {"model": "big"}},
        **sections,
    }


@pytest.fixture(scope="module")
def cloud():
    with FaultyCloud() as cloud:
        yield cloud


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, cloud):
    folder = tmp_path_factory.mktemp("tools")
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    with Gateway(folder, config(cloud)) as gateway:
        yield gateway


def ask(gateway, edge, **fields):
    answer = gateway.predict({"input": "a request", "edge": edge, **fields})
    return answer["outcome"], answer["reason"], answer["prediction"]


@pytest.mark.parametrize(
    ("edge", "reason"),
    [
        (needle_reply([START], 0.99, validation={"negation": True}), "edge_warning"),
        (needle_reply([START], 0.99, validation={"ungrounded": ["x.y"]}), "edge_warning"),
        (needle_reply([call("control_vacuum", action="fly")], 0.99), "edge_warning"),
        (needle_reply([START, call("unlock_door")], 1.0), "always_escalate"),
        (needle_reply([], None), "no_confidence"),
        (completion([START]), "no_confidence"),
        (needle_reply([], 1.0, success=False, error="out of memory"), "edge_failed"),
    ],
)
def test_a_vetoed_call_is_never_served(gateway, cloud, edge, reason):
    cloud.behave(reply(completion([STOP])))
    assert ask(gateway, edge) == ("escalated", reason, [STOP])
    outcome, _, prediction = ask(gateway, edge, local_only=True)
    assert (outcome, prediction) == ("abstained", None)


def test_no_tool_is_an_answer_from_the_edge_and_from_the_cloud(gateway, cloud):
    cloud.behave(reply(completion(content="I have no tool for that.")))
    assert ask(gateway, needle_reply([], 1.0)) == ("kept", "confident", [])
    assert ask(gateway, needle_reply([START], 0.1)) == ("escalated", "low_confidence", [])
    sure = completion([START], logprobs=logprobs(("control_vacuum", 0.95), ("start", 0.9)))
    assert ask(gateway, sure) == ("kept", "confident", [START])


@pytest.mark.parametrize("bad", [{"name": "control_vacuum", "arguments": "{act"}, call("launch")])
def test_a_bad_call_from_the_cloud_is_counted_as_a_failure(gateway, cloud, bad):
    def failures():
        return gateway.metric("keepgate_cloud_failures_total", reason="cloud_bad_prediction")

    cloud.behave(reply(completion([bad])))
    before = failures()
    assert ask(gateway, needle_reply([START], 0.6)) == ("fallback", "cloud_bad_prediction", [START])
    assert failures() == before + 1


def test_a_request_with_its_own_messages_and_tools(gateway, cloud):
    cloud.behave(reply(completion([call("wave")])))
    own = {"messages": [{"role": "user", "content": "wave"}], "tools": [{"name": "wave"}]}
    answer = gateway.predict({"edge": needle_reply([START], 0.99), **own})
    assert (answer["reason"], answer["prediction"]) == ("edge_warning", [call("wave")])
    assert json.loads(cloud.calls[-1].body)["messages"] == own["messages"]

    bad = [{"name": "wave", "parameters": {"$ref": cloud.url}}]
    refused = gateway.http.post("/v1/predict", json={"edge": needle_reply([], 1), "tools": bad})
    assert refused.status_code == 400 and "points outside" in refused.json()["error"]


@pytest.mark.slow
def test_both_levels_and_five_results_in_the_live_figures(tmp_path):
    in_kitchen = call("control_vacuum", action="start", room="kitchen")
    reordered = {"name": "control_vacuum", "arguments": '{"room": "kitchen", "action": "start"}'}
    pairs = [([in_kitchen], [reordered])] * 4 + [([START], [STOP])] * 3
    pairs += [([START], []), ([], []), ([], [START])]
    with Gateway(tmp_path, {"policy": {"high": 0.8}}) as gateway:
        answers = gateway.batch([{"edge": needle_reply(calls, 0.9)} for calls, _ in pairs])
        labels = [{"id": a["id"], "label": p[1]} for a, p in zip(answers, pairs, strict=True)]
        gateway.feedback(labels)
        eventually(lambda: gateway.stats()["sources"]["truth"]["labels"] == 10)
        truth = gateway.stats()["sources"]["truth"]
        tool_error = gateway.metric("keepgate_level_kept_error_ratio", source="truth", level="tool")
    assert truth["kept_error"] == truth["levels"]["call"]["kept_error"] == pytest.approx(0.5)
    assert truth["levels"]["tool"]["kept_error"] == tool_error == pytest.approx(0.2)
    assert truth["levels"]["call"]["ece"] == pytest.approx(0.4)
    assert truth["levels"]["tool"]["ece"] == pytest.approx(0.1)
    assert {name: result["labels"] for name, result in truth["results"].items()} == {
        "right_call": 4,
        "wrong_arguments": 3,
        "wrong_tool": 1,
        "right_no_tool": 1,
        "missed_call": 1,
    }


@pytest.mark.slow
def test_the_bundled_model_behind_a_gateway(tmp_path):
    edge = {"model": model_path("home-tools"), "task": "tools"}
    policy = {"high": 0.3, "always_escalate": ["takeaway_order"]}
    with Gateway(tmp_path, {"edge": edge, "policy": policy}) as gateway:
        texts = ["set an alarm for seven am", "order a pizza for delivery", "word " * 100]
        alarm, pizza, long = gateway.batch([{"input": text} for text in texts])
        narrowed = gateway.predict({"input": texts[0], "tools": TOOLS})
        assert gateway.http.post("/v1/predict", json={"input": [1, 2]}).status_code == 400
    assert (alarm["outcome"], alarm["prediction"]) == ("kept", [call("alarm_set", time="seven am")])
    for answer, reason in [
        (pizza, "always_escalate"),
        (long, "edge_failed"),
        (narrowed, "edge_warning"),
    ]:
        assert (answer["outcome"], answer["escalation_reason"]) == ("abstained", reason)
