"""The background work that follows the ledger: figures, the guard, retention."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from keepgate.cascade.setup import Setup
from keepgate.core.errors import Unavailable
from keepgate.ledger.protocol import Ledger
from keepgate.ledger.retention import prune
from keepgate.monitor.follower import follow

log = logging.getLogger(__name__)

PACE_SECONDS = 0.25
PATIENCE_SECONDS = 1.0

Value = TypeVar("Value")


class Upkeep:
    """One thread, so that the monitor and the guard are never changed from two at once."""

    def __init__(self, ledger: Ledger, current: Callable[[], Setup]) -> None:
        self._ledger = ledger
        self._current = current
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="keepgate-upkeep")
        self._next_pass: Future[None] | None = None
        self._failing: set[str] = set()

    def call(self, work: Callable[..., Value], *arguments: Any) -> asyncio.Future[Value]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    async def run(self) -> None:
        while True:
            await self.call(self._follow_and_prune)
            await asyncio.sleep(PACE_SECONDS)

    async def catch_up(self) -> None:
        """Take in what is already committed, unless the ledger is slow to give it."""
        # Readers share a pass only if it has not begun, so each sees its own writes.
        waiting = self._next_pass
        if waiting is None or waiting.running() or waiting.done():
            waiting = self._next_pass = self._thread.submit(lambda: self.follow(self._current()))
        await asyncio.wait([asyncio.wrap_future(waiting)], timeout=PATIENCE_SECONDS)

    def follow(self, setup: Setup) -> None:
        consumers = [setup.monitor, setup.guard]
        self._attempt("following the ledger", follow, self._ledger, consumers, time.time())

    def _follow_and_prune(self) -> None:
        setup = self._current()
        self.follow(setup)
        self._attempt("retention", prune, self._ledger, setup.config.ledger, time.time())

    def save(self, setup: Setup) -> None:
        self._attempt("following the ledger", follow, self._ledger, [setup.monitor], time.time())
        self._attempt("saving the figures", setup.monitor.save)

    def _attempt(self, name: str, work: Callable[..., Any], *arguments: Any) -> None:
        try:
            work(*arguments)
        except Exception as error:
            if name not in self._failing:
                log.error("%s failed: %s", name, error, exc_info=not isinstance(error, Unavailable))
            self._failing.add(name)
        else:
            self._failing.discard(name)

    async def aclose(self) -> None:
        await self.call(self.save, self._current())
        self._thread.shutdown()
