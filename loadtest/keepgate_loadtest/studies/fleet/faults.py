"""Devices and a hub on PostgreSQL, with partitions and kill -9, under synthetic traffic and labels.

python -m keepgate_loadtest.studies.fleet.faults [--devices 10] [--rounds 50]
"""

import argparse
import json
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import httpx
from msgspec import structs

from keepgate.core.decision import Decision
from keepgate.ledger.open import open_ledger
from keepgate.ledger.settings import LedgerSettings
from keepgate_loadtest.bench.postgres import Postgres
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.studies.faulty_cloud import FaultyCloud, reply
from keepgate_loadtest.studies.fleet.proxy import FAULTS, FaultyProxy

CLASSES = ("cat", "dog", "cow")
_SETTLING_SECONDS = 300
_PACE_SECONDS = 0.05


def write_json(path: Path, config: dict[str, Any]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(config))
    return path


class Trial:
    def __init__(self, folder: Path, devices: int, seed: int, stack: ExitStack) -> None:
        self.done: Counter[str] = Counter()
        self.answered: list[tuple[str, str]] = []
        """The device and id of each decision that a caller was told of."""
        self.labels: dict[str, str | None] = {}
        """The last label of each, or None if its sender never learned whether it was stored."""
        self._rng, self._seed = random.Random(seed), seed
        self._http = stack.enter_context(httpx.Client(timeout=60, trust_env=False))
        self._postgres = stack.enter_context(Postgres())
        self._url = self._postgres.new_database()
        config = write_json(folder / "hub.yaml", {"ledger": {"url": self._url}})
        self._hub = stack.enter_context(ChildGateway(config, command="hub"))
        cloud = stack.enter_context(FaultyCloud(reply({"prediction": "cat", "confidence": 0.99})))
        self._proxies, self._devices = {}, {}
        for name in (f"door-{number}" for number in range(devices)):
            proxy = self._proxies[name] = stack.enter_context(FaultyProxy(self._hub.port))
            sections = {
                "policy": {"low": 0.5, "high": 0.8},
                "cloud": {"url": cloud.url},
                "audit": {"rate": 0.1},
                "hub": {"url": proxy.url, "device": name, "interval": 0.2},
            }
            self._devices[name] = ChildGateway(write_json(folder / name / "config.yaml", sections))
            stack.callback(self._devices[name].stop)
        self._start_all()

    def _start_all(self) -> None:
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(lambda each: each.set_running(True), [self._hub, *self._devices.values()])
            )

    def play(self, rounds: int) -> None:
        over = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            traffic = pool.submit(self._send_until, over)
            try:
                for number in range(rounds):
                    self._round(number)
            finally:
                over.set()
            traffic.result()
        for proxy in self._proxies.values():
            proxy.set("none")

    def _round(self, number: int) -> None:
        rng = self._rng
        for proxy in self._proxies.values():
            proxy.set(fault := rng.choice(FAULTS) if rng.random() < 0.4 else "none")
            self.done["partitions"] += fault != "none"
        victims = {"device kills": rng.choice(list(self._devices.values()))}
        victims |= {"hub kills": self._hub} if number % 2 else {}
        for what, victim in rng.sample(list(victims.items()), len(victims)):
            time.sleep(rng.uniform(0.3, 1))
            victim.stop(signal.SIGKILL)
            self.done[what] += 1
        if number % 10 == 2:
            self._postgres.crash()
            self._postgres.start()
            self.done["PostgreSQL crashes"] += 1
        self._start_all()

    def _send_until(self, over: threading.Event) -> None:
        rng = random.Random(self._seed + 1)
        while not over.wait(_PACE_SECONDS):
            name = rng.choice(list(self._devices))
            edges = [
                {"prediction": rng.choice(CLASSES), "confidence": rng.uniform(0.75, 1)}
                for _ in range(rng.randint(1, 20))
            ]
            batch = {"items": [{"input": 0, "edge": edge} for edge in edges]}
            if answer := self._post(self._devices[name], "/v1/predict/batch", batch):
                self.answered += [(name, item["id"]) for item in answer["items"]]
            # Recent ones, so that some labels reach the hub first, and some come on both sides.
            for name, id in rng.sample(self.answered[-200:], min(len(self.answered), 2)):
                side, label = rng.choice(["hub", "device"]), rng.choice(CLASSES)
                target = self._hub if side == "hub" else self._devices[name]
                answer = self._post(target, "/v1/feedback", {"id": id, "label": label})
                self.labels[id] = label if answer else None
                self.done[f"labels at the {side}"] += bool(answer)
                self.done["labels before their decision"] += "not reached" in str(answer)

    def _post(self, target: ChildGateway, path: str, body: Any) -> Any:
        with suppress(httpx.TransportError):
            response = self._http.post(target.url + path, json=body)
            return response.json() if response.status_code == 200 else None

    def differences(self) -> Counter[str]:
        """Once all is healed, and either nothing differs or the time is up."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        while (found := self._compare()) and time.monotonic() < deadline:
            time.sleep(1)
        return found

    def _compare(self) -> Counter[str]:
        ours, theirs = _stored(self._url), dict[str, Decision]()
        for name, device in self._devices.items():
            own = _stored(f"sqlite:///{device.config.parent}/keepgate.db")
            theirs |= {id: structs.replace(each, origin=name) for id, each in own.items()}
        shown = self._http.get(f"{self._hub.url}/v1/fleet").json()
        listed = Counter[tuple[str, str]]()
        for row in shown["devices"]:
            listed.update({(row["device"], o): n or 0 for o, n in row["decisions"].items()})
            listed[row["device"], "labels"] = row["kept_labels"]
        counted = Counter((each.origin, str(each.outcome)) for each in theirs.values())
        counted.update(
            (d.origin, "labels") for d in theirs.values() if d.outcome == "kept" and d.label
        )
        self.done["decisions"] = len(theirs)
        self.done["labelled"] = sum(each.label is not None for each in theirs.values())
        self.done["audited"] = sum(
            d.outcome == "kept" and bool(d.agreement) for d in theirs.values()
        )
        held = {id: each.label for id, each in ours.items()}
        return +Counter(
            {
                "rows that differ": sum(ours.get(id) != theirs.get(id) for id in ours | theirs),
                "answered, but not at the hub": sum(id not in ours for _, id in self.answered),
                "last labels that do not stand": sum(
                    label is not None and held.get(id) != label for id, label in self.labels.items()
                ),
                "miscounted in /v1/fleet": ((listed - counted) + (counted - listed)).total(),
                "reported as missed": sum(row["missed"] for row in shown["devices"]),
            }
        )


def _stored(url: str) -> dict[str, Decision]:
    with closing(open_ledger(LedgerSettings(url=url), read_only=True)) as ledger:
        return {each.id: each for each in ledger.scan()}


def run(folder: Path, devices: int, rounds: int, seed: int) -> tuple[Counter[str], Counter[str]]:
    """What was done, and what differs afterwards."""
    with ExitStack() as stack:
        trial = Trial(folder, devices, seed, stack)
        trial.play(rounds)
        return trial.done, trial.differences()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("devices", 10), ("rounds", 50), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        done, differences = run(Path(folder), args.devices, args.rounds, args.seed)
    for what, count in done.items():
        print(f"{count:>8,} {what}")
    print(dict(differences) or "The hub's decisions, labels and audits equal the devices'.")
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main())
