"""Where autopilot's account is shown: metrics, a hub, and both first screens."""

import pytest
from playwright.sync_api import expect

from keepgate_loadtest.child import ChildGateway
from support.autopilot import BUDGET, autopiloted
from support.browser import PHONE, chromium, visit
from support.clouds import FaultyCloud, reply
from support.fleet import fleet
from support.gateway import Gateway, own, write_config

SHARED = ("budget", "requests", "cloud_calls", "differing_bound", "local_only")


async def test_the_metrics_give_the_figures_of_the_stats(tmp_path):
    async with autopiloted(tmp_path) as rig:
        await rig.send(300)
        stats = await rig.service.stats()
        found = {
            (sample.name, *sample.labels.values()): sample.value
            for family in rig.service.collect()
            for sample in family.samples
        }
        account = stats["autopilot"]
        assert found["keepgate_autopilot_differing_bound_ratio",] == account["differing_bound"] > 0
        assert found["keepgate_autopilot_requests", "kept"] == account["kept"] > 0
        assert found["keepgate_threshold_ratio", "high"] == stats["policy"]["high"]
        assert found["keepgate_verdict", "holding"] == 1


async def test_a_hub_shows_each_devices_account(tmp_path):
    async with fleet(tmp_path) as hub:
        link = {"url": hub.url, "device": "door"}
        async with autopiloted(tmp_path / "door", hub=link) as rig:
            await rig.send(300)
            while await rig.service.hub_sync.report():
                pass
            assert "label about 100" in (await hub.get("/v1/stats"))["verdict"]["next_step"]
            await rig.send(20, local_only=True)
            account = await rig.account()
            while await rig.service.hub_sync.report():
                pass
        listed, stats = await hub.listed("door"), await hub.get("/v1/stats")
        for shown in (listed["autopilot"], stats["autopilot"]):
            assert [shown[key] for key in SHARED] == [account[key] for key in SHARED]
            assert "not truth" in shown["note"]
        assert (listed["kept_audits"], listed["kept_disagreement"]) == (account["audits"], 0)
        assert stats["verdict"]["state"] == "qualified"

        # The promise says nothing of a device that is not under autopilot.
        await (await hub.device("plain")).sync()
        assert (await hub.listed("plain"))["autopilot"] is None
        assert (await hub.get("/v1/stats"))["autopilot"] is None


@pytest.mark.slow
def test_the_first_screens_show_the_bound_and_true_error_beside_it(tmp_path):
    with (
        FaultyCloud(reply({"prediction": "cat"})) as cloud,
        ChildGateway(write_config(tmp_path / "hub.yaml", ""), command="hub") as hub,
        chromium() as browser,
    ):
        config = {
            "autopilot": {"budget": BUDGET},
            "cloud": {"url": cloud.url, "deadline": "60s"},
            "hub": {"url": hub.url, "device": "door", "interval": 1},
        }
        with Gateway(tmp_path / "door", config) as gateway, visit(browser, gateway.url) as page:
            expect(page.locator("#next-step")).to_contain_text("Send requests")
            ids = [each["id"] for _ in range(50) for each in gateway.batch([own("cat", 0.9)] * 10)]
            gauge = page.locator("#gauge")
            expect(gauge).to_contain_text("of 500 so far")
            expect(page.locator("#detail")).to_contain_text("not truth. True error is unknown")
            expect(page.locator("#next-step")).to_contain_text("Label about 100")
            page.screenshot(path=tmp_path / "gateway.png", full_page=True)
            gateway.feedback(
                [{"id": id, "label": "cat" if n % 5 else "dog"} for n, id in enumerate(ids)]
            )
            expect(page.locator("#detail")).to_contain_text("By true labels, 20.0% of all answers")
            page.set_viewport_size(PHONE)
            page.screenshot(path=tmp_path / "phone.png")
            with visit(browser, hub.url) as page:
                expect(page.locator("#devices")).to_contain_text("of 500; budget 20%")
                expect(page.locator("#devices")).to_contain_text("not truth")
                expect(page.locator("#gauge")).to_contain_text("on door")
                page.screenshot(path=tmp_path / "hub.png")
