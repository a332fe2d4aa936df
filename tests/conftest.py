import os
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Test processes run side by side; a thread pool in each would only fight for the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The studies are not in the wheel, and the processes that tests start must find them too.
_paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1] / "loadtest")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))


@pytest.fixture(autouse=True)
def own_working_folder():
    """A config that names no ledger would share one with other tests, in the checkout."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, chdir(folder):
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--slow", action="store_true", help="also run long simulations and fault tests"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if "slow" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="long test; run with --slow"))
