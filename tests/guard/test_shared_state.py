import msgspec
import pytest

from keepgate.core.decision import Scope
from keepgate.core.errors import ConfigError, Unavailable
from keepgate.core.policy import NEVER, Policy
from keepgate.guard.guard import Guard
from keepgate.guard.settings import GuardSettings
from keepgate.guard.state import digest
from support.guarded import Bench, broken, healthy, sagging

EDITED = Policy(low=0.5, high=0.82)


@pytest.fixture
def adapted():
    bench = Bench(action="adapt")
    bench.send(1500, sagging)
    assert 0.85 < bench.guard.policy.high < 1
    return bench


def stored_name(bench):
    return f"guard/v1/{digest(GuardSettings(**bench.settings), bench.policy)}"


def test_a_restart_keeps_the_thresholds_from_its_first_request(adapted):
    restarted = Guard(
        adapted.ledger, GuardSettings(**adapted.settings), adapted.policy, Scope("v1")
    )
    assert restarted.policy == adapted.guard.policy
    assert restarted.history() == adapted.guard.history()
    adapted.step(restarted)
    assert restarted.status()["labels"] == 1500
    adapted.guard = restarted
    adapted.send(2000, healthy)
    assert restarted.policy == adapted.policy


def test_a_flat_config_that_moves_under_a_name_keeps_its_alarm_and_thresholds(adapted):
    def under(scope):
        return Guard(adapted.ledger, GuardSettings(**adapted.settings), adapted.policy, scope)

    moved = under(Scope("v1", "doors", inherits=""))
    assert (moved.policy, moved.history()) == (adapted.guard.policy, adapted.guard.history())
    assert under(Scope("v1", "twin")).policy == adapted.policy


def test_evidence_short_of_an_alarm_survives_restarts_and_edits():
    bench = Bench()
    for round in range(8):
        assert not bench.alarm
        bench.label(bench.decide([0.9]), True)
        bench.step(after=700 * (round % 2))
        bench.guard = bench.replica(Policy(low=round / 10, high=0.8))
    assert bench.alarm
    assert bench.guard.status()["labels"] == 8


def test_replicas_obey_one_guard():
    bench = Bench(action="adapt")
    first, second = bench.guard, bench.replica()
    for round in range(30):
        bench.guard = (first, second)[round % 3 == 0]
        bench.send(100, sagging)
        bench.step(first, second)
        assert first.policy == second.policy
    assert first.policy.high > 0.85
    assert first.history() == second.history()
    assert first.status()["labels"] == second.status()["labels"] == 3000


def test_a_replica_that_loses_the_race_to_save_records_nothing_twice(monkeypatch):
    bench = Bench(action="adapt")
    other, save = bench.replica(), bench.ledger.save_state
    bench.label(bench.decide([0.9] * 20), True)

    def overtaken(*arguments):
        monkeypatch.undo()
        bench.step(other)
        return save(*arguments)

    monkeypatch.setattr(bench.ledger, "save_state", overtaken)
    bench.step()
    assert bench.events() == ["alarm", "moved"]
    assert bench.guard.history() == other.history()


def test_an_edit_wins_until_later_decisions_go_wrong(adapted):
    unlabelled = adapted.decide([0.99] * 100)
    adapted.step()
    adapted.guard = adapted.replica(EDITED)
    adapted.label(unlabelled, True)
    adapted.step()
    assert adapted.guard.policy == EDITED
    assert adapted.events()[-1] == "yielded"
    assert adapted.alarm, "the labels in hand speak against the edit too"
    adapted.send(500, sagging)
    assert adapted.guard.policy.high > 0.85


def test_an_edit_to_safe_thresholds_ends_the_alarm(adapted):
    adapted.guard = adapted.replica(Policy(high=0.95))
    assert (adapted.state(), adapted.guard.policy.high) == ("quiet", 0.95)


@pytest.mark.parametrize("edit", [{"source": "cloud"}, {"limit": None, "action": "alert"}])
def test_an_edit_of_what_is_watched_starts_afresh(adapted, edit):
    adapted.guard = adapted.replica(**edit)
    adapted.send(100, sagging)
    assert (adapted.alarm, adapted.guard.policy) == (False, adapted.policy)


def test_undoing_an_edit_does_not_bring_back_old_thresholds(adapted):
    adapted.replica(EDITED)
    assert adapted.replica().policy == adapted.policy


def test_switching_to_adapt_acts_on_an_alarm_that_is_on():
    bench = Bench()
    bench.send(200, broken)
    assert bench.replica(action="adapt").policy.high == NEVER


def test_replicas_with_different_configs_do_not_fight(adapted):
    old, new = adapted.guard, adapted.replica(Policy(high=0.97))
    for _ in range(5):
        adapted.send(100, sagging)
        adapted.step(old, new, after=301)
        assert 0.85 < old.policy.high < 0.97 == new.policy.high
    assert [event["event"] for event in new.history()].count("yielded") == 1
    assert adapted.replica().policy == old.policy, "a restart beside the other is no edit"
    assert adapted.replica(Policy(high=0.97)).history() == new.history()


def test_another_model_starts_clean_and_leaves_the_old_state_alone(adapted):
    other = adapted.replica(version="v2")
    assert (other.policy, other.status()["labels"]) == (adapted.policy, 0)
    assert adapted.replica().policy == adapted.guard.policy


def test_a_move_applies_at_once_and_is_stored_when_the_ledger_recovers(monkeypatch):
    bench = Bench(action="adapt")
    bench.label(bench.decide([0.9] * 20), True)

    def full(*_):
        raise Unavailable("the disk is full")

    monkeypatch.setattr(bench.ledger, "save_state", full)
    with pytest.raises(Unavailable):
        bench.step()
    assert bench.guard.policy.high == NEVER
    monkeypatch.undo()
    bench.step()
    assert bench.replica().history() == bench.guard.history() != []


def test_a_ledger_that_begins_again_is_followed_from_its_start(adapted, monkeypatch):
    raised, empty = adapted.guard.policy, Bench().ledger
    monkeypatch.setattr(adapted.ledger, "_database", empty._database)
    adapted.ledger._database.write("DELETE FROM keepgate_state", [])
    adapted.step()
    assert adapted.guard.policy == adapted.replica().policy == raised
    adapted.send(100, sagging)
    assert adapted.guard.status()["labels"] == 1600


def test_a_newer_state_is_refused_and_a_damaged_one_replaced(caplog):
    bench = Bench()
    name = stored_name(bench)
    assert bench.ledger.save_state(name, msgspec.msgpack.encode({"format": 3}), 1)
    with pytest.raises(ConfigError, match="upgrade keepgate"):
        bench.replica()
    assert bench.ledger.save_state(name, b"\xc1junk", 2)
    bench.guard = bench.replica()
    assert "damaged" in caplog.text
    bench.send(100, broken)
    assert bench.replica().status()["alarm"]


@pytest.mark.slow
def test_state_and_start_up_do_not_grow_with_the_ledger():
    bench = Bench()
    sizes = []
    for _ in range(20):
        bench.label(bench.decide([0.9] * 1000), False)
        bench.step(after=31)
        sizes.append(len(bench.ledger.load_state(stored_name(bench)).value))
    assert max(sizes[12:]) < 1.01 * max(sizes[:12]) < 600_000
    bench.ledger._database.write("DELETE FROM keepgate_state", [])
    assert bench.replica().status()["labels"] == 5000


@pytest.mark.parametrize("delay", [0, 3600])
def test_with_nothing_new_a_step_reads_no_log_and_writes_nothing(delay, monkeypatch):
    bench = Bench(label_delay=delay)
    bench.send(200, healthy)
    bench.step(after=60)
    for method in ("decisions_after", "revisions_after", "save_state"):
        monkeypatch.setattr(bench.ledger, method, lambda *_, **__: pytest.fail("the step did work"))
    bench.step(after=60)


def test_a_guard_starts_without_its_ledger_and_resumes_when_it_is_back(adapted, monkeypatch):
    def down(*_):
        raise Unavailable("the database is down")

    monkeypatch.setattr(adapted.ledger, "load_state", down)
    guard = Guard(adapted.ledger, GuardSettings(**adapted.settings), adapted.policy, Scope("v1"))
    with pytest.raises(Unavailable):
        adapted.step(guard)
    assert guard.policy == adapted.policy
    monkeypatch.undo()
    adapted.step(guard)
    assert (guard.policy, guard.status()["labels"]) == (adapted.guard.policy, 1500)


def test_switching_to_adapt_acts_though_the_error_has_fallen_a_little():
    bench = Bench()
    bench.send(300, lambda _: 0.9)
    bench.send(400, lambda _: 0.3)
    bench.step(after=700)
    assert bench.replica(action="adapt").policy.high == NEVER
