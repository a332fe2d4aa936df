"""What `tune --write` records, and what ends it. All records are synthetic."""

import pytest

from keepgate.config.load import load_config
from keepgate.config.rewrite import edit_config
from keepgate.data import prompt_contexts
from keepgate.data.read import read_records
from keepgate.offline.tune.goal import Goal
from keepgate.offline.tune.tune import tune
from support.commands import succeed, write_rows

CONFIG = "edge: {version: v1}\npolicy: {high: never}\ncloud: {url: 'http://127.0.0.1:9/a'}\n"
ROW = {"confidence": 0.9, "prediction": "a", "label": "a", "cloud_prediction": "a"}


def tuned(folder, *flags, rows=(ROW,) * 200):
    config, records = folder / "keepgate.yaml", write_rows(folder / "records.jsonl", rows)
    if not config.exists():
        config.write_text(CONFIG)
    succeed("tune", records, "--target", 0.05, "-c", config, "--write", *flags)
    return config


@pytest.mark.parametrize(
    ("key", "value", "part"),
    [
        ("policy.high", 1, "thresholds"),
        ("policy.raw_ceiling", 0.99, "vetoes"),
        ("guard.limit", 0.01, "goals"),
        ("calibrator", None, "calibrator"),
        ("cloud.url", "http://127.0.0.1:9/b", "cloud"),
    ],
)
def test_check_names_the_edit_that_ended_the_certificate(tmp_path, key, value, part):
    config = tuned(tmp_path, "--source", "cloud")
    assert "certified on 200 rows" in succeed("check", "-c", config).out
    config.write_bytes(edit_config(config.read_bytes(), config, {tuple(key.split(".")): value}))
    assert f"no longer certified: the {part} changed" in succeed("check", "-c", config).out


@pytest.mark.parametrize(("given", "rate"), [("", 0.05), ("rate: 0", 0.05), ("rate: 0.2", 0.2)])
def test_a_promise_about_the_cloud_is_audited(tmp_path, given, rate):
    config, records = tmp_path / "keepgate.yaml", write_rows(tmp_path / "r.jsonl", [ROW] * 200)
    config.write_text(f"{CONFIG}audit: {{{given}}}\n")
    ran = succeed("tune", records, "--target", 0.05, "--source", "cloud", "-c", config, "--write")
    assert load_config(config).audit.rate == rate
    assert ("audit.rate was 0" in ran.err) == (rate == 0.05)


def test_a_certificate_on_true_labels_outlives_a_change_of_cloud(tmp_path):
    config = tuned(tmp_path)
    config.write_text(config.read_text().replace("9/a", "9/b"))
    assert "certified on 200 rows" in succeed("check", "-c", config).out


def test_a_percentage_is_written_as_the_fraction_that_it_means(tmp_path):
    config = tuned(tmp_path, "--target", "2.9%")
    assert load_config(config).guard.limit == 0.029


def test_the_certificate_is_rolled_back_with_its_thresholds(tmp_path):
    tuned(tmp_path)
    config = tuned(tmp_path, rows=[ROW | {"confidence": 0.8}] * 300)
    succeed("rollback", "-c", config)
    assert "certified on 200 rows" in succeed("check", "-c", config).out
    succeed("rollback", "-c", config)
    assert "not certified" in succeed("check", "-c", config).out


def test_the_certificate_lists_the_contexts_of_its_rows(tmp_path):
    unrecorded = load_config(tuned(tmp_path)).certificate
    assert unrecorded.contexts == (None,)
    config = tuned(tmp_path, rows=[ROW | {"context": "00123456"}, ROW | {"context": None}] * 100)
    certificate = load_config(config).certificate
    assert certificate.contexts == ("00123456", None)


def test_many_fixed_prompts_do_not_cover_another(tmp_path):
    rows = [ROW | {"context": f"p{n % 101}"} for n in range(303)]
    certificate = load_config(tuned(tmp_path, rows=rows)).certificate
    assert set(certificate.contexts) == {f"p{n}" for n in range(101)}


def test_only_the_commonest_prompts_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_contexts, "MAX_CONTEXTS", 2)
    rows = [ROW | {"context": name} for name in "abbcc" * 50]
    certificate = load_config(tuned(tmp_path, rows=rows)).certificate
    assert (certificate.contexts, certificate.rows) == (("b", "c"), 200)


@pytest.mark.parametrize("turns", [1, 3])
def test_instructions_that_vary_with_every_conversation_are_covered_only_on_request(
    tmp_path, turns
):
    rows = [ROW | {"context": f"p{n // turns}", "episode": n // turns} for n in range(300)]
    config = tuned(tmp_path, rows=rows)
    assert load_config(config).certificate.contexts == ()
    config.write_bytes(
        edit_config(config.read_bytes(), config, {("certificate", "contexts"): "any"})
    )
    assert "certified on 300 rows" in succeed("check", "-c", config).out
    assert load_config(tuned(tmp_path, rows=rows[9:])).certificate.contexts == "any"
    fixed = [ROW | {"context": "fixed"}] * 200
    assert load_config(tuned(tmp_path, rows=fixed)).certificate.contexts == ("fixed",)


@pytest.mark.parametrize(("task", "noted"), [(", task: text", True), ("", False)])
def test_records_without_contexts_are_noted_where_requests_have_prompts(tmp_path, task, noted):
    config, records = tmp_path / "keepgate.yaml", write_rows(tmp_path / "r.jsonl", [ROW] * 200)
    config.write_text(CONFIG.replace("v1", f"v1{task}"))
    ran = succeed("tune", records, "--target", 0.05, "-c", config, "--write")
    assert ("no `context` column" in ran.err) == noted


def test_rows_of_one_off_prompts_do_not_vouch_for_the_prompt_that_is_served(tmp_path):
    fixed = [ROW | {"context": "fixed", "label": "a" if n % 10 else "b"} for n in range(200)]
    one_off = [ROW | {"context": f"p{n}"} for n in range(1000)]
    records = write_rows(tmp_path / "records.jsonl", fixed + one_off)
    result = tune(read_records(records), Goal(0.05))
    assert (result.policy, result.rows, result.contexts) == (None, 200, {"fixed"})
    assert "will escalate" in result.warnings[0]
