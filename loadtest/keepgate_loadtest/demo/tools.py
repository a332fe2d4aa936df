"""`keepgate demo --task tools`: the bundled tool caller, a stronger cloud model, real requests."""

import asyncio
import contextlib
import json
import os
import random
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
from tqdm import tqdm

from keepgate.api.server import run_loop
from keepgate.client import AsyncClient
from keepgate.core.errors import KeepgateError
from keepgate.core.files import write_atomically
from keepgate.core.messages import Reply
from keepgate.kinds.tool_calls import ToolCalls
from keepgate.service import Service
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.demo import runner
from keepgate_loadtest.demo.runner import typed_lines
from keepgate_models import ModelError, ModelSettings
from keepgate_models.bundled import model_path
from keepgate_models.toolcaller import ToolCaller
from keepgate_models.toolcaller.encoder import WordEncoder, download_encoder
from keepgate_models.toolcaller.home_requests import (
    CLINC_FILE,
    HWU64_FOLD,
    DataError,
    Request,
    load_requests,
)

SHIPPED = Path(__file__).parent / "tool_files"
EXAMPLE = "wake me up at seven am tomorrow"
REQUESTS_PER_TICK = 5
TICK_SECONDS = 0.1
PRINT_SECONDS = 3
LEFT_FOR_REVIEW = 50
"""One request in this many waits for a person on the dashboard. They come in random order."""
SAMPLES = (
    "set an alarm for half past six",
    "turn the kitchen lights off",
    "will it rain in lisbon on friday",
    "play something by nina simone",
    "put oat milk on my shopping list",
    "what is on my calendar tomorrow morning",
    "make it a bit quieter",
    "i had a lovely walk today",
)
"""Synthetic, and sent without labels, so that the review queue has something to show."""


def copy_model(folder: Path) -> None:
    """The shipped config names these two files."""
    model = model_path("home-tools")
    for file in model, model.with_suffix(".catalog.json"):
        shutil.copyfile(file, folder / file.name)


def write_gateway_config(folder: Path, cloud_url: str | None) -> Path:
    """The shipped calibrator and its certified thresholds, pointed at this cloud."""
    shutil.copytree(SHIPPED, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    copy_model(folder)
    watching: dict[str, Any] = {
        # Chance alone decides which draws are left for a person.
        "review": {"missing": "random"},
        "monitor": {"window": "1h"},
        "ledger": {"store_inputs": True},
    }
    config = runner.write_config(folder / "keepgate.yaml", watching)
    if cloud_url is not None:
        cloud = {"kind": "json", "url": f"{cloud_url}/v1/predict", "deadline": "5s"}
        runner.write_config(config, {"cloud": cloud, "audit": {"rate": 0.1}})
    return config


def cloud_model(settings: ModelSettings | None = None) -> ToolCaller:
    """The cloud's `edge.plugin`: a bundled head on a downloaded encoder."""
    return ToolCaller(model_path("home-tools-cloud-head"), settings, WordEncoder().word_vectors)


def write_cloud_config(folder: Path) -> Path:
    sections = {
        "edge": {"plugin": "keepgate_loadtest.demo.tools:cloud_model", "task": "tools"},
        "policy": {"low": 0, "high": 0},
        "ledger": {"url": "sqlite:///cloud.db"},
    }
    return runner.write_config(folder / "cloud.yaml", sections)


def held_out_requests(data: Path) -> list[Request]:
    """Only the part that neither the models nor the thresholds have seen."""
    try:
        requests = [request for request in load_requests(data) if request.part == "test"]
    except DataError as error:
        raise KeepgateError(str(error)) from None
    if not requests:
        raise KeepgateError(
            f'{data} has no request with "split": "test"; the demo sends only those'
        )
    random.shuffle(requests)
    return requests


def _is_right(answer: object, label: object) -> bool:
    return answer is not None and ToolCalls().judge(answer, label).correct


async def send_labelled(client: AsyncClient, service: Service, requests: Sequence[Request]) -> None:
    """Each request goes once: repeats would narrow the bounds without adding evidence."""
    printed = time.monotonic()
    sent = edge_right = served_right = 0
    try:
        for start in range(0, len(requests), REQUESTS_PER_TICK):
            began, batch = time.monotonic(), requests[start : start + REQUESTS_PER_TICK]
            replies = await client.predict_batch(
                [{"input": request.text, "slice": request.scenario} for request in batch]
            )
            pairs = list(zip(replies, (request.label for request in batch), strict=True))
            labels = [
                {"id": reply.id, "label": label}
                for number, (reply, label) in enumerate(pairs, start + 1)
                if number % LEFT_FOR_REVIEW
            ]
            await client.feedback_batch(labels)
            sent += len(pairs)
            edge_right += sum(_is_right(r.edge.prediction, label) for r, label in pairs)
            served_right += sum(_is_right(r.prediction, label) for r, label in pairs)
            if began - printed >= PRINT_SECONDS:
                printed = began
                print(runner.figures_line(await service.stats()), flush=True)
            await asyncio.sleep(began + TICK_SECONDS - time.monotonic())
    finally:
        if sent:
            print(
                f"Sent {sent} of {len(requests)} held-out requests. Right in tool and arguments: "
                f"{edge_right / sent:.1%} by the edge alone, {served_right / sent:.1%} as served.",
                flush=True,
            )
    print(runner.figures_line(await service.stats()), flush=True)


async def send_samples(client: AsyncClient) -> None:
    await client.predict_batch([{"input": text, "slice": "synthetic"} for text in SAMPLES])
    print(
        f"{len(SAMPLES)} synthetic requests are waiting in the dashboard's review queue. "
        "For labelled traffic, add --fetch or --data PATH."
    )


def describe(reply: Reply) -> str:
    def spelt(answer: object) -> str:
        if not isinstance(answer, list):
            return "no answer"
        calls = (f"{c['name']} {json.dumps(c['arguments'], ensure_ascii=False)}" for c in answer)
        return "; ".join(calls) or "no tool"

    confidence = "none" if reply.edge.confidence is None else f"{reply.edge.confidence:.2f}"
    return (
        f"  {reply.outcome} ({reply.reason}): {spelt(reply.prediction)}\n"
        f"  the edge said: {spelt(reply.edge.prediction)}, confidence {confidence}"
    )


async def answer_typed(client: AsyncClient) -> None:
    print(f'Type a request, such as "{EXAMPLE}", and press Enter.', flush=True)
    lines = typed_lines()
    while True:
        if text := await lines.get():
            try:
                print(describe(await client.predict(text, slice="typed")), flush=True)
            except KeepgateError as error:
                print(f"  {error}", flush=True)


def _start_cloud(cloud: ChildGateway) -> str | None:
    try:
        download_encoder()
    except ModelError as error:
        print(f"Running without a cloud, so nothing escalates: {error}", flush=True)
        return None
    return cloud.start().url


def run(port: int | None, seconds: float, data: Path | None) -> None:
    requests = [] if data is None else held_out_requests(data)
    print("Starting a gateway with the bundled tool caller, and a stand-in cloud…", flush=True)
    with runner.listen_on(port) as listener, TemporaryDirectory(prefix="keepgate-demo-") as name:
        folder, url = Path(name), runner.address(listener)
        cloud = ChildGateway(write_cloud_config(folder))
        try:
            cloud_url = _start_cloud(cloud)
            config = write_gateway_config(folder, cloud_url)
            request = folder / "request.json"
            request.write_text(json.dumps({"input": EXAMPLE}))

            async def begin(service: Service) -> None:
                runner.print_welcome(url, runner.second_gateway(cloud_url), config, request)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds), AsyncClient(url) as client:
                        if requests:
                            await send_labelled(client, service, requests)
                        else:
                            await send_samples(client)
                        await answer_typed(client)

            run_loop(runner.run_gateway(config, listener, begin))
        finally:
            cloud.stop()


GITHUB = "https://raw.githubusercontent.com"
_HWU64 = f"xliuhw/NLU-Evaluation-Data/4356cd6db2c7d8cb21789d6203e57c580a91de44/{HWU64_FOLD}"
_CLINC = "clinc/oos-eval/48a0e1cff8f43dd4d0836ecb4ed5df08733e3d2e/data"


def fetch(folder: Path | None = None, host: str = GITHUB) -> Path:
    """HWU64's test files and CLINC150's out-of-scope queries. Files already there are kept."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = folder or cache / "keepgate" / "home-requests"
    tools = ToolCaller(model_path("home-tools")).tools
    sources = {f"testset/csv/{tool}.csv": _HWU64 for tool in tools if tool}
    # The start of each file, which a proxy's login page would not have.
    starts = dict.fromkeys(sources, b"answerid;") | {CLINC_FILE: b"{"}
    sources[CLINC_FILE] = _CLINC
    missing = [name for name in sources if not (folder / name).exists()]
    try:
        with httpx.Client(timeout=30, follow_redirects=True) as client:
            for name in tqdm(missing, "Downloading", disable=None if missing else True):
                content = client.get(f"{host}/{sources[name]}/{name}").raise_for_status().content
                if not content.startswith(starts[name]):
                    raise ValueError(f"{name} is not what was published")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(folder / name, content)
    except (httpx.HTTPError, OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise KeepgateError(
            f"cannot download the requests to {folder} ({cause}); try again, or give your own "
            "copy with --data"
        ) from None
    return folder
