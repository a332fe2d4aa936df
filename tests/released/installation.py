"""One keepgate, driven only by its command and over HTTP."""

import contextlib
import json
import re
import subprocess
import time
from dataclasses import dataclass

import httpx


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def write_config(folder, config):
    path = folder / "keepgate.yaml"
    path.write_text(json.dumps(config, indent=1) + "\n")
    return path


def body(response):
    assert response.status_code == 200, response.text
    return response.json()


def current_stats(http):
    until(lambda: body(http.get("/v1/stats"))["window"]["status"] == "current")
    return body(http.get("/v1/stats"))


@dataclass
class Installation:
    command: list
    env: dict

    def run(self, *arguments):
        """What a command prints. Exit code 3, a goal that cannot be met, is an answer too."""
        command = [*self.command, *map(str, arguments)]
        ran = subprocess.run(command, env=self.env, capture_output=True, text=True)
        assert ran.returncode in (0, 3), ran.stderr
        return ran.stdout

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json"))

    @contextlib.contextmanager
    def serving(self, config):
        log_path = config.with_suffix(".log")
        command = [*self.command, "serve", "-c", config, "--port", "0"]
        with (
            log_path.open("w") as log,
            subprocess.Popen(command, env=self.env, stdout=log, stderr=log) as process,
        ):

            def address():
                assert process.poll() is None, log_path.read_text()
                return re.search(r"listening on (http://\S+:\d+)", log_path.read_text())

            try:
                with httpx.Client(base_url=until(address)[1], trust_env=False, timeout=60) as http:
                    yield http
            finally:
                process.terminate()
