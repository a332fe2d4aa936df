"""Which rows `export`, `tune` and `learn` take as evidence. All traffic is synthetic."""

import time
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pytest

from keepgate.cloud.version import cloud_version
from keepgate.config.load import load_config
from keepgate.data.episodes import with_episodes
from keepgate.data.read import read_records
from keepgate.offline.tune.fit import FitOptions
from keepgate.offline.tune.goal import Goal
from keepgate.offline.tune.sample import TuningSample
from keepgate.offline.tune.tune import tune
from keepgate_loadtest.studies import episodes as study
from keepgate_loadtest.studies.bad_worlds import learn as learn_column
from keepgate_loadtest.studies.bad_worlds import tune as tune_column
from keepgate_loadtest.studies.bad_worlds.worlds import WORLDS
from records.test_export import Served, reviewed, tuned
from support.commands import refusal, succeed
from support.decisions import decision, sqlite_ledger
from support.gateway import Gateway, eventually, own
from support.synthetic import honest_confidence, overconfident, records_of, save

ASKED = {"outcome": "escalated", "reason": "low_confidence", "cloud_chance": 1, "cloud_drawn": True}
CLOUD = ("--source", "cloud")


@pytest.fixture
def served(tmp_path):
    return Served(tmp_path)


def interleave(served, *kinds):
    """Decisions of each (count, fields), in a random order."""
    every = [fields for count, fields in kinds for _ in range(count)]
    order = np.random.default_rng(0).permutation(len(every))
    made = [decision(edge_version=served.version, **ASKED | every[row]) for row in order]
    with closing(sqlite_ledger(served.folder / "keepgate.db")) as ledger:
        ledger.append(made)


@pytest.mark.parametrize(
    ("fields", "excused"),
    [
        ({"cloud_failure": "cloud_bad_prediction"}, False),
        ({"cloud_failure": "cloud_rejected"}, False),
        ({"audit_failure": "cloud_timeout"}, False),
        ({"local_only": True, "cloud_chance": 0, "cloud_drawn": False}, False),
        ({"cloud_failure": "cloud_unreachable"}, True),
    ],
)
def test_only_an_outage_excuses_a_missing_cloud_answer(served, fields, excused):
    served.configure(review={"missing": "random"})
    interleave(served, (900, {"cloud_prediction": "cat"}), (100, fields))
    assert tuned(served.export(), *CLOUD, "-c", served.config)["feasible"] == excused
    weights = [float(row["cloud_weight"]) for row in served.rows() if row["cloud_prediction"]]
    assert sum(weights) == pytest.approx(1000 if excused else 900)


def test_another_clouds_answers_do_not_count(served):
    def use(url):
        served.configure(cloud={"url": url})
        return cloud_version(load_config(served.config).cloud)

    served.add(300, cloud_prediction="cat", cloud_version=use("http://127.0.0.1:9/a"), **ASKED)
    flags = (*CLOUD, "-c", served.config)
    assert tuned(served.export(), *flags)["feasible"]
    new = use("http://127.0.0.1:9/b")
    assert "another cloud" in refusal("tune", served.export(), "--target", 0.05, *flags)
    served.add(20, cloud_prediction="cat", cloud_version=new, **ASKED)
    assert tuned(served.export(), *flags)["rows"] == tuned(served.export(), *CLOUD)["rows"] == 20


def test_rows_that_share_a_cached_answer_are_one_piece_of_evidence(served):
    shared = {"cloud_prediction": "cat", "cached": True, "context": "c1"}
    interleave(served, *((50, shared | {"cache_source": f"id{n}"}) for n in range(20)))
    result = tuned(served.export(), *CLOUD)
    assert (result["feasible"], result["tested_episodes"]) == (False, 20)
    assert {(row["cached"], row["context"]) for row in served.rows()} == {("1", "c1")}


@pytest.mark.parametrize(("after", "feasible"), [(0.1, False), (0.035, True)])
def test_clean_rows_cannot_vouch_for_drifted_ones(tmp_path, after, feasible):
    random, row = np.random.default_rng(0), np.arange(9500)
    correct = random.random(9500) > np.where(row < 7000, 0.005, after)
    confidence = random.uniform(0.8, 1, 9500)
    result = tuned(save(tmp_path, confidence=confidence, correct=correct, time=row))
    assert result["feasible"] == feasible
    assert result["rows"] == pytest.approx(2500, abs=250)
    assert "got worse" in result["warnings"][0]


@pytest.mark.slow
def test_rows_from_before_an_alarm_are_left_out(tmp_path):
    settings = {"edge": {"version": "v1"}, "policy": {"high": 0.6}, "guard": {"limit": 0.05}}
    with Gateway(tmp_path, settings) as gateway:
        for wrong in [0] * 6 + [30]:
            replies = gateway.batch([own("a", 0.9)] * 100)
            labels = ["b" if row % 3 == 0 and row < 3 * wrong else "a" for row in range(100)]
            gateway.feedback(
                [{"id": r["id"], "label": y} for r, y in zip(replies, labels, strict=True)]
            )

        def marked():
            succeed("export", "-c", gateway.config, "--since", "7d", "-o", tmp_path / "r.csv")
            return read_records(tmp_path / "r.csv").numbers("before_alarm")

        eventually(lambda: marked() is not None)
        assert 500 <= marked().sum() <= 650
    result = tuned(tmp_path / "r.csv")
    assert not result["feasible"] and "rows from before the change" in result["warnings"][0]


def test_since_takes_a_time(served):
    reviewed(served, wrong=np.zeros(100), labelled=np.ones(100))
    served.add(3, time=time.time() - 7200)
    start = datetime.fromtimestamp(time.time() - 3600, UTC).isoformat()
    assert len(served.rows("--since", start)) == 100
    assert len(served.rows("--since", "2020-01-01")) == 103
    assert "2026-03-01T14:30" in refusal("export", "-c", served.config, "--since", "03-01")


def test_a_miss_goal_is_refused_beside_another_spelling_of_its_class(tmp_path):
    said = ["good"] * 1000 + ["defect"] * 300 + ["good"] * 100
    label = said[:1300] + ["Defect"] * 100
    records = save(tmp_path, confidence=[0.9] * 1400, prediction=said, label=label)
    error = refusal("tune", records, "--target", 0.1, "--max-miss", "defect=0.05")
    assert "'defect'" in error and "'Defect'" in error


def test_a_prediction_that_is_spelt_unlike_its_label_is_noted(tmp_path):
    records = save(tmp_path, confidence=[0.9] * 2, prediction=["cat", "Cat"], label=["cat"] * 2)
    assert "1 of 2 rows count as wrong" in read_records(records).notes[0]


def test_tries_are_counted_with_a_config_and_explained_without(tmp_path, served):
    def run(rows, *flags):
        correct = np.arange(rows) % 25 != 0
        return tuned(save(tmp_path, confidence=[0.9] * rows, correct=correct), *flags)

    assert "To try again safely" in run(300)["warnings"][0]
    flags = ("-c", served.config)
    first = run(300, *flags)
    assert first["warnings"] == run(300, *flags)["warnings"] == []
    assert run(first["rows_needed"], *flags)["feasible"]
    assert run(1500)["feasible"] and not (second := run(1500, *flags))["feasible"]
    assert all(each in second["warnings"][0] for each in ("try 2", "6.25%", "--level 0.96."))
    assert "try 3" in run(10_000, *flags, "--write")["warnings"][0]
    assert run(1500, *flags)["feasible"]


def test_more_rows_never_leave_fewer_to_certify(tmp_path):
    def certifying(records, rows):
        sample = TuningSample.of(records.take(np.arange(rows)))
        return len(sample.split(FitOptions().pilot_share(sample))[1])

    confidence, correct = honest_confidence(4000)
    plain = records_of(tmp_path, confidence=confidence, correct=correct)
    assert [certifying(plain, rows) for rows in (999, 1000, 4000)] == [999, 1000, 4000]
    logits, labels = overconfident(4000)
    rich = records_of(tmp_path, logits=logits, label=labels)
    counts = [certifying(rich, rows) for rows in range(900, 4001, 100)]
    assert counts == sorted(counts) and counts[-1] == 3000


@pytest.mark.parametrize("jitter", [0, 1e-7])
def test_episodes_of_many_sources_that_take_turns_are_noticed(jitter):
    random = np.random.default_rng(0)
    traffic = next(each for each in WORLDS if each.name == "interleaved").traffic(random, 6000)
    rows = study.Sample(traffic.confidence + jitter * random.random(6000), traffic.wrong, None)
    records, warning = with_episodes(rows.records(declared=False))
    assert "not independent" in warning
    assert len(set(records.episode)) < 1.05 * len(set(traffic.input))


@pytest.mark.slow
@pytest.mark.parametrize("spread", study.SPREADS)
def test_sources_that_take_turns_and_never_repeat_an_input_seldom_break_a_certificate(spread):
    assert study.broken_taking_turns(1000, spread, 200) <= 0.05


@pytest.mark.parametrize("seed", range(5))
def test_a_rescale_on_the_certifying_rows_keeps_the_same_answers(tmp_path, seed):
    confidence, correct = honest_confidence(1000, seed=seed)
    records = records_of(tmp_path, confidence=confidence, correct=correct)
    rescaled, plain = (
        tune(records, Goal(0.2), FitOptions(kind, calibrated=True)) for kind in ("beta", "none")
    )
    assert rescaled.figures == plain.figures is not None


@pytest.mark.slow
@pytest.mark.parametrize("column", [tune_column, learn_column])
@pytest.mark.parametrize("world", WORLDS, ids=lambda world: world.name)
def test_the_bad_worlds(column, world):
    yes = sum(column.says_yes(world, seed) for seed in range(40))
    assert yes <= 5 if world.broken else yes >= 20
