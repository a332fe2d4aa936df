"""What a reviewer does on the page."""

from playwright.sync_api import expect


def offered(page, text):
    expect(page.locator("#review-item")).to_contain_text(text)


def said(page, text):
    expect(page.locator("#review-status")).to_contain_text(text)


def ready(page):
    """A new decision takes no label for a moment, as a guard against double clicks."""
    expect(page.locator("#review fieldset button").first).to_be_enabled()


def press(page, keys, status):
    ready(page)
    page.keyboard.press(keys)
    said(page, status)


def shown_id(page):
    return page.locator("#review-item .note bdi").last.inner_text()


def go_back(page):
    """From the end of the queue."""
    offered(page, "Nothing is waiting")
    page.keyboard.press("b")
    ready(page)
