"""What every ledger promises, on SQLite and on PostgreSQL."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

from keepgate.core.decision import Decision, Label, Scope
from keepgate.core.errors import ConfigError, RequestError, Unavailable, UnknownDecision
from keepgate.ledger import codec, review_queue
from keepgate.ledger.protocol import HEADER, CheckpointChange, ReviewLease
from support.decisions import add_labels, decision, finish_audits

AWKWARD = "naïve '\" \\ ? %s \0 😀"


def test_every_field_comes_back_as_it_went_in(ledger):
    call = [{"name": AWKWARD, "arguments": {"n": 10**30, "x": 0.1 + 0.2, "on": True}}]
    full = decision(
        outcome="escalated",
        edge_prediction=call,
        raw_confidence=float(np.float32(0.9)),
        key=AWKWARD,
        slice=AWKWARD,
        margin=0.25,
        novelty=-3.5,
        logits=np.arange(3.0).tobytes(),
        review_chance=0.5,
        review=False,
        cloud_chance=1.0,
        cloud_drawn=True,
        cloud_failure="none",
        cloud_prediction=[],
        cloud_confidence=0.0,
        latency=0.002,
        input=b'"text"',
        label=0,
        label_time=5.0,
        complaint=False,
        local_only=True,
        cascade="doors",
        origin="door-17",
        episode=AWKWARD,
        fingerprint=0xFFFF,
        messages=b"[]",
        context="c0",
        server_model="small",
        cloud_version="c1",
        cache_source="id0",
        audit_failure="cloud_rejected",
        budget=0.05,
    )
    unset = [f for f in Decision.__struct_fields__ if getattr(full, f) is None]
    assert unset == ["audit_request"], "give each new field a value here, and a place in the codec"
    stored = codec._Record.__struct_fields__
    assert Decision.__struct_fields__[: len(stored)] == stored, "the codec copies by position"
    ledger.append([full])
    assert ledger.get(full.id) == full == next(ledger.scan())
    assert ledger.decisions_after(0, 10) == [
        (1, replace(full, logits=None, input=None, messages=None))
    ]
    assert add_labels(ledger, [Label(key=AWKWARD, label=1, cascades=("doors",))])[0].id == full.id


def test_the_logs_keep_what_was_first_recorded_and_each_change(ledger):
    made = [decision() for _ in range(150)]
    ledger.append(made)
    for label in ("dog", "dog", "cat"):
        add_labels(ledger, [Label(id=made[1].id, label=label)])
    assert [each for _, each in ledger.decisions_after(0, 1000)] == made
    assert ledger.decisions_after(1, 1, current=True)[0][1].label == "cat"
    changes = [
        (r.decision_sequence, r.before.label, r.after.label) for r in ledger.revisions_after(0, 9)
    ]
    assert changes == [(2, None, "dog"), (2, "dog", "cat")]
    assert ledger.log_ends() == (150, 2)


def test_a_key_means_its_latest_decision(ledger):
    newer, older = decision(key="k", time=2.0), decision(key="k", time=1.0)
    ledger.append([newer, older])
    add_labels(ledger, [Label(key="k", label="dog")])
    assert (ledger.get(newer.id).label, ledger.get(older.id).label) == ("dog", None)


def test_a_long_list_may_mix_ids_and_keys_and_its_last_word_wins(ledger):
    ledger.append(made := [decision(key=f"k{n}") for n in range(200)])
    labels = [Label(id=each.id, label="first") for each in made]
    labels += [Label(key=f"k{n}", label=n) for n in range(150)]
    assert len(add_labels(ledger, labels)) == 350
    assert [each.label for each in ledger.scan()] == [*range(150), *["first"] * 50]
    assert ledger.log_ends() == (200, 200)


@pytest.mark.parametrize("unknown", ["nope", "", "\0", "\ud800"])
def test_a_list_with_an_unknown_decision_is_refused_whole(ledger, unknown):
    ledger.append([known := decision()])
    for bad in (Label(id=unknown, label=1), Label(key=unknown, label=1)):
        with pytest.raises(UnknownDecision, match="item 1"):
            add_labels(ledger, [Label(id=known.id, label="dog"), bad])
    assert (ledger.get(known.id).label, ledger.get(unknown)) == (None, None)


def test_a_check_can_refuse_the_list(ledger):
    def refuse(index, found, label, now):
        found.label = label.label
        if label.label == "fish":
            raise RequestError("not a class")

    ledger.append([made := decision()])
    with pytest.raises(RequestError):
        ledger.add_labels([Label(id=made.id, label=x) for x in ("dog", "fish")], refuse)
    assert ledger.log_ends() == (1, 0)


def test_a_poll_finds_the_cascades_and_states_that_were_written(ledger):
    ledger.append([old := decision(cascade="labelled"), decision(cascade="quiet")])
    ends = ledger.log_ends()
    ledger.append([decision(cascade="busy")])
    add_labels(ledger, [Label(id=old.id, label="dog")])
    assert ledger.cascades_after(*ends) == {"labelled", "busy"}
    assert ledger.save_state("a b@c", b"", 0) and ledger.save_state("a b@c", b"", 1)
    assert ledger.save_state("d", b"", 0) and ledger.save_state("unasked", b"", 0)
    assert ledger.state_revisions(["a b@c", "d", "absent"]) == {"a b@c": 2, "d": 1}
    assert ledger.state_revisions(["absent"]) == {}


def test_scan_filters_by_cascade_and_time_even_if_the_clock_went_back(ledger):
    made = [decision(time=float(t), cascade=name) for t in (9, 1, 8) for name in ("", "b")]
    ledger.append(made)
    assert list(ledger.scan(["b"], since=5)) == [made[1], made[5]]
    assert (list(ledger.scan(["c"])), list(ledger.scan())) == ([], made)


@pytest.mark.parametrize("count", [3, 150])
@pytest.mark.parametrize("audit", [None, b"abc"])
def test_storing_a_decision_twice_changes_nothing(ledger, count, audit):
    made = [decision(audit_request=audit) for _ in range(count)]
    ledger.append([*made, made[0]])
    add_labels(ledger, [Label(id=made[0].id, label="dog")])
    finish_audits(ledger, [(made[1].id, "dog", None)])

    def held():
        return list(ledger.scan()), ledger.log_ends(), ledger.audit_backlog([""])

    before = held()
    assert (len(before[0]), before[2][0]) == (count, count - 1 if audit else 0)
    ledger.append(made)
    assert held() == before
    ledger.append([made[1], new := decision()])
    assert [each for _, each in ledger.decisions_after(before[1][0], 9)] == [new]


def test_cascades_with_one_model_and_one_key_stay_apart(ledger):
    flat, a, b = (decision(cascade=name, key="k", audit_request=b"1") for name in ("", "a", "b"))
    ledger.append([flat, a, b, decision(cascade="a", edge_version="v2")])
    heir = Scope("v1", "a", inherits="")
    for scope, own in ((Scope("v1"), [1]), (Scope("v1", "b"), [3]), (heir, [1, 2])):
        assert [number for number, _ in ledger.decisions_after(0, 9, scope=scope)] == own
        assert ledger.first_sequence(scope, 0) == own[0]
        offered = {each.id for each in ledger.awaiting_review(scope, 0, 9)}
        assert offered == {(flat, a, b)[number - 1].id for number in own}
    assert ledger.first_sequence(Scope("v1", "c"), 0) is None
    assert [each.decision_id for each in ledger.claim_audits(["b"], 9, 9)] == [b.id]
    assert (len(ledger.claim_audits(["", "a"], 9, 9)), ledger.audit_backlog(["a"])) == (2, (1, 1))
    labels = [Label(key="k", label="dog", cascades=where) for where in (("",), heir.cascades)]
    assert [each.id for each in add_labels(ledger, labels)] == [flat.id, a.id]
    assert [each.after.id for each in ledger.revisions_after(0, 9, Scope("v1", "a"))] == [a.id]
    with pytest.raises(UnknownDecision):
        add_labels(ledger, [Label(key="k", label="dog", cascades=("c",))])


def test_a_scope_is_paged_in_order_whatever_has_a_label(ledger):
    made = [
        decision(cascade="ab"[n % 2], review=n % 3 == 0, label="cat" if n % 5 == 0 else None)
        for n in range(60)
    ]
    ledger.append(made)
    seen = [(0, None)]
    while page := ledger.decisions_after(seen[-1][0], 4, scope=Scope("v1", "a")):
        seen += page
    assert [each for _, each in seen[1:]] == made[::2]


def test_right_or_wrong_counts_as_a_label_and_is_logged_once(ledger):
    ledger.append([made := decision()])
    for _ in range(2):
        add_labels(ledger, [Label(id=made.id, correct=False)])
    assert not ledger.get(made.id).judgement.grade.correct
    assert (ledger.log_ends(), ledger.awaiting_review(Scope("v1"), 0, 9)) == ((1, 1), [])


@pytest.mark.parametrize("max_listed", [10_000, 50])
def test_the_review_queue_picks_evenly_among_drawn_unlabelled_decisions(
    ledger, monkeypatch, max_listed
):
    monkeypatch.setattr(review_queue, "_MAX_LISTED", max_listed)
    sparse = [decision(review=n % 10 == 0, slice="sparse") for n in range(1000)]
    ledger.append([decision(time=1.0), decision(edge_version="v2"), decision(label="cat"), *sparse])
    ledger.append([decision(slice="dense", input=b"1") for _ in range(100)])
    picks = [each for _ in range(10) for each in ledger.awaiting_review(Scope("v1"), 2.0, 30)]
    assert len(picks) == 300 and all(each.review for each in picks)
    counts = Counter((each.slice, each.input) for each in picks)
    assert set(counts) == {("sparse", None), ("dense", b"1")} and min(counts.values()) > 90


def test_a_leased_decision_is_one_reviewers_until_they_move_on_or_time_runs_out(connect):
    now = [100.0]
    first, second = (connect(clock=lambda: now[0]) for _ in range(2))
    first.append(made := [decision(messages=b"[{}]"), decision(input=b"1", messages=b"[{}]")])

    def take(ledger, reviewer, limit=1, skipped=()):
        return ledger.awaiting_review(Scope("v1"), 0, limit, ReviewLease(reviewer, 60, skipped))

    ids = [each.id for each in made]
    assert take(first, "a", skipped=ids[1:]) == made[:1]
    assert take(first, "a", skipped=ids[::-1]) == made[1:]
    assert (take(second, "b"), take(second, "c")) == (made[:1], [])
    assert (take(first, "a", limit=0), take(second, "c")) == ([], made[1:])
    now[0] += 60
    assert len(take(first, "d", limit=2)) == 2


def test_the_latest_decisions_of_a_quiet_cascade_are_found_as_they_now_stand(ledger):
    quiet = [decision(cascade="a", review=n % 2 == 0) for n in range(6)]
    ledger.append([*quiet, *(decision(cascade="b") for _ in range(20))])
    add_labels(ledger, [Label(id=quiet[4].id, label="dog")])
    found = [(each.id, each.label) for each in ledger.latest(Scope("v1", "a"), 3)]
    assert found == [(quiet[3].id, None), (quiet[4].id, "dog"), (quiet[5].id, None)]


def test_audits_are_leased_and_the_first_answer_stands(connect):
    now = [100.0]
    ledger = connect(clock=lambda: now[0])
    made = [decision(audit_request=b"abc") for _ in range(3)]
    ledger.append(made)
    assert ledger.audit_backlog([""]) == (3, 9)
    assert [audit.decision_id for audit in ledger.claim_audits([""], 2, 10)] == [
        made[0].id,
        made[1].id,
    ]
    assert [audit.request for audit in ledger.claim_audits([""], 5, 10)] == [b"abc"]
    assert ledger.claim_audits([""], 5, 10) == []
    finish_audits(ledger, [(made[0].id, "dog", 0.5), (made[1].id, None, None)])
    finish_audits(ledger, [(made[0].id, "cat", 0.5)])
    now[0] += 11
    assert [audit.decision_id for audit in ledger.claim_audits([""], 5, 10)] == [made[2].id]
    assert [ledger.get(each.id).cloud_prediction for each in made] == ["dog", None, None]


def test_state_and_checkpoints_change_only_from_the_expected_version(connect):
    one, other = connect(), connect()
    assert one.name == other.name != ""
    assert one.save_state("guard", b"a", 0) and not other.save_state("guard", b"b", 0)
    assert (other.load_state("guard").value, other.load_state("x")) == (b"a", None)
    first = CheckpointChange(0, None, {HEADER: (99, b"h"), 1: (5, b"old"), 2: (99, b"x")}, True)
    assert one.save_checkpoint("m", first) and not other.save_checkpoint("m", first)
    assert other.save_checkpoint("m", CheckpointChange(6, b"h", {HEADER: (99, b"i")}, False))
    assert one.load_checkpoint("m") == {HEADER: b"i", 2: b"x"}


def test_a_follower_misses_nothing_while_several_replicas_write(connect):
    def write(ledger):
        made = [decision() for _ in range(240)]
        for start in range(0, len(made), 3):
            ledger.append(made[start : start + 3])
        return {each.id for each in made}

    reader, seen, cursor = connect(), [], 0
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, connect()) for _ in range(3)]
        while not all(w.done() for w in writers) or cursor < reader.log_ends()[0]:
            for cursor, each in reader.decisions_after(cursor, 1000):  # noqa: B020, B007
                seen.append(each.id)
    assert sorted(seen) == sorted(set().union(*(w.result() for w in writers)))


def test_a_reader_creates_and_changes_nothing(connect):
    with pytest.raises(ConfigError, match="holds no ledger"):
        connect(read_only=True)
    connect().append([made := decision()])
    reader = connect(read_only=True)
    assert list(reader.scan()) == [made]
    with pytest.raises(Unavailable):
        reader.append([decision()])


def test_a_closed_ledger_is_unavailable(ledger):
    ledger.close()
    with pytest.raises(Unavailable, match="closed"):
        ledger.get("x")
