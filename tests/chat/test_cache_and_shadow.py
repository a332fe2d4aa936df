"""The cache and a candidate, behind the chat endpoint."""

import pytest

from keepgate.releases.store import ReleaseChange, ReleaseStore
from support.chat import ChatMock, says
from support.gateway import eventually


@pytest.mark.slow
def test_a_repeat_is_streamed_from_the_cache_and_another_server_is_asked_in_shadow(own_rig):
    def named(config):
        return {"cascades": {"m": config, "other": {"policy": {"high": 1}}}}

    rig = own_rig(named, cloud={"cache": {}}, guard={"limit": 0.1, "source": "cloud"})
    rig.edge.behave(says("from the edge", 0.5))

    def stats():
        return rig.gateway.http.get("/v1/stats?model=m").json()

    with ChatMock() as larger:
        larger.behave(says("From the cloud.", 0.9))
        chat = {"url": larger.base_url, "model": "larger"}
        ReleaseStore(rig.gateway.config, "m").put_in_shadow(ReleaseChange({"edge.chat": chat}))
        eventually(lambda: stats()["sets"]["candidate"])
        whole = rig.ask().choices[0].message.content
        streamed = "".join(each.choices[0].delta.content or "" for each in rig.ask(stream=True))
        assert whole == streamed == "from the cloud"
        assert (len(rig.cloud.calls), stats()["savings"]["cached"]) == (1, 1)
        eventually(lambda: stats()["sets"]["candidate"]["labels"] == 2)
    shown = stats()["sets"]["candidate"]
    assert (shown["candidate"]["kept_share"], shown["candidate"]["kept_error"]) == (1, 0)
    assert (shown["in_force"]["kept_share"], shown["state"]) == (0, "undecided")
