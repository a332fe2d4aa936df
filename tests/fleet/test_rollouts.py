"""Rollouts, from the command to the devices' configs."""

import asyncio
import json
import time

import pytest

from keepgate.cli.main import main
from keepgate.fleet.hub.devices import Device
from keepgate.fleet.hub.rollouts.instructions import concerns, instruct
from keepgate.fleet.hub.rollouts.rules import EligibleDevice, Rollout, RolloutDraws, RolloutSignals
from keepgate.fleet.hub.rollouts.store import RolloutLog
from keepgate.fleet.protocol import BundleStatus, CascadeProfile
from keepgate.monitor.evidence import Goals
from keepgate.releases.trial import Trial
from keepgate_models.bundled import model_path
from support.fleet import fleet
from support.gateway import write_config
from support.postgres import Postgres

pytest.importorskip("cryptography")


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr("keepgate.config.watcher.SETTLE_SECONDS", 0.1)


class Operator:
    def __init__(self, rig, folder, capsys):
        self.rig, self.folder, self.capsys = rig, folder, capsys
        self.public = self.run("key", folder / "rollout.key").strip()

    def run(self, *arguments, code=0):
        self.capsys.readouterr()
        found, printed = main(["rollout", *map(str, arguments)]), self.capsys.readouterr()
        assert found == code, printed.err
        return printed.err if code else printed.out

    def start(self, high, *options, code=0, key="rollout.key", **sections):
        config = write_config(self.folder / "new.yaml", {"policy": {"high": high}, **sections})
        bundle = self.folder / "new.bundle"
        self.run("sign", "-c", config, "--key", self.folder / key, "-o", bundle)
        return self.run("start", bundle, "-c", self.rig.path, *options, code=code)

    async def device(self, name, **config):
        device = await self.rig.device(name, hub={"rollout_key": self.public}, **config)
        await device.sync()
        return device

    async def settle(self):
        """Until the devices have done as they are told, and have said so."""
        for _ in range(2):
            await self.rig.hub._follower.next_pass()
            await asyncio.gather(*map(obey, self.rig.devices))
        for device in self.rig.devices:
            await device.sync()
        return (await self.rig.get("/v1/fleet"))["rollouts"][0]

    def having(self, high):
        return [each for each in self.rig.devices if setup(each).config.policy.high == high]


def setup(device):
    return device.service.cascade().setup


async def obey(device):
    before, version = device.path.read_bytes(), setup(device).config_version
    await device.sync()
    await device.service.hub_sync.installer.idle()
    deadline = time.monotonic() + 30
    while device.path.read_bytes() != before and setup(device).config_version == version:
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)


async def answer(device, right, wrong=0):
    await device.label(await device.decide(right, input=None))
    if wrong:
        await device.label(await device.decide(wrong, input=None), "dog")
    await device.sync()


@pytest.fixture
async def operator(tmp_path, capsys):
    async with fleet(tmp_path, {"guard": {"limit": 0.05}}) as rig:
        yield Operator(rig, tmp_path, capsys)


@pytest.mark.slow
async def test_a_sound_bundle_advances_on_labels_alone_and_reaches_late_joiners(operator):
    devices = [await operator.device(name) for name in "abc"]
    outsider = await operator.rig.device("not-opted-in")
    await outsider.sync()
    assert "3 of 4 do" in operator.start(0.7)
    assert (await operator.settle())["devices"] == 1
    [first] = operator.having(0.7)
    others = [each for each in devices if each is not first]
    await answer(others[0], 150)
    await answer(first, 20)
    assert (await operator.settle())["stage"] == 1, "only labels on the bundle's own answers count"

    await operator.rig.stop()
    await operator.rig.start()
    await answer(first, 100)
    assert (await operator.settle())["devices"] == 3
    await answer(first, 150)
    assert (await operator.settle())["state"] == "running", (
        "each stage is judged on its own devices"
    )
    await answer(others[0], 120)
    assert (await operator.settle())["state"] == "complete"

    await operator.device("late")
    assert (await operator.settle())["devices"] == 4 and operator.having(0.8) == [outsider]
    assert "add --withdraw" in operator.run("stop", "-c", operator.rig.path, code=2)
    operator.run("stop", "--withdraw", "-c", operator.rig.path)
    assert (await operator.settle())["devices"] == 0 and not operator.having(0.7)


async def test_a_bad_bundle_is_stopped_rolled_back_and_remembered(operator):
    for name in "ab":
        await operator.device(name, policy={"high": 0.8, "always_escalate": ["bear"]})
    operator.start(0.3)
    await operator.settle()
    [first] = operator.having(0.3)
    assert setup(first).config.policy.always_escalate == {"bear"}
    await answer(first, 20, wrong=15)
    shown = await operator.settle()
    assert (shown["state"], shown["devices"]) == ("stopped", 0) and not operator.having(0.3)
    assert "15 of 35 labelled kept answers were wrong" in shown["message"]
    assert "was stopped before. 15 of 35" in operator.start(0.3, code=2)
    assert json.loads(operator.run("status", "--json", "-c", operator.rig.path)) == [shown]
    operator.start(0.3, "--again")
    assert (await operator.settle())["devices"] == 1
    assert "is being rolled out" in operator.start(0.6, code=2)


async def test_a_model_arrives_whole_and_its_file_goes_with_the_rollback(operator):
    device = await operator.device("a")
    operator.start(0.9, edge={"model": model_path("fashion-cnn"), "scores": "logits"})
    await operator.settle()
    file = setup(device).config.edge.model
    assert file.parent == device.path.parent
    assert file.read_bytes() == model_path("fashion-cnn").read_bytes()
    await device.stop()
    await device.start()
    assert (await operator.settle())["devices"] == 1
    operator.run("stop", "-c", operator.rig.path)
    await operator.settle()
    assert setup(device).config.edge.model is None and not file.exists()


async def test_a_device_goes_by_its_own_key_whatever_the_hub_says(operator):
    device = await operator.device("a")
    before = device.path.read_bytes()
    operator.run("key", operator.folder / "other.key")
    assert "no device takes this key" in operator.start(0.3, key="other.key", code=2)
    operator.start(0.3)
    await operator.rig.hub._follower.next_pass()
    [rollout] = operator.rig.hub.rollouts.rollout_log.rollouts
    stored = operator.rig.hub.rollouts.store._signed(rollout.bundle)
    signed = stored.load()
    stored.overwrite(type(signed)(signed.manifest, bytes(64), signed.signer))
    shown = await operator.settle()
    assert shown["state"] == "stopped" and "signature" in shown["message"]
    assert device.path.read_bytes() == before


async def edit(device, old, new):
    version = setup(device).config_version
    text = device.path.read_text()
    assert old in text
    device.path.write_text(text.replace(old, new))
    async with asyncio.timeout(30):
        while setup(device).config_version == version:
            await asyncio.sleep(0.02)


async def complete(operator, high):
    operator.start(high, "--stages", "100%")
    await operator.settle()
    for device in operator.rig.devices:
        await answer(device, 100)
    assert (await operator.settle())["state"] == "complete"


async def codes(operator, name):
    return {each["code"] for each in (await operator.rig.listed(name))["attention"]}


async def test_wrong_answers_that_are_labelled_late_hold_the_stage_and_then_stop_it(operator):
    device, wrong = await operator.device("a"), []
    operator.start(0.3)
    await operator.settle()
    for _ in range(40):
        decisions = await device.decide(5, input=None)
        await device.label(decisions[1:])
        wrong += decisions[:1]
    await device.sync()
    shown = await operator.settle()
    assert (shown["state"], shown["labels"], shown["unlabelled"]) == ("running", 160, 40)
    assert "count as wrong" in shown["message"]
    await device.label(wrong, "dog")
    assert (await operator.settle())["state"] == "stopped"


async def test_labels_on_earlier_decisions_count_after_an_unrelated_edit(operator):
    device = await operator.device("a")
    operator.start(0.7)
    await operator.settle()
    decisions = await device.decide(120, input=None)
    await edit(device, operator.rig.url, operator.rig.url + "/")
    await device.label(decisions)
    await device.sync()
    assert (await operator.settle())["state"] == "complete"


async def test_a_miss_goal_of_the_devices_stops_a_bundle(operator):
    device = await operator.device("a", monitor={"max_miss": {"dog": 0.05}})
    operator.start(0.7)
    await operator.settle()
    await answer(device, 400, wrong=5)
    shown = await operator.settle()
    assert shown["state"] == "stopped" and "5 of 5 labelled cases of dog" in shown["message"]


@pytest.mark.slow
@pytest.mark.parametrize(("drifting", "state"), [("abc", "stopped"), ("a", "complete")])
async def test_a_complete_bundle_is_rolled_back_on_an_alarm_unless_one_device_is_to_blame(
    operator, drifting, state
):
    devices = {name: await operator.device(name) for name in "abc"}
    await complete(operator, 0.7)
    for name in drifting:
        await answer(devices[name], 10, wrong=40)
        await devices[name].service.cascade()._follower.next_pass()
    assert (await operator.settle())["state"] == state
    assert len(operator.having(0.8)) == 3 * (state == "stopped")
    # Forty errors in a row also look like a burst, once the device's own monitor has read them.
    assert state == "stopped" or await codes(operator, "a") == {"alarm", "bursts"}


@pytest.mark.slow
async def test_a_bundle_that_keeps_much_less_completes_only_when_asked_again(operator):
    device = await operator.device("a")
    await device.decide(100, confidence=0.85)
    await device.sync()
    for options, state in (((), "stopped"), (("--again",), "complete")):
        operator.start(0.9, *options)
        await operator.settle()
        await device.decide(300, confidence=0.85)
        await answer(device, 100)
        shown = await operator.settle()
        assert shown["state"] == state and "It keeps 25%, against" in shown["message"]


@pytest.mark.slow
async def test_an_edit_stands_through_stops_withdrawals_and_new_rollouts(operator):
    rolled_back, on_trial, untouched = [await operator.device(name) for name in "abc"]
    await complete(operator, 0.7)
    operator.start(0.3, "--stages", "100%")
    await operator.settle()
    await edit(on_trial, '"high": 0.3', '"high": "never"')
    await on_trial.sync()
    assert "b will not, because it was edited" in operator.run("stop", "-c", operator.rig.path)
    await operator.settle()
    await edit(rolled_back, '"high": 0.7', '"high": "never"')
    assert (await operator.settle())["still_on"] == ["b"]
    assert await codes(operator, "a") == {"edited"}

    operator.run("stop", "--withdraw", "-c", operator.rig.path)
    await operator.settle()
    assert operator.having(0.8) == [untouched]
    assert [await codes(operator, name) for name in "ab"] == [{"edited", "stopped_release"}] * 2
    operator.start(0.6, "--stages", "100%")
    assert "leaves the edits on a, b alone" in (await operator.settle())["message"]
    assert operator.having(float("inf")) == [rolled_back, on_trial]

    await edit(on_trial, '"high": "never"', '"high": 0.3')
    for _ in range(2):
        await operator.settle()
    assert operator.having(0.6) == [on_trial, untouched] and not await codes(operator, "b")


async def test_revoking_a_device_on_trial_warns_and_the_hub_says_what_it_ran(operator):
    _, healthy = await operator.device("a"), await operator.rig.device("b")
    await answer(healthy, 400)
    operator.start(0.3)
    bundle = (await operator.settle())["bundle"]
    assert (await operator.rig.get("/v1/fleet"))["verdict"]["state"] == "holding"
    assert main(["devices", "revoke", "a", "-c", str(operator.rig.path)]) == 0
    assert f"last ran bundle {bundle}" in operator.capsys.readouterr().err
    assert "a will not, because it is revoked" in operator.run("stop", "-c", operator.rig.path)
    shown = await operator.rig.get("/v1/fleet")
    assert shown["verdict"]["state"] == "qualified" and shown["rollouts"][0]["still_on"] == ["a"]
    assert bundle in (await operator.rig.listed("a"))["attention"][0]["message"]


@pytest.mark.slow
async def test_replicas_on_postgresql_share_a_rollout(tmp_path, capsys):
    with Postgres() as postgres:
        config = {"guard": {"limit": 0.05}, "ledger": {"url": postgres.new_database()}}
        async with fleet(tmp_path / "1", config) as first, fleet(tmp_path / "2", config) as second:
            operators = [Operator(rig, tmp_path, capsys) for rig in (first, second)]

            async def settle():
                for each in operators:
                    await each.settle()
                return [(await each.rig.get("/v1/fleet"))["rollouts"][0] for each in operators]

            for each, name in zip(operators, "ab", strict=True):
                await each.device(name)
            operators[0].start(0.7)
            await settle()
            [canary] = [device for each in operators for device in each.having(0.7)]
            await answer(canary, 120)
            assert [(s["stage"], s["devices"]) for s in await settle()] == [(3, 2)] * 2
            [other] = {*first.devices, *second.devices} - {canary}
            await answer(other, 5, wrong=15)
            assert [(s["state"], s["devices"]) for s in await settle()] == [("stopped", 0)] * 2


def test_a_stage_that_proves_nothing_in_time_stops():
    rollout = Rollout(bundle="b", cascade="edge", key="k", started=0, patience=10)
    rollout.step(
        {"a": EligibleDevice(True)}, RolloutDraws(), Trial(Goals(0.05), 11), RolloutSignals()
    )
    assert rollout.state == "stopped" and "did not prove in time" in rollout.reason


def test_a_device_that_is_silent_or_refuses_gives_its_place_up():
    rollout = Rollout(bundle="b", cascade="edge", key="k", started=0)
    eligible, seen = dict.fromkeys("abcdef", EligibleDevice(False)), []
    for trouble in (
        EligibleDevice(False, silent=True),
        EligibleDevice(False, refusal="no"),
        EligibleDevice(True, silent=True),
    ):
        rollout.step(eligible, RolloutDraws(), Trial(Goals(0.05), 1), RolloutSignals())
        seen += rollout.added
        eligible[seen[-1]] = trouble
    rollout.step(eligible, RolloutDraws(), Trial(Goals(0.05), 1), RolloutSignals())
    assert len(set(seen)) == 3 and rollout.added == seen[-1:]


def test_a_device_too_old_to_report_edits_is_sent_nothing_over_one():
    good, bad = "a" * 12, "b" * 12
    rollouts = [Rollout(bundle=each, cascade="edge", key="k", started=0) for each in (good, bad)]
    rollouts[0].state = "complete"
    rollout_log, device = RolloutLog(rollouts, {good: []}), Device("old")

    def report(in_force, high):
        own = CascadeProfile(
            name="edge",
            stored_as=("",),
            edge_version="",
            config_version="",
            high=high,
            bundles=BundleStatus("k", in_force),
        )
        told = instruct(device, own, rollout_log, ["old"])
        return told and told.bundle, [each.code for each in concerns(device, own, rollout_log)]

    assert report(good, 0.7) == (bad, [])
    assert report(None, 0.7) == (bad, []), "it is switching"
    assert report(bad, 0.3) == (None, [])
    rollouts[1].state = "stopped"
    assert report(None, None) == (None, ["stopped_release", "edited"])
