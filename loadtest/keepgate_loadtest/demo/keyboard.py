"""Lines that the user types while a demo serves."""

import asyncio
import contextlib
import os
import threading


def typed_lines() -> asyncio.Queue[str]:
    lines: asyncio.Queue[str] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def read() -> None:
        # Unbuffered, because a thread that waits inside sys.stdin can abort Python at exit.
        with contextlib.suppress(OSError, RuntimeError), os.fdopen(os.dup(0), "rb", 0) as typed:
            for line in typed:
                loop.call_soon_threadsafe(lines.put_nowait, line.decode(errors="replace").strip())

    if _may_read_input():
        threading.Thread(target=read, daemon=True).start()
    return lines


def _may_read_input() -> bool:
    """A background job that reads its terminal is stopped by the shell."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except (OSError, AttributeError):
        return True
