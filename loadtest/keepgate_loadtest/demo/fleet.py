"""`keepgate demo --fleet`: a hub and six devices. One drifts, and a bad bundle is offered."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from keepgate.api.hub import hub_app
from keepgate.api.server import run_loop
from keepgate.core.errors import ConfigError
from keepgate.core.messages import FeedbackRequest, PredictRequest
from keepgate.fleet.hub.config import load_hub_config
from keepgate.fleet.hub.rollouts.store import RolloutStore
from keepgate.fleet.hub.service import Hub
from keepgate.releases.bundle import pack
from keepgate.releases.signing import SigningKey
from keepgate.releases.store import ReleaseStore
from keepgate.service import Service
from keepgate_loadtest.demo import runner
from keepgate_loadtest.demo.images import LEFT_FOR_REVIEW, PRINT_SECONDS, write_gateway_config
from keepgate_loadtest.drift import SCENARIOS
from keepgate_models.bundled import FASHION_LABELS, fashion_input, fashion_test_sample

SITES = {f"door-{number}": "north" if number <= 3 else "south" for number in range(1, 7)}
TICK_SECONDS, IMAGES_PER_TICK = 0.2, 12
DRIFT, DRIFT_SECONDS = "shifted", 60
_CALM_SECONDS = 4


def _write_device(folder: Path, name: str, url: str, key: SigningKey | None) -> Path:
    (folder / name).mkdir()
    link = {"url": url, "device": name, "tags": {"site": SITES[name]}, "interval": "0.5s"}
    sections = {
        # Chance alone decides which draws are left for a person.
        "review": {"rate": 0.4, "missing": "random"},
        "ledger": {"store_inputs": True, "max_age": "5m", "max_age_labelled": "5m"},
        "hub": link | {"inputs": "review"} | ({"rollout_key": key.public} if key else {}),
    }
    return runner.write_config(write_gateway_config(folder / name, None), sections)


class FleetDemo:
    def __init__(self, hub: Hub, folder: Path, url: str, seconds: float) -> None:
        self._hub, self._folder, self._url, self._seconds = hub, folder, url, seconds
        self._images, self._labels = fashion_test_sample()
        self._random = np.random.default_rng()
        self._drifting: str | None = None
        self._printed: set[str] = set()
        self._key: SigningKey | None = None
        try:
            self._key = SigningKey.create(folder / "rollout.key")
        except ConfigError as error:
            print(f"This demo will try no rollout, because {error}.", flush=True)

    async def run(self) -> None:
        async with AsyncExitStack() as opened:
            devices = {}
            for name in SITES:
                path = _write_device(self._folder, name, self._url, self._key)
                devices[name] = await asyncio.to_thread(Service.from_path, path)
                await devices[name].start()
                opened.push_async_callback(devices[name].aclose)
            print(
                f"\n  Hub      {self._url}/\n  Review   {self._url}/review\n"
                f"  Fleet    {self._url}/v1/fleet\n  Configs  {self._folder}\n\n"
                "Ctrl-C stops everything, and deletes the data.\n",
                flush=True,
            )
            events = asyncio.create_task(self._run_events())
            opened.callback(events.cancel)
            end, printed = time.monotonic() + self._seconds, time.monotonic()
            while (now := time.monotonic()) < end:
                await asyncio.gather(*(self._send(*each) for each in devices.items()))
                if events.done():
                    events.result()
                if now - printed >= PRINT_SECONDS:
                    printed = now
                    await self._print_news()
                await asyncio.sleep(now + TICK_SECONDS - time.monotonic())
            await self._print_news()

    async def _run_events(self) -> None:
        await asyncio.sleep(_CALM_SECONDS)
        await self._until(lambda: len(self._hub.registry.devices) == len(SITES))
        trying = await self._offer_bad_bundle(self._key) if self._key else []
        # At another site, so that each alarm has one cause.
        self._drifting = next(n for n in SITES if SITES[n] not in map(SITES.get, trying))
        print(f"DRIFT: the images on {self._drifting} are now {SCENARIOS[DRIFT].description}.")
        await asyncio.sleep(DRIFT_SECONDS)
        print(f"The images on {self._drifting} are clean again.", flush=True)
        self._drifting = None

    async def _offer_bad_bundle(self, key: SigningKey) -> list[str]:
        """Returns the devices that try it."""

        def start() -> str:
            (self._folder / "bundle").mkdir()
            config = write_gateway_config(self._folder / "bundle", None)
            runner.write_config(config, {"policy": {"low": 0, "high": 0}})
            return (
                RolloutStore(self._hub.ledger)
                .start(pack(ReleaseStore(config).read(), key), again=False)
                .bundle
            )

        bundle, rollouts = await asyncio.to_thread(start), self._hub.rollouts
        await self._until(lambda: rollouts.on_trial("edge"))
        trying = list(rollouts.on_trial("edge"))
        print(f"ROLLOUT: bundle {bundle} keeps every answer, however unsure. {trying[0]} tries it.")
        return trying

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await asyncio.sleep(TICK_SECONDS)

    async def _send(self, name: str, device: Service) -> None:
        scenario = SCENARIOS[DRIFT if name == self._drifting else "clean"]
        drawn = self._random.integers(len(self._images), size=IMAGES_PER_TICK)
        images = scenario.apply(self._images[drawn], self._random)
        decisions = await device.decide([PredictRequest(input=fashion_input(x)) for x in images])
        labels = [
            FeedbackRequest(id=decision.id, label=FASHION_LABELS[label])
            for decision, label in zip(decisions, self._labels[drawn], strict=True)
            if decision.review and self._random.random() >= LEFT_FOR_REVIEW
        ]
        if labels:
            await device.feedback(labels)

    async def _print_news(self) -> None:
        stats = await self._hub.stats()
        fleet: dict[str, Any] = await asyncio.to_thread(self._hub.describe_fleet, None)
        news = [f"ALARM: {each['message']}" for each in fleet["alarms"]]
        news += [
            f"ROLLOUT {each['state'].upper()}: {each['message']}"
            for each in fleet["rollouts"]
            if each["state"] != "running" and not (each["state"] == "stopped" and each["devices"])
        ]
        for line in news:
            if line not in self._printed:
                self._printed.add(line)
                print(line)
        print(f"{len(fleet['devices'])} devices: {runner.figures_line(stats)}", flush=True)


def run(port: int | None, seconds: float) -> None:
    print("Starting a hub and six devices on Fashion-MNIST test images…", flush=True)
    with runner.listen_on(port) as listener, TemporaryDirectory(prefix="keepgate-demo-") as name:
        sections = {
            "guard": {"limit": 0.05},
            # The demo tells of the alarms itself.
            "server": {"log_level": "error"},
            "monitor": {"window": "3m"},
            "ledger": {"max_age": "5m", "max_age_labelled": "5m"},
        }
        hub = Hub(load_hub_config(runner.write_config(Path(name) / "hub.yaml", sections)))
        demo = FleetDemo(hub, Path(name), runner.address(listener), seconds)
        run_loop(runner.serve_with_traffic(hub_app(hub), listener, demo.run))
