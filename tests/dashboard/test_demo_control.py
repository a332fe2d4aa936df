import re

import numpy as np
import pytest
from playwright.sync_api import expect

from keepgate.cli.main import main
from keepgate_loadtest.demo.certified import LEARNS_AFTER, CertifiedDemo
from keepgate_loadtest.drift import SCENARIOS
from keepgate_models.bundled import FASHION_LABELS, fashion_input, fashion_test_sample
from support.browser import visit
from support.demo import running_demo
from support.gateway import Gateway, eventually, write_config

# The demo runs in real time, and a busy machine slows its traffic.
PATIENCE_MS = 180_000


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_newcomer_sees_an_alarm_a_recovery_and_an_outage(browser, tmp_path):
    with running_demo(tmp_path, "--certified") as demo, visit(browser, demo.url) as page:
        verdict, calm = page.locator("#verdict"), re.compile("holding|qualified|unsure")
        expect(page.get_by_role("button", name="foreign (synthetic)")).to_be_visible()
        expect(page.get_by_text("its data is temporary")).to_be_visible()
        assert "The data is temporary" in demo.output
        expect(verdict).to_have_attribute("data-state", calm)
        stats = page.request.get(f"{demo.url}/v1/stats").json()
        assert stats["review"]["missing"] == "random"

        page.get_by_role("button", name="rotated").click()
        alarmed = re.compile("alarm is firing|has raised the thresholds")
        expect(page.locator("#headline")).to_have_text(alarmed, timeout=PATIENCE_MS)
        expect(page.locator("#in-force")).to_contain_text("raised from")

        page.get_by_role("button", name="clean").click()
        history = page.locator("#timeline")
        expect(history).to_contain_text("Error alarm ended", timeout=PATIENCE_MS)
        expect(page.locator("#headline")).not_to_have_text(alarmed)

        page.get_by_role("button", name="cloud-down").click()
        expect(page.locator("#banners")).to_contain_text("The cloud is not answering")


@pytest.mark.slow
def test_clean_images_are_familiar_again_after_learning_on_rotated_ones(browser, tmp_path):
    """The demo's steps without its minutes of waiting: one round of `learn`, put in force."""
    demo, random = CertifiedDemo(tmp_path, None), np.random.default_rng(0)
    pictures, labels = (part[:2000] for part in fashion_test_sample())

    def send(scenario, count):
        inputs = map(fashion_input, SCENARIOS[scenario].apply(pictures[:count], random))
        requests = [{"input": each} for each in inputs]
        replies = [r for n in range(0, count, 250) for r in gateway.batch(requests[n : n + 250])]
        drawn = [pair for pair in zip(replies, labels, strict=False) if pair[0]["review"]]
        gateway.feedback([{"id": each["id"], "label": FASHION_LABELS[n]} for each, n in drawn])

    write_config(demo.config, demo.config.read_text().replace("rate: 0.5", "rate: 1"))
    with Gateway(tmp_path) as gateway, visit(browser, gateway.url) as page:
        demo.switch("rotated")
        send("rotated", 2000)
        learn = ["learn", "-c", str(demo.config), "--target", "0.3", "--write"]
        assert main(learn) == 0
        expect(page.locator("#timeline")).to_contain_text("edge.head: unset")
        eventually(lambda: gateway.stats()["guard"]["limit"] == 0.3)
        send("clean", 200)
        expect(page.locator("#banners")).to_contain_text("Many inputs are unfamiliar")
        expect(page.locator("#next-step")).to_contain_text("keepgate rollback")

        demo.observe([[]] * LEARNS_AFTER, [])
        demo.switch("clean")
        demo.observe([], [])
        assert "finds clean ones unfamiliar" in demo.note()
        eventually(lambda: gateway.stats()["guard"]["limit"] == 0.05)
        send("clean", 200)
        expect(page.locator("#timeline")).to_contain_text("The clean images are back")
        expect(page.locator("#banners")).not_to_contain_text("unfamiliar")
