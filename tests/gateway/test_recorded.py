"""What a decision records about its request, its cloud and its audit."""

import pytest

from keepgate import Cascade
from keepgate.cloud.protocol import CloudAnswer, CloudFailure, missed_by_outage
from keepgate.cloud.settings import CloudSettings
from keepgate.cloud.version import cloud_version
from keepgate.core.context import context_of, episode_of
from keepgate.ledger.open import open_ledger
from keepgate.ledger.settings import LedgerSettings
from support.chat import HELLO, WEATHER
from support.gateway import eventually, own, write_config

SYSTEM = {"role": "system", "content": "Be brief."}
LATER = [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "And then?"}]
CLOUD = {"kind": "openai", "url": "https://a.example/v1", "openai": {"model": "large"}}


class Cloud:
    async def ask(self, request):
        if request.input_json in (b'"cloud_rejected"', b'"cloud_unreachable"'):
            raise CloudFailure(request.input_json.decode().strip('"'))
        return CloudAnswer("cat")


def stored(folder):
    ledger = open_ledger(LedgerSettings(url=f"sqlite:///{folder}/ledger.db"), read_only=True)
    try:
        return list(ledger.scan())
    finally:
        ledger.close()


def cascade(folder, **sections):
    config = {"policy": {"high": 0.8}, "ledger": {"url": "sqlite:///ledger.db"}, **sections}
    return Cascade(write_config(folder / "keepgate.yaml", config), cloud=Cloud())


def test_the_context_is_the_instructions_the_schema_and_the_tools():
    other_tool = {"type": "function", "function": {"name": "time"}}
    assert context_of(HELLO, [], {"temperature": 1, "response_format": {"type": "text"}}) is None
    assert context_of([SYSTEM, *HELLO]) == context_of([SYSTEM, *HELLO, *LATER])
    assert context_of(HELLO, [WEATHER, other_tool]) == context_of(LATER, [other_tool, WEATHER])
    different = [
        context_of([SYSTEM, *HELLO]),
        context_of([SYSTEM | {"content": "Be long."}, *HELLO]),
        context_of([SYSTEM, *HELLO, {"role": "developer", "content": "In French."}]),
        context_of(HELLO, [WEATHER]),
        context_of(HELLO, None, {"response_format": {"type": "json_object"}}),
        context_of(HELLO, other_model="small-v2"),
    ]
    assert len(set(different) - {None}) == len(different)


def test_the_turns_of_a_conversation_share_an_episode(tmp_path):
    with cascade(tmp_path) as running:
        for messages in ([SYSTEM, *HELLO], [SYSTEM, *HELLO, *LATER], [SYSTEM, LATER[1]]):
            running.predict(**own("cat", 0.9, messages=messages))
        running.predict(**own("cat", 0.9, messages=HELLO, episode="mine"))
        running.predict(**own("cat", 0.9, messages=HELLO, local_only=True))
        running.predict(**own("cat", 0.9))
    first, second, other, named, local, plain = stored(tmp_path)
    assert first.episode == second.episode != other.episode
    assert first.context == other.context == context_of([SYSTEM])
    assert (named.episode, plain.episode, plain.context) == ("mine", None, None)
    assert local.episode not in (None, episode_of(HELLO))


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({"deadline": 9, "api_key_env": "KEY", "max_share": 0.5}, True),
        ({"url": "https://user:secret@a.example/v1/"}, True),
        ({"url": "https://b.example/v1"}, False),
        ({"openai": {"model": "larger"}}, False),
        ({"openai": {"model": "large", "prompt": "Be strict."}}, False),
        ({"openai": {"model": "large", "labels": {"cat": "a cat"}}}, False),
    ],
)
def test_a_cloud_is_named_by_what_decides_its_answers(change, same):
    before, after = CloudSettings(**CLOUD), CloudSettings(**CLOUD | change)
    assert (cloud_version(before) == cloud_version(after)) == same


def test_rows_that_share_a_cached_answer_name_the_first(tmp_path):
    cloud = {"url": "http://127.0.0.1:9/", "cache": {}}
    with cascade(tmp_path, cloud=cloud) as running:
        for given in "aab":
            running.predict(**own("cat", 0.1, input=given))
    first, second, other = stored(tmp_path)
    assert (first.cache_source, second.cache_source) == (first.id, first.id)
    assert other.cache_source == other.id
    assert first.cloud_version == cloud_version(CloudSettings(**cloud))


def test_an_unusable_answer_is_told_from_an_outage(tmp_path):
    with cascade(tmp_path, audit={"rate": 1}) as running:
        running.predict(**own("cat", 0.9, input="cloud_rejected"))
        eventually(lambda: stored(tmp_path)[0].audit_failure)
        running.predict(**own("cat", 0.1, input="cloud_unreachable"))
    audited, escalated = stored(tmp_path)
    assert audited.audit_failure == "cloud_rejected"
    assert (missed_by_outage(audited), missed_by_outage(escalated)) == (False, True)
