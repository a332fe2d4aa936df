import numpy as np
import pytest

from keepgate_loadtest.studies import chat_replay


@pytest.mark.slow
def test_the_replay_keeps_and_saves_what_synthetic_rows_imply(tmp_path, monkeypatch):
    """The 8B model is sure of the rows that it gets right, and the 1B model knows nothing."""
    monkeypatch.setattr(chat_replay, "SIZES", ("1b", "8b"))
    monkeypatch.setattr(chat_replay, "TARGETS", (0.1,))
    draw, rows = np.random.default_rng(0), []
    for right in draw.random(300) < 0.6:
        sure = {"1b": draw.random(), "8b": 0.95 if right else 0.2, "405b": 1}
        rows.append(row := {"question": "?"})
        for size, cost in ("1b", 1), ("8b", 1), ("405b", 10):
            row |= {f"answer_{size}": "A", f"confidence_{size}": sure[size], f"cost_{size}": cost}
            row[f"correct_{size}"] = int(right or size == "405b")
    found = chat_replay.study(rows, tmp_path)
    assert found["1b", 0.1] is None
    figures = found["8b", 0.1]
    assert (figures["kept"], figures["kept error"]) == (pytest.approx(0.6, abs=0.12), 0)
    assert figures["saved"] == pytest.approx(figures["kept"] - 0.1)
