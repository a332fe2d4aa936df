"""Tells callers apart by their keys, and remembers which keys the provider accepts."""

import re
from collections import OrderedDict
from collections.abc import Iterable
from functools import lru_cache
from hashlib import sha256
from time import monotonic
from typing import Any

ACCEPTED_SECONDS = 300.0
"""A key gets local answers for this long after the provider has answered the same task for it."""
MAX_KEYS = 10_000
KEY_REFUSED = (401, 402, 403)

_IDENTIFYING = re.compile(rb"auth|key|token|secret|organization|project|workspace|tenant|profile")
_FOR_ONE_CALL = re.compile(rb"idempotency|^x-keepgate-|^proxy-|^sec-")


@lru_cache(maxsize=256)
def _identifies(name: bytes) -> bool:
    return bool(_IDENTIFYING.search(name)) and not _FOR_ONE_CALL.search(name)


def caller_of(headers: Iterable[tuple[bytes, bytes]], query: bytes) -> bytes:
    """A hash of whatever may identify the caller to the provider. The key itself is not kept."""
    found = [pair for pair in headers if _identifies(pair[0])]
    if query:
        pairs = (part.partition(b"=")[::2] for part in query.split(b"&"))
        found += [pair for pair in pairs if _identifies(pair[0].lower())]
    # Beside a key, a cookie is a load balancer's, and keeps changing.
    found = found or [pair for pair in headers if pair[0] == b"cookie"]
    return sha256(repr(sorted(found)).encode()).digest()


class AcceptedKeys:
    """In memory only, so after a restart each key is shown to the provider again."""

    def __init__(self) -> None:
        self._accepted: OrderedDict[tuple[bytes, str], float] = OrderedDict()
        self._failed: OrderedDict[tuple[bytes, str], float] = OrderedDict()
        """With no prompt's id, the key itself was refused."""

    def note(self, caller: bytes, prompt: str, status: int | None, asked_at: float) -> None:
        """`status` is None if the provider gave no reply. `prompt` is empty for other calls."""
        if status == 200 and prompt:
            # Dated by the request, so that a refusal that came meanwhile overrules it.
            _remember(self._accepted, (caller, prompt), asked_at)
            _remember(self._accepted, (caller, ""), asked_at)
        elif status in KEY_REFUSED:
            _remember(self._failed, (caller, ""), monotonic())
        elif prompt:
            _remember(self._failed, (caller, prompt), monotonic())
        # A forgotten failure must not bring an older acceptance back.
        if len(self._failed) >= MAX_KEYS:
            self._accepted.clear()
            self._failed.clear()

    def is_known(self, caller: bytes, prompt: str) -> bool:
        """The provider has answered this prompt for the key, and has not refused the key since."""
        accepted = self._accepted.get((caller, prompt))
        return accepted is not None and accepted > self._failed.get((caller, ""), -1.0)

    def is_current(self, caller: bytes, prompt: str) -> bool:
        """As `is_known`, but lately, and no call for the prompt has failed since."""
        failed = max(self._failed.get((caller, prompt), -1.0), monotonic() - ACCEPTED_SECONDS)
        return self.is_known(caller, prompt) and self._accepted[caller, prompt] > failed

    def was_accepted(self, caller: bytes) -> bool:
        """As `is_known`, for any prompt."""
        return self.is_known(caller, "")

    def is_refused(self, caller: bytes) -> bool:
        """The provider has refused the key, and has not accepted it since."""
        return (caller, "") in self._failed and not self.is_known(caller, "")


def _remember(times: OrderedDict[Any, float], key: Any, when: float) -> None:
    times[key] = max(when, times.pop(key, when))
    if len(times) > MAX_KEYS:
        times.popitem(last=False)
