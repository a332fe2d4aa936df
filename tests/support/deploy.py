"""Runs the files in deploy/ without containers: real programs, on loopback."""

import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from ruamel.yaml import YAML

from keepgate_loadtest.bench.peers import free_ports, running

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def read_yaml(path):
    return YAML(typ="safe").load(path)


def relocated(text, places):
    """The text with each path or address swapped for its stand-in, in one pass."""
    pattern = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    return re.sub(pattern, lambda found: str(places[found[0]]), text)


def query(url, expression):
    """An instant query's result, as (labels, value) pairs."""
    reply = httpx.get(f"{url}/api/v1/query", params={"query": expression}, trust_env=False).json()
    assert reply["status"] == "success", reply
    return [(each["metric"], float(each["value"][1])) for each in reply["data"]["result"]]


@contextmanager
def prometheus(folder, config, *flags, port=None):
    """Yields its URL. The data goes under the folder."""
    port = port or free_ports(1)[0]
    folder.mkdir(exist_ok=True)
    write = folder / "prometheus.yml"
    YAML().dump(config, write)
    command = [program("prometheus"), f"--config.file={write}", *flags]
    if "agent" not in " ".join(flags):
        command.append("--storage.tsdb.path=data")
    with running(
        [*command, f"--web.listen-address=127.0.0.1:{port}"], port, "/-/ready", folder
    ) as peer:
        yield peer.url
