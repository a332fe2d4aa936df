"""`init URL` and `check`, against a server that can do more or less."""

import json

import pytest

from keepgate import Cascade
from keepgate.config.load import load_config
from support.chat import ChatMock, local_server, whole
from support.clouds import reply
from support.commands import refusal, succeed


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ChatMock(local_server()) as mock:
        yield mock


def written(tmp_path, name=None):
    return load_config(tmp_path / "keepgate.yaml", name)


@pytest.mark.parametrize(
    "spelling", ["{}", "http://{}/", "http://{}/v1/", " http://{}/v1/chat/completions"]
)
def test_init_finds_the_model_however_the_url_is_typed(server, tmp_path, spelling):
    host = server.base_url.split("/")[2]
    said = succeed("init", spelling.format(host)).out
    assert "logprobs        yes" in said and "There is no cloud yet" in said
    config = written(tmp_path)
    assert (config.edge.chat.url, config.edge.chat.model) == (f"http://{host}/v1", "small")
    assert config.edge.task == "chat" and config.cloud is None
    assert "with logprobs" in succeed("check").out


def test_init_writes_the_cloud(server, tmp_path):
    cloud = ["--cloud", server.base_url, "--cloud-model", "1.5", "--cloud-key-env", "CLOUD_KEY"]
    assert "--cloud-model" in refusal("init", server.base_url, *cloud[:2])
    assert "not the key itself" in refusal("init", server.base_url, *cloud[:5], "sk-123")
    succeed("init", server.base_url, *cloud)
    settings = written(tmp_path).cloud
    assert (settings.openai.model, settings.api_key_env) == ("1.5", "CLOUD_KEY")
    assert settings.deadline == 120


def test_one_of_several_models_must_be_named(server, tmp_path):
    server.behave(local_server(models=["tiny:latest", "other"]))
    assert "--edge-model: tiny:latest, other" in refusal("init", server.base_url)
    succeed("init", server.base_url, "--model", "tiny")
    succeed("init", server.base_url, "--model", "second", "--edge-model", "other")
    models = [written(tmp_path, name).edge.chat.model for name in ("tiny", "second")]
    assert models == ["tiny:latest", "other"]


@pytest.mark.parametrize("refuses", [(), ("logprobs", "tools")])
def test_a_server_without_logprobs_is_named(server, tmp_path, refuses):
    server.behave(local_server(sure=None, refuses=refuses))
    said = succeed("init", server.base_url).out
    assert "logprobs        no" in said and ("tools           no" in said) == bool(refuses)
    assert written(tmp_path).edge.chat.confidence == "agreement"
    assert "gives no logprobs" in succeed("check").out
    assert ("logprobs" in json.loads(server.calls[-1].body)) == (not refuses)


@pytest.mark.parametrize(("image_tokens", "sees"), [(5, False), (64, True)])
def test_an_image_never_goes_to_a_model_that_would_ignore_it(server, tmp_path, image_tokens, sees):
    def answer(body):
        tokens = 11 + image_tokens * ("image_url" in json.dumps(body))
        return reply(whole("A cat", 0.99) | {"usage": {"prompt_tokens": tokens}})

    server.behave(local_server(answer))
    assert ("images          yes" in succeed("init", server.base_url).out) == sees
    with Cascade(tmp_path / "keepgate.yaml") as cascade:
        assert cascade.predict("Hello").edge.prediction == "A cat"
        seen = cascade.predict("data:image/png;base64,iVBORw0KGgo=").edge.prediction
    assert seen == ("A cat" if sees else None)


def test_a_server_that_is_down(server, tmp_path):
    succeed("init", server.base_url)
    server.behave(None)
    assert "every request would escalate" in succeed("check").out
    assert "the chat server gave no answer" in refusal("init", server.base_url, "-c", "new.yaml")
    assert not (tmp_path / "new.yaml").exists()


def test_flags_for_the_other_kind_of_model_are_refused(server):
    assert "--scores needs a model" in refusal("init", server.base_url, "--scores", "logits")
    assert "--edge-model needs a chat server" in refusal("init", "m.onnx", "--edge-model", "a")
