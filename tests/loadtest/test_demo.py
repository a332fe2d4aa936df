import json
import re
import shutil
import socket
import subprocess
from types import SimpleNamespace

import httpx
import pytest

from keepgate.config.load import load_config
from keepgate_loadtest.demo import certified, runner
from keepgate_loadtest.demo.autopilot import AutopilotDemo
from keepgate_loadtest.studies import end_to_end
from keepgate_models.bundled import FASHION_LABELS, fashion_input, fashion_test_sample
from keepgate_models.fashion import DEBIAN_FOLDER, load_fashion
from support.demo import running_demo
from support.gateway import eventually


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def cloud_port(demo):
    return int(demo.wait_for(r"Cloud +http://127.0.0.1:(\d+)")[1])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_demo_shows_figures_its_curl_line_works_and_ctrl_c_leaves_nothing(tmp_path):
    with running_demo(tmp_path, "--certified") as demo:
        demo.wait_for(r"kept \d+%, escalated \d+%.*kept error [\d.]+% \(.*ECE [\d.]+%")
        pasted = subprocess.check_output(demo.wait_for(r"curl .*")[0], shell=True, cwd="/")
        assert json.loads(pasted)["prediction"] == FASHION_LABELS[fashion_test_sample()[1][0]]

        httpx.put(f"{demo.url}/demo/traffic/cloud-down", trust_env=False).raise_for_status()
        demo.wait_for(r"fallback \d+%")
        assert not listening(cloud_port(demo))
        httpx.put(f"{demo.url}/demo/traffic/clean", trust_env=False).raise_for_status()
        eventually(lambda: listening(cloud_port(demo)), 120)

        assert demo.press_ctrl_c() == 0
        assert not listening(cloud_port(demo))
        assert "Traceback" not in demo.output
        assert not list(tmp_path.glob("keepgate-demo-*"))


@pytest.mark.slow
def test_the_cloud_does_not_outlive_a_killed_demo(tmp_path):
    with running_demo(tmp_path) as demo:
        assert listening(cloud_port(demo))
        demo.process.kill()
        demo.process.wait()
        eventually(lambda: not listening(cloud_port(demo)))


@pytest.mark.slow
def test_autopilot_comes_to_keep_most_and_holds_its_budget_through_the_drift(tmp_path):
    with running_demo(tmp_path) as demo:
        demo.wait_for(r"(?s)Traffic is now: rotated(.*?now keeping){4}", 240)
        note = httpx.get(f"{demo.url}/demo/traffic", trust_env=False).json()["note"]
    before = demo.output.partition("Traffic is now")[0]
    kept = list(map(int, re.findall(r"now keeping +(\d+)%", before)))
    assert kept[0] < 20 and max(kept) > 50
    assert 0 < float(re.search(r"never over ([\d.]+)%", note)[1]) <= 5
    assert "not truth" in before


def test_the_real_share_counts_kept_answers_that_differ_and_no_fallback(tmp_path):
    demo = AutopilotDemo(tmp_path, "http://127.0.0.1:1")
    pixels, labels = fashion_test_sample()
    right = FASHION_LABELS[labels[0]]
    served = [("escalated", right), ("kept", "bag"), ("kept", right), ("kept", right)]
    replies = [SimpleNamespace(outcome=o, prediction=p) for o, p in [*served, ("fallback", "bag")]]
    demo.observe([fashion_input(pixels[0])] * 5, replies)
    assert "25.00% differ so far, and never over 50.00%" in demo.note()


def test_the_certified_demo_learns_after_the_rotated_images_and_names_its_teacher(tmp_path, capsys):
    demo = certified.CertifiedDemo(tmp_path, None)
    config = demo.config
    for scenario, learns in (("blurred", False), ("rotated", True)):
        demo.switch(scenario)
        demo.observe([[]] * certified.LEARNS_AFTER, [])
        assert (load_config(config).learn is not None) == learns
    assert load_config(config).guard.source == "truth"
    assert "true labels, not the cloud" in capsys.readouterr().out


def test_the_demo_outlives_figures_that_are_being_rebuilt():
    assert "rebuilt" in runner.figures_line({"decisions": {"kept": None}, "sources": {"truth": {}}})


def assert_metrics_agree(result):
    for name, exported in result["metrics"].items():
        assert exported == pytest.approx(result["counted"][name], abs=1e-9)


@pytest.mark.slow
def test_metrics_agree_with_an_independent_count():
    images, labels = fashion_test_sample()
    result = end_to_end.run(images[:1000], labels[:1000])
    assert_metrics_agree(result)
    assert result["counted"]["accuracy"] > result["counted"]["edge_accuracy"]


@pytest.mark.slow
@pytest.mark.skipif(not DEBIAN_FOLDER.exists(), reason="dataset-fashion-mnist is not installed")
def test_the_shipped_config_meets_its_budget_on_the_whole_test_set():
    test = load_fashion().test
    result = end_to_end.run(test.images, test.labels)
    assert_metrics_agree(result)
    assert result["counted"]["kept"] >= 0.74
    assert result["counted"]["kept_error"] <= 0.05
    assert result["counted"]["accuracy"] >= 0.91
