import numpy as np
import pytest

from keepgate.core.policy import NEVER, Policy
from support.decisions import finish_audits
from support.guarded import Bench, broken, healthy, sagging


def test_adapt_keeps_only_what_is_safe_and_returns_when_labels_allow():
    bench = Bench(action="adapt")
    bench.send(3000, sagging)
    raised = bench.guard.policy
    # Exactly 5% would be kept wrong from 0.884 up, and exactly 10% from 0.855 up.
    assert 0.884 <= raised.high < 0.92
    assert 0.855 <= raised.low <= raised.high
    assert (bench.alarm, bench.state()) == (False, "contained")

    bench.send(2000, healthy)
    assert bench.guard.policy == bench.policy
    assert (bench.state(), bench.guard.status()["adapting"]) == ("quiet", False)
    moves = [event for event in bench.guard.history() if event["event"] == "moved"]
    assert all("fresh labels" in move["reason"] for move in moves)
    assert all((move["high"] or NEVER) >= 0.8 and (move["low"] or NEVER) >= 0.5 for move in moves)
    assert (moves[-1]["low"], moves[-1]["high"]) == (0.5, 0.8)


def test_when_nothing_is_safe_nothing_is_kept_and_the_alarm_stays():
    bench = Bench(action="adapt")
    bench.send(1000, broken)
    assert (bench.guard.policy.low, bench.guard.policy.high) == (NEVER, NEVER)
    assert bench.alarm
    assert "Nothing is kept" in bench.guard.status()["message"]


def test_a_second_shift_raises_the_thresholds_again():
    bench = Bench(action="adapt")
    bench.send(2000, sagging)
    bench.send(300, broken)
    assert bench.alarm
    assert bench.guard.policy.high > 0.99


def test_a_single_threshold_stays_single_and_vetoes_stay():
    bench = Bench(action="adapt", policy=Policy(high=0.8, always_escalate={"bird"}))
    bench.send(2000, sagging)
    policy = bench.guard.policy
    assert 0.8 < policy.low == policy.high < 1
    assert policy.always_escalate == {"bird"}


def test_errors_that_only_move_to_fallback_do_not_clear_the_alarm():
    bench = Bench(action="adapt", fallback_limit=0.3)
    made = bench.send(3000, sagging, cloud_up=False)
    assert any(each.outcome == "fallback" and each.confidence > 0.8 for each in made[-100:])
    assert bench.guard.policy.high > 0.88
    assert bench.alarm
    assert set(bench.events()) == {"alarm", "moved"}
    assert bench.guard.status()["unanswered_share"] == 1
    assert "cloud did not answer 100%" in bench.guard.status()["message"]

    bench.send(1500, sagging)
    assert bench.state() == "contained"


def test_an_outage_brings_the_alarm_back_without_any_label():
    bench = Bench(action="adapt")
    bench.send(2000, sagging)
    assert not bench.alarm
    bench.send(200, sagging, cloud_up=False, labelled=lambda _: False)
    assert bench.alarm


def test_good_labels_on_kept_answers_alone_do_not_lower_the_threshold():
    bench = Bench(action="adapt")
    bench.send(1500, sagging)
    bench.send(12_000, sagging, labelled=lambda each: each.outcome == "kept")
    assert bench.guard.policy.high >= 0.88
    assert bench.state() == "contained"


def test_vetoed_answers_are_no_evidence_for_a_threshold():
    bench = Bench(action="adapt", policy=Policy(high=0.8, raw_ceiling=0.99))
    bench.label(bench.decide([0.9] * 50), True)
    bench.step()
    bench.label(bench.decide([0.995] * 1000), False)
    bench.step()
    assert bench.guard.policy.high == NEVER


def test_answers_under_their_class_threshold_are_no_evidence_either():
    bench = Bench(action="adapt", policy=Policy(high=0.8, high_by_class={"cat": 0.95}))
    bench.label(bench.decide([0.96] * 50), True)
    bench.step()
    bench.label(bench.decide([0.9] * 2000), False)
    bench.step()
    assert bench.guard.policy.high == NEVER


@pytest.mark.slow
@pytest.mark.parametrize("audit_rate", [0.05, 1.0])
def test_adapt_on_cloud_answers_weighs_audits_against_escalations(audit_rate):
    bench = Bench(action="adapt", source="cloud")

    def send(rounds, error):
        for _ in range(rounds):
            for drawn, count in ((True, 200 * audit_rate), (False, 200 * (1 - audit_rate))):
                confidence = bench.rng.uniform(0.6, 1, round(count))
                wrong = bench.rng.random(len(confidence)) < error(confidence)
                made = bench.decide(
                    confidence, wrong=wrong, cloud_chance=audit_rate, cloud_drawn=drawn
                )
                audited = np.flatnonzero([drawn and each.outcome == "kept" for each in made])
                answers = [(made[i].id, "dog" if wrong[i] else "cat", None) for i in audited]
                finish_audits(bench.ledger, answers)
            bench.step()

    send(60, sagging)
    assert 0.88 <= bench.guard.policy.high < 0.93
    send(30, healthy)
    assert bench.guard.policy == bench.policy
