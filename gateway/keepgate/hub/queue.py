"""Reports that wait at the same time are committed together, since writers take turns."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from keepgate.hub.intake import Delivery

_WORKERS = 2
"""One reads its reports while the other waits for the database."""
_GROUP_REPORTS = 64
_GROUP_BYTES = 2 * 2**20


class ReportQueue:
    def __init__(self, take: Callable[[Sequence[Delivery]], None]) -> None:
        self._take = take
        self._waiting: deque[tuple[Delivery, asyncio.Future[None]]] = deque()
        self._workers: set[asyncio.Task[None]] = set()

    async def deliver(self, delivery: Delivery) -> None:
        self._waiting.append((delivery, done := asyncio.get_running_loop().create_future()))
        self._workers = {each for each in self._workers if not each.done()}
        if len(self._workers) < _WORKERS:
            self._workers.add(asyncio.create_task(self._work()))
        await asyncio.shield(done)

    async def aclose(self) -> None:
        await asyncio.gather(*self._workers)

    async def _work(self) -> None:
        while group := self._next_group():
            deliveries = [delivery for delivery, _ in group]
            try:
                await asyncio.to_thread(self._take, deliveries)
            except Exception as error:
                for each in deliveries:
                    each.error = error
            for _, done in group:
                done.set_result(None)

    def _next_group(self) -> list[tuple[Delivery, asyncio.Future[None]]]:
        group: dict[str, tuple[Delivery, asyncio.Future[None]]] = {}
        size = 0
        while self._waiting and len(group) < _GROUP_REPORTS and size < _GROUP_BYTES:
            report = self._waiting[0][0].report
            if report.device in group:
                break
            group[report.device] = self._waiting.popleft()
            size += len(report.rows.entries) + sum(map(len, report.rows.inputs.values()))
        return list(group.values())
