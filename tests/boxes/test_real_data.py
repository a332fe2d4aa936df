"""Recorded detections of PASCAL VOC 2007, on frames that `tune` did not see."""

import json
import os
from pathlib import Path

import pytest

from keepgate_loadtest.studies.boxes import run


@pytest.mark.skipif("KEEPGATE_DATA" not in os.environ, reason="KEEPGATE_DATA is not set")
def test_presence_of_a_person_keeps_most_frames_within_the_budget():
    lines = Path(os.environ["KEEPGATE_DATA"], "voc2007-detections.jsonl").read_text().splitlines()
    found = run(list(map(json.loads, lines)), {"classes": ["person"]}, 0.08)
    assert found["kept"] >= 0.8 and found["kept_error"] <= 0.08
    assert found["together"] > found["small"]
