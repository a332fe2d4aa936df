"""A cloud on loopback that misbehaves on demand, down to the bytes on the socket."""

import asyncio
import contextlib
import json
import socket
import ssl
import struct
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, slots=True)
class Received:
    time: float
    target: str
    headers: dict[str, str]
    body: bytes
    number_on_connection: int


Behaviour = Callable[[Received, asyncio.StreamWriter], Awaitable[None]]


def _head(status: int, length: int, headers: dict[str, str]) -> bytes:
    lines = [f"{name}: {value}" for name, value in {"Content-Length": length, **headers}.items()]
    return "\r\n".join([f"HTTP/1.1 {status} Status", *lines, "", ""]).encode()


def reply(
    body: Any, status: int = 200, headers: dict[str, str] | None = None, delay: float = 0.0
) -> Behaviour:
    """Bytes go as they are, and anything else as JSON."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()

    async def behave(call: Received, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(delay)
        writer.write(_head(status, len(content), headers or {}) + content)

    return behave


healthy = reply({"prediction": "cloud", "confidence": 0.99})


async def hang(call: Received, writer: asyncio.StreamWriter) -> None:
    """Never answers."""


async def trickle(call: Received, writer: asyncio.StreamWriter) -> None:
    """One byte every 100 ms, so that no timeout on a single read ever fires."""
    writer.write(_head(200, 100_000, {}))
    while not writer.is_closing():
        writer.write(b" ")
        await asyncio.sleep(0.1)


async def reset(call: Received, writer: asyncio.StreamWriter) -> None:
    no_linger = struct.pack("ii", 1, 0)
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
    writer.transport.abort()


FAULTS: dict[str, Behaviour | None] = {
    "down": None,
    "slow": hang,
    "trickling": trickle,
    "resetting": reset,
    "rate-limiting": reply({"error": "slow down"}, 429, {"Retry-After": "1"}),
    "failing": reply({"error": "broken"}, 500),
    "junk": reply(b"<html>Sign in to this network</html>"),
}


class FaultyCloud:
    """Runs on its own thread. `calls` holds every request that it has read."""

    def __init__(self, behaviour: Behaviour | None = healthy, tls: ssl.SSLContext | None = None):
        self.calls: list[Received] = []
        self._behaviour = healthy
        self._tls = tls
        self._server: asyncio.Server | None = None
        self._connections: set[asyncio.Task[Any]] = set()
        # Bound and never listening, so that the port stays ours while the cloud is down.
        self._claim = socket.socket()
        self._claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._claim.bind(("127.0.0.1", 0))
        self.port: int = self._claim.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/v1/predict"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.behave(behaviour)

    def behave(self, behaviour: Behaviour | None) -> None:
        """From the next request on. None closes the port and every connection."""
        self._run(self._switch(behaviour))

    def close(self) -> None:
        self.behave(None)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._claim.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _switch(self, behaviour: Behaviour | None) -> None:
        if behaviour is not None:
            self._behaviour = behaviour
            self._server = self._server or await asyncio.start_server(
                self._serve, "127.0.0.1", self.port, ssl=self._tls, reuse_port=True, backlog=1024
            )
        elif self._server is not None:
            self._server.close()
            self._server = None
            for connection in self._connections:
                connection.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._connections.add(task)
        with contextlib.suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            number = 0
            while True:
                start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                fields = (line.partition(":") for line in lines)
                headers = {name.lower(): value.strip() for name, _, value in fields}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                number += 1
                call = Received(time.monotonic(), start.split()[1], headers, body, number)
                self.calls.append(call)
                await self._behaviour(call, writer)
        self._connections.discard(task)
        writer.close()
