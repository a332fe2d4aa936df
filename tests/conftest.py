import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Test processes run side by side; a thread pool in each would only fight for the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--slow", action="store_true", help="also run long simulations and fault tests"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if "slow" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="long test; run with --slow"))
