"""The draw as the request path makes it."""

from keepgate import AsyncCascade
from support.clouds import StubBackend
from support.gateway import own


async def test_doubtful_kept_answers_are_drawn_more_and_every_review_is_audited():
    config = {"policy": {"high": 0.5}, "audit": {"rate": 0.5}, "review": {"rate": 0.1}}
    config["ledger"] = {"url": "sqlite:///:memory:"}
    async with AsyncCascade(config, cloud=StubBackend()) as cascade:
        await cascade.predict_batch([own("cat", 0.9, input=1), own("cat", 0.999, input=2)] * 400)
        stored = list(cascade._service.ledger.scan())
        assert (await cascade.stats())["verdict"]["state"] == "unknown"
    last = {row.confidence: row.review_chance for row in stored}
    assert 0.05 <= last[0.999] < 0.06 and 0.14 < last[0.9] <= 0.15
    reviewed = [row for row in stored if row.review]
    assert reviewed and all(row.cloud_drawn and row.paired for row in reviewed)
