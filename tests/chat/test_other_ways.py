"""A chat server as the edge, beyond an OpenAI client and an OpenAI cloud."""

import pytest

from keepgate import Cascade
from support.chat import ChatMock, chat_config, says
from support.clouds import reply
from support.gateway import write_config


def test_in_process(tmp_path):
    with ChatMock(says("Paris", 0.9)) as edge:
        config = write_config(tmp_path / "keepgate.yaml", chat_config(edge))
        with Cascade(config) as cascade:
            answer = cascade.predict("What is the capital of France?")
    assert (answer.prediction, answer.outcome) == ("Paris", "kept")


def test_the_server_may_answer_another_task(tmp_path):
    with ChatMock(says("billing", 0.9)) as edge:
        config = chat_config(edge)
        config["edge"] |= {"task": "classification", "labels": ["billing", "shipping"]}
        with Cascade(write_config(tmp_path / "keepgate.yaml", config)) as cascade:
            answer = cascade.predict("I was charged twice.")
    assert (answer.prediction, answer.outcome) == ("billing", "kept")
    assert "shipping" in edge.bodies[0]["messages"][0]["content"]


@pytest.mark.slow
def test_a_cloud_that_does_not_chat_still_gives_completions(own_rig):
    rig = own_rig(lambda config: config | {"cloud": {"url": config["cloud"]["url"]}})
    rig.edge.behave(says("a poor guess", 0.1))
    rig.cloud.behave(reply({"prediction": "Paris"}))
    pieces = [chunk.choices[0].delta.content for chunk in rig.ask(stream=True)]
    assert pieces == ["Paris", None]
    rig.cloud.behave(reply({"prediction": [{"name": "weather", "arguments": {"city": "Oslo"}}]}))
    (call,) = rig.ask().choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", '{"city":"Oslo"}')
