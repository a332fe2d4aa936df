"""Files that the release wrote open whole, and give the figures that it gave."""

import json
import shutil

import pytest

from released import figures
from released.compare import assert_kept, differences
from released.installation import body, until, write_config
from support.postgres import Postgres

# Request 127 was local_only.
AUDITED_IN_AN_OUTAGE = set(range(120, 135)) - {127}


def recorded(*path):
    return json.loads(figures.unpack(figures.FIXTURES.joinpath(*path)))


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def restore(request, tmp_path):
    def restore(name):
        server = request.getfixturevalue("postgres") if request.param == "postgres" else None
        release = recorded(name, f"{request.param}-figures.json.gz")
        return figures.restore(figures.FIXTURES / name, tmp_path, release["month"], server), release

    return restore


def correct(analysis):
    """The release offered config lines that missed their target."""
    band = analysis["report"]["band"]
    if "misses the target" in (band["config"] or ""):
        band["config"] = None
    return analysis


def point_figures(value):
    if isinstance(value, dict):
        bounds = {key for key in value if key.endswith(("_low", "_high")) or "noise" in key}
        return {key: point_figures(item) for key, item in value.items() if key not in bounds}
    return list(map(point_figures, value)) if isinstance(value, list) else value


@pytest.fixture
def model_folder(tmp_path):
    shutil.copytree(figures.FIXTURES / "model", tmp_path, dirs_exist_ok=True)
    shutil.copy(figures.HERE / "plugins" / "synthetic.py", tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", figures.LEDGERS)
def test_a_ledger_gives_the_same_figures_and_takes_new_labels(keepgate, restore, tmp_path, name):
    """Retention has thinned `pruned`, so only the monitor's checkpoint holds its figures."""
    config, release = restore(name)
    expected = release["figures"]
    expected["export after serving"] = expected["export before serving"]
    if "analysis" in expected:
        # These ledgers drift and lack drawn labels. The release's certificates and intervals
        # overlooked both, so only its point figures are expected.
        inferred = {"tune", "verdict", "band", "dips", "causes"}
        expected["analysis"] = point_figures(figures.without(expected["analysis"], inferred))
    assert_kept(expected, dict(figures.of_ledger(keepgate, tmp_path, config, release["relabel"])))


def test_audits_that_the_release_queued_are_answered(keepgate, restore, tmp_path):
    config, release = restore("tools")
    rows, shown = (release["figures"][part] for part in ("export before serving", "decisions"))
    queued = [
        (row["id"], row["input"]["cloud"])
        for row, decision in zip(rows, shown, strict=True)
        if int(row["key"][1:]) in AUDITED_IN_AN_OUTAGE
        and decision["outcome"] == "kept"
        and "cloud" in (row["input"] or {})
    ]
    assert 0 < len(queued) <= release["figures"]["gauges"]["keepgate_audits_queued"]
    with keepgate.serving(write_config(tmp_path, config | {"audit": {"rate": 1}})) as http:
        for decision, answer in queued:
            cloud = until(lambda: body(http.get(f"/v1/decisions/{decision}")).get("cloud"))  # noqa: B023
            assert cloud["prediction"] == answer


@pytest.mark.parametrize("name", figures.RECORDS)
def test_records_give_the_same_report_replay_and_tuning(keepgate, model_folder, name):
    found = figures.analyse(keepgate, model_folder / "keepgate.yaml", model_folder / name)
    assert_kept(correct(recorded("model", "figures.json.gz")["records"][name]), found)


@pytest.mark.parametrize("kind", figures.CALIBRATORS)
def test_a_calibrator_keeps_the_same_answers(keepgate, model_folder, kind):
    found = figures.of_calibrator(keepgate, model_folder, kind)
    assert_kept(recorded("model", "figures.json.gz")["calibrators"][kind], found)


def test_a_tuned_config_serves_the_same_replies(keepgate, model_folder):
    found = figures.of_served_model(keepgate, model_folder)
    assert_kept(recorded("model", "figures.json.gz")["served"], found)


def test_the_comparison_allows_additions_and_nothing_else():
    old = {"error": 0.25, "rows": [{"label": None}], "time": 1.8e9}
    assert not list(differences(old, old | {"rows": [{"label": None, "new": 1}], "new": 1}))
    changes = [
        {"error": 0.2501},
        {"error": None},
        {"rows": []},
        {"rows": [{}]},
        {"time": 1.8e9 + 1},
    ]
    for change in changes:
        assert list(differences(old, old | change)), change
