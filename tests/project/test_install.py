"""The project as a newcomer gets it: built, installed, and run from another folder."""

import shutil
import subprocess
from pathlib import Path

import pytest

from support.demo import running_demo

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("uv"), reason="uv is not installed"),
]


def demo_runs_after_installing(requirement, folder):
    environment = folder / "environment"
    subprocess.run(["uv", "venv", "--quiet", environment], cwd=folder, check=True)
    install = ["uv", "pip", "install", "--quiet", "--python", environment]
    subprocess.run([*install, "-c", ROOT / "constraints.txt", requirement], cwd=folder, check=True)
    with running_demo(folder, command=environment / "bin" / "keepgate") as demo:
        demo.wait_for(r"escalated \d+%.*kept error [\d.]+%")
        return demo.press_ctrl_c() == 0


def test_the_wheel_is_small_and_whole(tmp_path):
    subprocess.run(["uv", "build", "--quiet", "--wheel", "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 10_000_000
    assert demo_runs_after_installing(wheel, tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_it_installs_from_a_git_url(tmp_path):
    assert demo_runs_after_installing(f"keepgate @ git+{ROOT.as_uri()}", tmp_path)
