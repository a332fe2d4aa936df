"""Signs that kept requests with no `episode` are not independent."""

from keepgate.core.decision import Decision
from keepgate_calibrators.bursts import errors_cluster
from keepgate_calibrators.intervals import group_products
from keepgate_calibrators.scores import Floats

NEIGHBOURS = 16
"""Labels come in any order, so runs are sought within fixed spans of this many decisions."""
_MIN_INFLATION = 1.5


def input_fingerprint(decision: Decision) -> int | None:
    """A number that is equal for equal inputs. With no input, a precise confidence stands in."""
    if decision.fingerprint is not None:
        return decision.fingerprint
    millionths = int((decision.raw_confidence or 0) * 1e6 + 0.5)
    return -millionths if millionths % 1000 else None


def errors_come_in_runs(counts: list[float], spans: Floats) -> bool:
    """Whether errors cluster, given the counts of labels and errors, in all and in each span."""
    labels, wrong = counts
    if not 1.5 < wrong < labels - 1.5:
        return False
    rate, squares = wrong / labels, group_products(spans)
    inflation = float([-rate, 1] @ squares @ [-rate, 1]) / (wrong * (1 - rate))
    expected = rate**2 * max(float(squares[0, 0]) - labels, 0) / 2
    pairs = expected + (inflation - 1) * wrong * (1 - rate) / 2
    return inflation > _MIN_INFLATION and errors_cluster(pairs, expected, wrong)
