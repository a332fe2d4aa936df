"""`keepgate demo --fleet`, and what its hub's first screen shows."""

import pytest
from playwright.sync_api import expect

from support.browser import chromium, visit
from support.demo import running_demo


@pytest.mark.slow
def test_the_drift_is_traced_and_the_bad_bundle_is_rolled_back(tmp_path):
    pytest.importorskip("cryptography")
    with running_demo(tmp_path, "--fleet") as demo, chromium() as browser:
        url = demo.wait_for(r"Hub +(http://\S+)/")[1]
        drifted = demo.wait_for(r"DRIFT: the images on (\S+)")[1]
        demo.wait_for(f"ALARM: Kept error is over the budget on {drifted}")
        with visit(browser, url) as page:
            expect(page.locator("#headline")).to_contain_text("No, the alarm is firing")
            row = page.locator("#devices tbody tr", has_text=f"over the budget on {drifted}")
            expect(row).to_have_count(1)
            demo.wait_for(r"ROLLOUT STOPPED: \d+ of \d+ labelled kept answers were wrong")
            expect(page.locator("#rollouts")).to_contain_text("which is not within the limit of 5%")
        assert demo.press_ctrl_c() == 0
    assert "Traceback" not in demo.output and not list(tmp_path.glob("keepgate-demo-*"))
