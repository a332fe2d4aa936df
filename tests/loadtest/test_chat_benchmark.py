import subprocess
import sys

import pytest

from support.peers import peer


@pytest.mark.slow
def test_the_chat_benchmark_runs_every_way():
    environment = peer("litellm", "litellm").parents[1]
    command = [sys.executable, "-m", "keepgate_loadtest.studies.chat", environment]
    command += ["--rounds", "2", "--streams", "5", "--tokens", "3", "--waves", "1"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    rows = [line.split("|")[1].strip() for line in ran.stdout.splitlines() if line[:2] == "| "]
    ways = ("nothing", "LiteLLM", "keepgate, kept", "keepgate, escalated")
    assert [sum(row.startswith(way) for row in rows) for way in ways] == [2, 3, 1, 2]
