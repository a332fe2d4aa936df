"""A released hub and device carry on, in the middle of a rollout and with an alarm firing."""

import base64
import shutil
from types import SimpleNamespace

import pytest

from released import fleet_figures
from released.cascade_figures import answers
from released.compare import assert_kept
from released.figures import gauges, without
from released.fleet_figures import fleet
from released.installation import HERE, body, current_stats, edit, point_at, until, write_config
from released.making.tickets import ask_and_label
from released.storage import recorded

pytest.importorskip("cryptography")

BUNDLES = HERE / "5bb248d" / "bundles"
COMPLETE, STOPPED, RUNNING = 0.7, 0.5, 0.6
"""The threshold in each bundle, by the state of its rollout."""


@pytest.fixture
def old(keepgate, engine, server, tmp_path):
    source = HERE / "5bb248d" / "fleet" / engine
    facts = recorded(source / "figures.json.gz")
    hub, device = fleet_figures.restore(source, tmp_path, server)
    return SimpleNamespace(keepgate=keepgate.at(facts["time"]), hub=hub, device=device, facts=facts)


def wait_for_threshold(http, high):
    until(lambda: body(http.get("/v1/stats"))["policy"]["high"] == high, 30)


def label(http, decision):
    return http.get(f"/v1/decisions/{decision['id']}").json().get("label")


@pytest.mark.slow
def test_the_hub_shows_the_same_fleet_rollouts_and_alarms(old):
    # A stage's progress left out the draws that had no label, which let bad bundles through.
    # The labels needed were counted for one look at an interval.
    # An alarm now names its devices, in place of `traced`.
    stored = without(old.facts["figures"]["hub"], {"progress", "labels_to_settle", "traced"})
    for concern in (each for device in stored["fleet"]["devices"] for each in device["attention"]):
        # A hub that has just started cannot know that a device is silent.
        concern["code"] = concern["code"].replace("silent", "hub_restarted")
    assert_kept(stored, dict(fleet_figures.of_hub(old.keepgate, old.hub)))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["sqlite"])
def test_the_device_serves_the_same_answers_and_knows_what_it_has_sent(old):
    found = dict(fleet_figures.of_device(old.keepgate, old.device))
    assert found["stats"]["hub"]["backlog"] == len(old.facts["unsent"])
    assert_kept(old.facts["figures"]["device"], found)


@pytest.mark.slow
def test_they_finish_their_sync_and_the_device_can_be_rolled_back(old):
    labels = old.facts["figures"]["hub"]["status"][0]["labels"]
    with old.keepgate.hub(old.hub) as at_hub:
        point_at(old.device, at_hub.base_url)
        with old.keepgate.serving(old.device) as http:
            # Each of these was given at the hub, and one before its decision had arrived.
            for given in (old.facts["to fetch"], old.facts["early"]):
                assert until(lambda: label(http, given), 30) == given["label"]  # noqa: B023
            ask_and_label(http, [{"input": [3, 0], "label": "billing"}])
            until(lambda: fleet(at_hub)["rollouts"][0]["labels"] == labels + 1, 30)

            now = fleet(at_hub)
            device = next(each for each in now["devices"] if each["device"] == "door-1")
            assert device["attention"] == [] and device["decisions"]["kept"] == 56
            assert (now["rollouts"][0]["state"], now["rollouts"][0]["devices"]) == ("running", 1)
            assert gauges(at_hub, "keepgate_fleet_waiting_labels").popitem()[1] == 0

            wait_for_threshold(http, RUNNING)
            old.keepgate.spawn("rollout", "stop", "-c", old.hub)
            wait_for_threshold(http, COMPLETE)
            # From its own history, and not by fetching the older bundle again.
            until(lambda: current_stats(http)["sets"]["history"][-1]["event"] == "rolled_back", 30)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["sqlite"])
def test_a_report_from_a_released_device_needs_that_device_s_key(old):
    headers, content = old.facts["report"]["headers"], old.facts["report"]["content"]
    revoked = {"authorization": f"Bearer {old.facts['revoked key']}"}
    with old.keepgate.hub(old.hub) as at_hub:

        def report(headers):
            return at_hub.post("/v1/sync", content=base64.b64decode(content), headers=headers)

        def known():
            return {at_hub.get(f"/v1/decisions/{id}").status_code for id in old.facts["unsent"]}

        assert report(headers | revoked).status_code == 401 and known() == {404}
        assert report(headers).status_code == 200 and known() == {200}


def new_device(keepgate, hub, at_hub, folder):
    """One that has no model, and trusts the release's signing key."""
    folder.mkdir()
    (folder / "device.key").write_text(keepgate.run("devices", "add", "door-5", "-c", hub))
    link = {"url": str(at_hub.base_url), "device": "door-5", "key_file": "device.key"}
    link |= {"interval": "200ms", "rollout_key": (BUNDLES / "public.txt").read_text().strip()}
    return write_config(folder, {"policy": {"high": 0.8}, "hub": link})


def assert_serves_the_released_head(http, old):
    expected = old.facts["figures"]["device"]["answers"]
    assert_kept([each["edge"] for each in expected], [each["edge"] for each in answers(http)])


@pytest.mark.slow
def test_a_new_device_gets_the_bundle_that_the_hub_has_stored(old, tmp_path):
    with old.keepgate.hub(old.hub) as at_hub:
        device = new_device(old.keepgate, old.hub, at_hub, tmp_path / "new")
        with old.keepgate.serving(device) as http:
            wait_for_threshold(http, COMPLETE)
            assert_serves_the_released_head(http, old)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["sqlite"])
def test_a_new_hub_rolls_out_a_released_bundle_and_one_signed_with_the_old_key(old, tmp_path):
    keepgate, author = old.keepgate, shutil.copytree(BUNDLES, tmp_path / "author")
    old.hub.with_name("keepgate.db").unlink()
    edit(author / "keepgate.yaml", r"high: .*", "high: 0.95")
    key, signed = author / "test-only-rollout.key", author / "new.bundle"
    keepgate.run("rollout", "sign", "-c", author / "keepgate.yaml", "--key", key, "-o", signed)
    with keepgate.hub(old.hub) as at_hub:
        device = new_device(keepgate, old.hub, at_hub, tmp_path / "new")
        with keepgate.serving(device) as http:
            until(lambda: fleet(at_hub)["versions"])
            for bundle, high in ((author / "stopped.bundle", STOPPED), (signed, 0.95)):
                keepgate.spawn("rollout", "start", bundle, "-c", old.hub)
                wait_for_threshold(http, high)
                assert_serves_the_released_head(http, old)
                keepgate.spawn("rollout", "stop", "-c", old.hub)
                wait_for_threshold(http, 0.8)
