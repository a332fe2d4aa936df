"""`keepgate demo --task chat`: tunes the user's own chat server on sums, and then serves it."""

import asyncio
import contextlib
import io
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

import httpx

from keepgate.app.service import Service
from keepgate.cli.main import EXIT_INTERRUPTED, main
from keepgate.cli.tune import EXIT_CANNOT_BE_MET
from keepgate.config.load import load_config
from keepgate.core.errors import KeepgateError
from keepgate.core.policy import NEVER
from keepgate.http.server import run_loop
from keepgate_loadtest.demo import stage, sums
from keepgate_loadtest.demo.keyboard import typed_lines

BUDGET = 0.1
TUNING_QUESTIONS = 300
PRINT_SECONDS = 3


def _command(*arguments: object) -> None:
    """Runs it as the user would. A budget that cannot be met is an answer, and no failure."""
    code = main([str(argument) for argument in arguments])
    if code == EXIT_INTERRUPTED:
        raise KeyboardInterrupt
    if code not in (0, EXIT_CANNOT_BE_MET):
        raise KeepgateError(f"`keepgate {arguments[0]}` did not finish")


def write_gateway_config(folder: Path, text: str) -> Path:
    (config := folder / "keepgate.yaml").write_text(text, encoding="utf-8")
    sections: dict[str, Any] = {"monitor": {"window": "1h"}, "ledger": {"store_inputs": True}}
    written = load_config(config)
    assert written.edge.chat is not None
    server = written.edge.chat.model_dump(exclude_defaults=True)
    sections["edge"] = {"chat": server | {"options": {"temperature": 0}}}
    if written.cloud is None:
        sections["cloud"] = {"kind": "plugin", "plugin": f"{sums.__name__}:Calculator"}
    return stage.write_config(config, sections)


def tune(config: Path, questions: Sequence[str]) -> None:
    examples, records = config.with_name("questions.jsonl"), config.with_name("records.csv")
    rows = ({"input": sums.request_for(each), "label": sums.solve(each)} for each in questions)
    examples.write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"\nScoring your model on {len(questions)} synthetic sums…", flush=True)
    _command("score", "-c", config, examples, "-o", records)
    print(f"\nTuning for at most {BUDGET:.0%} wrong among kept answers…", flush=True)
    _command("tune", records, "--target", BUDGET, "-c", config, "--write")
    if load_config(config).policy.high == NEVER:
        print("\nSo no answer of this model is kept, and every question goes to the cloud.")


async def ask(
    http: httpx.AsyncClient, request: dict[str, Any], screen: TextIO | None = None
) -> httpx.Headers:
    """Streams the answer to `screen`, if there is one."""
    screen = screen or io.StringIO()
    body = request | {"stream": True}
    async with http.stream("POST", "/v1/chat/completions", json=body) as reply:
        async for line in reply.aiter_lines():
            if (event := line.removeprefix("data: ")).startswith("{"):
                print(_text_in(json.loads(event)), end="", file=screen, flush=True)
        return reply.headers


def _text_in(event: dict[str, Any]) -> str:
    if "error" in event:
        return str(event["error"]["message"])
    return "".join(each["delta"].get("content") or "" for each in event["choices"])


async def send_sums(http: httpx.AsyncClient, service: Service, questions: Sequence[str]) -> None:
    printed = time.monotonic()
    for question in questions:
        headers = await ask(http, sums.request_for(question) | {"slice": "sums"})
        if "x-request-id" in headers:
            label = {"id": headers["x-request-id"], "label": sums.solve(question)}
            await http.post("/v1/feedback", json=label)
        if time.monotonic() - printed >= PRINT_SECONDS:
            printed = time.monotonic()
            print(stage.figures_line(await service.stats()), flush=True)
    print(f"Sent {len(questions)} sums that `tune` did not see.")
    print(stage.figures_line(await service.stats()), flush=True)


async def answer_typed(http: httpx.AsyncClient) -> None:
    print("Type any question, and press Enter. The budget holds only for such sums.", flush=True)
    lines = typed_lines()
    while True:
        if text := await lines.get():
            request = {"messages": [{"role": "user", "content": text}], "slice": "typed"}
            headers = await ask(http, request, sys.stdout)
            print(f"\n  ({headers.get('x-keepgate-outcome', 'refused')})", flush=True)


def run(port: int | None, seconds: float, config_text: str) -> None:
    questions = sums.questions()
    with stage.listen_on(port) as listener, TemporaryDirectory(prefix="keepgate-demo-") as name:
        config, url = write_gateway_config(Path(name), config_text), stage.address(listener)
        tune(config, questions[:TUNING_QUESTIONS])
        request = config.with_name("request.json")
        request.write_text(json.dumps(sums.request_for("What is 7 + 8?")))

        async def begin(service: Service) -> None:
            cloud = service.cascade().link.health()["url"] or "a calculator stands in for one"
            stage.print_welcome(url, cloud, config, request, "/v1/chat/completions")
            http = httpx.AsyncClient(base_url=url, timeout=None, trust_env=False)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds), http:
                    await send_sums(http, service, questions[TUNING_QUESTIONS:])
                    await answer_typed(http)

        run_loop(stage.perform(config, listener, begin))
