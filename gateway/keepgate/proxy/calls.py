"""The path of one call through the proxy: to its task's cascade if it has one, else the relay."""

import asyncio
import json
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from typing import Any
from urllib.parse import parse_qsl

import httpx
import msgspec
from starlette.types import Receive, Scope, Send

from keepgate.cloud.protocol import CloudAnswer, CloudFailure
from keepgate.cloud.usage import Usage
from keepgate.core.class_names import class_name
from keepgate.core.decision import Decision
from keepgate.core.errors import KeepgateError, RequestError
from keepgate.core.local_only import refuse_overwritten, said_in_pairs, take_from
from keepgate.core.logs import Throttle, error_location
from keepgate.core.memory import RequestMemory
from keepgate.core.parsing import MAX_UNMEASURED_BYTES, Parser, to_json
from keepgate.dialects.base import MISSHAPEN, Dialect, Json, LocalAnswer
from keepgate.dialects.chat import ChatCompletions
from keepgate.dialects.decisions import Decisions
from keepgate.dialects.events import STREAM_HEADERS, EventParser
from keepgate.dialects.messages import Messages
from keepgate.dialects.responses import Responses
from keepgate.edge.chat_server import ChatRequest
from keepgate.proxy.answer_form import AnswerForm, Unlearnable
from keepgate.proxy.callers import caller_of
from keepgate.proxy.discovery import Prompt
from keepgate.proxy.local_responses import names_local_id
from keepgate.proxy.prices import usage_of
from keepgate.proxy.service import ProxyService
from keepgate.proxy.summary import SWITCHED_OFF
from keepgate.proxy.tasks import MAX_TASKS, Task, title_of
from keepgate.proxy.upstream import MAX_READ_REPLY, Exchange

log = logging.getLogger(__name__)
_fault_logs = Throttle(1)

DIALECTS = (ChatCompletions(), Responses(), Decisions(), Messages())
DECIDE_SECONDS = 5.0
"""A call that has been neither answered nor sent on by then is relayed."""
_QUICK_REPLY_BYTES = 2**16
_BEARING_ON_THE_ANSWER = (b"anthropic-version", b"anthropic-beta", b"openai-beta")
_LOCAL_ONLY_KEY = re.compile(rb'(?i)(local[\w -]{0,2}only|only[\w -]?local)"\s*:')
_OBJECT = Parser[Json](Json, "a JSON object", short_lived=True)
_CANONICAL = msgspec.json.Encoder(order="sorted")


class ProxiedCall(Exchange):
    def __init__(self, service: ProxyService, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(service.upstream, scope, receive, send)
        self._service, self._headers = service, dict(scope["headers"])
        self._caller = caller_of(scope["headers"], scope["query_string"])
        self._outcome, self._prompt_id, self._is_blocked = "relayed", "", False
        self._task: Task | None = None
        self._prompt: Prompt | None = None
        """Set where the reply is to be a sample."""

    async def run(self, memory: RequestMemory) -> None:
        """Raises CallerLeft, or a KeepgateError for a call that must not be relayed."""
        service, scope = self._service, self.scope
        path, posted = scope["path"].rstrip("/"), scope["method"] == "POST"
        dialect = next((each for each in DIALECTS if posted and path.endswith(each.path)), None)
        if dialect is not None or b"json" in self._headers.get(b"content-type", b""):
            await self.read_body(service.server.max_body, memory)
        self._refuse_local_only()
        try:
            if names_local_id(path, self.body):
                await self._resolve_local_ids()
            if not self.answered and dialect is not None and self._read_call(dialect):
                await self._never_failing(self._route)
            if not self.answered:
                own = {"x-keepgate-task": self._task.record.id} if self._task else {}
                async with self.while_caller_waits():
                    await self.forward({"x-keepgate-outcome": "relayed", **own}, bool(self._prompt))
        finally:
            service.outcomes[self._outcome] += 1
            service.recently_kept.append(self._outcome == "kept")
            if self.asked_at is not None and (self.status or not self._caller_left):
                service.keys.note(self._caller, self._prompt_id, self.status, self.asked_at)
                failed = self.status is None or self.status >= 500
                service.failures_in_a_row = service.failures_in_a_row + 1 if failed else 0
        await self.finish()
        if self._prompt is not None and self.status == 200:
            await self._never_failing(self._add_sample)

    def _refuse_local_only(self) -> None:
        body, query = self.body or b"", self.scope["query_string"].decode("latin-1")
        said = said_in_pairs([*self.scope["headers"], *parse_qsl(query, keep_blank_values=True)])
        if (b"ocal" in body or b"OCAL" in body) and _LOCAL_ONLY_KEY.search(body):
            in_body = take_from(_OBJECT.from_json(body))
            refuse_overwritten(body, in_body)
            said |= in_body
        if said:
            raise RequestError(
                "the proxy may send any call to the provider, so it cannot honour `local_only`; "
                "send this input to a gateway with a local model"
            )

    async def _resolve_local_ids(self) -> None:
        service = self._service
        # Only the provider can say that another key belongs here.
        may_read_any = service.settings.share_between_keys and service.keys.was_accepted(
            self._caller
        )
        caller = None if may_read_any else self._caller
        # A refused key gets no reply from here. The provider must still get its calls whole.
        if not service.keys.is_refused(self._caller):
            await service.responses.serve(self, caller)
        if self.answered:
            self._outcome = "kept"
        elif self.body:
            with suppress(RequestError, *MISSHAPEN):
                fields = _OBJECT.from_json(self.body)
                if (inlined := await service.responses.inline(fields, caller)) != fields:
                    self.body = to_json(inlined)

    def _read_call(self, dialect: Dialect) -> bool:
        """False for a request that is too large or of no known shape. The provider judges it."""
        service, scope, headers = self._service, self.scope, self._headers
        if self.body is None or len(self.body) > MAX_UNMEASURED_BYTES:
            return False
        try:
            call = dialect.read_call(msgspec.json.decode(self.body))
            owner = b"" if service.settings.share_between_keys else self._caller
            place = [service.upstream.base, scope["path"], scope["query_string"], owner]
            place += map(headers.get, _BEARING_ON_THE_ANSWER)
            fixed = _CANONICAL.encode([place, call.obstacle, call.fixed])
        except (msgspec.MsgspecError, OverflowError, *MISSHAPEN):
            return False
        self._dialect, self._call, self._fingerprint = dialect, call, sha256(fixed).hexdigest()
        # With a letter first, YAML never reads an id as a number.
        self._prompt_id = f"t{self._fingerprint[:12]}"
        return True

    async def _never_failing(self, step: Callable[[], Any]) -> None:
        """Whatever goes wrong in learning, the call is still relayed."""
        try:
            await step()
        except Exception as error:
            if not isinstance(error, KeepgateError | TimeoutError) and _fault_logs.allows():
                log.error("a call was only relayed, because of %s", error_location(error))

    async def _route(self) -> None:
        service, call = self._service, self._call
        self._task, text = service.tasks.match(self._fingerprint, call.text) or (None, "")
        task, obstacle = self._task, call.obstacle
        own = service.settings.for_task(task.record.id if task else self._prompt_id)
        try:
            self._form = AnswerForm(call.schema, own.may_be_empty)
        except Unlearnable as error:
            obstacle = obstacle or str(error)
        obstacle = obstacle if own.enabled else SWITCHED_OFF
        if task is None:
            self._watch(obstacle)
            return
        task.note_call()
        if obstacle is not None:
            task.obstacle = obstacle
        elif service.obstacle is None and service.keys.is_known(self._caller, self._prompt_id):
            await self._decide(task, text)

    def _watch(self, obstacle: str | None) -> None:
        call, typed = self._call, self._call.schema is not None
        title = title_of(call.instructions or call.tool or "")
        new = Prompt(
            self._prompt_id, self._dialect.name, title_of(call.model), title, typed, bool(title)
        )
        new.obstacle = obstacle
        prompt = self._service.discovery.note_call(new)
        # Most prompts come once, and their texts need no room.
        self._prompt = prompt if obstacle is None and prompt.calls > 1 else None

    async def _add_sample(self) -> None:
        service, prompt = self._service, self._prompt
        assert prompt is not None
        # A task may have been found while this call was with the provider.
        if (match := service.tasks.match(self._fingerprint, self._call.text)) is not None:
            if prompt.calls:
                prompt.calls -= 1
                match[0].note_call()
            return
        answer = await self._provider_answer()
        found = service.discovery.add_sample(prompt, self._call.text, answer)
        if found is None or not service.store_is_open:
            return
        if task := service.tasks.add(prompt, self._fingerprint, found, self._form.classes):
            task.record.requests = service.discovery.hand_over(prompt, found)
        prompt.no_room = None if task else f"the proxy has its limit of {MAX_TASKS} tasks in use"

    async def _decide(self, task: Task, text: str) -> None:
        service = self._service
        stored = (
            isinstance(self._dialect, Responses) and self._call.fields.get("store") is not False
        )
        async with asyncio.timeout(DECIDE_SECONDS) as deadline:
            self.on_forward = lambda: deadline.reschedule(None)
            try:
                cascade = await service.cascade_of(task)
                task.obstacle = None
                if stored and not service.has_room_for_responses:
                    task.obstacle = "stored responses fill half of ledger.max_size; raise it"
                self._is_blocked = task.obstacle is not None
                request = ChatRequest(input=text, options={}, relay=self)
                (decision,) = await cascade.path.decide(cascade.setup, [request], (), None)
            except RequestError:
                task.record.unread += 1
                return
            finally:
                self.on_forward = None
            if decision.outcome == "kept":
                await self._answer_locally(task, decision, stored)

    @property
    def must_ask(self) -> bool:
        """Read at the audit draw, since the key may be refused while the encoder runs."""
        return self._is_blocked or not self._service.keys.is_current(self._caller, self._prompt_id)

    async def _answer_locally(self, task: Task, decision: Decision, stored: bool) -> None:
        call, text = self._call, self._form.text_of(class_name(decision.edge_prediction))
        model, confidence = task.record.model, decision.confidence or 0.0
        answer = LocalAnswer(decision.id, int(decision.time), model, text, confidence)
        reply = self._dialect.write_reply(call, answer)
        if call.fields.get("stream"):
            headers, body = STREAM_HEADERS, self._dialect.write_stream(call, reply)
        else:
            headers, body = {"content-type": "application/json"}, to_json(reply)
        if stored:
            await self._service.responses.save(decision.id, self._caller, call, reply)
        self._outcome = "kept"
        task.note_kept()
        ids = dict.fromkeys(("x-request-id", "request-id"), decision.id)
        await self.answer(200, headers | ids | self._own_headers(decision.id), body)

    def _own_headers(self, decision_id: str) -> dict[str, str]:
        assert self._task is not None
        task = {"x-keepgate-task": self._task.record.id, "x-keepgate-id": decision_id}
        return {"x-keepgate-outcome": self._outcome, **task}

    async def ask_provider(self, decision_id: str) -> CloudAnswer:
        """The cascade's escalation or audit. The caller gets the reply, whatever it is."""
        self._outcome = "escalated"
        await self.forward(self._own_headers(decision_id), keep_reply=True)
        if self.status is None:
            raise CloudFailure("cloud_unreachable", "the provider gave no reply")
        if self.status != 200:
            # At once: the decision's commit must not leave a refused key time for local answers.
            self._service.keys.note(self._caller, self._prompt_id, self.status, 0.0)
            reasons = {401: "cloud_unauthorized", 429: "cloud_rate_limited"}
            reason = "cloud_error" if self.status >= 500 else "cloud_rejected"
            detail = f"the caller got the provider's {self.status}"
            raise CloudFailure(reasons.get(self.status, reason), detail, loggable=detail)
        if (answer := await self._provider_answer()) is None:
            detail = "the reply was cut off, refused, or not of the task's form"
            raise CloudFailure("cloud_bad_prediction", detail, loggable=detail)
        return CloudAnswer(answer)

    async def _provider_answer(self) -> str | None:
        """The class of the provider's reply, if it has one. Its tokens go toward the price."""
        if (kept := self.kept_reply()) is None:
            return None
        try:
            if self.reply_size > _QUICK_REPLY_BYTES:
                reply = await asyncio.to_thread(_read_reply, self._dialect, kept)
            else:
                reply = _read_reply(self._dialect, kept)
            if self._task is not None:
                _note_reply(self._task, reply)
            return self._form.class_of(self._dialect.read_answer(self._call, reply))
        except (httpx.HTTPError, OverflowError, *MISSHAPEN):
            return None


def _read_reply(dialect: Dialect, reply: httpx.Response) -> Json:
    body = bytearray()
    for part in reply.iter_bytes():
        body += part
        if len(body) > 4 * MAX_READ_REPLY:
            raise ValueError("the reply is too large once decompressed")
    if "event-stream" not in reply.headers.get("content-type", ""):
        return dict(json.loads(body))
    events = EventParser()
    return dialect.read_stream([*events.feed(bytes(body)), *events.finish()])


def _note_reply(task: Task, reply: Json) -> None:
    record = task.record
    if isinstance(model := reply.get("model"), str):
        record.model = title_of(model) or record.model
    if (usage := usage_of(reply)).total:
        record.tokens = Usage(*map(sum, zip(record.tokens, usage, strict=True)))
        record.priced_calls += 1
