"""The gateway as a library, with no server."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from keepgate.cloud.protocol import CloudBackend
from keepgate.config.load import read_source, validate_file
from keepgate.config.schema import Config
from keepgate.core.errors import ConfigError, KeepgateError, single_item
from keepgate.core.messages import DecisionReply, FeedbackReply, Reply, reply_to
from keepgate.core.parsing import BATCH, FEEDBACK_LIST, PREDICT, to_body
from keepgate.service import Service
from keepgate_models import Model, ModelError
from keepgate_models.cutoff import with_cutoff
from keepgate_models.loaded_model import LoadedModel
from keepgate_models.user_models import CheckedModel

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Value = TypeVar("Value")


class AsyncCascade:
    """Answers, escalates and records as `keepgate serve` does. Use it with `async with`.

    `config` is a file, which is watched for edits, or its content as a mapping. `model` and
    `cloud` stand in for the config's `edge.model` and `cloud.url`. A name as `model` runs that
    cascade alone.
    """

    def __init__(
        self,
        config: ConfigSource,
        *,
        model: Model | str | None = None,
        cloud: CloudBackend | None = None,
    ) -> None:
        if isinstance(config, Mapping):
            source, file = None, validate_file(config, Path.cwd())
        else:
            file, source = read_source(Path(config))
        only = model if isinstance(model, str) else None
        own = (
            None
            if model is None or isinstance(model, str)
            else _checked_model(model, file.choose())
        )
        self._unopened: Service | None = Service(file, source, only=only, model=own, backend=cloud)
        self._opened: Service | None = None
        self._calls: set[asyncio.Future[None]] = set()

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
            try:
                await asyncio.gather(*self._calls)
            finally:
                await service.aclose()

    @property
    def _service(self) -> Service:
        if self._opened is None:
            raise KeepgateError("the cascade is not open; use it inside its `async with` block")
        return self._opened

    @contextmanager
    def _call(self) -> Iterator[Service]:
        """Closing waits for the calls that have begun."""
        service, ended = self._service, asyncio.get_running_loop().create_future()
        self._calls.add(ended)
        try:
            yield service
        finally:
            self._calls.remove(ended)
            if not ended.done():
                ended.set_result(None)

    async def predict(self, input: Any = None, **options: Any) -> Reply:
        """`options` are a request's other fields, such as model, key, slice and local_only."""
        request = PREDICT.from_values(_as_sent({"input": input, **options}))
        with single_item(), self._call() as service:
            return reply_to((await service.decide([request]))[0])

    async def predict_batch(
        self, items: Sequence[Mapping[str, Any]], *, model: str | None = None
    ) -> list[Reply]:
        requests = BATCH.from_values({"items": [_as_sent(item) for item in items]}).items
        with self._call() as service:
            return [reply_to(decision) for decision in await service.decide(requests, model=model)]

    async def feedback(
        self,
        id: str | None = None,
        label: Any = None,
        *,
        key: str | int | None = None,
        complaint: bool = False,
        correct: bool | None = None,
        model: str | None = None,
    ) -> FeedbackReply:
        item = {"id": id, "key": key, "label": label, "complaint": complaint}
        item |= {"correct": correct, "model": model}
        with single_item():
            return await self.feedback_batch([item])

    async def feedback_batch(self, items: Sequence[Mapping[str, Any]]) -> FeedbackReply:
        with self._call() as service:
            return await service.feedback(FEEDBACK_LIST.from_json(to_body(list(items))))

    async def decision(self, id: str) -> DecisionReply:
        with self._call() as service:
            return await service.decision(id)

    async def stats(self, model: str | None = None) -> dict[str, Any]:
        with self._call() as service:
            return await service.stats(model)


def _checked_model(model: Model, config: Config) -> LoadedModel:
    try:
        checked = with_cutoff(CheckedModel(model), config.edge)
    except ModelError as error:
        raise ConfigError(str(error)) from None
    # If answers and labels named the classes differently, every answer would count as wrong.
    if config.edge.labels and checked.labels != config.edge.labels:
        raise ConfigError(
            "edge.labels differ from the labels of the model that was passed in; remove them, "
            "or give them to the model, as in ProbabilityModel(…, labels=…)"
        )
    return checked


def _as_sent(request: Any) -> Any:
    """Converts every field but `input` as sending it as JSON would, numpy values included."""
    if not isinstance(request, Mapping) or request.keys() == {"input"}:
        return request
    fields = msgspec.json.decode(to_body({**request, "input": None}))
    return fields | {"input": request.get("input")}


class Cascade:
    """`AsyncCascade` for code that blocks. Safe from many threads; close it when done."""

    def __init__(
        self,
        config: ConfigSource,
        *,
        model: Model | str | None = None,
        cloud: CloudBackend | None = None,
    ) -> None:
        self._cascade = AsyncCascade(config, model=model, cloud=cloud)
        self._closed = False
        self._submitting, self._opening = threading.Lock(), asyncio.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="keepgate", daemon=True)
        self._thread.start()
        opening = asyncio.run_coroutine_threadsafe(self._open(), self._loop)
        try:
            opening.result()
        except BaseException:
            # After Ctrl-C it is still opening, perhaps in a long upgrade of the ledger.
            opening.cancel()
            self.close()
            raise

    async def _open(self) -> None:
        async with self._opening:
            await self._cascade.__aenter__()

    async def _close(self) -> None:
        async with self._opening:
            await self._cascade.__aexit__()

    def _wait(self, work: Coroutine[Any, Any, Value]) -> Value:
        # Work handed to a loop that is stopping would never end.
        with self._submitting:
            if self._closed:
                work.close()
                raise KeepgateError("the cascade is closed; make a new one")
            outcome = asyncio.run_coroutine_threadsafe(work, self._loop)
        return outcome.result()

    def predict(self, input: Any = None, **options: Any) -> Reply:
        """`options` are a request's other fields, such as model, key, slice and local_only."""
        return self._wait(self._cascade.predict(input, **options))

    def predict_batch(
        self, items: Sequence[Mapping[str, Any]], *, model: str | None = None
    ) -> list[Reply]:
        return self._wait(self._cascade.predict_batch(items, model=model))

    def feedback(
        self,
        id: str | None = None,
        label: Any = None,
        *,
        key: str | int | None = None,
        complaint: bool = False,
        correct: bool | None = None,
        model: str | None = None,
    ) -> FeedbackReply:
        return self._wait(
            self._cascade.feedback(
                id, label, key=key, complaint=complaint, correct=correct, model=model
            )
        )

    def feedback_batch(self, items: Sequence[Mapping[str, Any]]) -> FeedbackReply:
        return self._wait(self._cascade.feedback_batch(items))

    def decision(self, id: str) -> DecisionReply:
        return self._wait(self._cascade.decision(id))

    def stats(self, model: str | None = None) -> dict[str, Any]:
        return self._wait(self._cascade.stats(model))

    def close(self) -> None:
        """Waits for the calls that have begun."""
        with self._submitting:
            if self._closed:
                return
            self._closed = True
        try:
            asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
