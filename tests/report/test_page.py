import numpy as np
import pytest

from support.browser import PHONE, chromium, visit
from support.commands import succeed

MARKUP = "</script><img src=x onerror=alert(1)>`<b>`"


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    rng = np.random.default_rng(0)
    confidence = rng.random(600)
    path = tmp_path_factory.mktemp("page") / "<i>.npz"
    np.savez(
        path,
        confidence=confidence,
        prediction=np.ones(600, int),
        label=(rng.random(600) < confidence ** np.tile([0.2, 5], 300)).astype(int),
        cloud_prediction=np.ones(600, int),
        slice=[MARKUP, "\x1b[2Jb"] * 300,
    )
    return path


def test_text_from_the_records_cannot_steer_the_terminal(records):
    shown = succeed("report", records).out
    assert "\x1b" not in shown
    assert r"\x1b[2Jb" in shown


@pytest.mark.slow
def test_the_page_draws_its_plots_alone_and_shows_text_as_text(records):
    succeed("report", records, "--html", page_file := records.with_name("report.html"))
    with chromium() as browser, visit(browser, page_file.as_uri(), PHONE) as page:

        def rows_plotted():
            bars = page.evaluate("Chart.getChart('reliability').data.datasets.at(-1).data")
            return sum(bar["y"] for bar in bars)

        assert page.evaluate("Object.keys(Chart.instances).length") == 4
        assert rows_plotted() == 600
        page.select_option("select", label=f"slice: {MARKUP}")
        assert rows_plotted() == 300
        assert page.locator("img, b, i").count() == 0
        assert page.get_by_role("rowheader", name=MARKUP).count() == 2
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


@pytest.mark.slow
def test_a_long_name_is_clipped_and_cannot_turn_the_page_backwards(tmp_path):
    rng = np.random.default_rng(0)
    names = np.array(["x" * 5000 + "1", "\u202eevil"])[which := rng.integers(2, size=600)]
    confidence = rng.random(600)
    correct = rng.random(600) < confidence ** np.where(which, 0.2, 5)
    path, page_file = tmp_path / "names.npz", tmp_path / "report.html"
    np.savez(path, confidence=confidence, correct=correct, prediction=names, slice=names)
    assert "x" * 60 not in succeed("report", path, "--html", page_file).out
    with chromium() as browser, visit(browser, page_file.as_uri(), PHONE) as page:
        shown = page.inner_text("main") + page.text_content("select")
        assert ("\u202e" in shown, "x" * 60 in shown) == (False, False)
        assert r"slice: \u202eevil" in shown
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_no_config_is_offered_under_a_verdict_that_says_no(records):
    text = succeed("report", records, "--target", 0.01, "--html", records.with_name("no.html")).out
    assert "No threshold of the scan meets" in text
    assert "policy:" not in text + records.with_name("no.html").read_text().split("<script")[0]
