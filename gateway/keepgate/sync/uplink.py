"""Reports to the hub, one parcel at a time. No request ever waits for it."""

import asyncio
import logging
import math
import os
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
from prometheus_client.core import GaugeMetricFamily, Metric

from keepgate.cascade.setup import Setup
from keepgate.config.hub import HubSettings
from keepgate.core import clock
from keepgate.core.errors import KeepgateError
from keepgate.ledger.database import Database
from keepgate.ledger.protocol import DecisionLog
from keepgate.monitor.follower import Cursor
from keepgate.sync.line import HubTrouble, Line
from keepgate.sync.messages import (
    CONTENT_TYPE,
    MAX_ROWS,
    PATH,
    CascadeProfile,
    Profile,
    Receipt,
    Report,
)
from keepgate.sync.outbox import Outbox, Parcel
from keepgate.sync.profile import profile_of
from keepgate.sync.returns import store_returns

if TYPE_CHECKING:
    import httpx

log = logging.getLogger(__name__)

DEADLINE_SECONDS = 30.0
_LAST_WORD_SECONDS = 2.0
_LONGEST_BACKOFF = 8
"""In intervals."""
_TOO_MUCH = (408, 413)
HEADERS = {"content-type": CONTENT_TYPE, "content-encoding": "deflate"}


class Passenger(Protocol):
    """Tells the hub more about each cascade, and acts on what comes back under its own name."""

    name: str

    def amend(self, profile: CascadeProfile, settings: HubSettings) -> CascadeProfile:
        """May block."""
        ...

    def receive(self, value: Any, settings: HubSettings) -> None: ...

    async def aclose(self) -> None: ...


def compress(report: Report) -> bytes:
    # Higher levels save a tenth of the bytes for twice the time.
    return zlib.compress(msgspec.msgpack.encode(report), level=1)


class Uplink:
    """Idle while the config has no `hub`."""

    def __init__(
        self,
        ledger: DecisionLog,
        database: Database,
        settings: Callable[[], HubSettings | None],
        setups: Callable[[], Sequence[Setup]],
    ) -> None:
        self.passengers: list[Passenger] = []
        self.problem: str | None = None
        self.sent_bytes = 0
        self._ledger, self._database = ledger, database
        self._settings, self._setups = settings, setups
        self._outbox = Outbox(ledger, database)
        self._run = os.urandom(6).hex()
        self._line: Line | None = None
        self._turn = asyncio.Lock()
        self._rows = MAX_ROWS
        self._digest = ""
        self._received: list[tuple[int, str]] = []
        self._last_success: float | None = None

    async def run(self) -> None:
        failures = 0
        while True:
            more = False
            if (settings := self._settings()) is not None:
                try:
                    more, failures = await self.report(), 0
                    if self.problem is not None:
                        log.info("the hub is reached again")
                    self.problem = None
                except Exception as error:
                    if self.problem is None:
                        unexpected = not isinstance(error, KeepgateError)
                        log.warning("the hub gets no reports: %s", error, exc_info=unexpected)
                    self.problem, failures = str(error), failures + 1
            if not more:
                await self._pause(settings, min(2 ** min(failures, 8) / 2, _LONGEST_BACKOFF))

    async def _pause(self, settings: HubSettings | None, backoff: float) -> None:
        """An edit to `hub` ends it. Its length varies, so that devices spread out."""
        left = (settings.interval if settings else math.inf) * max(backoff, 1)
        left *= random.uniform(0.9, 1.1)
        while left > 0 and self._settings() == settings:
            await asyncio.sleep(min(left, 1))
            left -= 1

    async def report(self) -> bool:
        """One exchange. True if another should follow at once."""
        async with self._turn:
            if (settings := self._settings()) is None:
                return False
            profile = await asyncio.to_thread(self._profile, settings)
            parcel, body = await asyncio.to_thread(self._pack, settings, profile)
            receipt = await self._send(body)
            place, self._digest, self._received = Cursor(*receipt.place), receipt.digest, []
            await asyncio.to_thread(self._settle, parcel, place, receipt)
            self._last_success = clock.now()
        for each in self.passengers:
            each.receive(receipt.extra.get(each.name), settings)
        return (
            bool(receipt.returns) or parcel.ends.beyond(place) or receipt.digest != profile.digest
        )

    async def call(self, method: str, path: str, **request: Any) -> "httpx.Response":
        """With this device's key. Raises HubTrouble unless the reply is a 200."""
        if (settings := self._settings()) is None:
            raise HubTrouble("the config has no hub")
        if self._line is None or self._line.settings != settings:
            await self._hang_up()
            self._line = await asyncio.to_thread(Line, settings)
        return await self._line.call(method, path, **request)

    def _profile(self, settings: HubSettings) -> Profile:
        profile = profile_of(settings, self._setups())
        cascades = profile.cascades
        for each in self.passengers:
            cascades = [each.amend(cascade, settings) for cascade in cascades]
        return msgspec.structs.replace(profile, cascades=cascades)

    def _pack(self, settings: HubSettings, profile: Profile) -> tuple[Parcel, bytes]:
        parcel = self._outbox.pack(settings, self._rows, [id for _, id in self._received])
        report = Report(
            device=settings.device,
            ledger=parcel.ledger,
            run=self._run,
            clock=clock.now(),
            digest=profile.digest,
            profile=None if profile.digest == self._digest else profile,
            after=parcel.after,
            until=parcel.until,
            ends=parcel.ends,
            pruned=parcel.horizon.decisions,
            pruned_time=parcel.horizon.time,
            rows=parcel.rows,
            received=self._received,
        )
        return parcel, compress(report)

    async def _send(self, body: bytes) -> Receipt:
        try:
            async with asyncio.timeout(DEADLINE_SECONDS):
                response = await self.call("POST", PATH, content=body, headers=HEADERS)
            receipt = msgspec.msgpack.decode(response.content, type=Receipt)
        except msgspec.DecodeError:
            raise HubTrouble("the reply is not a hub's; check hub.url") from None
        except TimeoutError:
            self._rows = max(self._rows // 4, 1)
            raise HubTrouble(f"the hub gave no answer in {DEADLINE_SECONDS:g} s") from None
        except HubTrouble as trouble:
            if trouble.status in _TOO_MUCH:
                self._rows = max(self._rows // 4, 1)
            raise
        self._rows = min(self._rows + self._rows // 8 + 1, MAX_ROWS)
        self.sent_bytes += len(body)
        return receipt

    def _settle(self, parcel: Parcel, place: Cursor, receipt: Receipt) -> None:
        if place != parcel.until:
            log.warning("the hub lacks what was sent before; sending it again")
        self._outbox.acknowledge(parcel, place)
        if receipt.returns:
            store_returns(self._database, receipt.returns, self._setups(), place.revisions)
            self._received = [(each.number, each.label.id or "") for each in receipt.returns]

    def unsent_since(self) -> float:
        """For retention. Blocks."""
        return math.inf if self._settings() is None else self._outbox.unsent_since()

    def health(self) -> dict[str, Any] | None:
        """None without a hub. Blocks."""
        if (settings := self._settings()) is None:
            return None
        backlog = None
        with suppress(KeepgateError):
            backlog = max(self._ledger.log_ends()[0] - self._outbox.place().decisions, 0)
        return {
            "device": settings.device,
            "problem": self.problem,
            "last_success": self._last_success,
            "backlog": backlog,
        }

    def collect(self) -> Iterator[Metric]:
        if (health := self.health()) is None:
            return
        for name, key, text in (
            ("backlog_decisions", "backlog", "Decisions that the hub does not have yet."),
            ("last_success_timestamp_seconds", "last_success", "When the hub last took a report."),
        ):
            value = math.nan if health[key] is None else health[key]
            yield GaugeMetricFamily(f"keepgate_sync_{name}", text, value=value)

    async def aclose(self) -> None:
        """Call it after `run` is cancelled. What cannot be sent now goes at the next start."""
        if self.problem is None:
            with suppress(KeepgateError, TimeoutError):
                async with asyncio.timeout(_LAST_WORD_SECONDS):
                    await self.report()
        for each in self.passengers:
            await each.aclose()
        await self._hang_up()

    async def _hang_up(self) -> None:
        line, self._line = self._line, None
        if line is not None:
            await line.aclose()
