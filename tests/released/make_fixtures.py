"""Has a released keepgate write synthetic files, and records the figures that it gives for them.

    cd tests && python -m released.make_fixtures PATH/TO/RELEASE/bin/keepgate released/NAME

It needs PostgreSQL, and the release's `postgres` extra. A release's folder is never made again.
"""

import argparse
import gzip
import json
import os
import re
import shutil
import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from keepgate_models.bundled import model_path
from released import figures
from released.installation import Installation, body, current_stats, until, write_config
from support.postgres import Postgres

CLASSES = ["cat", "dog", "owl"]
CALLS = [
    [{"name": "set_alarm", "arguments": {"time": "7am"}}],
    [{"name": "set_alarm", "arguments": {"time": "7pm"}}],
    [{"name": "play", "arguments": {"song": "Für Elise", "volume": 3}}],
    [{"name": "play", "arguments": {}}, {"name": "set_alarm", "arguments": {"time": "7am"}}],
    [],
]
ANSWERS = {"classes": CLASSES, "tools": CALLS, "pruned": CLASSES}
MONTH = time.strftime("%Y-%m", time.gmtime())


def pack(path, content):
    path.write_bytes(gzip.compress(content, mtime=0))


def ledger_config(name):
    tools = name == "tools"
    spend = {"limit": 100, "per": "month", "per_call": 0.01, "head_start": 1}
    return {
        "edge": {"version": f"synthetic-{name}", **({"task": "tools"} if tools else {})},
        "policy": {"low": 0.5, "high": 0.7},
        "cloud": {"plugin": "synthetic.py:Echo", "spend": spend, "deadline": "30s"},
        "audit": {"rate": 0.3, "catch_up_per_second": 1000},
        "review": {"rate": 0.8},
        # A century, so that no figure ages out.
        "monitor": {"window": "36500d", "max_slices": 2, "bins": 10}
        | {"max_miss": {"set_alarm" if tools else "cat": 0.1}},
        "guard": {"limit": 0.2, "action": "alert" if tools else "adapt"},
        "ledger": {"store_inputs": True, "timeout": "30s"},
    }


def send(http, random, answers, keys, broken=False):
    """Requests and their feedback. A `broken` engine is sure, and wrong."""
    items, truths = [], []
    for key in keys:
        said, other = (answers[i] for i in random.choice(len(answers), 2, replace=False))
        confidence = random.uniform(0.9, 1) if broken else random.uniform(0.05, 1) ** 0.35
        truth = said if random.random() < confidence and not broken else other
        asked = {"cloud": truth if random.random() < 0.9 else other} if key % 9 else {}
        edge = {"prediction": said, "confidence": None if key % 53 == 1 else confidence}
        edge |= {"warning": "unsure"} if key % 47 == 2 else {}
        item = {"input": asked, "edge": edge, "key": f"k{key}", "local_only": key % 31 == 3}
        items.append(item | ({"slice": ("day", "night", "dusk")[key % 3]} if key % 4 else {}))
        truths.append(truth)
    replies = body(http.post("/v1/predict/batch", json={"items": items}))["items"]
    labels, corrections = [], []
    for key, reply, truth in zip(keys, replies, truths, strict=True):
        label = {"id": reply["id"], "label": truth}
        if key % 13 == 0:
            labels.append(label | {"complaint": True})
        elif key % 11 == 0:
            labels.append(label | {"label": answers[0]})
            corrections.append({"key": f"k{key}", "label": truth})
        elif key % 7 and (reply["review"] or key % 2):
            labels.append(label)
    for feedback in filter(None, (labels, corrections)):
        body(http.post("/v1/feedback", json=feedback))


def fill(keepgate, folder, name, url):
    """Serve synthetic traffic into a new ledger. Returns the config to open it with."""
    random, answers, config = np.random.default_rng(len(name)), ANSWERS[name], ledger_config(name)
    config["ledger"]["url"] = url

    def serve(changes, *batches, ready=lambda http: True):
        with keepgate.serving(write_config(folder, config | changes)) as http:
            for keys, broken in batches:
                send(http, random, answers, keys, broken)
            if "cloud" not in changes:
                until(lambda: figures.gauges(http)["keepgate_audits_queued"] == 0)
            until(lambda: ready(http))
            current_stats(http)

    if name == "classes":
        serve({"edge": {"version": "synthetic-earlier"}}, (range(1000, 1020), False))
        serve(
            {},
            (range(150), False),
            (range(150, 200), True),
            ready=lambda http: current_stats(http)["guard"]["adapting"],
        )
    else:
        serve({}, (range(120), False))
    if name == "tools":
        down = config["cloud"] | {"options": {"down": True}}
        serve({"cloud": down, "audit": {"rate": 1}}, (range(120, 135), False))
    if name == "pruned":
        retention = config["ledger"] | {"max_age": "1s", "max_age_labelled": "36500d"}
        path = folder / "keepgate.yaml"
        serve({"ledger": retention}, ready=lambda _: len(figures.export(keepgate, path)) < 120)
        serve({}, (range(120, 150), False))
    # A paused queue keeps the figures still.
    return config | {"audit": {"rate": 0}, "ledger": ledger_config(name)["ledger"]}


def dump(url):
    command = ["pg_dump", "--rows-per-insert=100", "--no-owner", "--no-privileges", url]
    # Without psql's own commands and one server version's settings, any client can run it.
    text = re.sub(r"(?m)^(\\|SET |--).*\n", "", subprocess.check_output(command, text=True))
    return f"-- Synthetic data.\n{text}".encode()


def make_ledger(keepgate, out, scratch, name, postgres):
    engine = "postgres" if postgres else "sqlite"
    out.mkdir(exist_ok=True)
    first, second = scratch / f"{name}-{engine}", scratch / f"{name}-{engine}-opened"
    shutil.copytree(figures.HERE / "plugins", first)
    url = postgres.new_database() if postgres else "sqlite:///keepgate.db"
    write_config(out, fill(keepgate, first, name, url))
    if postgres:
        pack(out / "postgres.sql.gz", dump(url))
    else:
        with closing(sqlite3.connect(first / "keepgate.db")) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        pack(out / "sqlite.db.gz", (first / "keepgate.db").read_bytes())
    config = figures.restore(out, second, MONTH, postgres)
    relabel = None if name == "pruned" else ANSWERS[name]
    found = dict(figures.of_ledger(keepgate, second, config, relabel))
    assert found["export before serving"] == found.pop("export after serving")
    recorded = {"synthetic": True, "month": MONTH, "relabel": relabel, "figures": found}
    pack(out / f"{engine}-figures.json.gz", json.dumps(recorded).encode())


def make_model_files(keepgate, out, scratch):
    folder, random = scratch / "model", np.random.default_rng(0)
    shutil.copytree(figures.HERE / "plugins", folder)
    out.mkdir()
    inputs = (random.normal(size=(400, 3)) * 2).round(2)
    labels = (inputs + random.gumbel(size=inputs.shape)).argmax(1)
    rows = [
        {"input": row, "label": CLASSES[label], "slice": ("day", "night")[number % 2]}
        for number, (row, label) in enumerate(zip(inputs.tolist(), labels, strict=True))
    ]
    examples, config = folder / "examples.jsonl", folder / "keepgate.yaml"
    examples.write_text("".join(json.dumps(row) + "\n" for row in rows))
    blank = "# Synthetic.\nedge:\n  plugin: synthetic.py:Overconfident\npolicy:\n  high: never\n"
    config.write_text(blank)
    for name in figures.RECORDS:
        keepgate.run("score", "-c", config, examples, "-o", folder / name)
        shutil.copy(folder / name, out)

    def tune(*options):
        config.write_text(blank)
        records = folder / "records.npz"
        keepgate.run("tune", "--target", "0.27", "-c", config, records, "--write", *options)
        return folder / re.search(r"calibrator: (\S+)", config.read_text())[1]

    found = {"synthetic": True, "calibrators": {}}
    for kind in figures.CALIBRATORS:
        extra = {"platt": ["--by-slice"], "beta": ["--novelty", "energy"]}.get(kind, [])
        shutil.copy(tune("--calibrator", kind, *extra), folder / f"{kind}.json")
        shutil.copy(folder / f"{kind}.json", out)
        found["calibrators"][kind] = figures.of_calibrator(keepgate, folder, kind)
    shutil.copy(tune("--calibrator", "temperature", "--novelty", "input"), out)
    shutil.copy(config, out)
    found["records"] = {n: figures.analyse(keepgate, config, folder / n) for n in figures.RECORDS}
    found["served"] = figures.of_served_model(keepgate, folder)
    pack(out / "figures.json.gz", json.dumps(found).encode())


def make_surface(keepgate, out, scratch):
    commands = re.findall(r"^    (\w+)  ", keepgate.run("--help"), re.MULTILINE)
    python = keepgate.command[0].with_name("python")
    surface = {
        "exports": json.loads(subprocess.check_output([python, "-I", figures.HERE / "exports.py"])),
        "flags": {command: figures.flags(keepgate, command) for command in commands},
        "config": figures.config_keys(keepgate),
        "routes": figures.of_routes(keepgate, scratch, model_path("fashion-relu")),
        "metrics": {},
    }
    for name in ("classes", "tools"):
        config = figures.restore(out / name, scratch / name, MONTH)
        with keepgate.serving(write_config(scratch / name, config)) as http:
            surface["metrics"][name] = figures.metrics_in_use(http, ANSWERS[name][0])
    pack(out / "surface.json.gz", json.dumps(surface).encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keepgate", type=Path, help="the release's command")
    parser.add_argument("out", type=Path, help="a new folder")
    args = parser.parse_args()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    keepgate = Installation([args.keepgate.absolute()], env)
    args.out.mkdir()
    with TemporaryDirectory() as temporary, Postgres() as postgres:
        scratch = Path(temporary)

        def make_both(name):
            for server in (None, postgres):
                make_ledger(keepgate, args.out / name, scratch, name, server)

        with ThreadPoolExecutor(4) as pool:
            model = pool.submit(make_model_files, keepgate, args.out / "model", scratch)
            list(pool.map(make_both, figures.LEDGERS))
            model.result()
        make_surface(keepgate, args.out, scratch)


if __name__ == "__main__":
    main()
