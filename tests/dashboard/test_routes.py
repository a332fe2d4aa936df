import pytest

from keepgate.kinds.classes import Classes
from support.gateway import Gateway, eventually, own

CONFIG = {
    "edge": {"labels": ["cat", "dog"]},
    "policy": {"low": 0.5, "high": 0.8},
    "review": {"rate": 0.5},
    "guard": {"limit": 0.05},
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("dashboard"), CONFIG) as running:
        running.replies = running.batch([own("cat", 0.9), own("cat", 0.6)] * 100)
        yield running


def test_the_queue_offers_drawn_decisions_from_the_whole_window_and_no_hint(gateway):
    drawn = [reply["id"] for reply in gateway.replies if reply["review"]]
    gateway.feedback([{"id": each, "label": "cat"} for each in drawn[::2]])
    turn = {"reviewer": "one"}
    items = [gateway.http.post("/dashboard/review", json=turn).json()["item"] for _ in range(60)]
    waiting = drawn[1::2]
    places = [waiting.index(item["id"]) / len(waiting) for item in items]
    assert min(places) < 0.3 and max(places) > 0.7
    assert {name for name, value in items[0].items() if value} == {"id", "time", "form", "classes"}


def test_the_forecast_divides_the_labels_needed_by_those_that_kept_answers_get(gateway):
    gateway.reconfigure({**CONFIG, "review": {"rate": 0.5, "per_day": 40}})
    planned = gateway.http.get("/dashboard/overview").json()["pace"]["planned"]
    assert planned["kept_labels_per_day"] == 20
    assert planned["seconds"] == pytest.approx(planned["labels"] / 20 * 86400)


@pytest.mark.slow
def test_the_forecast_asks_for_more_labels_where_they_share_episodes(tmp_path):
    with Gateway(tmp_path, {**CONFIG, "review": {"rate": 1}}) as gateway:

        def labels():
            return gateway.http.get("/dashboard/overview").json()["pace"]["observed"]["labels"]

        alone = labels()
        gateway.batch([own("cat", 0.9) | {"episode": n // 10} for n in range(50)])
        eventually(lambda: labels() == 10 * alone)


@pytest.mark.parametrize("query", ["high=nan", "high=90", "low=-1", "low=soon"])
def test_a_bad_threshold_is_refused_by_name(gateway, query):
    response = gateway.http.get(f"/dashboard/what-if?{query}")
    assert response.status_code == 400
    assert response.json()["error"].startswith(query.partition("=")[0])


def test_only_the_page_s_own_files_are_served(gateway):
    assert "default-src 'none'" in gateway.http.get("/").headers["content-security-policy"]
    for name in ("missing.js", "..%2Froutes.py", "%2E%2E"):
        assert gateway.http.get(f"/dashboard/assets/{name}").status_code == 404


def test_its_routes_are_not_public_api(gateway):
    paths = gateway.http.get("/openapi.json").json()["paths"]
    assert [path for path in paths if path == "/" or path.startswith("/dashboard")] == []


def test_where_no_classes_are_listed_a_typo_is_told_from_the_names_in_use():
    kind, seen = Classes(), ["cat", "dog"]
    assert kind.find_typo("dog", seen) is None
    assert kind.find_typo("Dog", seen).endswith("the name 'Dog'. Did you mean 'dog'?")
