"""Real questions to a cloud, to show that it is set up right or to find out how it should be.

They are single attempts, outside the budgets, and no ledger is opened.
"""

import asyncio
import os
import reprlib
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from keepgate.cascade.edge import Edge
from keepgate.cloud.backend_settings import JsonSettings
from keepgate.cloud.backends.json_api import ReplyReader, is_number
from keepgate.cloud.backends.load import CheckedBackend, open_backend
from keepgate.cloud.endpoint import parse_json
from keepgate.cloud.json_template import compile_path
from keepgate.cloud.photos import require_decoder, scaled_down
from keepgate.cloud.protocol import CloudAnswer, CloudFailure, CloudRequest
from keepgate.cloud.settings import CloudSettings
from keepgate.core.class_names import class_name
from keepgate.core.parsing import to_json
from keepgate.kinds.base import AnswerKind
from keepgate.offline.probe.class_mismatch import Mismatch, find_mismatch
from keepgate.offline.probe.formats import likely_paths, path_advice, usual_requests
from keepgate.offline.probe.inputs import Inputs, edge_answer, edge_refusal, random_inputs

_MAX_REPLY_SHOWN = 600
_AT_ONCE = 4
_WRONG_REQUEST = ("cloud_rejected", "cloud_error")
_WRONG_PATH = ("cloud_bad_reply", "cloud_no_prediction", "cloud_bad_prediction")


@dataclass(slots=True)
class RoundTrip:
    """One question. It has either an answer or a failure."""

    settings: CloudSettings
    example: Any
    address: str
    reply: str | None = None
    answer: CloudAnswer | None = None
    failure: CloudFailure | None = None
    seconds: float = 0.0

    def shown(self) -> dict[str, str]:
        settings, answer = self.settings, self.answer
        shown = {"asked": f"{self.address} ({settings.kind})", "input": reprlib.repr(self.example)}
        if self.reply is not None:
            text = " ".join(self.reply[: 8 * _MAX_REPLY_SHOWN].split())
            # A server's bytes must not steer the terminal.
            text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
            shown["reply"] = text[:_MAX_REPLY_SHOWN] + "..." * (len(text) > _MAX_REPLY_SHOWN)
        if answer is None:
            return shown
        deadline = f"{settings.deadline * 1000:.0f} ms"
        shown |= {
            "prediction": to_json(answer.prediction).decode(),
            "confidence": "none given" if answer.confidence is None else f"{answer.confidence:.4g}",
            "took": f"{self.seconds * 1000:.0f} ms, of a deadline of {deadline}",
        }
        if answer.input_tokens or answer.output_tokens:
            shown["tokens"] = f"{answer.input_tokens} in, {answer.output_tokens} out"
        return shown


def ask_once(settings: CloudSettings, kind: AnswerKind, example: Any) -> RoundTrip:
    """Raises ConfigError."""
    return ask_each(settings, kind, [example])[0]


def ask_each(settings: CloudSettings, kind: AnswerKind, examples: Sequence[Any]) -> list[RoundTrip]:
    if settings.image:
        require_decoder()
    backend = open_backend(settings, kind)
    address = str(settings.plugin if backend.endpoint is None else backend.endpoint.url)
    trips = [RoundTrip(settings, example, address) for example in examples]
    if backend.endpoint is not None and len(trips) == 1:
        backend.endpoint.on_reply = lambda text: setattr(trips[0], "reply", text)

    async def ask_all() -> None:
        try:
            for start in range(0, len(trips), _AT_ONCE):
                await asyncio.gather(*(_ask(backend, t) for t in trips[start : start + _AT_ONCE]))
        finally:
            await backend.aclose()

    asyncio.run(ask_all())
    return trips


async def _ask(backend: CheckedBackend, trip: RoundTrip) -> None:
    request = CloudRequest(f"check{os.urandom(8).hex()}", to_json(trip.example))
    try:
        if trip.settings.image:
            request, _ = await scaled_down(request, trip.settings.image)
        started = time.monotonic()
        async with asyncio.timeout(trip.settings.deadline):
            answer = await backend.ask(request)
        if problem := backend.kind.mismatch(answer.prediction, None):
            raise CloudFailure("cloud_bad_prediction", problem)
        trip.answer, trip.seconds = answer, time.monotonic() - started
    except TimeoutError:
        trip.failure = CloudFailure("cloud_timeout", "no answer within cloud.deadline")
    except CloudFailure as failure:
        trip.failure = failure
        # Some providers quote a part of the key when they refuse it.
        if failure.response is not None and failure.reason != "cloud_unauthorized":
            trip.reply = failure.response.body.decode(errors="replace")


def with_json(settings: CloudSettings, keys: dict[str, Any]) -> CloudSettings:
    return settings.model_copy(update={"json_format": JsonSettings(**json_keys(settings) | keys)})


def json_keys(settings: CloudSettings) -> dict[str, Any]:
    """The `cloud.json` section, as it would be written."""
    return settings.json_format.model_dump(exclude_unset=True) if settings.json_format else {}


def find_format(failed: RoundTrip, kind: AnswerKind) -> RoundTrip:
    """A round trip that works, with another `cloud.json`, or else the one that got furthest.

    A template that is set is kept.
    """

    def with_right_path(trip: RoundTrip) -> RoundTrip | None:
        if trip.failure is None:
            return trip
        if trip.failure.reason in _WRONG_PATH:
            for paths in likely_paths(_parsed(trip.reply), kind, trip.example)[:2]:
                if (again := ask_once(with_json(trip.settings, paths), kind, trip.example)).answer:
                    return again
        return None

    settings, reason = failed.settings, failed.failure and failed.failure.reason
    if settings.kind != "json" or reason not in (*_WRONG_REQUEST, *_WRONG_PATH):
        return failed
    if (found := with_right_path(failed)) or "request" in json_keys(settings):
        return found or failed
    accepted = [failed] if reason in _WRONG_PATH else []
    for request in usual_requests(failed.example, _parsed(failed.reply)):
        trip = ask_once(with_json(settings, {"request": request}), kind, failed.example)
        if found := with_right_path(trip):
            return found
        if trip.failure and trip.failure.reason in _WRONG_PATH:
            accepted.append(trip)
        elif trip.failure and trip.failure.reason not in _WRONG_REQUEST:
            break
    return accepted[0] if accepted else failed


def remedy(failed: RoundTrip, kind: AnswerKind) -> str:
    reason = failed.failure and failed.failure.reason
    if failed.settings.kind == "json" and reason in _WRONG_PATH and _parsed(failed.reply):
        return path_advice(_parsed(failed.reply), kind, failed.example)
    if reason in _WRONG_REQUEST:
        own = "set cloud.json.request, or " * (failed.settings.kind == "json")
        return f"{own}try a real example with --input"
    return "raise cloud.deadline" if reason == "cloud_timeout" else "check the cloud section"


def _parsed(reply: str | None) -> Any:
    with suppress(CloudFailure):
        return parse_json((reply or "").encode())
    return None


@dataclass(slots=True)
class Comparison:
    shown: dict[str, str] = field(default_factory=dict)
    mismatch: Mismatch | None = None


def compare(first: RoundTrip, edge: Edge, inputs: Inputs) -> Comparison:
    """Asks about the other inputs too, and sets the cloud's answers beside the edge's."""
    settings, kind, others = first.settings, edge.kind, inputs.values[1:]
    if inputs.made_up and settings.kind in ("json", "oip"):
        others = random_inputs(edge, first.example)
    trips = [first, *(ask_each(settings, kind, others) if others else ())]
    both = [(edge_answer(edge, t.example)[0], t.answer.prediction) for t in trips if t.answer]
    both = [(ours, kind.normalise_label(ours, theirs)) for ours, theirs in both]
    # An input of zeros says nothing about the order of the classes.
    answered = [(ours, theirs) for ours, theirs in both[inputs.made_up :] if ours is not None]
    found = Comparison()
    if len(answered) > 1 and edge.labels:
        agreeing = sum(class_name(ours) == class_name(theirs) for ours, theirs in answered)
        what = (
            "made-up inputs (on those, even good models often differ)"
            if inputs.made_up
            else "examples"
        )
        found.shown["agreement"] = f"with the edge on {agreeing} of {len(answered)} {what}"
    if failures := [trip.failure for trip in trips if trip.failure]:
        found.shown["failed"] = f"on {len(failures)} of {len(trips)} inputs, as in {failures[0]}"
    if not inputs.made_up and (refusal := edge_refusal(edge, first.example)):
        found.mismatch = Mismatch(f"the edge model cannot take this input ({refusal})")
    scores = [theirs for _, theirs in both if _is_score(theirs, kind)]
    if found.mismatch is None and scores and settings.kind == "json":
        advice = path_advice(_parsed(first.reply), kind, first.example)
        found.mismatch = Mismatch(f"the cloud answers {scores[0]}, which is no class; {advice}")
    if found.mismatch or not edge.labels:
        return found
    given = [*(class_name(theirs) for _, theirs in both), *_scored_names(first, kind)]
    pairs = [(class_name(theirs), class_name(ours)) for ours, theirs in answered]
    if kind.chosen_by_scores and _in_edge_order(first):
        # A remedy must name these classes by position, as the cloud does.
        settings = with_json(settings, {"labels": list(edge.labels)})
    found.mismatch = find_mismatch(edge.labels, given, pairs, settings, inputs.made_up)
    if found.mismatch is None and settings.kind != "openai" and (inputs.made_up or not others):
        found.shown["note"] = (
            "to be sure that the two name and order their classes alike, run "
            "`keepgate check --cloud --examples FILE` on real inputs; they need no labels"
        )
    return found


def _is_score(value: Any, kind: AnswerKind) -> bool:
    fraction = isinstance(value, float) and 0 < value < 1
    return fraction and kind.chosen_by_scores and value not in (kind.classes or ())


def _in_edge_order(trip: RoundTrip) -> bool:
    """Whether the reply is read as scores with no names."""
    if (form := trip.settings.json_format) is None or form.labels:
        return False
    value = compile_path(form.prediction).search(_parsed(trip.reply))
    return isinstance(value, list) and all(map(is_number, value))


def _scored_names(trip: RoundTrip, kind: AnswerKind) -> list[str]:
    """A reply with a score for each class shows all the cloud's names at once."""
    if trip.settings.json_format is None:
        return []
    reader = ReplyReader(trip.settings.json_format, kind)
    return list(map(class_name, reader.scored(_parsed(trip.reply))))


def lines(shown: dict[str, str]) -> list[str]:
    return [f"{name:<11} {value}" for name, value in shown.items()]
