import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from keepgate.core.decision import Label
from keepgate.core.errors import ConfigError, Unavailable
from keepgate.ledger.open import open_ledger
from keepgate.ledger.settings import LedgerSettings
from keepgate_loadtest.bench.peers import free_ports
from support.decisions import add_labels, decision
from support.postgres import PASSWORD


def opened(url, **settings):
    return closing(open_ledger(LedgerSettings(url=url, **settings)))


def eventually_append(ledger, made):
    deadline = time.monotonic() + 60
    while True:
        try:
            return ledger.append([made])
        except Unavailable:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_replicas_that_start_together_make_one_ledger(postgres):
    def start(url):
        with opened(url) as ledger:
            return ledger.name

    with ThreadPoolExecutor(4) as pool:
        names = set(pool.map(start, [postgres.new_database()] * 4))
    assert len(names) == 1 and names != {""}


@pytest.mark.slow
def test_it_outlives_a_crash_and_can_start_during_one(postgres):
    url = postgres.new_database()
    with opened(url) as busy, opened(url) as idle:
        idle.append([before := decision()])
        postgres.crash()
        try:
            with pytest.raises(Unavailable):
                add_labels(busy, [Label(id=before.id, label="dog")])
            late = open_ledger(LedgerSettings(url=url))
        finally:
            postgres.start()
        idle.append([decision()])
        with closing(late):
            for ledger in (busy, late):
                eventually_append(ledger, decision())
            assert (len(list(late.scan())), late.name) == (4, idle.name)


@pytest.mark.slow
def test_a_frozen_server_fails_calls_instead_of_hanging_them(postgres):
    url = postgres.new_database()
    with opened(url) as ledger:
        ledger.append([decision()])
        with postgres.frozen(url), pytest.raises(Unavailable):
            ledger.append([decision()])
        eventually_append(ledger, decision())


def test_dropped_tables_begin_a_new_ledger(postgres):
    url = postgres.new_database()
    with opened(url) as ledger:
        ledger.append([decision()])
        name = ledger.name
        postgres.sql(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        eventually_append(ledger, made := decision())
        assert list(ledger.scan()) == [made] and ledger.name != name


def test_a_newer_schema_is_refused(postgres):
    url = postgres.new_database()
    with opened(url):
        postgres.sql(url, "UPDATE keepgate_meta SET version = 99")
    with pytest.raises(ConfigError, match=r"schema 99.*upgrade keepgate"):
        opened(url)


def test_the_password_may_come_from_the_environment_or_a_file(postgres, tmp_path, monkeypatch):
    url = postgres.new_database().replace(f":{PASSWORD}", "")
    (tmp_path / "password").write_text(PASSWORD + "\r\n")
    for source in ({"password_env": "LEDGER_PW"}, {"password_file": tmp_path / "absent"}, {}):
        with pytest.raises(ConfigError, match="password"):
            opened(url, **source)
    monkeypatch.setenv("LEDGER_PW", PASSWORD)
    for source in ({"password_env": "LEDGER_PW"}, {"password_file": tmp_path / "password"}):
        with opened(url, **source) as ledger:
            ledger.append([decision()])


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://kg:Hunter3@127.0.0.1:{port}/postgres",
        "postgresql://kg:s3cret-Hunter2@127.0.0.1:{port}/absent",
        "postgresql://kg:Hunter3@127.0.0.1:{closed}/postgres",
        "postgresql://kg@127.0.0.1:{port}/postgres?password=Hunter3",
        "postgresql://kg:a@Hunter3@127.0.0.1:{port}/postgres",
        "postgresql://kg:Hunter3/a@127.0.0.1:{port}/postgres",
        "postgresql://kg:Hunter3%zz@127.0.0.1:{port}/postgres",
        "postgresql://kg:Hunter3@[::1/postgres",
        "postgresql+psycopg://kg:Hunter3@127.0.0.1:{port}/postgres",
    ],
)
def test_no_error_or_log_quotes_the_password(postgres, caplog, url):
    caplog.set_level("INFO")
    url = url.format(port=postgres.port, closed=free_ports(1)[0])
    with pytest.raises((ValueError, ConfigError, Unavailable)) as caught, opened(url) as ledger:
        assert "Hunter" not in repr(LedgerSettings(url=url))
        ledger.get("x")
    assert "Hunter" not in "".join(traceback.format_exception(caught.value)) + caplog.text
