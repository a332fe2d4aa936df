"""A user's own backend, and the trial round trip."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from keepgate.cloud.protocol import CloudAnswer, CloudFailure
from keepgate.cloud.settings import CloudSettings
from keepgate.config.load import validate_file
from keepgate.core.errors import ConfigError
from keepgate.offline.probe.round_trip import ask_once
from support.clouds import QUESTION, StubBackend, failure_of, hang, link_to, result_of, usual_kind

STUB = "support.clouds:StubBackend"


def answer_of(settings, example):
    return ask_once(settings, usual_kind(), example).answer.prediction


@pytest.mark.parametrize("name", [STUB, "support.clouds.StubBackend"])
def test_a_plugin_is_built_from_its_options(name):
    settings = CloudSettings(plugin=name, options={"answer": "owl"})
    assert answer_of(settings, "x") == "owl"


def test_the_plugin_in_the_docs_runs_from_a_file_beside_the_config(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "reference" / "cloud.md").read_text()
    (tmp_path / "rules.py").write_text(page.split("```python\n")[1].split("```")[0])
    cloud = {"plugin": "rules.py:Rules", "options": {"otherwise": "other"}}
    config = validate_file({"policy": {"high": 0.9}, "cloud": cloud}, tmp_path).choose()
    assert answer_of(config.cloud, "a refund, please") == "billing"
    assert answer_of(config.cloud, "hello") == "other"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "plugin"}, "cloud.plugin is missing"),
        ({"plugin": "no_such_module:make"}, "cannot be imported"),
        ({"plugin": "absent.py:make"}, r"cannot be imported \(FileNotFoundError"),
        ({"plugin": STUB, "options": {"colour": 1}}, "raised TypeError"),
        ({"plugin": "builtins:dict"}, "async def ask"),
    ],
)
def test_a_bad_plugin_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        answer_of(CloudSettings(**settings), "x")


async def test_a_plugins_exception_is_a_failure_that_hides_its_message():
    async with link_to(StubBackend(KeyError("sk-secret"))) as link:
        failure = await failure_of(link)
    assert str(failure).startswith("cloud_backend_error: KeyError in clouds.py, line")
    assert "sk-secret" not in str(failure)


async def test_a_plugin_is_held_to_the_deadline():
    async with link_to(StubBackend(delay=60), deadline="20ms") as link:
        assert await result_of(link) == "cloud_timeout"


async def test_numpy_answers_become_plain_values():
    async with link_to(StubBackend(CloudAnswer(np.int64(3), np.float32(0.5)))) as link:
        answer = await link.ask(QUESTION, False)
    assert repr((answer.prediction, answer.confidence)) == "(3, 0.5)"


async def test_invented_reasons_cannot_grow_the_metrics_without_bound():
    backend = StubBackend(lambda _: CloudFailure(f"reason_{len(backend.requests)}"))
    async with link_to(backend, breaker_failures=1000) as link:
        for _ in range(100):
            await failure_of(link)
        failures = link.health()["failures"]
    assert (len(failures), sum(failures.values())) == (17, 100)


def test_the_trial_keeps_the_deadline(cloud):
    cloud.behave(hang)
    trip = ask_once(CloudSettings(url=cloud.url, deadline="50ms"), usual_kind(), "x")
    assert trip.failure.reason == "cloud_timeout"


@pytest.mark.slow
def test_a_gateway_without_a_cloud_loads_no_http_client():
    code = "import sys, keepgate.cli.serve; print({'httpx', 'aiohttp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
