"""Every sort of cloud, with a kind of answer that keepgate does not know."""

import json

import pytest

from keepgate.cloud.protocol import CloudAnswer
from support.cloud_kinds import Numbers, Spans, Words, own
from support.clouds import QUESTION, StubBackend, failure_of, link_to, reply, result_of
from support.toolcalls import START, completion

GIVEN = [{"start": 9, "end": 12, "type": "CITY"}, {"start": 0, "end": 3, "type": "NAME"}]
READ = GIVEN[::-1]


def oip_reply(datatype, data, shape=None):
    output = {"name": "y", "datatype": datatype, "shape": shape or [1, len(data)], "data": data}
    return reply({"outputs": [output]})


def link_for(sort, cloud, answer):
    spans, text = own(Spans), json.dumps(answer)
    if sort == "plugin":
        return link_to(StubBackend(CloudAnswer(answer)), task=spans)
    if sort == "json":
        cloud.behave(reply({"prediction": answer}))
        return link_to(cloud, task=spans)
    if sort == "openai":
        cloud.behave(reply(completion(content=f"```json\n{text}\n```")))
        return link_to(cloud, task=spans, kind="openai", openai={"model": "m"})
    cloud.behave(oip_reply("BYTES", [text]))
    return link_to(f"http://127.0.0.1:{cloud.port}/v2/models/m", task=spans, kind="oip")


@pytest.mark.parametrize("sort", ["json", "openai", "oip", "plugin"])
@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (GIVEN, READ),
        ([], []),
        ("cat", "cloud_bad_prediction"),
        ([{"begin": 0}], "cloud_bad_prediction"),
        ([{"start": 5, "end": 2, "type": "NAME"}], "cloud_bad_prediction"),
    ],
)
async def test_the_kind_reads_and_checks_the_clouds_answer(cloud, sort, answer, expected):
    async with link_for(sort, cloud, answer) as link:
        assert await result_of(link) == expected


async def test_a_chat_cloud_is_told_the_form_and_may_not_call_a_tool(cloud):
    cloud.behave(reply(completion([START])))
    openai = {"model": "m", "prompt": "Find the names."}
    async with link_to(cloud, task=own(Spans), kind="openai", openai=openai) as link:
        assert "is a tool call" in str(await failure_of(link))
    system = json.loads(cloud.calls[0].body)["messages"][0]["content"]
    assert system.startswith("Find the names.") and Spans.form in system


@pytest.mark.parametrize(
    ("kind", "output", "oip", "expected"),
    [
        (Numbers, ("FP32", [0.5, 8]), {}, [0.5, 8]),
        (Numbers, ("INT64", [1, 2, 3, 4], [1, 2, 2]), {}, [[1, 2], [3, 4]]),
        (Numbers, ("FP32", [2.5]), {}, 2.5),
        (Numbers, ("BYTES", ["2.5"]), {}, 2.5),
        (Words, ("BYTES", ["42"]), {}, "42"),
        (Words, ("BYTES", ["[noise] hello"]), {}, "[noise] hello"),
        (Words, ("FP32", [0.5, 8]), {"labels": ["no", "yes"]}, "yes"),
    ],
)
async def test_a_tensor_holds_scores_only_if_the_config_says_so(cloud, kind, output, oip, expected):
    cloud.behave(oip_reply(*output))
    url = f"http://127.0.0.1:{cloud.port}/v2/models/m"
    async with link_to(url, task=own(kind), kind="oip", oip=oip) as link:
        assert (await link.ask(QUESTION, False)).prediction == expected
