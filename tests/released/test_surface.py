"""What the manual shows of each release's surface is still there, and means the same."""

import pytest

from keepgate_models.bundled import model_path
from released import shown, surface
from released.compare import assert_kept
from released.exports import exports
from released.storage import RELEASES, recorded

SURFACES = {release: recorded(release, "surface.json.gz") for release in RELEASES}
LATEST = SURFACES[RELEASES[-1]]


def required(entry):
    return [name for name, facts in entry.get("arguments", {}).items() if "optional" not in facts]


def test_exported_names_take_the_same_arguments_and_need_no_more(release):
    old, found = SURFACES[release]["exports"], exports()
    frozen = shown.exports(old)
    assert_kept(frozen, found)
    for name in (name for name, entry in frozen.items() if "arguments" in entry):
        assert len(required(found[name])) <= len(required(old[name])), name


def test_the_list_of_shown_names_is_true_to_the_release_and_its_manual():
    for name, arguments in shown.listed().items():
        words = {each.rstrip("=") for each in arguments or ()}
        assert words <= LATEST["exports"][name].get("arguments", {}).keys(), name
        assert name.endswith("__") or {*name.split("."), *words} <= shown.WORDS, name


@pytest.mark.parametrize("command", LATEST["flags"])
def test_flags(keepgate, command):
    found = surface.flags(keepgate, command)
    for release, old in SURFACES.items():
        assert_kept(shown.flags(old["flags"].get(command, {})), found, release)


def test_config_keys_and_their_defaults(keepgate, release):
    frozen, found = shown.config_keys(SURFACES[release]["config"]), surface.config_keys(keepgate)
    assert not frozen.keys() - found.keys()
    # Its default let a server answer without the image that it had dropped.
    # A large network now gets the cores that there are, with the same outputs.
    changed = ("chat.images", "edge.threads")
    defaults = {key: old for key, old in frozen.items() if not key.endswith(changed)}
    assert_kept({key: old for key, old in defaults.items() if old is not None}, found)


@pytest.mark.slow
def test_routes_and_the_fields_of_their_replies(keepgate, tmp_path):
    found = surface.of_routes(keepgate, tmp_path, model_path("fashion-relu"))
    for release, old in SURFACES.items():
        assert_kept(shown.routes(old["routes"]), found, release)


@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(release, name, marks=[] if name == "cascades" else pytest.mark.slow)
        for release, old in SURFACES.items()
        for name in old["metrics"]
    ],
)
def test_metrics_keep_their_types_and_gain_no_label(keepgate, tmp_path, release, name):
    found = surface.metrics_of(keepgate, release, name, tmp_path)
    assert_kept(shown.metrics(SURFACES[release]["metrics"][name]), found)


@pytest.mark.slow
def test_the_routes_and_metrics_of_a_fleet(keepgate, tmp_path):
    old, found = LATEST["fleet"], surface.of_fleet(keepgate, RELEASES[-1], tmp_path)
    assert_kept(shown.routes(old["routes"]), found["routes"])
    for side in ("hub", "device"):
        assert_kept(shown.metrics(old[side]), found[side], side)
