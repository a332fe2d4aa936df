import math

import numpy as np
import pytest
from pydantic import ValidationError

from keepgate.core.decision import Label
from keepgate.guard.alarms import DrawCounts
from keepgate.guard.settings import GuardSettings
from keepgate.guard.status import time_to_detect
from support.decisions import add_labels, finish_audits
from support.guarded import Bench, broken, healthy
from support.toolcalls import call


def every(count, period):
    return np.arange(count) % period == period - 1


def test_kept_error_alarm_fires_and_clears_by_itself():
    bench = Bench()
    bench.send(1000, healthy)
    assert not bench.alarm
    bench.send(100, broken)
    assert bench.alarm
    assert "were wrong; the limit is 5%" in bench.guard.status()["message"]
    assert bench.guard.policy == bench.policy
    bench.send(1000, lambda _: 0.09)
    assert bench.alarm
    bench.send(1500, healthy)
    assert bench.events() == ["alarm", "cleared"]


def test_without_a_limit_there_is_no_kept_error_alarm():
    bench = Bench(limit=None)
    bench.send(500, broken)
    assert (bench.alarm, bench.state(), bench.state("calibration")) == (False, "off", "firing")


def test_without_labels_the_guard_says_that_it_checks_nothing():
    bench = Bench()
    bench.decide([0.9] * 500)
    bench.step()
    assert "not being checked" in bench.guard.status()["message"]


def test_errors_of_escalated_answers_are_not_kept_errors():
    bench = Bench()
    bench.label(bench.decide([0.6] * 200), True)
    bench.step()
    assert not bench.alarm
    assert bench.guard.status()["labels"] == 200


@pytest.mark.parametrize(
    ("decision", "label"),
    [({}, {"complaint": True}), ({"review": False}, {}), ({"edge_version": "v2"}, {})],
)
def test_complaints_undrawn_labels_and_other_models_are_ignored(decision, label):
    bench = Bench()
    bench.label(bench.decide([0.9] * 200, **decision), True, **label)
    bench.step()
    assert not bench.alarm
    assert bench.guard.status()["labels"] == 0


def test_a_label_counts_once_however_often_it_is_sent_or_changed():
    bench = Bench()
    made = bench.decide([0.9] * 3)
    for wrong in [True, True, False] * 20 + [True]:
        bench.label(made, wrong)
        bench.label(made, True, complaint=True)
        bench.step()
    assert not bench.alarm
    assert bench.guard.status()["labels"] == 3


def test_the_last_label_wins_in_both_directions():
    bench = Bench()
    made = bench.decide([0.9] * 100)
    for wrong, alarm in [(False, False), (True, True), (False, False)]:
        bench.label(made, wrong)
        bench.step()
        assert bench.alarm is alarm


@pytest.mark.parametrize(("often", "seldom", "alarm"), [(4, 1000, False), (1000, 6, True)])
def test_labels_count_by_their_sampling_weight(often, seldom, alarm):
    """A tenth of the traffic is always reviewed, the rest at 2%: errors 25% and 0, or 0 and 17%."""
    bench = Bench()
    for round in range(150):
        bench.label(bench.decide([0.9] * 12), every(12, often))
        bench.decide([0.9] * 98, review_chance=0.02, review=False)
        wrong = (2 * round + np.arange(2)) % seldom == seldom - 1
        bench.label(bench.decide([0.9] * 2, review_chance=0.02), wrong)
        bench.step()
    # Pooled, the labels would show 21% and 2%.
    assert ("alarm" in bench.events()) is alarm


def test_an_earlier_low_sampling_rate_does_not_slow_the_alarm():
    bench = Bench()
    bench.label(bench.decide([0.9] * 300, review_chance=0.001), False)
    bench.step()
    for _ in range(2):
        bench.decide([0.9] * 250)
        bench.step()
    bench.label(bench.decide([0.9] * 30), True)
    bench.step()
    assert bench.alarm


def test_the_cloud_as_source_reads_audits_and_never_feedback():
    bench = Bench(source="cloud")
    made = bench.decide([0.9] * 20, cloud_chance=0.02, cloud_drawn=True)
    bench.label(made, True)
    bench.step()
    assert not bench.alarm
    finish_audits(bench.ledger, [(each.id, "dog", None) for each in made])
    bench.step()
    assert bench.alarm
    assert not bench.replica(source="truth", version="v2").status()["alarm"]


@pytest.mark.parametrize(("correctness", "alarm"), [("call", True), ("tool", False)])
def test_a_wrong_argument_is_an_error_only_at_call_level(correctness, alarm):
    bench = Bench(correctness=correctness)
    made = bench.decide([0.9] * 50, edge_prediction=[call("set_alarm", time="7am")])
    add_labels(bench.ledger, [Label(id=d.id, label=[call("set_alarm", time="7pm")]) for d in made])
    bench.step()
    assert bench.alarm is alarm


@pytest.mark.parametrize(
    ("delay", "period", "alarm"), [(0, 33, False), (0, 5, True), (60, 33, False), (60, 5, True)]
)
def test_wrong_labels_come_back_sooner_than_right_ones(delay, period, alarm):
    bench = Bench(label_delay=delay)
    made, wrong = bench.decide([0.97] * 1000), every(1000, period)
    for first in (True, False):
        bench.label([each for each, bad in zip(made, wrong, strict=True) if bad == first], first)
        bench.step(after=20)
    assert bench.guard.status()["labels"] == (0 if delay else 1000)
    assert ("guard.label_delay" in bench.guard.status()["message"]) == bool(delay)
    bench.step(after=30)
    assert bench.guard.status()["labels"] == 1000
    assert ("alarm" in bench.events()) is alarm
    assert ("alarm" in bench.events("calibration")) is alarm


@pytest.mark.parametrize(("period", "alarm"), [(21, False), (8, True)])
def test_right_labels_that_lag_far_behind_and_trickle_in_are_no_breach(period, alarm):
    bench, right = Bench(action="adapt"), []
    bench.label(bench.decide([0.96] * 1000), every(1000, 25))
    for _ in range(8):
        made, wrong = bench.decide([0.96] * 420), every(420, period)
        bench.label([each for each, bad in zip(made, wrong, strict=True) if bad], True)
        right += [each for each, bad in zip(made, wrong, strict=True) if not bad]
        bench.step()
    assert (bench.alarm, bench.guard.status()["inconclusive"]) == (alarm, not alarm)
    for part in range(10):
        bench.label(right[part::10], False)
        bench.step()
    assert bool(bench.events()) == bool(bench.events("calibration")) == alarm
    assert not bench.guard.status()["inconclusive"]


def test_unanswered_draws_are_counted_in_little_memory():
    draws, times = DrawCounts(), np.arange(200_000) // 4
    for part in np.split(times, 100):
        draws.add(part.tolist())
    assert len(draws.times) < 1000
    assert not draws.unanswered(times).any()
    assert draws.unanswered(times[::2]) == pytest.approx(1)


def test_a_label_later_than_the_delay_still_counts_once():
    bench = Bench(label_delay=10)
    made = bench.decide([0.9] * 50)
    bench.label(made[:20], False)
    bench.step(after=11)
    bench.label(made, True)
    bench.step()
    assert bench.alarm
    assert bench.guard.status()["labels"] == 50


@pytest.mark.parametrize("labels", [50, 5000])
def test_a_calibrated_stream_raises_no_drift_alarm(labels):
    bench = Bench(limit=None)
    confidence = bench.rng.uniform(0.3, 1, labels)
    bench.label(bench.decide(confidence), bench.rng.random(labels) > confidence)
    bench.step()
    assert bench.guard.status()["labels"] == labels
    assert bench.events("calibration") == []


@pytest.mark.parametrize(
    ("error", "word"),
    [
        (lambda confidence: 1.2 - confidence, "overconfident"),
        (lambda confidence: 0.0, "underconfident"),
        (lambda confidence: np.where(confidence > 0.8, 0.3, 0.1), "confident"),
    ],
    ids=["over", "under", "gaps that cancel"],
)
def test_calibration_drift_in_either_direction_fires_and_clears(error, word):
    bench = Bench(limit=None)
    bench.send(1000, error)
    assert word in bench.guard.status()["alarms"]["calibration"]["detail"]
    bench.send(2000, lambda confidence: 1 - confidence)
    assert bench.events("calibration") == ["alarm", "cleared"]


def send_mix(bench, rounds, confidence=(0.6, 1), novelty=0.0, slices=("a", "a", "a", "b")):
    for _ in range(rounds):
        for name in slices:
            for _ in range(5):
                score = float(bench.rng.normal(novelty))
                bench.decide(bench.rng.uniform(*confidence, 2), slice=name, novelty=score)
        bench.step()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"confidence": (0.99, 1)}, "confidence"),
        ({"confidence": (0.3, 1)}, "confidence under"),
        ({"novelty": 2.0}, "novelty"),
        ({"slices": ("a", "b", "b", "b")}, "slice '"),
        ({"slices": ("a", "a", "b", "new")}, "a new or rare slice"),
    ],
)
def test_the_early_warning_needs_no_labels(change, named):
    bench = Bench()
    assert bench.state("traffic") == "learning"
    send_mix(bench, 60)
    assert bench.state("traffic") == "quiet"
    send_mix(bench, 10, **change)
    assert named in bench.guard.status()["alarms"]["traffic"]["detail"]
    assert not bench.alarm
    send_mix(bench, 25)
    assert bench.events("traffic") == ["alarm", "cleared"]


def test_a_change_that_lasts_a_week_becomes_the_reference():
    bench = Bench()
    send_mix(bench, 20)
    send_mix(bench, 10, novelty=3.0)
    bench.step(after=8 * 86400)
    send_mix(bench, 30, novelty=3.0)
    assert bench.events("traffic") == ["alarm", "relearned"]
    assert bench.state("traffic") == "quiet"


def test_bursty_traffic_does_not_flood_the_history():
    bench = Bench()
    send_mix(bench, 20)
    for _ in range(60):
        for names in ("b" * 3, "a" * 9):
            for name in names:
                bench.decide(bench.rng.uniform(0.6, 1, 20), slice=name, novelty=0.0)
            bench.step()
    assert 0 < len(bench.events("traffic")) < 20


def test_answers_without_confidence_break_nothing():
    bench = Bench(action="adapt")
    made = bench.decide([math.nan] * 400 + [0.9] * 400)
    bench.label(made, True)
    bench.step()
    assert bench.alarm
    values = {
        (s.name, *s.labels.values()): s.value for m in bench.guard.collect() for s in m.samples
    }
    assert values["keepgate_guard_alarm", "kept_error"] == values["keepgate_guard_adapting",] == 1
    assert values["keepgate_guard_alarm", "traffic"] == 0


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"action": "adapt"}, "limit: 0.05"),
        ({"limit": 5}, "not a fraction"),
        ({"limit": 0}, "cannot test"),
        ({"limit": 0.1, "fallback_limit": 0.05}, "at least the limit"),
        ({"source": "estimate"}, "'truth' or 'cloud'"),
    ],
)
def test_bad_settings_name_the_remedy(values, message):
    with pytest.raises(ValidationError, match=message):
        GuardSettings(**values)


def test_the_forecast_follows_the_pace_and_admits_what_it_cannot_know():
    settings = GuardSettings(limit=0.05, label_delay="1d")
    forecast = time_to_detect(settings, 0.045, 100)
    assert forecast["error"] == 0.09
    assert forecast["seconds"] == pytest.approx((forecast["labels"] / 100 + 1) * 86400)
    assert time_to_detect(settings, 0.01, 0)["seconds"] is None
    assert time_to_detect(settings, None, None)["error"] == 0.1
    assert time_to_detect(GuardSettings(), 0.04, 100)["labels"] is None


def test_an_alarm_names_its_own_errors_and_not_an_older_burst():
    bench = Bench()
    for wrong in (np.ones(6, dtype=bool), np.zeros(1000, dtype=bool), *[every(20, 10)] * 40):
        if not bench.alarm:
            bench.label(bench.decide([0.9] * len(wrong)), wrong)
            bench.step()
    wrong, _, labels = bench.guard.status()["alarms"]["kept_error"]["detail"].split()[:3]
    assert int(wrong) / int(labels) == pytest.approx(0.1, abs=0.01)
