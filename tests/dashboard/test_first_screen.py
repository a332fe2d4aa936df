"""What the window's averages would hide, in a real browser, on synthetic decisions."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from keepgate.api.dashboard.overview import cloud_trouble
from keepgate_loadtest.demo import images
from keepgate_loadtest.drift import SCENARIOS
from keepgate_models.bundled import fashion_input, fashion_test_sample
from support.browser import visit
from support.clouds import FaultyCloud, reply
from support.decisions import decision
from support.gateway import Gateway, eventually, own
from support.toolcalls import call

POLICY = {"low": 0.5, "high": 0.8}
SEVEN, EIGHT = [call("set_alarm", time="7am")], [call("set_alarm", time="8am")]


@pytest.mark.parametrize(
    ("history", "troubled"),
    [
        ("", False),
        ("x", True),
        ("." * 19 + "x", False),
        ("." * 15 + "x" * 5, True),
        ("x." * 10, True),
        ("x" * 15 + ".", False),
    ],
)
def test_one_failed_escalation_among_many_is_no_trouble_and_a_run_of_them_is(history, troubled):
    fields = {".": {"outcome": "escalated"}, "x": {"outcome": "fallback", "cloud_failure": "why"}}
    latest = [decision(cloud_drawn=True, **fields[each]) for each in history]
    assert (cloud_trouble([*latest, *[decision(cloud_drawn=True)] * 30]) is not None) == troubled


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "limits", "words"),
    [
        (400, {}, "refuses the requests"),
        (200, {"spend": {"limit": 2, "per_call": 1}}, "spend cap"),
    ],
)
def test_a_cloud_that_is_up_but_gives_no_answers_is_named(browser, tmp_path, status, limits, words):
    with FaultyCloud(reply({"prediction": "dog"}, status)) as cloud:
        config = {"policy": POLICY, "cloud": {"url": cloud.url, "deadline": "60s", **limits}}
        with Gateway(tmp_path, config) as gateway, visit(browser, gateway.url) as page:
            outcomes = [gateway.predict(own("cat", 0.6))["outcome"] for _ in range(8)]
            assert outcomes[-5:] == ["fallback"] * 5
            banner = page.locator("#banners")
            expect(banner).to_contain_text(words)
            expect(banner).to_contain_text("at least 0.5 (fallback), and otherwise no answer")
            expect(banner).to_be_in_viewport()
            expect(page.locator("#cloud strong")).to_contain_text(words)


@pytest.mark.slow
def test_the_share_kept_now_stands_beside_the_windows(browser, tmp_path):
    config = {"policy": POLICY, "guard": {"limit": 0.05, "action": "adapt"}}
    with Gateway(tmp_path, config) as gateway, visit(browser, gateway.url) as page:
        replies = gateway.batch([own("cat", 0.99)] * 600 + [own("cat", 0.6)] * 200)
        gateway.batch([own("cat", 0.99), own("cat", 0.99), own("cat", 0.99), own("cat", 0.6)] * 50)
        expect(page.locator("#local")).to_contain_text("Now: 75.0%")
        labels = ["dog" if n % 3 == 0 else "cat" for n in range(len(replies))]
        gateway.feedback(
            [{"id": r["id"], "label": v} for r, v in zip(replies, labels, strict=True)]
        )
        eventually(lambda: gateway.stats()["policy"]["high"] is None)
        expect(page.locator("#local")).to_contain_text("Now: 0%")
        expect(page.locator("#local")).to_contain_text("0% now, 75.0% so far")


@pytest.mark.slow
def test_it_says_what_more_labels_would_settle_and_what_missing_ones_hide(browser, tmp_path):
    config = {"policy": POLICY, "guard": {"limit": 0.05}}
    with Gateway(tmp_path, config) as gateway, visit(browser, gateway.url) as page:

        def label_one_in_four(count):
            replies = gateway.batch([own("cat", 0.99)] * count)
            gateway.feedback([{"id": each["id"], "label": "cat"} for each in replies[3::4]])

        def on_first_screen(text):
            expect(page.locator("#verdict").get_by_text(text).last).to_be_in_viewport(ratio=1)

        label_one_in_four(200)
        # With no error, the e-value passes its level at the 97th label.
        on_first_screen(re.compile("about 4[6-9] more labels on kept answers will settle it"))
        label_one_in_four(200)
        expect(page.locator("#headline")).to_contain_text("no label could break the budget")
        # Clopper-Pearson's upper end for 300 of 400 is 79.17%.
        on_first_screen("300 kept answers that are overdue for a label are wrong")
        on_first_screen("it may be up to 79.2%")
        on_first_screen("At your pace you would keep up with review.rate: 0.25.")

        gateway.reconfigure({**config, "review": {"missing": "random"}})
        expect(page.locator("#headline")).to_have_text("Yes, the budget is holding")
        on_first_screen("The config says that they were skipped at random")


@pytest.mark.slow
def test_true_labels_overrule_a_cloud_that_shares_the_edges_mistakes(browser, tmp_path):
    with FaultyCloud(reply({"prediction": "cat"})) as cloud:
        link = {"cloud": {"url": cloud.url, "deadline": "60s"}, "audit": {"rate": 1}}
        config = {"policy": POLICY, "guard": {"limit": 0.05, "source": "cloud"}, **link}
        with Gateway(tmp_path, config) as gateway, visit(browser, gateway.url) as page:
            replies = gateway.batch([own("cat", 0.99)] * 120)
            expect(page.locator("#headline")).to_have_text("Yes, as far as the cloud can tell")
            labels = zip(replies, ["cat", "cat", "dog"] * 40, strict=True)
            gateway.feedback([{"id": each["id"], "label": label} for each, label in labels])
            expect(page.locator("#verdict")).to_have_attribute("data-state", "broken")
            expect(page.locator("#detail")).to_contain_text("33.3% on 120 labels")
            expect(page.locator("#gauge")).to_contain_text("are wrong33.3%")


@pytest.mark.slow
def test_foreign_traffic_is_named(browser, tmp_path):
    images.write_gateway_config(tmp_path, None)
    clean = fashion_test_sample()[0][:200]
    with Gateway(tmp_path) as gateway, visit(browser, gateway.url) as page:
        gateway.batch([{"input": fashion_input(each)} for each in clean])
        expect(page.locator("#local")).to_contain_text("of the latest 200")
        expect(page.locator("#banners")).to_be_empty()
        foreign = SCENARIOS["foreign"].apply(clean, np.random.default_rng(0))
        gateway.batch([{"input": fashion_input(each)} for each in foreign])
        expect(page.locator("#banners")).to_contain_text("Many inputs are unfamiliar")


@pytest.mark.slow
def test_the_tool_panels_judge_by_the_cloud_or_by_labels(browser, tmp_path):
    with FaultyCloud(reply({"prediction": SEVEN})) as cloud:
        link = {"cloud": {"url": cloud.url, "deadline": "60s"}, "audit": {"rate": 1}}
        config = {"edge": {"task": "tools"}, "policy": POLICY, **link}
        with Gateway(tmp_path, config) as gateway, visit(browser, gateway.url) as page:
            kept = [SEVEN] * 12 + [EIGHT] * 5 + [[call("ring")]] * 2 + [[]]
            replies = gateway.batch([own(answer, 0.9) for answer in kept])
            gateway.feedback([{"id": each["id"], "label": EIGHT} for each in replies])
            shares = page.locator("#tool-results td:nth-child(2)")
            levels = page.locator("#tool-levels tbody tr").first.locator("td")
            expect(shares).to_have_text(["25.0%", "60.0%", "10.0%", "0%", "5.0%"])
            expect(levels).to_have_text([re.compile(r"^75\.0% "), re.compile(r"^15\.0% ")])

            page.get_by_role("button", name="the cloud's answers").click()
            expect(shares).to_have_text(["60.0%", "25.0%", "10.0%", "0%", "5.0%"])
            expect(levels).to_have_text([re.compile(r"^40\.0% "), re.compile(r"^15\.0% ")])
            expect(page.locator("#tools")).to_contain_text("taking the cloud as right")
            expect(page.locator("#tools")).not_to_contain_text("error", ignore_case=True)
