"""A candidate's answers in the ledger."""

import math

from keepgate.core.decision import Label
from keepgate.ledger.protocol import ShadowAnswer
from support.decisions import add_labels, decision

ANSWER = ShadowAnswer([{"name": "a\0b"}], True, 0.5, 0.0)


def test_they_come_with_later_labels_and_go_with_the_horizon_or_their_trial(ledger):
    decisions = [decision() for _ in range(300)]
    ledger.append(decisions)
    ids = [each.id for each in decisions]
    for trial in ("one", "one", "other"):
        ledger.add_shadow_answers(trial, [(id, ANSWER) for id in [*ids, "unstored"]])
    add_labels(ledger, [Label(id=ids[0], label="dog")])
    rows = list(ledger.shadow_answers("one"))
    assert [(found.id, answer) for found, answer in rows] == [(id, ANSWER) for id in ids]
    assert rows[0][0].label == "dog"

    ledger.delete_oldest(10, math.inf, labelled=False)
    ledger.forget_shadow_answers("other")
    assert [found.id for found, _ in ledger.shadow_answers("one")] == ids[10:]
    assert not list(ledger.shadow_answers("other"))
