"""The page in a real browser, on synthetic decisions."""

import re
import time

import pytest
from playwright.sync_api import expect

from keepgate.config.load import load_config
from keepgate.core.policy import Policy
from support.browser import PHONE, fits_its_width, open_tab, visit
from support.gateway import Gateway, eventually, own, write_config
from support.reviewing import press, start
from support.toolcalls import call

# With no cloud these gateways serve fallbacks, and a yes needs that limit proven too.
CONFIG = {"policy": {"low": 0.5, "high": 0.8}, "guard": {"limit": 0.05, "fallback_limit": 0.4}}
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def send(gateway, count, confidence, wrong=0, answer="cat", other="dog", **fields):
    """Labelled decisions, with the wrong ones spread evenly."""
    replies = gateway.batch([own(answer, confidence, **fields)] * count)
    gateway.feedback(
        [
            {"id": reply["id"], "label": other if n * wrong % count < wrong else answer}
            for n, reply in enumerate(replies)
        ]
    )


def row(page, section, heading):
    return page.locator(f"{section} tr").filter(has=page.get_by_text(heading, exact=True))


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("healthy"), CONFIG) as gateway:
        gateway.started = time.time()
        send(gateway, 400, 0.98, wrong=8, slice="camera-1")
        send(gateway, 100, 0.7, wrong=30, slice="camera-2")
        yield gateway


@pytest.mark.slow
def test_the_first_screen_answers_with_the_interval(browser, healthy):
    with visit(browser, healthy.url, PHONE) as page:
        expect(page.locator("#headline")).to_have_text("Yes, the budget is holding")
        # Clopper-Pearson for 8 of 400 is 0.867% to 3.903%, and is shown rounded outward.
        expect(page.locator("#gauge .figure")).to_have_text("2.0%95% interval 0.86% to 4.0%")
        expect(page.locator("#gauge .scale")).to_be_in_viewport()
        open_tab(page, "Calibration")
        expect(page.locator("canvas:visible")).to_have_count(3)
        drawn = "Chart.getChart(document.querySelector('#%s canvas')).data.datasets[0].data"
        assert {point["y"] for point in page.evaluate(drawn % "raw-chart")} == {0.7, 0.98}
        open_tab(page, "Errors")
        expect(row(page, "#slices", "camera-2")).to_contain_text("30.0%")
        expect(page.locator("#sources tbody tr").nth(1)).to_contain_text("7.6%")
        for absent in ("#demo", "#tools", "#misses"):
            expect(page.locator(absent)).to_be_hidden()
        assert fits_its_width(page)
        assert page.locator("#sources .scroll").evaluate(
            "box => box.scrollWidth <= box.clientWidth"
        )


@pytest.mark.slow
def test_the_cloud_source_speaks_of_disagreement(browser, healthy):
    with visit(browser, healthy.url) as page:
        page.get_by_role("button", name="the cloud's answers").click()
        expect(page.locator("#error-title")).to_contain_text("Kept disagreement")
        expect(page.locator("#error-chart")).to_contain_text("audit.rate")
        expect(page.locator("#slices")).not_to_contain_text("error")


@pytest.mark.slow
def test_what_if_replays_the_window_and_gives_config_lines(browser, healthy):
    with visit(browser, healthy.url, path="/#thresholds") as page:
        expect(row(page, "#what-if", "Kept on the device")).to_contain_text("80.0% of 500")
        page.locator("#high").fill("40")
        expect(row(page, "#what-if", "Kept on the device")).to_contain_text("100% of 500")
        expect(row(page, "#what-if", "Kept error")).to_contain_text("7.6% over")
        assert page.inner_text("#config-lines") == "policy:\n  low: 0.4\n  high: 0.4"
        page.locator("#high").press("End")
        expect(row(page, "#what-if", "Kept error")).to_contain_text("nothing would be kept")
        assert page.inner_text("#config-lines") == "policy:\n  low: 0.4\n  high: never"
        page.get_by_role("button", name="Back to the thresholds").click()
        expect(page.locator("#high-value")).to_have_text("0.8")


@pytest.mark.slow
def test_pasting_what_if_s_lines_changes_only_the_threshold_that_was_moved(browser, tmp_path):
    rules = {"always_escalate": ["no", "a: b"], "high_by_class": {"7": "never"}, "min_margin": 0.1}
    policy = {"low": 0.4876543, "high": 0.7781234, **rules}
    with Gateway(tmp_path, {"policy": policy}) as gateway, visit(browser, gateway.url) as page:

        def pasted():
            return load_config(write_config(tmp_path / "new.yaml", page.inner_text("pre"))).policy

        open_tab(page, "Thresholds")
        expect(page.locator("#config-how")).to_contain_text("replace the policy section")
        page.locator("#high").fill("90")
        assert pasted() == Policy(**policy | {"high": 0.9})
        page.get_by_role("button", name="Back to the thresholds").click()
        assert pasted() == Policy(**policy)


@pytest.mark.slow
def test_anchors_sliders_and_focus_serve_the_keyboard(browser, healthy):
    with visit(browser, healthy.url) as page:
        page.goto("about:blank")
        page.goto(f"{healthy.url}/#what-if")
        slider = page.get_by_role("slider", name="Keep at or above (high)", exact=True)
        expect(slider).to_be_in_viewport()
        slider.press("ArrowRight")
        expect(slider).to_have_attribute("aria-valuetext", "0.81")
        open_tab(page, "Errors")
        slices = page.get_by_role("group", name="Figures by slice")
        slices.focus()
        page.evaluate("document.querySelector('#slices td').append('to be redrawn')")
        expect(slices).not_to_contain_text("to be redrawn")
        expect(slices).to_be_focused()


def test_charts_begin_with_the_first_decision_and_shares_have_no_idle_zeros(browser, healthy):
    with visit(browser, healthy.url) as page:
        expect(page.locator("canvas")).to_have_count(2)
        start = "Chart.getChart(document.querySelector('#error-chart canvas')).scales.x.min"
        assert healthy.started <= page.evaluate(start) <= time.time()
        spell = """async values => {
            const { percent } = await import("./dashboard/assets/format.js");
            return values.map((value) => percent(value));
        }"""
        spelt = page.evaluate(spell, [0.9990001, 0.99995, 0.0002, 0.5, 1])
        assert spelt == ["99.9%", "99.995%", "0.02%", "50.0%", "100%"]


@pytest.mark.slow
def test_traffic_with_no_slice_has_the_row_that_a_slice_of_its_own_would(browser, tmp_path):
    with Gateway(tmp_path, CONFIG) as gateway, visit(browser, gateway.url, PHONE) as page:
        for named in ({}, {"slice": "twin"}):
            for episode in range(8):
                send(gateway, 10, 0.9, wrong=episode % 3, episode=f"e{episode}", **named)
        send(gateway, 50, 0.7, wrong=25, slice="other")
        expect(row(page, "#slices", "other")).to_contain_text("50.0%")
        twin = row(page, "#slices", "twin").locator("td").all_text_contents()
        assert twin[0].startswith("8.8%")
        expect(row(page, "#slices", "no slice").locator("td")).to_have_text(twin)
        open_tab(page, "Errors")
        last = page.locator("#slices td").last
        last.scroll_into_view_if_needed()
        expect(last).to_be_in_viewport()
        assert fits_its_width(page)


@pytest.mark.slow
def test_it_works_under_a_proxy_s_prefix(browser, healthy):
    def forward(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace("/edge-7/", "/")))

    with visit(browser, f"{healthy.url}/edge-7/", proxy=forward) as page:
        expect(page.locator("canvas")).to_have_count(2)
        open_tab(page, "Thresholds")
        expect(page.locator("#what-if-result")).to_contain_text("of 500")


@pytest.mark.slow
def test_from_empty_to_alarm_to_out_of_reach(browser, tmp_path):
    with Gateway(tmp_path, CONFIG) as gateway, visit(browser, gateway.url) as page:
        headline = page.locator("#headline")
        expect(headline).to_have_text("No decisions in this window yet")
        replies = gateway.batch([own("cat", 0.99)] * 500)
        expect(headline).to_have_text("Unknown: no kept answer has a label")
        expect(page.locator("#gauge .figure")).to_have_text("unknown")
        expect(page.locator("#error-chart")).to_contain_text("/v1/feedback")
        expect(page.locator("#review-pace")).to_contain_text("None are arriving")
        assert not re.search("NaN|undefined|null|false(?! alarms)", page.inner_text("body"))

        gateway.feedback([{"id": reply["id"], "label": "dog"} for reply in replies[:30]])
        expect(headline).to_have_text("No, the alarm is firing")
        expect(page.locator("#timeline")).to_contain_text("Error alarm fired")

        gateway.stop()
        expect(headline).to_have_text("Unknown: no word from keepgate")
        gateway.start()
        expect(headline).to_have_text("No, the alarm is firing")


@pytest.mark.slow
def test_tool_calls_show_both_levels_and_five_results(browser, tmp_path):
    seven, eight = [call("set_alarm", time="7am")], [call("set_alarm", time="8am")]
    with Gateway(tmp_path, CONFIG) as gateway, visit(browser, gateway.url, PHONE) as page:
        send(gateway, 50, 0.9, wrong=10, answer=seven, other=eight)
        send(gateway, 20, 0.9, wrong=3, answer=seven, other=[])
        send(gateway, 30, 0.9, wrong=2, answer=[], other=seven)
        levels = row(page, "#tool-levels", "Kept error").locator("td")
        expect(levels).to_have_text([re.compile(r"^15\.0% "), re.compile(r"^5\.0% ")])
        shares = page.locator("#tool-results td:nth-child(2)")
        expect(shares).to_have_text(["57.0%", "10.0%", "3.0%", "28.0%", "2.0%"])
        open_tab(page, "Errors")
        assert fits_its_width(page)


@pytest.mark.slow
def test_callers_text_stays_text(browser, tmp_path):
    config = {**CONFIG, "ledger": {"store_inputs": True}, "monitor": {"max_miss": {MARKUP: 0.1}}}
    # Without the content policy, so that the page's own care is what is tested.
    with (
        Gateway(tmp_path, config) as gateway,
        visit(browser, gateway.url, PHONE, bypass_csp=True) as page,
    ):
        gateway.predict(own(MARKUP, 0.9, input=MARKUP + "W" * 500, key=MARKUP, slice=MARKUP))
        write_config(gateway.config, {**config, MARKUP: 1})
        eventually(lambda: gateway.stats()["config_error"])
        open_tab(page, "Errors")
        for part in ("#slices", "#miss-rates", "#banners"):
            expect(page.locator(part)).to_contain_text(MARKUP)
        assert page.locator("main img, main b").count() == 0
        assert fits_its_width(page)
        start(page, gateway.url)
        expect(page.locator("#review-item")).to_contain_text(MARKUP)
        assert page.inner_text("#review-item").count(MARKUP) == 4
        assert page.locator("main img, main b").count() == 0
        assert fits_its_width(page)
        press(page, "y", MARKUP)
