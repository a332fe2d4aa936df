"""What keeping is worth, and the cache of the cloud's answers. All traffic is synthetic."""

import pytest

from keepgate import Cascade
from keepgate.cloud.cache import AnswerCache
from keepgate.cloud.protocol import CloudAnswer, CloudRequest
from keepgate.cloud.relay import Relay
from keepgate.cloud.settings import CacheSettings
from keepgate.core.decision import Scope
from keepgate.monitor.follower import follow
from keepgate.monitor.savings import Savings
from support.commands import answer, succeed, write_rows
from support.decisions import decision, sqlite_ledger
from support.gateway import eventually, own, write_config


class Cloud:
    def __init__(self):
        self.calls = 0

    async def ask(self, request):
        self.calls += 1
        return CloudAnswer("b", input_tokens=1000, output_tokens=10)


def config(folder, version="v1", audit=0, **cloud):
    sections = {
        "edge": {"version": version},
        "policy": {"high": 0.8},
        "cloud": {"plugin": "unused:unused", **cloud},
        "audit": {"rate": audit, "catch_up_per_second": 1000},
    }
    return write_config(folder / "keepgate.yaml", sections)


def test_savings_go_on_across_models_and_restarts_and_the_error_covers_all_answers(tmp_path):
    spend = {"limit": 1000, "per_call": 0.5, "per_million_input_tokens": 100}
    for version, kept in (("v1", 10), ("v2", 30), ("v1", 20)):
        with Cascade(config(tmp_path, version, spend=spend), cloud=Cloud()) as cascade:
            replies = cascade.predict_batch([own("a", 0.9)] * kept + [own("a", 0.1)] * 10)
            if version == "v2":
                # One kept answer is wrong, and so are three of the cloud's.
                labels = ["b"] + ["a"] * 32 + ["b"] * 7
                cascade.feedback_batch(
                    [{"id": r.id, "label": label} for r, label in zip(replies, labels, strict=True)]
                )
                truth = cascade.stats()["sources"]["truth"]
                assert truth["overall_error_low"] < truth["overall_error"] == pytest.approx(4 / 40)
            stats = cascade.stats()
    assert stats["sources"]["truth"]["overall_error"] is None
    savings = stats["savings"]
    assert (savings["requests"], savings["calls_saved"], savings["cloud_calls"]) == (90, 60, 30)
    assert savings["money_saved"] == pytest.approx(60 * 0.6)
    assert sum(p["requests"] * p["kept_share"] for p in savings["over_time"]) == pytest.approx(60)


def test_audits_and_outages_save_nothing_and_money_needs_a_price(tmp_path):
    with Cascade(config(tmp_path, audit=1), cloud=Cloud()) as cascade:
        cascade.predict_batch([own("a", 0.9)] * 5 + [own("a", 0.1, local_only=True)])
        eventually(lambda: cascade.stats()["savings"]["audits"] == 5)
        savings = cascade.stats()["savings"]
    assert (savings["calls_saved"], savings["unanswered"], savings["money_saved"]) == (0, 1, None)


def test_replicas_and_crashes_count_nothing_twice_and_the_series_stays_short(tmp_path):
    ledger = sqlite_ledger(tmp_path / "k.db")
    scope = Scope("v1")
    replicas = [Savings(ledger, scope) for _ in range(2)]
    for turn in range(6):
        ledger.append([decision(time=60.0 * n) for n in range(100 * turn, 100 * turn + 100)])
        follow(ledger, replicas, 20.0 * turn)
        replicas[turn % 2] = Savings(ledger, scope) if turn % 3 else replicas[turn % 2]
    follow(ledger, replicas, 0.0)
    first, second = (each.summary(None) for each in replicas)
    assert first == second
    assert first["requests"] == 600
    assert 48 <= len(first["over_time"]) <= 96
    ledger.close()


def test_an_identical_escalation_is_answered_from_the_cache_and_counted_apart(tmp_path):
    cloud, unsure = Cloud(), own("a", 0.1)
    with Cascade(config(tmp_path, cache={}), cloud=cloud) as cascade:
        asked = [unsure, unsure, unsure | {"input": "y"}, unsure | {"local_only": True}]
        replies = [cascade.predict(**request) for request in asked]
        assert [(r.outcome, r.cached) for r in replies] == [
            ("escalated", False),
            ("escalated", True),
            ("escalated", False),
            ("abstained", False),
        ]
        assert cascade.decision(replies[1].id).cached
        savings = cascade.stats()["savings"]
    assert (savings["kept"], savings["cached"], savings["calls_saved"]) == (0, 1, 1)
    assert savings["cloud_calls"] == cloud.calls == 2
    with Cascade(config(tmp_path), cloud=cloud) as cascade:
        assert not any(cascade.predict(**unsure).cached for _ in range(2))


def test_the_cache_forgets_by_age_and_by_size(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("keepgate.core.clock.now", lambda: now[0])
    cache = AnswerCache(CacheSettings(max_age=10, max_size=1000))
    requests = [CloudRequest("id", b"%d" % n) for n in range(4)]
    for request in requests:
        cache.put(request, CloudAnswer("a"))
        assert cache.get(requests[0])
    assert [cache.get(request) is not None for request in requests] == [True, False, True, True]
    now[0] = 11.0
    assert cache.get(requests[0]) is None


def test_the_cache_tells_chats_apart_and_keeps_none_that_was_cut_short():
    def chat(ending="stop", **options):
        relay = Relay()
        relay.reply = {"choices": [{"finish_reason": ending}]}
        return CloudRequest("id", b"null", [{"content": "hi"}], None, (), options, relay)

    cache = AnswerCache(CacheSettings())
    for request in (chat(temperature=0), chat("length", max_tokens=1), chat(n=2)):
        cache.put(request, CloudAnswer("hello"))
    asked = (chat(temperature=0), chat(temperature=1), chat(max_tokens=1), chat(n=2))
    assert [cache.get(request) is not None for request in asked] == [True, False, False, False]


def test_replay_says_what_would_have_been_saved(tmp_path):
    unsure = {"confidence": 0.5, "prediction": "a", "label": "b", "cloud_prediction": "b"}
    rows = [unsure] * 38 + [unsure | {"label": "c"}] * 2
    rows += [unsure | {"confidence": 0.9, "label": "a"}] * 60
    path = config(tmp_path, audit=0.1, spend={"limit": 5, "per_call": 0.01})
    records = write_rows(tmp_path / "records.jsonl", rows)
    result = answer("replay", "-c", path, records)
    savings = result["savings"]
    assert (savings["calls_saved"], savings["cloud_calls"], savings["money_saved"]) == (
        54,
        46,
        0.54,
    )
    assert [point["kept_share"] for point in savings["over_time"]] == [0] * 4 + [1] * 6
    assert result["overall_error"] == pytest.approx(0.02)
    assert "54 cloud calls are saved" in succeed("replay", "-c", path, records).out
