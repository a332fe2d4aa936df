"""A real small model names the topic of HWU64's requests: `score`, `report`, `tune`, `serve`.

    python -m keepgate_loadtest.studies.chat_topics hwu64.jsonl http://127.0.0.1:8080/v1 MODEL OUT

The examples in the prompt, the rows to tune on and the rows that are served are all different.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import httpx

from keepgate.cli.main import main as keepgate
from keepgate_loadtest.child import ChildGateway

TOPICS = ("alarm", "weather", "email", "news", "calendar")
_SHOWN = 15


def _examples(path: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, path.read_text().splitlines())
    topics = {row["text"]: row["intent"].partition("_")[0] for row in rows}
    pairs = [(text, topic) for text, topic in topics.items() if topic in TOPICS]
    random.Random(0).shuffle(pairs)
    task = f"Name the topic of each request in one word: {', '.join(TOPICS)}."
    opening = [{"role": "system", "content": task}]
    for text, topic in pairs[:_SHOWN]:
        opening += [{"role": "user", "content": text}, {"role": "assistant", "content": topic}]
    return [
        {"input": [*opening, {"role": "user", "content": text}], "label": topic}
        for text, topic in pairs[_SHOWN:]
    ]


def _serve(config: Path, examples: list[dict[str, Any]]) -> None:
    """With no cloud, an answer that is not kept is a fallback or a 503."""
    with (
        ChildGateway(config) as gateway,
        httpx.Client(base_url=gateway.url, timeout=300, trust_env=False) as client,
    ):
        right = []
        for example in examples:
            body = {"model": "any", "messages": example["input"]}
            response = client.post("/v1/chat/completions", json=body)
            if response.headers["X-Keepgate-Outcome"] == "kept":
                name = response.json()["id"]
                client.post("/v1/feedback", json={"id": name, "label": example["label"]})
                right.append(client.get(f"/v1/decisions/{name}").json()["correct"])
    print(f"served {len(examples)}: kept {len(right)}, of which {right.count(False)} are wrong")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hwu64", type=Path)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=160, help="to score and tune on")
    parser.add_argument("--compare", default="50")
    parser.add_argument("--served", type=int, default=50)
    parser.add_argument("--targets", nargs="+", default=["0.05", "0.1", "0.2", "0.3"])
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    config, data = args.folder / "keepgate.yaml", args.folder / "examples.jsonl"
    chat = {"url": args.url, "model": args.model, "deadline": "2m", "samples": 2}
    chat["options"] = {"temperature": 0, "max_tokens": 8}
    config.write_text(json.dumps({"edge": {"chat": chat}, "policy": {"high": "never"}}))
    examples = _examples(args.hwu64)
    data.write_text("".join(json.dumps(each) + "\n" for each in examples[: args.rows]))
    records, own = str(args.folder / "records.csv"), ["-c", str(config)]
    keepgate(["score", str(data), *own, "-o", records, "--compare", args.compare])
    keepgate(["report", records, *own, "--html", str(args.folder / "report.html")])
    for target in args.targets:
        if keepgate(["tune", records, *own, "--target", target, "--write"]) == 0:
            break
    _serve(config, examples[args.rows : args.rows + args.served])


if __name__ == "__main__":
    main()
