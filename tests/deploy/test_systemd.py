import re
import shlex
import subprocess

import pytest

from keepgate_loadtest.bench.peers import free_ports, running
from support.demo import KEEPGATE
from support.deploy import DEPLOY, program, relocated
from support.gateway import write_config

UNIT = (DEPLOY / "systemd/keepgate.service").read_text()
INSTALLED = {"/opt/keepgate/bin/keepgate": KEEPGATE}


def complaints(folder, text):
    unit = folder / "keepgate.service"
    unit.write_text(relocated(text, INSTALLED))
    command = [program("systemd-analyze"), "verify", "--man=no", unit]
    done = subprocess.run(command, capture_output=True, text=True)
    # It only warns of an unknown key, and also reports on the machine's own units.
    return [line for line in done.stderr.splitlines() if "keepgate" in line]


def test_systemd_accepts_the_unit_and_would_not_a_misspelt_one(tmp_path):
    assert complaints(tmp_path, UNIT) == []
    assert complaints(tmp_path, UNIT.replace("DynamicUser", "DynamicUsr"))


@pytest.mark.slow
def test_the_unit_s_command_serves(tmp_path):
    [port] = free_ports(1)
    write_config(tmp_path / "keepgate.yaml", {"policy": {"high": 0.8}})
    line = re.search(r"^ExecStart=(.*)$", UNIT, re.MULTILINE)[1]
    places = {**INSTALLED, "/etc/keepgate": tmp_path, "8000": port}
    command = [relocated(each, places) for each in shlex.split(line)]
    with running(command, port, "/readyz", tmp_path):
        assert (tmp_path / "keepgate.db").exists()
