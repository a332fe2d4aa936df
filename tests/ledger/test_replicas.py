"""Three gateways behind HAProxy on one PostgreSQL."""

import shutil
import signal
from contextlib import ExitStack, closing

import pytest

from keepgate.ledger.open import open_ledger
from keepgate.ledger.settings import LedgerSettings
from keepgate_loadtest.bench.peers import free_ports, running
from support.gateway import Gateway, eventually, own
from support.load import Callers
from support.monitoring import flat
from support.postgres import PASSWORD

POLICY = {"policy": {"low": 0.5, "high": 0.8}}
HAPROXY = """
defaults
    mode http
    timeout connect 5s
    timeout client 60s
    timeout server 60s
    retries 3
    option redispatch 1
listen keepgate
    bind 127.0.0.1:{port}
    balance roundrobin
    option httpchk GET /readyz
"""


def haproxy(replicas, folder):
    program = shutil.which("haproxy") or shutil.which("haproxy", path="/usr/sbin")
    if program is None:
        pytest.skip("HAProxy is not installed")
    [port] = free_ports(1)
    servers = [f"    server r{each.port} 127.0.0.1:{each.port} check\n" for each in replicas]
    (folder / "haproxy.cfg").write_text(HAPROXY.format(port=port) + "".join(servers))
    return running([program, "-db", "-f", "haproxy.cfg"], port, "/readyz", folder)


def figures(gateway):
    eventually(lambda: gateway.stats()["window"]["status"] == "current")
    stats = flat({key: gateway.stats()[key] for key in ("decisions", "sources", "slices")})
    return {k: v for k, v in stats.items() if k[-1] not in ("last_label_time", "mean_label_delay")}


def replay(gateway, decisions):
    for start in range(0, len(decisions), 100):
        part = decisions[start : start + 100]
        gateway.batch([own("cat", d.raw_confidence, slice=d.slice, key=d.id) for d in part])
        gateway.feedback([{"key": d.id, "label": d.label} for d in part if d.label is not None])


@pytest.mark.slow
def test_a_killed_replica_and_a_crashed_database_lose_no_decision_or_label(postgres, tmp_path):
    url = postgres.new_database()
    config = POLICY | {"ledger": {"url": url, "timeout": "30s"}}
    with ExitStack() as stack:
        replicas = [stack.enter_context(Gateway(tmp_path / name, config)) for name in "abc"]
        balancer = stack.enter_context(haproxy(replicas, tmp_path))
        with Callers(balancer.url) as callers:
            callers.wait_for_more_labels(200)
            replicas[0].stop(signal.SIGKILL)
            callers.wait_for_more_labels(200)
            postgres.crash()
            try:
                eventually(lambda: all(r.metric("keepgate_ledger_up") == 0 for r in replicas[1:]))
                answered = len(callers.answered)
                eventually(lambda: len(callers.answered) > answered + 30)
                label = {"id": next(iter(callers.answered)), "label": "cat"}
                assert replicas[1].http.post("/v1/feedback", json=label).status_code == 503
                replicas[0].start()
            finally:
                postgres.start()
            callers.wait_for_more_labels(200)
            eventually(lambda: all(r.metric("keepgate_ledger_up") == 1 for r in replicas))

        eventually(lambda: not any(r.metric("keepgate_ledger_held_decisions") for r in replicas))
        with closing(open_ledger(LedgerSettings(url=url), read_only=True)) as ledger:
            stored = {each.id: each for each in ledger.scan()}
        assert {id: stored[id].label for id in callers.labelled} == callers.labelled
        unrecorded = sum(r.metric("keepgate_unrecorded_decisions_total") for r in replicas)
        missing = len(callers.answered.keys() - stored.keys())
        print(f"{len(callers.labelled)} labels, {len(stored)} decisions, {missing} unrecorded")
        assert missing == unrecorded == 0

        single = stack.enter_context(Gateway(tmp_path / "single", POLICY))
        replay(single, list(stored.values()))
        expected = figures(single)
        assert expected["sources", "truth", "labels"] >= 600
        for replica in replicas:
            assert figures(replica) == pytest.approx(expected, abs=1e-8)
            assert PASSWORD not in replica.log + replica.http.get("/v1/stats").text
        assert len({replica.stats()["window"]["ledger"] for replica in replicas}) == 1
