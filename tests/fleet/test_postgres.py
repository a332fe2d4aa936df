"""Replicas of a hub on PostgreSQL, and real processes under faults."""

import pytest

from keepgate.fleet.device import sync
from keepgate.fleet.device.client import HubError
from support.fleet import fleet
from support.postgres import Postgres


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.mark.slow
async def test_any_replica_takes_any_report(tmp_path, postgres, monkeypatch):
    config = {"ledger": {"url": postgres.new_database()}}
    async with fleet(tmp_path / "1", config) as first, fleet(tmp_path / "2", config) as second:
        # Its own ledger is on PostgreSQL too.
        ledger = {"url": postgres.new_database(), "store_inputs": True}
        device = await first.device("a", hub={"inputs": "review"}, ledger=ledger)
        edge = {"prediction": 1, "logits": [0.25, 3.5]}
        made = await device.decide(30, key="é\\N", edge=edge)
        await second.post("/v1/feedback", {"id": made[0].id, "label": 0})
        with monkeypatch.context() as patch:
            patch.setattr(sync.HubSync, "_apply_reply", lambda *_: None)
            await device.service.hub_sync.report()
        await device.stop()
        device = await second.device("a", hub={"inputs": "review"}, ledger=ledger)
        await device.sync()
        await first.post("/v1/feedback", {"key": made[0].key, "label": 1})
        item = (await second.post("/dashboard/review", {"reviewer": "r"}))["item"]
        await second.post("/dashboard/label", {"id": item["id"], "label": 1})
        await device.sync()

        own = list(device.service.ledger.scan())
        for each in own:
            each.origin = "a"
        assert list(first.hub.ledger.scan()) == own and own[0].logits and own[0].input
        rows = [await replica.listed("a") for replica in (first, second)]
        assert rows[0] == rows[1]
        assert (rows[0]["decisions"]["kept"], rows[0]["kept_labels"]) == (30, 3)
        assert (await first.get("/v1/stats?device=a"))["sources"]["truth"]["labels"] == 3
        first.hub.registry.revoke("a")
        with pytest.raises(HubError, match="revoked"):
            await device.sync()


@pytest.mark.slow
def test_partitions_and_kills_lose_and_double_nothing(tmp_path, postgres):
    from keepgate_loadtest.studies.fleet import faults

    done, differences = faults.run(tmp_path, devices=3, rounds=4, seed=0)
    assert not differences
    assert all(done[each] for each in ("hub kills", "partitions", "labels at the hub", "labelled"))
