import sys

import pytest

from keepgate_loadtest.studies.faults.__main__ import draw_rounds, run
from keepgate_loadtest.studies.faults.rounds import CHANCES, Books, Round
from support.decisions import decision

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's prlimit")


@pytest.mark.slow
def test_mixed_faults_lose_nothing_that_was_promised(tmp_path):
    rounds = [*draw_rounds(8, seed=0), list(CHANCES), ["full disk"], []]
    figures, violations = run(rounds, 0, tmp_path)
    assert not any(violations.values()), violations
    assert (
        figures["labels acknowledged"] and figures["answered while the ledger failed, and stored"]
    )


def test_the_books_notice_each_kind_of_loss():
    books = Books(
        rounds=[
            Round(["kill", "lock"], {"committed": 1, "died": 3, "stored": 3}, trouble=2),
            Round(["lock"], {"counted": 5, "uncounted": 6}, trouble=4, counted=1),
        ],
        labelled={"stored": "dog"},
        unknown={"stored", "died"},
    )
    books.statuses["predict", 500] += 1
    assert list(books.audit({"stored": decision(id="stored")})[1].values()) == [1] * 5
