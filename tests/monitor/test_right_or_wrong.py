"""Feedback that says only whether an answer was right."""

from keepgate.core.decision import Label
from support.decisions import add_labels
from support.guarded import Bench
from support.monitoring import Watched


def say(live, made, correct):
    add_labels(live.ledger, [Label(id=each.id, correct=correct) for each in made])


def test_it_gives_the_same_error_as_labels_do():
    labelled, stated = Watched(), Watched()
    labelled.decide(100, right=30, wrong=10)
    made = stated.decide(100)
    say(stated, made[:30], True)
    say(stated, made[30:40], False)
    assert stated.source() == labelled.source()
    assert stated.source()["kept_error"] == 0.25


def test_it_raises_the_alarm():
    bench = Bench()
    say(bench, bench.decide([0.9] * 20), False)
    bench.step()
    assert bench.alarm


def test_a_miss_rate_is_unknown_while_wrong_answers_may_be_of_that_class():
    live = Watched(max_miss={"cat": 0.1, "dog": 0.1})
    say(live, live.decide(20, edge_prediction="dog"), True)
    say(live, live.decide(60), True)
    assert live.source()["misses"]["dog"]["rate"] == 0
    say(live, wrong := live.decide(20), False)
    misses = live.source()["misses"]
    assert (misses["dog"]["rate"], misses["cat"]["rate"]) == (None, 0)
    assert "unnamed_errors" in live.warnings()
    live.label(wrong, "dog")
    assert live.source()["misses"]["dog"]["rate"] == 0.5
    assert "unnamed_errors" not in live.warnings()


def test_a_few_such_answers_widen_the_miss_rate_s_interval():
    live = Watched(max_miss={"dog": 0.1})
    say(live, live.decide(1000, edge_prediction="dog"), True)
    assert live.source()["misses"]["dog"]["rate_high"] < 0.005
    say(live, live.decide(9), False)
    assert live.source()["misses"]["dog"]["rate_high"] > 9 / 1009


def test_a_wrong_cloud_answer_counts_though_the_edge_s_stays_unjudged():
    live = Watched()
    made = live.decide(
        10, outcome="escalated", cloud_prediction="dog", cloud_chance=1.0, cloud_drawn=True
    )
    say(live, made[:6], True)
    say(live, made[6:], False)
    truth = live.source()
    assert (truth["escalated_error"], truth["cloud_labels"], truth["labels"]) == (0.4, 10, 6)
    assert "unjudged_edge" in live.warnings()


def test_unjudged_edge_answers_do_not_flatter_edge_error_or_a_what_if():
    live = Watched()
    say(live, live.decide(900), True)
    escalated = {"outcome": "escalated", "confidence": 0.6}
    say(live, live.decide(50, cloud_prediction="cat", **escalated), True)
    say(live, live.decide(50, cloud_prediction="dog", **escalated), False)
    truth = live.source()
    assert (truth["coverage"], truth["kept_error"], truth["edge_error_low"]) == (0.95, 0, 0)
    assert truth["edge_error_high"] > 0.05
    assert live.monitor.what_if(0.5, 0.5)["sources"]["truth"]["kept_error"] is None
    assert live.monitor.what_if(0.5, 0.8)["sources"]["truth"]["kept_error"] == 0


def test_the_guard_does_not_stand_down_on_the_answers_that_happen_to_be_judged():
    bench = Bench(action="adapt")
    say(bench, bench.decide([0.9] * 20), False)
    bench.step()
    for _ in range(20):
        say(bench, bench.decide([0.9] * 70, wrong=[False] * 70), True)
        say(bench, bench.decide([0.9] * 30, wrong=[True] * 30), False)
        bench.step()
    assert bench.alarm
    assert bench.guard.policy.high > 0.9
