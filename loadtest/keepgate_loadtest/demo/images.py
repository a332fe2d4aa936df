"""What the image demos share: the bundled Fashion-MNIST models, a stand-in cloud, real images."""

import asyncio
import json
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from fastapi import APIRouter, HTTPException

import keepgate
from keepgate.api.routing import ADMIN_KEY, new_router
from keepgate.api.server import run_loop
from keepgate.client import AsyncClient
from keepgate.core.errors import KeepgateError
from keepgate.core.messages import Reply
from keepgate.service import Service
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.demo import runner
from keepgate_loadtest.drift import FOREIGN_LABEL, SCENARIOS
from keepgate_models.bundled import FASHION_LABELS, fashion_input, fashion_test_sample, model_path

CLOUD_DOWN = "cloud-down"
TICK_SECONDS = 0.1
IMAGES_PER_TICK = 10
CAMERAS = ("camera-1", "camera-2", "camera-3")
LEFT_FOR_REVIEW = 0.03
"""The share of drawn decisions, chosen by chance, that wait for a person on the dashboard."""
PRINT_SECONDS = 3
CLOUD_MODEL = "fashion-cnn"


def edge_section(name: str) -> dict[str, Any]:
    return {"model": str(model_path(name)), "scores": "logits", "labels": list(FASHION_LABELS)}


def write_cloud_config(folder: Path) -> Path:
    sections = {
        "edge": edge_section(CLOUD_MODEL),
        "policy": {"low": 0, "high": 0},
        "ledger": {"url": "sqlite:///cloud.db"},
    }
    return runner.write_config(folder / "cloud.yaml", sections)


def write_gateway_config(folder: Path, cloud_url: str | None) -> Path:
    """The shipped calibrator and its certified thresholds, pointed at this cloud, if any."""
    shipped = Path(keepgate.__file__).parent / "demo_files"
    shutil.copytree(shipped, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    sections = {"edge": edge_section("fashion-relu")}
    if cloud_url is not None:
        sections["cloud"] = {"kind": "json", "url": f"{cloud_url}/v1/predict", "deadline": "2s"}
        sections["audit"] = {"rate": 0.1}
    return runner.write_config(folder / "keepgate.yaml", sections)


class ImageDemo(ABC):
    """One demo's config, and what it says about the traffic."""

    introduction = ""

    def __init__(self, config: Path, labelled: float) -> None:
        watching = {
            # Chance alone decides which draws are left for a person.
            "review": {"rate": labelled, "missing": "random"},
            "monitor": {"window": "3m"},
            "ledger": {"store_inputs": True, "max_age": "5m", "max_age_labelled": "5m"},
        }
        self.config = runner.write_config(config, watching)
        self.scenario, self.switched = "clean", False

    def switch(self, scenario: str) -> None:
        self.scenario, self.switched = scenario, True
        print(f"Traffic is now: {scenario}", flush=True)

    @abstractmethod
    def observe(self, inputs: list[list[float]], replies: list[Reply]) -> None: ...

    @abstractmethod
    def note(self) -> str:
        """For the dashboard, under the traffic's buttons."""

    @abstractmethod
    def print_figures(self, stats: dict[str, Any]) -> None: ...


class Traffic:
    """Sends images drawn at random from the bundled sample, and labels for those drawn."""

    def __init__(self, url: str, cloud: ChildGateway, seconds: float, demo: ImageDemo) -> None:
        self._demo = demo
        self._url = url
        self._cloud = cloud
        self._seconds = seconds
        self._images, self._labels = fashion_test_sample()
        self._random = np.random.default_rng()

    def controls(self) -> APIRouter:
        choices = [
            {"name": name, "description": scenario.description, "synthetic": scenario.synthetic}
            for name, scenario in SCENARIOS.items()
        ]
        outage = "clean images, with the cloud's process stopped"
        choices.append({"name": CLOUD_DOWN, "description": outage, "synthetic": False})

        router = new_router(dependencies=ADMIN_KEY, include_in_schema=False)

        @router.get("/demo/traffic")
        async def show() -> dict[str, Any]:
            return {"current": self._demo.scenario, "scenarios": choices, "note": self._demo.note()}

        @router.put("/demo/traffic/{name}")
        async def switch(name: str) -> dict[str, Any]:
            if name not in (*SCENARIOS, CLOUD_DOWN):
                raise HTTPException(404, f"choose one of {', '.join((*SCENARIOS, CLOUD_DOWN))}")
            self._demo.switch(name)
            return await show()

        return router

    async def run(self, service: Service) -> None:
        end = time.monotonic() + self._seconds
        printed = time.monotonic() - PRINT_SECONDS + 1
        async with AsyncClient(self._url) as client:
            while (now := time.monotonic()) < end:
                await asyncio.to_thread(self._cloud.set_running, self._demo.scenario != CLOUD_DOWN)
                try:
                    await self._send(client)
                except KeepgateError as error:
                    print(f"A request failed: {error}", flush=True)
                    await asyncio.sleep(PRINT_SECONDS)
                if now - printed >= PRINT_SECONDS:
                    printed = now
                    self._demo.print_figures(await service.stats())
                await asyncio.sleep(now + TICK_SECONDS - time.monotonic())
        self._demo.print_figures(await service.stats())

    async def _send(self, client: AsyncClient) -> None:
        scenario = SCENARIOS.get(self._demo.scenario, SCENARIOS["clean"])
        drawn = self._random.integers(len(self._images), size=IMAGES_PER_TICK)
        inputs = list(map(fashion_input, scenario.apply(self._images[drawn], self._random)))
        replies = await client.predict_batch(
            [
                {"input": each, "slice": CAMERAS[index % len(CAMERAS)]}
                for each, index in zip(inputs, drawn, strict=True)
            ]
        )
        self._demo.observe(inputs, replies)
        labels = [
            {
                "id": reply.id,
                "label": FOREIGN_LABEL if scenario.synthetic else FASHION_LABELS[label],
            }
            for reply, label in zip(replies, self._labels[drawn], strict=True)
            if reply.review and self._random.random() >= LEFT_FOR_REVIEW
        ]
        if labels:
            await client.feedback_batch(labels)


def run(port: int | None, seconds: float, make: Callable[[Path, str], ImageDemo]) -> None:
    """`make` is given a folder for the config, and the cloud's address."""
    print("Starting a gateway and a stand-in cloud on Fashion-MNIST test images…", flush=True)
    with runner.listen_on(port) as listener, TemporaryDirectory(prefix="keepgate-demo-") as name:
        folder, url = Path(name), runner.address(listener)
        cloud = ChildGateway(write_cloud_config(folder))
        try:
            cloud.start()
            demo = make(folder, cloud.url)
            config = demo.config
            request = folder / "request.json"
            request.write_text(json.dumps({"input": fashion_input(fashion_test_sample()[0][0])}))
            traffic = Traffic(url, cloud, seconds, demo)

            async def begin(service: Service) -> None:
                runner.print_welcome(url, runner.second_gateway(cloud.url), config, request)
                if demo.introduction:
                    print(demo.introduction, flush=True)
                await traffic.run(service)

            run_loop(runner.run_gateway(config, listener, begin, traffic.controls()))
        finally:
            cloud.stop()
