import pytest

from keepgate.ledger.open import open_ledger
from keepgate.ledger.settings import LedgerSettings
from support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return f"sqlite:///{tmp_path}/ledger.db"


@pytest.fixture
def connect(url):
    """Opens the same new ledger as often as it is called, as replicas would."""
    opened = []

    def open_again(**options):
        opened.append(open_ledger(LedgerSettings(url=url), **options))
        return opened[-1]

    yield open_again
    for ledger in opened:
        ledger.close()


@pytest.fixture
def ledger(connect):
    return connect()
