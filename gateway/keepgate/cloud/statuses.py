"""What an HTTP error from the cloud means for the call, and for the calls after it."""

import math
import time
from collections.abc import Callable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec

from keepgate.cloud.protocol import CloudFailure

_LONGEST_MESSAGE = 200


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the cloud asks to be left alone; None if it does not say, or says junk."""
    wait = _number(headers.get("retry-after-ms", "")) / 1000
    text = headers.get("retry-after", "")
    if math.isnan(wait):
        wait = _number(text)
    if math.isnan(wait):
        # A device's clock is often wrong, so a date is measured from the cloud's own.
        sent = _date(headers.get("date", ""))
        wait = _date(text) - (time.time() if math.isnan(sent) else sent)
    return wait if 0 < wait < math.inf else None


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _date(text: str) -> float:
    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return math.nan


def _error_object(body: bytes) -> dict[str, Any]:
    try:
        reply = msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {}
    error = reply.get("error", reply) if isinstance(reply, dict) else None
    return error if isinstance(error, dict) else {"message": error}


def status_failure(
    status: int, headers: Mapping[str, str], body: bytes, hide_secrets: Callable[[str], str]
) -> CloudFailure:
    if status in (401, 403, 407):
        # The body is left out: some providers quote part of the key in it.
        return CloudFailure("cloud_unauthorized", f"HTTP {status}; check the cloud's key")
    if 300 <= status < 400:
        return CloudFailure("cloud_wrong_url", f"HTTP {status}; put the final address in cloud.url")
    if status == 508:
        return CloudFailure("cloud_loop", "cloud.url leads back to a gateway already passed")

    error = _error_object(body)
    message = error.get("message")
    detail = f"HTTP {status}"
    if isinstance(message, str):
        detail += f" {hide_secrets(message)[:_LONGEST_MESSAGE]!r}"
    if status in (404, 405):
        return CloudFailure("cloud_wrong_url", f"{detail}; check cloud.url")
    if status == 402 or (status == 429 and "insufficient_quota" in str(error)):
        return CloudFailure("cloud_quota_exhausted", f"{detail}; check the provider's billing")
    if status in (408, 409, 429) or status >= 500:
        return CloudFailure(
            "cloud_rate_limited" if status == 429 else "cloud_error",
            detail,
            retryable=status not in (501, 505) and headers.get("x-should-retry") != "false",
            retry_after=retry_after(headers),
        )
    return CloudFailure("cloud_rejected", detail)
