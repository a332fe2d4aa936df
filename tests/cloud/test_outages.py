"""A real gateway process, and a cloud that misbehaves."""

import signal

import pytest

from keepgate_loadtest.studies.cloud_faults import config_for, try_fault
from support.clouds import FaultyCloud, healthy
from support.gateway import Gateway, eventually, own

POLICY = {"low": 0.5, "high": 0.9}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with FaultyCloud() as cloud:
        config = config_for(cloud, deadline="1s", breaker_cooldown="100ms")
        with Gateway(tmp_path_factory.mktemp("outages"), config) as gateway:
            yield gateway, cloud


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("down", "cloud_unreachable"),
        ("slow", "cloud_timeout"),
        ("trickling", "cloud_timeout"),
        ("resetting", "cloud_connection_lost"),
        ("rate-limiting", "cloud_rate_limited"),
        ("failing", "cloud_error"),
        ("junk", "cloud_not_json"),
    ],
)
async def test_every_caller_is_answered_and_the_link_recovers(pair, fault, reason):
    gateway, cloud = pair
    counted = gateway.metric("keepgate_cloud_failures_total", reason=reason)
    trial = await try_fault(gateway.url, cloud, fault, callers=16, seconds=0.3)
    assert not trial.errors
    assert all(name.startswith("cloud_") for name in trial.reasons)
    assert trial.reasons[reason] > 0
    assert trial.recovery is not None
    assert gateway.metric("keepgate_cloud_failures_total", reason=reason) > counted


@pytest.mark.slow
def test_queued_audits_and_money_spent_survive_kill_9(tmp_path):
    with FaultyCloud(None) as cloud:
        spend = {"limit": 10, "per_call": 1, "head_start": 1, "per": "month"}
        link = {"url": cloud.url, "deadline": "3s", "spend": spend, "audit_reserve": 0.3}
        with Gateway(tmp_path, {"policy": POLICY, "cloud": link, "audit": {"rate": 1}}) as gateway:
            kept = gateway.batch([own("cat", 0.95)] * 2 + [own("cat", 0.95, local_only=True)])
            assert [reply["outcome"] for reply in kept] == ["kept"] * 3
            gateway.stop(signal.SIGKILL)
            cloud.behave(healthy)
            gateway.start()
            eventually(lambda: all(gateway.decision(reply["id"])["cloud"] for reply in kept[:2]))
            assert gateway.stats()["sources"]["cloud"]["labels"] == 2

            before = [gateway.predict(own("cat", 0.1))["outcome"] for _ in range(4)]
            gateway.stop(signal.SIGKILL)
            gateway.start()
            after = [gateway.predict(own("cat", 0.1))["reason"] for _ in range(10)]
    assert before == ["escalated"] * 4
    assert after == ["low_confidence"] * 3 + ["cloud_over_spend"] * 7
    assert kept[2]["id"] not in [call.headers["x-request-id"] for call in cloud.calls]
