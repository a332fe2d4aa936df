"""Every released name, flag, config key, route and metric is still there, and means the same."""

import json

import pytest

from keepgate_models.bundled import model_path
from released import figures
from released.compare import assert_kept
from released.exports import exports
from released.installation import write_config

SURFACE = json.loads(figures.unpack(figures.FIXTURES / "surface.json.gz"))


def test_exported_names_take_the_same_arguments_and_need_no_more():
    found = exports()
    assert_kept(SURFACE["exports"], found)
    for name, old in SURFACE["exports"].items():
        for argument, facts in found[name].get("arguments", {}).items():
            assert argument in old.get("arguments", {}) or "optional" in facts, (name, argument)


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_flags(keepgate, command):
    assert_kept(SURFACE["flags"][command], figures.flags(keepgate, command))


def test_config_keys_and_their_defaults(keepgate):
    found = figures.config_keys(keepgate)
    assert not SURFACE["config"].keys() - found.keys()
    assert_kept({key: old for key, old in SURFACE["config"].items() if old is not None}, found)


def test_routes_and_the_fields_of_their_replies(keepgate, tmp_path):
    found = figures.of_routes(keepgate, tmp_path, model_path("fashion-relu"))
    assert_kept(SURFACE["routes"], found)


@pytest.mark.parametrize("name", SURFACE["metrics"])
def test_metrics_keep_their_types_and_a_flat_config_gains_no_label(keepgate, tmp_path, name):
    release = json.loads(figures.unpack(figures.FIXTURES / name / "sqlite-figures.json.gz"))
    config = figures.restore(figures.FIXTURES / name, tmp_path, release["month"])
    with keepgate.serving(write_config(tmp_path, config)) as http:
        assert_kept(SURFACE["metrics"][name], figures.metrics_in_use(http, release["relabel"][0]))
