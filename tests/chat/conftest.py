import json
from dataclasses import dataclass

import openai
import pytest

from support.chat import HELLO, ChatMock, chat_config, says
from support.gateway import Gateway


@dataclass
class Rig:
    edge: ChatMock
    cloud: ChatMock
    gateway: Gateway

    def client(self, kind=openai.OpenAI, **options):
        options = {"api_key": "any", "max_retries": 0} | options
        return kind(base_url=f"{self.gateway.url}/v1", **options)

    def ask(self, **fields):
        return self.client().chat.completions.create(**{"model": "m", "messages": HELLO} | fields)

    def post(self, headers=None, **fields):
        body = {"model": "m", "messages": HELLO} | fields
        return self.gateway.http.post("/v1/chat/completions", json=body, headers=headers)

    def reset(self):
        for mock, behaviour in (
            (self.edge, says("from the edge", 0.9)),
            (self.cloud, says("from the cloud")),
        ):
            mock.behave(behaviour)
            mock.calls.clear()
        return self


@pytest.fixture(scope="module")
def shared_rig(request, tmp_path_factory):
    """A module's SECTIONS are added to the config."""
    with ChatMock() as edge, ChatMock() as cloud:
        config = chat_config(edge, cloud, **getattr(request.module, "SECTIONS", {}))
        with Gateway(tmp_path_factory.mktemp("chat"), config) as gateway:
            yield Rig(edge, cloud, gateway)
            assert "Traceback" not in gateway.log


@pytest.fixture
def rig(shared_rig):
    return shared_rig.reset()


@pytest.fixture
def own_rig(tmp_path):
    """Starts a gateway with a config of the test's own."""
    with ChatMock() as edge, ChatMock() as cloud:
        gateway = Gateway(tmp_path)

        def start(shape=lambda config: config, **sections):
            gateway.config.write_text(json.dumps(shape(chat_config(edge, cloud, **sections))))
            return Rig(edge, cloud, gateway.start()).reset()

        yield start
        gateway.stop()
