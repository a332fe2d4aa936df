"""Fleet figures and pushed metrics, with real gateways and real Prometheus processes."""

from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from keepgate_calibrators import ece
from keepgate_loadtest.bench.peers import free_ports
from support.deploy import DEPLOY, output_of, program, prometheus, query, read_yaml
from support.gateway import Gateway, eventually, own, samples

pytestmark = pytest.mark.slow

CONFIG = {"policy": {"high": 0.5}}
FAST = {"scrape_interval": "1s", "evaluation_interval": "1s"}


def send(gateway, count, confidence, wrong):
    replies = gateway.batch([own("cat", confidence)] * count)
    labels = ["dog"] * wrong + ["cat"] * (count - wrong)
    gateway.feedback([{"id": r["id"], "label": t} for r, t in zip(replies, labels, strict=True)])


def test_a_fleet_s_figures_count_a_shared_ledger_once(tmp_path):
    with Gateway(tmp_path / "a", CONFIG) as shared, Gateway(tmp_path / "b", CONFIG) as alone:
        # Synthetic: one is overconfident and the other underconfident, in the same bin.
        send(shared, 100, 0.9, wrong=30)
        send(alone, 300, 0.9, wrong=6)
        # Scraped three times, a gateway exports what three replicas of its ledger would.
        targets = [
            {"targets": [f"127.0.0.1:{gateway.port}"], "labels": {"instance": f"replica-{n}"}}
            for n, gateway in enumerate([shared, shared, shared, alone])
        ]
        config = {
            "global": FAST,
            "rule_files": [str(DEPLOY / "prometheus/fleet.yml")],
            "scrape_configs": [{"job_name": "keepgate", "static_configs": targets}],
        }
        with prometheus(tmp_path / "prometheus", config) as url:

            def fleet(name):
                found = query(url, f"fleet:keepgate_{name}:ratio")
                return {labels["source"]: value for labels, value in found}

            eventually(lambda: len(query(url, "keepgate_monitor_current")) == 4, 90)
            [(_, scraped)] = query(url, "vector(time())")
            eventually(lambda: query(url, f"timestamp(fleet:keepgate_ece:ratio) > {scraped}"), 90)
            pooled = ece(np.full(400, 0.9), np.arange(400) >= 36)
            assert fleet("kept_error") == {"truth": pytest.approx(36 / 400)}
            assert fleet("ece") == {"truth": pytest.approx(pooled)}


def test_an_agent_pushes_metrics_and_catches_up_after_an_outage(tmp_path):
    [port] = free_ports(1)
    token = tmp_path / "push-token"
    token.write_text("made-up-token")
    modern = "version 2." not in output_of(program("prometheus"), "--version")
    agent_flags = ["--agent" if modern else "--enable-feature=agent", "--storage.agent.path=wal"]

    def receiver():
        return prometheus(
            tmp_path / "receiver", {}, "--web.enable-remote-write-receiver", port=port
        )

    with Gateway(tmp_path / "device", CONFIG) as gateway, ExitStack() as agent:
        config = read_yaml(DEPLOY / "prometheus/agent.yml")
        config["global"] = {"scrape_interval": "1s"}
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{gateway.port}"]
        [remote] = config["remote_write"]
        remote["url"] = f"http://127.0.0.1:{port}/api/v1/write"
        remote["authorization"]["credentials_file"] = str(token)
        remote["queue_config"]["max_backoff"] = "1s"
        error = 'keepgate_kept_error_ratio{source="truth", instance="device-0001", delivery="push"}'

        send(gateway, 100, 0.9, wrong=4)
        with receiver() as url:
            agent_url = agent.enter_context(prometheus(tmp_path / "agent", config, *agent_flags))
            eventually(lambda: query(url, f"{error} == 0.04"), 120)

        def scrapes():
            text = httpx.get(f"{agent_url}/metrics", trust_env=False).text
            appended = "prometheus_agent_samples_appended_total"
            return sum(value for (name, _), value in samples(text).items() if name == appended)

        # A figure that exists only while the receiver is away.
        send(gateway, 100, 0.9, wrong=46)
        for _ in range(3):
            seen = scrapes()
            eventually(lambda seen=seen: scrapes() > seen)
        send(gateway, 300, 0.9, wrong=0)
        with receiver() as url:
            eventually(lambda: query(url, f"{error} == 0.1"), 120)
            assert [value for _, value in query(url, f"max_over_time({error}[10m])")] == [0.25]
