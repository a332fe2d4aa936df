"""A real PostgreSQL in a temporary folder, on loopback."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from keepgate_loadtest.bench.peers import free_ports

PASSWORD = "s3cret-Hunter2"


def _programs():
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    if not any(found):
        pytest.skip("PostgreSQL is not installed")
    return Path(next(filter(None, found))).parent


class Postgres:
    def __init__(self):
        pytest.importorskip("psycopg")
        self._bin, self.port, self._names = _programs(), free_ports(1)[0], itertools.count()
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="keepgate-pg-"))
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run(
            "initdb", "-U", "kg", "-A", "scram-sha-256", "--pwfile=password", "-N", "-E", "UTF8"
        )
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.crash()
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments):
        command = [self._bin / program, "-D", self._folder / "data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, capture_output=True)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        # Only processes die in these tests, never the machine.
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", options + " -c fsync=off")

    def crash(self):
        self._run("pg_ctl", "stop", "-w", "-m", "immediate")

    @contextlib.contextmanager
    def frozen(self, url):
        """Stop the processes that serve keepgate's connections, leaving their sockets open."""
        query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'keepgate'"
        pids = [pid for (pid,) in self.sql(url, query + " AND datname = current_database()")]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)

    def url(self, database, password=PASSWORD):
        return (
            f"postgresql://kg{':' + password if password else ''}@127.0.0.1:{self.port}/{database}"
        )

    def sql(self, url, statement):
        import psycopg

        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        name = f"ledger{next(self._names)}"
        self.sql(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name)
