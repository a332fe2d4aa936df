import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from keepgate.core.policy import Evidence, Policy, Reason, decide, top_two_gap
from keepgate.kinds.class_or_calls import ClassOrCalls

seeded = settings(derandomize=True, deadline=None, database=None)
fractions = st.floats(0, 1)


def reasons(policy, confidence, raw=None, **evidence):
    confidence = np.array(confidence, dtype=float)
    raw = confidence if raw is None else np.array(raw, dtype=float)
    known = Evidence(confidence, raw, names=ClassOrCalls().names, **evidence)
    return [Reason(code) for code in decide(Policy(**policy), known)]


def test_each_threshold_belongs_to_the_band_above_it():
    found = reasons(
        {"low": 0.5, "high": 0.8}, [0.8, np.nextafter(0.8, 0), 0.5, np.nextafter(0.5, 0)]
    )
    assert found == [Reason.CONFIDENT, Reason.UNCERTAIN, Reason.UNCERTAIN, Reason.LOW_CONFIDENCE]


def test_zero_keeps_everything_and_never_keeps_nothing():
    assert reasons({"low": 0, "high": 0}, [0.0]) == [Reason.CONFIDENT]
    assert reasons({"low": 0, "high": "never"}, [1.0]) == [Reason.UNCERTAIN]
    assert reasons({"high": "never"}, [1.0]) == [Reason.LOW_CONFIDENCE]


@pytest.mark.parametrize(
    ("policy", "confidence", "evidence", "reason"),
    [
        ({}, np.nan, {}, Reason.NO_CONFIDENCE),
        ({}, np.inf, {}, Reason.NO_CONFIDENCE),
        ({}, 0.9, {"predictions": [None]}, Reason.EDGE_FAILED),
        ({}, 0.9, {"novel": np.array([True])}, Reason.NOVEL_INPUT),
        ({}, 0.9, {"flagged": np.array([True])}, Reason.EDGE_WARNING),
        ({"raw_ceiling": 0.95}, 0.9, {"raw": [0.99]}, Reason.ABOVE_CEILING),
        ({"min_margin": 0.2}, 0.55, {"margin": np.array([0.1])}, Reason.SMALL_MARGIN),
        ({"min_margin": 0.2}, 0.55, {"margin": np.array([0.4])}, Reason.CONFIDENT),
        ({"min_margin": 0.2}, 0.55, {}, Reason.SMALL_MARGIN),
        ({"min_margin": 0.2}, 0.65, {}, Reason.CONFIDENT),
        ({"always_escalate": [3]}, 0.9, {"predictions": [3]}, Reason.ALWAYS_ESCALATE),
        (
            {"always_escalate": ["pay"]},
            0.9,
            {"predictions": [[{"name": "pay"}]]},
            Reason.ALWAYS_ESCALATE,
        ),
        ({"always_escalate": ["pay"]}, 0.9, {"predictions": [[]]}, Reason.CONFIDENT),
        ({"high_by_class": {"good": 0.95}}, 0.9, {"predictions": ["good"]}, Reason.UNCERTAIN),
        ({"high_by_class": {"good": 0.95}}, 0.9, {"predictions": ["defect"]}, Reason.CONFIDENT),
    ],
)
def test_vetoes_apply_even_when_everything_is_kept(policy, confidence, evidence, reason):
    assert reasons({"low": 0, "high": 0, **policy}, [confidence], **evidence) == [reason]


@seeded
@given(st.lists(fractions | st.just(np.nan), min_size=1), fractions, fractions)
def test_rows_are_decided_by_the_table_and_alone(confidence, one, other):
    low, high = sorted([one, other])

    def by_the_table(value):
        if np.isnan(value):
            return Reason.NO_CONFIDENCE
        if value >= high:
            return Reason.CONFIDENT
        return Reason.UNCERTAIN if value >= low else Reason.LOW_CONFIDENCE

    assert reasons({"low": low, "high": high}, confidence) == [by_the_table(c) for c in confidence]


@seeded
@given(st.lists(st.tuples(fractions, st.booleans()), min_size=1), fractions, fractions, fractions)
def test_a_stricter_policy_never_keeps_more(rows, high, raise_by, margin):
    confidence, novel = map(np.array, zip(*rows, strict=True))
    loose = reasons({"high": high}, confidence)
    strict = reasons(
        {"high": min(1, high + raise_by), "min_margin": margin}, confidence, novel=novel
    )
    for before, after in zip(loose, strict, strict=True):
        assert after != Reason.CONFIDENT or before == Reason.CONFIDENT


def test_the_top_two_gap_matches_scipy():
    logits = np.random.default_rng(0).normal(0, 5, (200, 7))
    ordered = np.sort(softmax(logits, axis=1), axis=1)
    np.testing.assert_allclose(top_two_gap(logits), ordered[:, -1] - ordered[:, -2], atol=1e-12)
