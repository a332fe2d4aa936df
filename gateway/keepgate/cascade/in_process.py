"""The gateway as a library, with no server."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from keepgate.cascade.service import Service
from keepgate.cascade.setup import load
from keepgate.cloud.protocol import CloudBackend
from keepgate.config.load import parse_config, read_config, validate_config
from keepgate.errors import KeepgateError, single_item
from keepgate.messages import DecisionReply, FeedbackReply, Reply, reply_to
from keepgate.parsing import BATCH, FEEDBACK_LIST, PREDICT, to_json
from keepgate_models import Model

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Value = TypeVar("Value")


class AsyncCascade:
    """Answers, escalates and records as `keepgate serve` does. Use it with `async with`.

    `config` is a file, which is watched for edits, or its content as a mapping. `model` and
    `cloud` stand in for the config's `edge.model` and `cloud.url`.
    """

    def __init__(
        self, config: ConfigSource, *, model: Model | None = None, cloud: CloudBackend | None = None
    ) -> None:
        if isinstance(config, Mapping):
            source, content = None, repr(config).encode()
            parsed = validate_config(config, Path.cwd())
        else:
            path = Path(config).absolute()
            content = read_config(path)
            source, parsed = (path, content), parse_config(content, path)
        self._unopened: Service | None = Service(
            load(parsed, content, model=model), source, model, cloud
        )
        self._opened: Service | None = None

    async def __aenter__(self) -> Self:
        service, self._unopened = self._unopened, None
        if service is None:
            raise KeepgateError("a cascade opens only once; make a new one")
        await service.start()
        self._opened = service
        return self

    async def __aexit__(self, *_: object) -> None:
        service, self._opened = self._opened, None
        if service is not None:
            await service.aclose()

    @property
    def _service(self) -> Service:
        if self._opened is None:
            raise KeepgateError("the cascade is not open; use it inside its `async with` block")
        return self._opened

    async def predict(self, input: Any = None, **options: Any) -> Reply:
        """`options` are a request's other fields: key, slice, local_only, edge, messages, tools."""
        request = PREDICT.from_values({"input": input, **options})
        with single_item():
            return reply_to((await self._service.decide([request]))[0])

    async def predict_batch(self, items: Sequence[Mapping[str, Any]]) -> list[Reply]:
        requests = BATCH.from_values({"items": list(items)}).items
        return [reply_to(decision) for decision in await self._service.decide(requests)]

    async def feedback(
        self,
        id: str | None = None,
        label: Any = None,
        *,
        key: str | int | None = None,
        complaint: bool = False,
    ) -> FeedbackReply:
        item = {"id": id, "key": key, "label": label, "complaint": complaint}
        with single_item():
            return await self.feedback_batch([item])

    async def feedback_batch(self, items: Sequence[Mapping[str, Any]]) -> FeedbackReply:
        # Through JSON, so that numpy labels become plain values.
        return await self._service.feedback(FEEDBACK_LIST.from_json(to_json(list(items))))

    async def decision(self, id: str) -> DecisionReply:
        return await self._service.decision(id)

    async def stats(self) -> dict[str, Any]:
        return await self._service.stats()


class Cascade:
    """`AsyncCascade` for code that blocks. Safe from many threads; close it when done."""

    def __init__(
        self, config: ConfigSource, *, model: Model | None = None, cloud: CloudBackend | None = None
    ) -> None:
        self._cascade = AsyncCascade(config, model=model, cloud=cloud)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="keepgate", daemon=True)
        self._thread.start()
        try:
            self._wait(self._cascade.__aenter__())
        except BaseException:
            self.close()
            raise

    def _wait(self, work: Coroutine[Any, Any, Value]) -> Value:
        if self._loop.is_closed():
            work.close()
            raise KeepgateError("the cascade is closed; make a new one")
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def predict(self, input: Any = None, **options: Any) -> Reply:
        """`options` are a request's other fields: key, slice, local_only, edge, messages, tools."""
        return self._wait(self._cascade.predict(input, **options))

    def predict_batch(self, items: Sequence[Mapping[str, Any]]) -> list[Reply]:
        return self._wait(self._cascade.predict_batch(items))

    def feedback(
        self,
        id: str | None = None,
        label: Any = None,
        *,
        key: str | int | None = None,
        complaint: bool = False,
    ) -> FeedbackReply:
        return self._wait(self._cascade.feedback(id, label, key=key, complaint=complaint))

    def feedback_batch(self, items: Sequence[Mapping[str, Any]]) -> FeedbackReply:
        return self._wait(self._cascade.feedback_batch(items))

    def decision(self, id: str) -> DecisionReply:
        return self._wait(self._cascade.decision(id))

    def stats(self) -> dict[str, Any]:
        return self._wait(self._cascade.stats())

    def close(self) -> None:
        if not self._loop.is_closed():
            self._wait(self._cascade.__aexit__())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
