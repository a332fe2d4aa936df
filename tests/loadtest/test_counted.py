import pytest

from keepgate.core.errors import KeepgateError
from keepgate_loadtest.bench import peers
from keepgate_loadtest.bench.counted import post_each
from keepgate_loadtest.bench.rounds import ratio_cells
from keepgate_loadtest.bench.wrk import Burst


def test_a_ratio_is_the_median_of_the_rounds_own_and_faces_its_target_the_right_way():
    ours, theirs = ([Burst(x, x, x) for x in each] for each in ([10, 60, 90], [10, 20, 45]))
    assert ratio_cells("throughput", ours, theirs, 1.5) == "2.00 (1.00–3.00) | ≥ 1.5 | yes |"
    assert ratio_cells("p99", ours, theirs, 1.5) == "2.00 (1.00–3.00) | ≤ 1.5 | no |"


@pytest.mark.slow
def test_counted_load_waits_for_slow_replies_and_a_failure_voids_it(tmp_path):
    with peers.baseline("empty", tmp_path) as server:
        burst = post_each(f"{server.url}/cloud", [b"{}"] * 6, connections=4)
        assert burst.p50 >= 0.025 and burst.throughput <= 6 / 0.05
        with pytest.raises(KeepgateError, match="void"):
            post_each(f"{server.url}/not a path", [b"{}"], connections=1)
