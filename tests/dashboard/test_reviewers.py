"""Several reviewers at once, on synthetic decisions."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from support.browser import visit
from support.gateway import Gateway, eventually, own
from support.postgres import Postgres
from support.reviewing import offered, press, ready, said, shown_id

CONFIG = {"edge": {"labels": ["cat", "dog"]}, "policy": {"high": 0.8}}


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """Each test labels all that it sends, so the next finds an empty queue."""
    with Postgres() as postgres:
        config = {**CONFIG, "ledger": {"url": postgres.new_database()}}
        with (
            Gateway(tmp_path_factory.mktemp("first"), config) as first,
            Gateway(tmp_path_factory.mktemp("second"), config) as second,
        ):
            yield first, second


def next_id(gateway, reviewer):
    item = gateway.http.post("/dashboard/review", json={"reviewer": reviewer}).json()["item"]
    return item and item["id"]


@pytest.mark.slow
def test_two_reviewers_on_two_replicas_give_twenty_labels_to_twenty_decisions(browser, replicas):
    first, second = replicas
    ids = [reply["id"] for reply in first.batch([own("cat", 0.9)] * 20)]
    given = {}
    with visit(browser, first.url) as one, visit(browser, second.url) as other:
        for page in one, other:
            page.click("#review-start")
        for count in range(1, 11):
            for page, key, label in (one, "1", "cat"), (other, "2", "dog"):
                ready(page)
                given[made := shown_id(page)] = label
                press(page, key, f"Saved: {label}. You have labelled {count}.")
                expect(page.locator("#review-item")).not_to_contain_text(made)
        offered(one, "Nothing is waiting")
    assert len(given) == 20
    assert {each: second.decision(each)["label"] for each in ids} == given


@pytest.mark.slow
def test_a_label_that_came_meanwhile_is_shown_before_it_is_changed(browser, replicas):
    first, second = replicas
    made = first.predict(own("cat", 0.9))["id"]
    with visit(browser, first.url) as page:
        page.click("#review-start")
        offered(page, made)
        second.feedback({"id": made, "label": "cat"})
        press(page, "2", "Someone else has labelled this one meanwhile: cat.")
        assert first.decision(made)["label"] == "cat"
        page.keyboard.press("o")
        said(page, "Changed from cat to dog.")
    assert second.decision(made)["label"] == "dog"


@pytest.mark.slow
def test_leaving_the_page_gives_up_its_decision(browser, replicas):
    first, second = replicas
    made = first.predict(own("cat", 0.9))["id"]
    with visit(browser, first.url) as page:
        page.click("#review-start")
        offered(page, made)
        assert next_id(second, "other") is None
        page.reload()
        assert eventually(lambda: next_id(second, "other")) == made
    first.feedback({"id": made, "label": "cat"})


@pytest.mark.slow
def test_reviewers_who_ask_at_the_same_moment_never_share_a_decision(replicas):
    ids = [reply["id"] for reply in replicas[0].batch([own("cat", 0.9)] * 12)]
    with ThreadPoolExecutor(16) as pool:
        got = list(pool.map(lambda n: next_id(replicas[n % 2], f"reviewer {n}"), range(16)))
    assert sorted(filter(None, got)) == sorted(ids)
    replicas[0].feedback([{"id": each, "label": "cat"} for each in ids])
