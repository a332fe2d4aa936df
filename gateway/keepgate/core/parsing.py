"""Turns callers' JSON into messages, or into an error that names the cause."""

import json
import re
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from keepgate.core.errors import RequestError
from keepgate.core.messages import BatchRequest, FeedbackRequest, PredictRequest

MAX_NESTING = 32

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_NULL = msgspec.Raw(b"null")
_POSITION = re.compile(r"\(byte (\d+)\)")
_TOO_DEEP = f"the JSON is nested more than {MAX_NESTING} levels deep; flatten it"

Message = TypeVar("Message")


class Parser(Generic[Message]):
    """Reads one kind of message from JSON or from Python values, with the same checks."""

    def __init__(self, kind: Any, example: str, json_kind: Any = None) -> None:
        self._kind = kind
        self._decoder: msgspec.json.Decoder[Message] = msgspec.json.Decoder(json_kind or kind)
        self._remedy = f"send something like {example}"

    def from_json(self, body: bytes) -> Message:
        try:
            return self._decoder.decode(body.removeprefix(_BYTE_ORDER_MARK))
        except msgspec.ValidationError as error:
            raise self._invalid(error) from None
        except msgspec.DecodeError as error:
            raise RequestError(f"{_malformed(body, error)}; {self._remedy}") from None
        except UnicodeError:
            raise RequestError("the body is not UTF-8; encode the JSON as UTF-8") from None
        except RecursionError:
            raise RequestError(_TOO_DEEP) from None

    def from_values(self, values: Any) -> Message:
        try:
            message: Message = msgspec.convert(values, self._kind)
        except msgspec.ValidationError as error:
            raise self._invalid(error) from None
        return message

    def _invalid(self, error: msgspec.ValidationError) -> RequestError:
        cause = re.sub(r"matching regex '.*'", "without control characters", str(error))
        return RequestError(f"{cause[:300].replace('`$.', '`')}; {self._remedy}")


class _WireRequest(PredictRequest, kw_only=True, forbid_unknown_fields=True, gc=False):
    """Keeps the input as its JSON text. The cloud gets those very bytes, and the numbers become
    Python objects for one example at a time, which is faster and takes far less memory."""

    input: msgspec.Raw = _NULL

    def __post_init__(self) -> None:
        if self.input == _NULL:
            self.input = None  # type: ignore[assignment]


class _WireBatch(BatchRequest, forbid_unknown_fields=True):
    items: list[_WireRequest]  # type: ignore[assignment]


_A_REQUEST = '{"input": [0.1, 0.9]}'
PREDICT = Parser[PredictRequest](PredictRequest, _A_REQUEST, _WireRequest)
BATCH = Parser[BatchRequest](BatchRequest, f'{{"items": [{_A_REQUEST}]}}', _WireBatch)
_INPUT = Parser[Any](Any, _A_REQUEST)
_A_LABEL = '{"id": "…", "label": "cat"}'
FEEDBACK = Parser[FeedbackRequest | list[FeedbackRequest]](
    FeedbackRequest | list[FeedbackRequest], f"{_A_LABEL}, or a list of those"
)
FEEDBACK_LIST = Parser[list[FeedbackRequest]](list[FeedbackRequest], f"[{_A_LABEL}]")


def input_of(request: PredictRequest) -> Any:
    """The input as Python values, whichever way it came."""
    given = request.input
    return _INPUT.from_json(bytes(given)) if type(given) is msgspec.Raw else given


def _malformed(body: bytes, error: msgspec.DecodeError) -> str:
    if not body.strip():
        return "the body is empty"
    if position := _POSITION.search(str(error)):
        at = int(position[1])
        if found := re.search(rb"NaN|Infinity", body[max(at - 1, 0) : at + 12]):
            problem = f"{found[0].decode()} at byte {at} is not JSON; numbers must be finite"
            return _item_with_nan(body) + problem
    return f"the body is not valid JSON ({str(error).removeprefix('JSON is malformed: ')})"


def _item_with_nan(body: bytes) -> str:
    """Python's json module writes NaN, and can read it again to find the item that has it."""
    with suppress(ValueError, RecursionError):
        value = json.loads(body)
        items = value.get("items") if isinstance(value, dict) else value
        for index, item in enumerate(items if isinstance(items, list) else ()):
            try:
                json.dumps(item, allow_nan=False)
            except ValueError:
                return f"item {index}: "
    return ""


def check_nesting(*values: Any) -> None:
    level: list[Any] = [value for value in values if isinstance(value, list | dict)]
    for _ in range(MAX_NESTING):
        if not level:
            return
        level = [
            child
            for value in level
            for child in (value.values() if isinstance(value, dict) else value)
            if isinstance(child, list | dict)
        ]
    if level:
        raise RequestError(_TOO_DEEP)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise RequestError(f"a {type(value).__name__} cannot be sent as JSON; use lists and numbers")


to_json = msgspec.json.Encoder(enc_hook=_plain).encode
"""JSON for plain values, messages and numpy arrays; bytes become base64."""


def to_body(value: Any) -> bytes:
    try:
        return to_json(value)
    except (TypeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"this cannot be sent as JSON ({error}); use plain values") from None
