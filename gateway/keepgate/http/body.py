"""Reads a request's body within its limits of size and time."""

import asyncio
import zlib

from starlette.types import Receive

from keepgate.errors import RequestError, Unavailable
from keepgate.http.calls import Refusal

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
        chunks: list[bytes] = []
        size = 0
        try:
            async with asyncio.timeout(READ_SECONDS):
                while True:
                    message = await receive()
                    if message["type"] != "http.request":
                        raise RequestError("the caller left before the body was complete")
                    chunks.append(message.get("body", b""))
                    size += len(chunks[-1])
                    self._held += len(chunks[-1])
                    if size > limit:
                        raise _too_large(limit)
                    if self._held > BUFFERED_BODIES * limit:
                        raise Unavailable("the gateway is overloaded; try again shortly")
                    if not message.get("more_body"):
                        break
        except TimeoutError:
            raise Refusal(
                408, f"the body took over {READ_SECONDS:.0f} s to arrive", _CLOSE
            ) from None
        finally:
            self._held -= size
        body = b"".join(chunks)
        if (encoding := headers.get(b"content-encoding")) is not None:
            body = _decompress(body, encoding.strip().lower(), limit)
        self._held += len(body)
        return body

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
