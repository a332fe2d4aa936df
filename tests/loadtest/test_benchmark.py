import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from keepgate_loadtest.studies.serving import TARGETS

MLSERVER = Path(os.environ.get("KEEPGATE_PEERS", "")) / "mlserver"


@pytest.mark.slow
@pytest.mark.skipif(
    not (MLSERVER.exists() and shutil.which("wrk")),
    reason="needs wrk, and MLServer in KEEPGATE_PEERS",
)
def test_the_benchmark_reports_every_target():
    command = [sys.executable, "-m", "keepgate_loadtest.studies.serving", MLSERVER]
    run = subprocess.run(
        [*command, "--rounds", "1", "--seconds", "1"], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    verdicts = [line for line in run.stdout.splitlines() if line.endswith(("| yes |", "| no |"))]
    assert len(verdicts) == len(TARGETS) + 4
