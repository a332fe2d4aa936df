"""The official client, and a framework that builds on it, with only the base URL changed."""

import json

import openai
import pydantic
import pytest

from support.chat import HELLO, USAGE, WEATHER, run_langchain, says, tool_call, whole
from support.clouds import reply

SECTIONS = {"chat": {"images": True}, "cloud": {"retries": 0, "breaker_failures": 100}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}


class City(pydantic.BaseModel):
    name: str
    people: int


@pytest.fixture(params=["kept", "escalated"])
def answering(request, rig):
    """Makes one side or the other give this answer."""

    def arrange(text=None, calls=None):
        kept = request.param == "kept"
        rig.edge.behave(says(text, 0.9, calls) if kept else says("a poor guess", 0.1))
        rig.cloud.behave(says(text, None, calls))
        return request.param

    return arrange


def test_a_whole_answer_and_feedback_by_its_id(rig, answering):
    outcome = answering("Paris.")
    raw = rig.client().chat.completions.with_raw_response.create(model="gpt-x", messages=HELLO)
    completion = raw.parse()
    openai.types.chat.ChatCompletion.model_validate(json.loads(raw.text))
    assert raw.headers["x-keepgate-outcome"] == outcome
    assert completion.choices[0].message.content == "Paris."
    assert completion.choices[0].logprobs is None
    assert completion.usage.total_tokens == USAGE["total_tokens"]
    rig.gateway.feedback({"id": completion.id, "label": "paris"})
    decision = rig.gateway.decision(completion.id)
    assert (decision["prediction"], decision["correct"]) == ("Paris.", outcome == "kept")


@pytest.mark.parametrize("usage", [False, True])
def test_a_stream(rig, answering, usage):
    outcome = answering("Paris is the capital.")
    stream = rig.ask(stream=True, stream_options={"include_usage": usage})
    chunks = list(stream)
    assert stream.response.headers["x-keepgate-outcome"] == outcome
    if usage:
        assert chunks.pop().usage.prompt_tokens == USAGE["prompt_tokens"]
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == "Paris is the capital."
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == "stop"
    (decision_id,) = {chunk.id for chunk in chunks}
    assert rig.gateway.decision(decision_id)["prediction"] == "Paris is the capital."


async def test_the_async_client(rig, answering):
    answering("Paris")
    async with rig.client(openai.AsyncOpenAI) as client:
        create = client.chat.completions.create
        assert (await create(model="m", messages=HELLO)).choices[0].message.content == "Paris"
        stream = await create(model="m", messages=HELLO, stream=True)
        assert "".join([c.choices[0].delta.content or "" async for c in stream]) == "Paris"


def test_tools_whole_and_streamed(rig, answering):
    answering(calls=[tool_call(city="Oslo"), tool_call(city="Rome") | {"id": "call_2"}])
    asked = {"model": "m", "messages": HELLO, "tools": [WEATHER], "tool_choice": "required"}
    with rig.client().chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion()
    for completion in streamed, rig.ask(**asked):
        (choice,) = completion.choices
        assert choice.finish_reason == "tool_calls"
        calls = [(c.id, json.loads(c.function.arguments)) for c in choice.message.tool_calls]
        assert calls == [("call_1", {"city": "Oslo"}), ("call_2", {"city": "Rome"})]
        recorded = rig.gateway.decision(completion.id)["prediction"]
        assert [call["arguments"]["city"] for call in recorded] == ["Oslo", "Rome"]


def test_parse(rig, answering):
    answering('{"name": "Oslo", "people": 700000}')
    parsed = rig.client().chat.completions.parse(model="m", messages=HELLO, response_format=City)
    assert parsed.choices[0].message.parsed == City(name="Oslo", people=700000)


def test_a_sure_answer_that_breaks_the_format_is_never_served(rig):
    rig.edge.behave(says('{"name": "Oslo"}', 0.99))
    rig.cloud.behave(says('{"name": "Oslo", "people": 1}'))
    parse = rig.client().chat.completions.parse
    parsed = parse(model="m", messages=HELLO, response_format=City)
    assert rig.gateway.decision(parsed.id)["reason"] == "edge_warning"
    rig.cloud.behave(None)
    with pytest.raises(openai.InternalServerError, match="'people' is a required property"):
        parse(model="m", messages=HELLO, response_format=City)


def test_fields_are_passed_on_but_for_keepgates_own(rig):
    rig.edge.behave(says("unsure", 0.5))
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [tool_call(city="Oslo")]},
        {"role": "tool", "tool_call_id": "call_1", "content": "rain"},
        {"role": "user", "content": [{"type": "text", "text": "And here?"}, IMAGE]},
    ]
    passed = {"messages": messages, "tools": [WEATHER], "temperature": 0.2, "new_thing": [1]}
    own = {"episode": "talk-1", "slice": "app", "key": 7, "local_only": False}
    answer = rig.post({"Authorization": "Bearer mine"}, max_completion_tokens=9, **passed, **own)
    scores = {"logprobs": True, "top_logprobs": 1}
    assert rig.edge.bodies == [passed | scores | {"model": "small", "max_tokens": 9}]
    assert rig.cloud.bodies == [passed | {"model": "large", "max_completion_tokens": 9}]
    assert not any("authorization" in call.headers for call in rig.edge.calls + rig.cloud.calls)
    decision = rig.gateway.decision(answer.json()["id"])
    assert (decision["episode"], decision["slice"], decision["key"]) == ("talk-1", "app", "7")


def test_headers_carry_the_same(rig):
    headers = {"X-Keepgate-Episode": "talk-2", "X-Keepgate-Slice": "web", "X-Keepgate-Key": "k"}
    decision = rig.gateway.decision(rig.ask(extra_headers=headers).id)
    assert (decision["episode"], decision["slice"], decision["key"]) == ("talk-2", "web", "k")


@pytest.mark.parametrize(
    "way",
    [
        {"local_only": True},
        {"headers": {"X-Keepgate-Local-Only": "True"}, "local_only": False},
        {"headers": {"X-Keepgate-Local-Only": "false"}, "local_only": True, "stream": True},
    ],
)
def test_local_only_never_reaches_the_cloud(rig, way):
    rig.edge.behave(says("a secret guess", 0.1))
    answer = rig.post(**way)
    assert (answer.status_code, answer.json()["error"]["code"]) == (503, "local_only")
    assert answer.headers["x-keepgate-outcome"] == "abstained"
    assert answer.headers["x-should-retry"] == "false"
    assert rig.gateway.decision(answer.headers["x-request-id"])["outcome"] == "abstained"
    assert "secret" not in answer.text and not rig.cloud.calls


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": ["hello"]}, "messages[0]"),
        ({"stream": "yes"}, "stream"),
        ({"tools": "weather"}, "tools"),
        ({"local_only": "yes"}, "local_only"),
        ({"headers": {"X-Keepgate-Private": "true"}}, "X-Keepgate-Local-Only"),
        ({"headers": {"X-Keepgate-Local-Only": "maybe"}}, "true or false"),
        ({"deep": json.loads("[" * 40 + "]" * 40)}, "nested"),
    ],
)
def test_a_bad_request_gets_openais_error(rig, fields, words):
    answer = rig.post(**fields)
    assert answer.status_code == 400
    assert answer.json()["error"].keys() == {"message", "type", "param", "code"}
    assert words in answer.json()["error"]["message"]
    assert not rig.edge.calls


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "completion",
    [
        whole("cut sh", ending="length"),
        whole("", ending="length"),
        whole(refusal="I cannot."),
        whole(calls=[{"id": "c", "function": {"name": "weather", "arguments": '{"ci'}}]),
    ],
)
def test_the_clouds_own_words_are_passed_on(rig, completion, stream):
    rig.edge.behave(says("unsure", 0.5))
    rig.cloud.behave(reply(completion))
    answer = rig.post(stream=stream)
    assert answer.headers["x-keepgate-outcome"] == "escalated"
    if stream:
        assert f'"finish_reason":"{completion["choices"][0]["finish_reason"]}"' in answer.text
    else:
        assert answer.json() == completion | {"id": answer.headers["x-request-id"]}


def test_logprobs_are_there_when_asked_for(rig):
    assert rig.ask(logprobs=True).choices[0].logprobs.content[0].token == "from the edge"


def test_predict_reaches_the_same_server(rig):
    for request in {"input": "Hello"}, {"input": HELLO}, {"messages": HELLO}:
        assert rig.gateway.predict(request)["prediction"] == "from the edge"
        assert rig.edge.bodies[-1]["messages"] == HELLO


@pytest.mark.slow
def test_keys_and_named_cascades(own_rig, monkeypatch):
    monkeypatch.setenv("CHAT_KEY", key := "k" * 20)
    keys = [{"env": "CHAT_KEY", "rights": ["predict"]}]
    plain = {"policy": {"high": 0.5}}
    rig = own_rig(lambda chat: {"server": {"keys": keys}, "cascades": {"talk": chat, "own": plain}})
    with pytest.raises(openai.AuthenticationError) as refused:
        rig.ask()
    assert refused.value.code == "invalid_api_key"
    client = rig.client(api_key=key)
    assert [model.id for model in client.models.list()] == ["talk"]
    assert client.models.retrieve("talk").owned_by == "keepgate"
    assert client.chat.completions.create(model="talk", messages=HELLO).choices
    for name, words in ("gpt-x", "talk, own"), ("own", "does not chat"):
        with pytest.raises(openai.NotFoundError, match=words) as unknown:
            client.chat.completions.create(model=name, messages=HELLO)
        assert unknown.value.code == "model_not_found"


LANGCHAIN = """
class weather(BaseModel):
    city: str

model = ChatOpenAI(model="m", **gateway)
for question in "easy", "hard":
    found += [
        model.invoke(question).content,
        "".join(piece.content for piece in model.stream(question)),
        model.bind_tools([weather]).invoke(question).tool_calls[0]["args"]["city"],
        model.with_structured_output(weather).invoke(question).city,
    ]
"""


@pytest.mark.slow
def test_langchain(rig):
    def answering_as(name):
        async def behave(call, writer):
            body = json.loads(call.body)
            sure = 0.9 if body["messages"][0]["content"] == "easy" else 0.1
            text = json.dumps({"city": name}) if "response_format" in body else name
            said = says(None, sure, [tool_call(city=name)]) if "tools" in body else says(text, sure)
            await said(call, writer)

        return behave

    rig.edge.behave(answering_as("edge"))
    rig.cloud.behave(answering_as("cloud"))
    assert run_langchain(LANGCHAIN, rig.gateway) == ["edge"] * 4 + ["cloud"] * 4
