"""What a gateway costs beside its requests: when idle, in a scrape, while training, in memory."""

import argparse
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np
from ruamel.yaml import YAML

from keepgate.autopilot.learner import MAX_ANSWERS
from keepgate.client import Client
from keepgate.core.errors import KeepgateError
from keepgate.core.parsing import to_json
from keepgate_loadtest.bench import chat_peers, peers
from keepgate_loadtest.bench.cores import Launcher, split_cores
from keepgate_loadtest.bench.peers import Peer
from keepgate_loadtest.bench.servers import BASELINE, JSON, KEEPGATE, resident_bytes_of
from keepgate_loadtest.bench.wrk import Burst, Load
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.demo.images import write_gateway_config
from keepgate_models.bundled import fashion_input, fashion_test_sample

PARTS = "idle", "training", "memory", "conversations"
CASCADES = 100
_SETTLE_SECONDS = 12
"""A cascade's loops run on for a while after its last request."""
_SCRAPES = 5
_LESSON, _MOST_BETWEEN_REFITS, _MAX_BURSTS = 1000, 200, 45
_RETURN_SECONDS = 2
MB = 10**6


def cpu_seconds_of(pid: int) -> float:
    """Of all its threads, also those that have ended."""
    return time.clock_gettime(~pid << 3 | 2)


def _wait_until_quiet(server: Peer) -> None:
    while True:
        before = cpu_seconds_of(server.pid)
        time.sleep(0.4)
        if cpu_seconds_of(server.pid) - before < 0.01:
            return


def _row(figure: str, value: str, target: str = "", met: bool | None = None) -> None:
    verdict = "" if met is None else "yes" if met else "no"
    print(f"| {figure} | {value} | {target} | {verdict} |", flush=True)


class Study:
    def __init__(self, folder: Path, pinned: Launcher, baseline: Path | None, cloud: str) -> None:
        self._folder, self._pinned, self._baseline, self._cloud = folder, pinned, baseline, cloud
        self._inputs = [fashion_input(image) for image in fashion_test_sample()[0][:512]]
        config = write_gateway_config(folder, None)
        self._cascade = YAML(typ="safe").load(config) | {"cloud": {"url": f"{cloud}/cloud"}}

    @contextmanager
    def _serve(self, name: str, sections: dict[str, Any], build: str = KEEPGATE) -> Iterator[Peer]:
        config = self._folder / f"{name}-{build}.yaml"
        ledger = {"url": f"sqlite:///{name}-{build}.db", **sections.get("ledger", {})}
        config.write_bytes(to_json(sections | {"ledger": ledger}))
        if build == BASELINE and self._baseline:
            with peers.other_build(self._baseline, config, self._pinned) as peer:
                yield peer
        else:
            with ChildGateway(config, launcher=self._pinned) as child:
                assert child.process is not None
                yield Peer(child.url, child.process.pid, child.log_path)

    def idle(self, seconds: int) -> None:
        """Each cascade has the bundled model, a cloud and audits, and has answered 20 requests."""
        names = [f"c{number}" for number in range(CASCADES)]
        cascade = self._cascade | {"audit": {"rate": 0.02}}
        piloted = {key: cascade[key] for key in ("edge", "cloud")} | {"autopilot": {"budget": 0.05}}
        kinds = {KEEPGATE: (cascade, KEEPGATE), "keepgate with autopilot": (piloted, KEEPGATE)}
        if self._baseline:
            kinds[BASELINE] = cascade, BASELINE
        with ExitStack() as stack, httpx.Client(trust_env=False, timeout=120) as client:
            servers = {}
            for number, (title, (each, build)) in enumerate(kinds.items()):
                sections = {"cascades": dict.fromkeys(names, each)}
                server = servers[title] = stack.enter_context(
                    self._serve(f"idle{number}", sections, build)
                )
                with Client(server.url) as caller:
                    for name in names:
                        caller.predict_batch([{"input": x} for x in self._inputs[:20]], model=name)
            time.sleep(_SETTLE_SECONDS)
            before = {title: cpu_seconds_of(server.pid) for title, server in servers.items()}
            time.sleep(seconds)
            for title, server in servers.items():
                share = (cpu_seconds_of(server.pid) - before[title]) / seconds
                threads = len(list(Path(f"/proc/{server.pid}/task").iterdir()))
                goal = () if title == BASELINE else ("≤ 2%", share <= 0.02)
                value = f"{share:.1%} of a core, {threads} threads"
                _row(f"{CASCADES} idle cascades: {title}", value, *goal)
            _scrapes(client, servers)

    def training(self, rounds: int, connections: int) -> None:
        """One cascade serves kept answers, while another trains its largest head, on pixels."""
        learner = {
            "edge": self._cascade["edge"] | {"name": "learner"},
            "cloud": {"url": f"{self._cloud}/random-cloud", "deadline": "60s"},
            "autopilot": {"budget": 0.05},
        }
        cascades = {"serving": self._cascade, "learner": learner}
        sections = {"cascades": cascades, "ledger": {"store_inputs": True}}
        with self._serve("training", sections) as server, Client(server.url) as caller:
            load, sent = self._kept_load(server, "serving", connections), 0

            def learned() -> int:
                return int(caller.stats(model="learner")["autopilot"]["learning"]["answers"])

            def teach() -> int:
                """Enough answers that a head is due. Returns how many are learned after it."""
                nonlocal sent
                before = learned()
                for _ in range(_LESSON // 250):
                    noise = np.random.default_rng(sent).random((250, 784), np.float32).round(2)
                    caller.predict_batch([{"input": x} for x in noise.tolist()], model="learner")
                    sent += len(noise)
                return before + _LESSON - _MOST_BETWEEN_REFITS

            while sent < MAX_ANSWERS:
                teach()
                _wait_until_quiet(server)
            quiet, worst, seconds = [], [], []
            for _ in range(rounds):
                _wait_until_quiet(server)
                quiet.append(load.run(2, self._folder))
                goal, bursts = teach(), list[Burst]()
                while learned() < goal and len(bursts) < _MAX_BURSTS:
                    bursts.append(load.run(2, self._folder))
                if len(bursts) in (0, _MAX_BURSTS):
                    raise KeepgateError("no head was trained during the load, so the run is void")
                worst.append(max(bursts, key=lambda burst: burst.p99))
                seconds.append(2 * len(bursts))
        for title, bursts in (("no training", quiet), ("the worst 2 s of a training", worst)):
            _row(
                f"p99, {connections} connections: {title}",
                f"{median(b.p99 for b in bursts) * 1e3:.0f} ms",
            )
        ratio = median(a.p99 / b.p99 for a, b in zip(worst, quiet, strict=True))
        _row("p99 while a head trains, over p99 without", f"{ratio:.2f}", "≤ 2", ratio <= 2)
        _row("a training under that load", f"up to {median(seconds)} s")

    def memory(self, decisions: int) -> None:
        """Kept answers at 32 connections, then a scrape."""
        with self._serve("memory", self._cascade) as server:
            _row("resident at the start", f"{resident_bytes_of(server.pid) / MB:.0f} MB")
            load, made = self._kept_load(server, None, 32), 0.0
            while made < decisions:
                made += 2 * load.run(2, self._folder).throughput
            httpx.get(f"{server.url}/metrics", trust_env=False).raise_for_status()
            time.sleep(_RETURN_SECONDS)
            size = resident_bytes_of(server.pid) / MB
            _row(f"resident after {made:,.0f} decisions", f"{size:.0f} MB", "≤ 140", size <= 140)

    def conversations(self) -> None:
        """Each of 20,000 messages, through a chat server that does no work."""
        with chat_peers.mock(self._folder) as mock:
            model = {"model": "mock"}
            edge = {"task": "chat", "chat": {"url": f"{mock.url}/v1", "deadline": "60s", **model}}
            cloud = {"kind": "openai", "url": f"{mock.url}/v1", "deadline": "60s", "openai": model}
            sections = {"edge": edge, "cloud": cloud, "policy": {"high": 0.9}}
            with self._serve("chat", sections) as server:

                def ask(messages: int) -> None:
                    said = [{"role": "user", "content": "word " * 120}] * messages
                    said.append({"role": "user", "content": "unsure 5 0"})
                    url, body = f"{server.url}/v1/chat/completions", {"messages": said}
                    reply = httpx.post(url, json=body, trust_env=False, timeout=120)
                    reply.raise_for_status()

                ask(0)
                time.sleep(_RETURN_SECONDS)
                before = resident_bytes_of(server.pid) / MB
                for _ in range(6):
                    ask(20_000)
                time.sleep(_RETURN_SECONDS)
                sizes = f"{before:.0f} MB, {resident_bytes_of(server.pid) / MB:.0f} MB"
                _row("resident before and after six conversations of 12 MB", sizes)

    def _kept_load(self, server: Peer, model: str | None, connections: int) -> Load:
        with Client(server.url) as caller:
            replies = caller.predict_batch([{"input": x} for x in self._inputs[:100]], model=model)
        kept = [x for x, r in zip(self._inputs, replies, strict=False) if r.outcome == "kept"]
        bodies = [to_json({"input": pixels, "model": model}) for pixels in kept]
        return Load(f"{server.url}/v1/predict", bodies, connections, JSON)


def _scrapes(client: httpx.Client, servers: dict[str, Peer]) -> None:
    """The others are paused meanwhile, since they share the core."""
    taken: dict[str, list[tuple[float, float]]] = {title: [] for title in servers}
    for _ in range(_SCRAPES):
        for title, server in servers.items():
            with _paused([each for each in servers.values() if each is not server]):
                time.sleep(0.3)
                began, cpu = time.perf_counter(), cpu_seconds_of(server.pid)
                client.get(f"{server.url}/metrics").raise_for_status()
                taken[title].append((time.perf_counter() - began, cpu_seconds_of(server.pid) - cpu))
    for title, rounds in taken.items():
        wall, cpu = (median(each) * 1000 for each in zip(*rounds, strict=True))
        first = rounds[0][0] * 1000
        _row(f"a scrape: {title}", f"{wall:.0f} ms ({cpu:.0f} of processor; the first {first:.0f})")
    if BASELINE in taken:
        ratio = median(a[0] / b[0] for a, b in zip(taken[KEEPGATE], taken[BASELINE], strict=True))
        _row("a scrape, over the baseline's", f"{ratio:.3f}", "≤ 0.1", ratio <= 0.1)


@contextmanager
def _paused(servers: list[Peer]) -> Iterator[None]:
    with ExitStack() as stack:
        for server in servers:
            stack.callback(os.kill, server.pid, signal.SIGCONT)
            os.kill(server.pid, signal.SIGSTOP)
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--baseline", type=Path, metavar="EXECUTABLE", help="another build's keepgate command")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--idle-seconds", type=int, default=30, help="a multiple of 30 takes in all periodic work")
    add("--rounds", type=int, default=3, help="of training")
    # With hundreds, the p99 of a short burst is high even with no training, and would hide a stall.
    add("--connections", type=int, default=32, help="of the load beside a training")
    add("--decisions", type=int, default=100_000, help="before memory is read")
    args = parser.parse_args()
    pinned = split_cores(parser)
    print("| Figure | Measured | Target | Met |\n|---|--:|--:|---|")
    with TemporaryDirectory() as name, peers.baseline("empty", Path(name)) as cloud:
        study = Study(Path(name), pinned, args.baseline, cloud.url)
        if "idle" in args.parts:
            study.idle(args.idle_seconds)
        if "training" in args.parts:
            study.training(args.rounds, args.connections)
        if "memory" in args.parts:
            study.memory(args.decisions)
        if "conversations" in args.parts:
            study.conversations()


if __name__ == "__main__":
    main()
