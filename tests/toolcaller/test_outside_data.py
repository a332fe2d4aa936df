"""What `tune` says of real and synthetic confidences that cannot meet the goal."""

import os
from pathlib import Path

import pytest

from support.commands import keepgate

pytestmark = pytest.mark.skipif(
    "KEEPGATE_DATA" not in os.environ, reason="KEEPGATE_DATA is not set"
)
DATA = Path(os.environ.get("KEEPGATE_DATA", ""))
LUIS = ["--column", "confidence=predicted_node_score", "--column", "prediction=predicted_node"]


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("tool-pool-synthetic.csv", ["--max-escalation", 0.5], "cannot rank"),
        ("needle3-calls.csv", [], "cannot rank"),
        ("chatbots-luis.csv", LUIS, "too few rows"),
    ],
)
def test_nothing_is_certified_and_the_cause_is_named(name, flags, cause):
    ran = keepgate("tune", DATA / name, "--target", 0.05, *flags)
    assert ran.code == 3
    assert "cannot be met" in ran.out and cause in ran.out
