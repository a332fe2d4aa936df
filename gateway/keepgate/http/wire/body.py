"""Reads a request's body within its limits of size and time."""

import asyncio
import zlib

from keepgate.core.errors import RequestError, Unavailable
from keepgate.http.wire.calls import Message, Receive, Refusal

READ_SECONDS = 30.0
BUFFERED_BODIES = 8
"""Bodies in memory may add up to this many of the largest allowed."""

_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_CLOSE = [(b"connection", b"close")]


class BodyReader:
    def __init__(self) -> None:
        self._held = 0

    async def read(self, receive: Receive, headers: dict[bytes, bytes], limit: int) -> bytes:
        """The decompressed body. It counts against memory until `release`."""
        if int(headers.get(b"content-length", 0)) > limit:
            raise _too_large(limit)
        message = await receive()
        body: bytes = message.get("body", b"")
        # Most bodies come whole, and then need no timer.
        if message.get("more_body", True):
            body = await self._read_in_parts(message, receive, limit)
        if (encoding := headers.get(b"content-encoding")) is not None:
            body = _decompress(body, encoding.strip().lower(), limit)
        self._admit(len(body), len(body), limit)
        self._held += len(body)
        return body

    async def _read_in_parts(self, message: Message, receive: Receive, limit: int) -> bytes:
        body = bytearray()
        try:
            async with asyncio.timeout(READ_SECONDS):
                while message["type"] == "http.request":
                    part = message.get("body", b"")
                    self._admit(len(part), len(body) + len(part), limit)
                    self._held += len(part)
                    body += part
                    if not message.get("more_body"):
                        return bytes(body)
                    message = await receive()
        except TimeoutError:
            raise Refusal(408, f"the body took over {READ_SECONDS:g} s", _CLOSE) from None
        finally:
            self._held -= len(body)
        raise RequestError("the caller left before the body was complete")

    def _admit(self, more: int, size: int, limit: int) -> None:
        if size > limit:
            raise _too_large(limit)
        if self._held + more > BUFFERED_BODIES * limit:
            raise Unavailable("the gateway is overloaded; try again shortly")

    def release(self, body: bytes) -> None:
        self._held -= len(body)


def _decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding in (b"identity", b""):
        return body
    if encoding not in _WINDOW_BITS:
        raise Refusal(415, "this Content-Encoding is not supported; use gzip, deflate or none")
    decompressor = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = decompressor.decompress(body, limit + 1)
    except zlib.error:
        plain = b""
    if len(plain) > limit:
        raise _too_large(limit)
    if not decompressor.eof or decompressor.unused_data:
        raise RequestError(
            f"the body is not one whole {encoding.decode()} stream; compress it again"
        )
    return plain


def _too_large(limit: int) -> Refusal:
    return Refusal(
        413, f"the body is over {limit} bytes; send less at once, or raise server.max_body"
    )
