"""Labelling from the keyboard, in a real browser, on synthetic decisions."""

import base64
import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.browser import visit
from support.gateway import Gateway, own
from support.toolcalls import call

CONFIG = {
    "edge": {"labels": ["cat", "dog"]},
    "policy": {"high": 0.8},
    "ledger": {"store_inputs": True},
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """Each test labels all that it sends, so the next finds an empty queue."""
    with Gateway(tmp_path_factory.mktemp("review"), CONFIG) as running:
        yield running


def offered(page, text):
    expect(page.locator("#review-item")).to_contain_text(text)


def press(page, keys, saved):
    page.keyboard.press(keys)
    expect(page.locator("#review-status")).to_contain_text(saved)


def test_a_class_is_labelled_corrected_and_typed(browser, gateway):
    pixels = [[255 * (column == 3) for column in range(8)] for _ in range(8)]
    first = gateway.predict(own("cat", 0.9, input=pixels))["id"]
    with visit(browser, gateway.url) as page:
        page.click("#review-start")
        offered(page, first)
        read = "c => [...c.getContext('2d').getImageData(2, 5, 2, 1).data]"
        assert page.locator("#review canvas").evaluate(read) == [0, 0, 0, 255, 255, 255, 255, 255]
        press(page, "1", "Saved: cat")
        offered(page, "Nothing is waiting")
        page.keyboard.press("b")
        press(page, "2", "Saved: dog. You have labelled 1.")
        assert gateway.decision(first)["label"] == "dog"

        file = io.BytesIO()
        Image.new("RGB", (12, 9)).save(file, "JPEG")
        second = gateway.predict(own("cat", 0.9, input=base64.b64encode(file.getvalue()).decode()))
        expect(page.locator("#review img")).to_have_js_property("naturalWidth", 12)
        page.keyboard.type("tfox 1")
        press(page, "Enter", "the model has no class 'fox 1'")
        assert gateway.decision(second["id"])["label"] == "fox 1"


@pytest.mark.slow
def test_a_held_or_stray_key_labels_nothing(browser, gateway):
    ids = [reply["id"] for reply in gateway.batch([own("cat", 0.9)] * 2)]
    with visit(browser, gateway.url) as page:
        page.click("#review-start")
        offered(page, "What is the true class?")
        [waiting] = [each for each in ids if each not in page.inner_text("#review-item")]
        page.keyboard.down("1")
        offered(page, waiting)
        page.keyboard.down("1")
        page.keyboard.up("1")
        page.click("#headline")
        page.keyboard.press("1")
        page.click("#review h2")
        press(page, "s", "Skipped")
        assert gateway.decision(waiting)["label"] is None
        offered(page, waiting)
        page.get_by_role("button", name="dog").click()
        offered(page, "Nothing is waiting")


def test_calls_are_confirmed_refused_and_typed_without_rounding(browser, gateway):
    dial = [call("dial", number=2**63 - 1)]
    with visit(browser, gateway.url) as page:
        reply = gateway.predict(own(dial, 0.9, input="ring my sister"))
        page.click("#review-start")
        offered(page, "ring my sister")

        def relabel():
            offered(page, "Nothing is waiting")
            label = gateway.decision(reply["id"])["label"]
            page.keyboard.press("b")
            return label

        press(page, "y", "Saved")
        assert relabel() == dial
        press(page, "n", "Saved: no tool")
        assert relabel() == []
        page.locator("#review textarea").fill('[{"name": ')
        page.keyboard.press("Enter")
        offered(page, "this is not JSON")
        page.locator("#review textarea").fill('"dial"')
        press(page, "Enter", "send a list of calls")
        page.locator("#review textarea").fill('[{"name": "text", "arguments": {"to": "Sis"}}]')
        press(page, "Enter", "Saved: your calls")
        assert relabel() == [call("text", to="Sis")]


@pytest.mark.slow
def test_an_admin_key_sees_the_page_and_is_told_why_it_cannot_label(browser, tmp_path):
    keys = {"ADMIN": "a" * 32, "PREDICT": "p" * 32}
    server = {"keys": [{"env": name, "rights": [name.lower()]} for name in keys]}
    with Gateway(tmp_path, {**CONFIG, "ledger": {}, "server": server}, env=keys) as gateway:
        gateway.http.headers["authorization"] = f"Bearer {keys['PREDICT']}"
        gateway.predict(own("cat", 0.9, key="ticket-4711"))
        for path in ("/", "/dashboard/overview", "/dashboard/what-if", "/dashboard/review"):
            assert gateway.http.get(path).status_code == 403
        login = {"username": "", "password": keys["ADMIN"]}
        with visit(browser, gateway.url, http_credentials=login) as page:
            page.click("#review-start")
            offered(page, "ledger.store_inputs")
            press(page, "1", "labelling needs the feedback right")
            offered(page, "ticket-4711")
