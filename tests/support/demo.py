"""`keepgate demo`, started as a user starts it."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from support.gateway import eventually

KEEPGATE = Path(sys.executable).with_name("keepgate")


class Demo:
    def __init__(self, process, transcript):
        self.process = process
        self._transcript = transcript

    @property
    def output(self):
        return self._transcript.read_text()

    def wait_for(self, pattern, seconds=120):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return eventually(found, seconds)

    @property
    def url(self):
        return self.wait_for(r"Dashboard +(http://\S+)/")[1]

    def press_ctrl_c(self):
        # A terminal signals the whole foreground group.
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(90)


@contextmanager
def running_demo(folder, *arguments, command=KEEPGATE):
    transcript = Path(folder) / "demo.txt"
    with transcript.open("w") as output:
        process = subprocess.Popen(
            [command, "demo", "--port", "0", "--duration", "5m", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, "TMPDIR": str(folder)},
            start_new_session=True,
        )
    demo = Demo(process, transcript)
    try:
        yield demo
    finally:
        if process.poll() is None:
            demo.press_ctrl_c()
