"""Clouds for tests: one on a real socket, one in process, and a link to either."""

import asyncio
import contextlib
import time

import pytest

from keepgate.cloud.link import CloudLink
from keepgate.cloud.protocol import CloudAnswer, CloudFailure, CloudRequest
from keepgate.cloud.settings import CloudSettings
from keepgate.core.decision import Scope
from keepgate.kinds.class_or_calls import ClassOrCalls
from keepgate.kinds.classes import Classes
from keepgate.kinds.tool_calls import ToolCalls
from keepgate_loadtest.studies.faulty_cloud import FaultyCloud, hang, healthy, reply, reset, trickle
from support.decisions import sqlite_ledger

__all__ = ["FaultyCloud", "hang", "healthy", "reply", "reset", "trickle"]

QUESTION = CloudRequest("decision-1", b"[1, 2.50]", via=("first", "second"))


class StubBackend:
    """Gives `answer`, or raises it if it is an exception."""

    def __init__(self, answer="cloud", delay=0.0):
        self.answer = answer
        self.delay = delay
        self.requests = []

    async def ask(self, request):
        self.requests.append(request)
        await asyncio.sleep(self.delay)
        answer = self.answer(request) if callable(self.answer) else self.answer
        if isinstance(answer, Exception):
            raise answer
        return answer if isinstance(answer, CloudAnswer) else CloudAnswer(answer)


def in_turn(*behaviours):
    """Each behaviour for one call, and the last from then on."""
    waiting = list(behaviours)

    async def behave(call, writer):
        await (waiting.pop(0) if len(waiting) > 1 else waiting[0])(call, writer)

    return behave


def usual_kind(labels=None, catalog=None):
    return ClassOrCalls(Classes(labels), ToolCalls(catalog))


@contextlib.asynccontextmanager
async def link_to(cloud, ledger=None, labels=None, catalog=None, task=None, scope=None, **settings):
    """A started link to a FaultyCloud, a URL or a backend object. `task` is an answer kind."""
    url = cloud if isinstance(cloud, str) else getattr(cloud, "url", None)
    address = {"url": url} if url else {"kind": "plugin"}
    with contextlib.ExitStack() as stack:
        link = CloudLink(
            CloudSettings(**{"deadline": 20, **address, **settings}),
            ledger or stack.enter_context(contextlib.closing(sqlite_ledger())),
            kind=task or usual_kind(labels, catalog),
            scope=scope or Scope(""),
            backend=None if url else cloud,
        )
        await link.start()
        try:
            yield link
        finally:
            await link.aclose()


async def failure_of(link, request=QUESTION, urgent=False):
    with pytest.raises(CloudFailure) as caught:
        await link.ask(request, urgent)
    return caught.value


async def result_of(link, request=QUESTION, urgent=False):
    """The prediction, or the reason that there is none."""
    try:
        return (await link.ask(request, urgent)).prediction
    except CloudFailure as failure:
        return failure.reason


async def until(condition, timeout=60):
    end = time.monotonic() + timeout
    while not (await met if asyncio.iscoroutine(met := condition()) else met):
        assert time.monotonic() < end, "the condition was never met"
        await asyncio.sleep(0.02)
