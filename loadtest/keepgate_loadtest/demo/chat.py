"""`keepgate demo --task chat`: tunes the user's own chat server on sums, and then serves it."""

import asyncio
import contextlib
import io
import json
import random
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

import httpx

from keepgate.api.server import run_loop
from keepgate.cli.main import EXIT_CANNOT_BE_MET, EXIT_INTERRUPTED, main
from keepgate.cloud.protocol import CloudAnswer, CloudRequest
from keepgate.config.load import load_config
from keepgate.core.errors import KeepgateError
from keepgate.core.policy import NEVER
from keepgate.service import Service
from keepgate_loadtest.demo import runner
from keepgate_loadtest.demo.runner import typed_lines

_SUM = re.compile(r"What is (\d{1,9}) ([+*]) (\d{1,9})\?")
# From sums that a tiny model can do to products that a large one cannot.
_LEVELS = (("+", range(1, 21), 300), ("*", range(2, 13), 100), ("+", range(21, 100), 50))
_HARDEST = ("*", range(101, 1000), 50)
_EXAMPLES = ("What is 23 + 4?", "What is 15 * 2?", "What is 30 + 12?")


def make_questions() -> list[str]:
    """No two are the same, and their order is random, so any part is like the rest."""
    chance, found = random.Random(0), []
    for sign, numbers, count in (*_LEVELS, _HARDEST):
        for pair in chance.sample(range(len(numbers) ** 2), count):
            first, second = divmod(pair, len(numbers))
            found.append(f"What is {numbers[first]} {sign} {numbers[second]}?")
    chance.shuffle(found)
    return found


def solve(question: str) -> str | None:
    if not (match := _SUM.fullmatch(question)):
        return None
    first, second = int(match[1]), int(match[3])
    return str(first + second if match[2] == "+" else first * second)


def request_for(question: str) -> dict[str, Any]:
    """The earlier turns show even a tiny model that it should give only the number."""
    messages = [{"role": "system", "content": "Reply with the number and nothing else."}]
    for example in _EXAMPLES:
        messages.append({"role": "user", "content": example})
        messages.append({"role": "assistant", "content": str(solve(example))})
    return {"messages": [*messages, {"role": "user", "content": question}]}


class Calculator:
    async def ask(self, request: CloudRequest) -> CloudAnswer:
        question = str((request.messages or [{}])[-1].get("content"))
        return CloudAnswer(solve(question) or "This stand-in only does sums; add --cloud URL.")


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
        sections["cloud"] = {"kind": "plugin", "plugin": f"{__name__}:Calculator"}
    return runner.write_config(config, sections)


def tune(config: Path, questions: Sequence[str]) -> None:
    examples, records = config.with_name("questions.jsonl"), config.with_name("records.csv")
    rows = ({"input": request_for(each), "label": solve(each)} for each in questions)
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
        headers = await ask(http, request_for(question) | {"slice": "sums"})
        if "x-request-id" in headers:
            label = {"id": headers["x-request-id"], "label": solve(question)}
            await http.post("/v1/feedback", json=label)
        if time.monotonic() - printed >= PRINT_SECONDS:
            printed = time.monotonic()
            print(runner.figures_line(await service.stats()), flush=True)
    print(f"Sent {len(questions)} sums that `tune` did not see.")
    print(runner.figures_line(await service.stats()), flush=True)


async def answer_typed(http: httpx.AsyncClient) -> None:
    print("Type any question, and press Enter. The budget holds only for such sums.", flush=True)
    lines = typed_lines()
    while True:
        if text := await lines.get():
            request = {"messages": [{"role": "user", "content": text}], "slice": "typed"}
            headers = await ask(http, request, sys.stdout)
            print(f"\n  ({headers.get('x-keepgate-outcome', 'refused')})", flush=True)


def run(port: int | None, seconds: float, config_text: str) -> None:
    questions = make_questions()
    with runner.listen_on(port) as listener, TemporaryDirectory(prefix="keepgate-demo-") as name:
        config, url = write_gateway_config(Path(name), config_text), runner.address(listener)
        tune(config, questions[:TUNING_QUESTIONS])
        request = config.with_name("request.json")
        request.write_text(json.dumps(request_for("What is 7 + 8?")))

        async def begin(service: Service) -> None:
            cloud = service.cascade().link.health()["url"] or "a calculator stands in for one"
            runner.print_welcome(url, cloud, config, request, "/v1/chat/completions")
            http = httpx.AsyncClient(base_url=url, timeout=None, trust_env=False)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds), http:
                    await send_sums(http, service, questions[TUNING_QUESTIONS:])
                    await answer_typed(http)

        run_loop(runner.run_gateway(config, listener, begin))
