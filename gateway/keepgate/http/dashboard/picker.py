"""Every cascade's verdict, for choosing among them."""

import asyncio
from typing import Any

from keepgate.app.service import Service
from keepgate.core.errors import KeepgateError
from keepgate.guard.verdict import Verdict

PATIENCE_SECONDS = 3


async def choices(service: Service) -> list[dict[str, Any]]:
    return await asyncio.gather(*(_choice(service, name) for name in service.names))


def not_running(cause: str) -> Verdict:
    return Verdict("unknown", "This cascade is not running", cause)


async def _choice(service: Service, name: str) -> dict[str, Any]:
    refused = False
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            stats = await service.stats(name)
        verdict, refused = Verdict(**stats["verdict"]), name in service.problems
    except TimeoutError:
        verdict = Verdict("unknown", "Unknown: its figures are slow to come", "")
    except KeepgateError as error:
        verdict = not_running(str(error))
    return {"name": name, "state": verdict.state, "headline": verdict.headline, "refused": refused}
