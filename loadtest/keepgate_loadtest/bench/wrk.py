"""One burst of closed-loop load from wrk."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from keepgate.core.errors import KeepgateError

_SCRIPT = """
local requests, next_request = {}, 0

function init(args)
  local bodies = io.open(args[1], "rb")
  for length in bodies:lines() do
    requests[#requests + 1] = wrk.format("POST", nil, nil, bodies:read(tonumber(length)))
  end
end

function request()
  next_request = next_request % #requests + 1
  return requests[next_request]
end

function done(summary, latency)
  local e = summary.errors
  io.write(string.format('\\n{"throughput": %f, "p50": %f, "p99": %f, "errors": %d}\\n',
    summary.requests / summary.duration * 1e6, latency:percentile(50) / 1e6,
    latency:percentile(99) / 1e6, e.connect + e.read + e.write + e.status + e.timeout))
end
"""


@dataclass(frozen=True)
class Burst:
    throughput: float
    p50: float
    p99: float


@dataclass(frozen=True)
class Load:
    url: str
    bodies: Sequence[bytes]
    connections: int
    headers: Mapping[str, str]

    def run(self, seconds: int, folder: Path) -> Burst:
        script, bodies = folder / "bodies.lua", folder / "bodies"
        script.write_text(_SCRIPT)
        bodies.write_bytes(b"".join(b"%d\n%s" % (len(body), body) for body in self.bodies))
        headers = [part for item in self.headers.items() for part in ("-H", ": ".join(item))]
        command = ["wrk", "-t1", f"-c{self.connections}", f"-d{seconds}s", "--timeout", "10s"]
        command += ["-s", str(script), *headers, self.url, "--", str(bodies)]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        figures = json.loads(printed.splitlines()[-1])
        if errors := figures.pop("errors"):
            raise KeepgateError(f"{errors} requests to {self.url} failed, so the run is void")
        return Burst(**figures)
