"""A label by a reused key never lands on an earlier decision than the one that it means."""

import pytest

from keepgate.core.decision import Label
from keepgate.core.errors import UnknownDecision
from keepgate.ledger import lost_keys, recorder
from support.decisions import add_labels, decision


def label(ledger, key, cascade=""):
    [labelled] = add_labels(ledger, [Label(key=key, label="dog", cascades=(cascade,))])
    return labelled.id


def test_a_lost_decision_takes_its_key_from_earlier_ones_on_every_replica(connect):
    ledger, replica = connect(), connect()
    first, other = (
        decision(key="k", time=1.0, cascade="a"),
        decision(key="k", time=1.0, cascade="b"),
    )
    ledger.append([first, other])
    ledger.note_lost([decision(key="k", time=2.0, cascade="a"), decision(time=2.0)])
    with pytest.raises(UnknownDecision, match="ledger was failing"):
        label(ledger, "k", "a")
    ledger.append([decision()])
    with pytest.raises(UnknownDecision):
        label(replica, "k", "a")
    assert ledger.get(first.id).label is None
    assert label(replica, "k", "b") == other.id
    add_labels(replica, [Label(id=first.id, label="cat")])
    ledger.append([latest := decision(key="k", time=3.0, cascade="a")])
    assert label(ledger, "k", "a") == latest.id


def test_past_the_room_for_keys_no_earlier_key_is_trusted(ledger, monkeypatch):
    monkeypatch.setattr(lost_keys, "MAX_KEYS", 1)
    ledger.append([decision(key="k", time=1.0)])
    ledger.note_lost([decision(key="j", time=2.0), decision(key="k", time=2.0)])
    ledger.append([latest := decision(key="j", time=3.0)])
    with pytest.raises(UnknownDecision):
        label(ledger, "k")
    assert label(ledger, "j") == latest.id


async def test_the_recorder_reports_what_it_cannot_store(ledger):
    writer = recorder.Recorder(ledger, timeout=60)
    assert await writer.record([decision(key="k", time=1.0)])
    assert not await writer.record([decision(key="k", time=2.0, edge_prediction=object())])
    await writer.aclose()
    with pytest.raises(UnknownDecision):
        label(ledger, "k")
