"""What is asked of the stored files: once of the release, to record it, and then of this code."""

import gzip
import json
import re
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from released.installation import body, current_stats, write_config

HERE = Path(__file__).parent
FIXTURES = HERE / "30fa083"
LEDGERS = ("classes", "tools", "pruned")
RECORDS = ("records.csv", "records.jsonl", "records.npz")
CALIBRATORS = ("temperature", "platt", "beta", "isotonic", "histogram", "learned")
TARGET = ("--target", "0.2")
OTHER_WINDOW = "30000d"

WORDING = {"warnings", "notes", "message", "detail", "headline"}
CLOCK = {"label_age", "decisions_per_day"}


def unpack(path):
    return gzip.decompress(path.read_bytes())


def without(value, keys):
    if isinstance(value, dict):
        return {key: without(item, keys) for key, item in value.items() if key not in keys}
    return [without(item, keys) for item in value] if isinstance(value, list) else value


def restore(source, folder, month, postgres=None):
    """Copy a stored ledger, with its config, and return the config.

    The one change is to move its spending from `month` to the present one.
    """
    shutil.copytree(source, folder, dirs_exist_ok=True)
    shutil.copy(HERE / "plugins" / "synthetic.py", folder)
    config = json.loads((folder / "keepgate.yaml").read_text())
    months = f"'{month}', '{time.strftime('%Y-%m', time.gmtime())}'"
    update = "UPDATE keepgate_state SET value = {} WHERE name LIKE '%spend%'"
    if postgres:
        url = config["ledger"]["url"] = postgres.new_database()
        postgres.sql(url, unpack(source / "postgres.sql.gz").decode())
        text = f"replace(convert_from(value, 'UTF8'), {months})"
        postgres.sql(url, update.format(f"convert_to({text}, 'UTF8')"))
    else:
        (folder / "keepgate.db").write_bytes(unpack(source / "sqlite.db.gz"))
        with closing(sqlite3.connect(folder / "keepgate.db")) as database, database:
            database.execute(update.format(f"CAST(replace(CAST(value AS TEXT), {months}) AS BLOB)"))
    return config


def stats(http):
    # The config's version covers the ledger's address.
    return without(current_stats(http), WORDING | CLOCK | {"config_version"})


def samples(http):
    for family in text_string_to_metric_families(http.get("/metrics").text):
        if family.name.startswith("keepgate_"):
            yield from ((family.type, sample) for sample in family.samples)


def metrics_in_use(http, answer):
    """Each metric's type and label names, once the cloud has both answered and failed."""
    for asked in ({"cloud": answer}, {}):
        edge = {"prediction": answer, "confidence": 0.1}
        body(http.post("/v1/predict", json={"input": asked, "edge": edge}))
    current_stats(http)
    return {s.name: " ".join([kind, *sorted(s.labels)]) for kind, s in samples(http)}


def gauges(http):
    """Those that show stored state which /v1/stats does not."""
    names = ("keepgate_cloud_spent_ratio", "keepgate_audits_queued")
    return {sample.name: sample.value for _, sample in samples(http) if sample.name in names}


def export(keepgate, config):
    path = config.with_name("exported.jsonl")
    keepgate.run("export", "-c", config, "--inputs", "-o", path)
    return [json.loads(line) for line in path.read_text().splitlines()]


def analyse(keepgate, config, records):
    report = keepgate.json("report", records)
    assert report.pop("name") == str(records)
    return without(
        {
            "report": report,
            "replay": keepgate.json("replay", "-c", config, records),
            "tune": keepgate.json("tune", *TARGET, "-c", config, records),
        },
        WORDING,
    )


def of_ledger(keepgate, folder, config, relabel):
    """Yields named figures, in the order in which an upgrade would meet them."""
    path = write_config(folder, config)
    rows = export(keepgate, path)
    yield "export before serving", rows
    with keepgate.serving(path) as http:
        yield "stats", stats(http)
        yield "gauges", gauges(http)
        yield "decisions", [body(http.get(f"/v1/decisions/{row['id']}")) for row in rows]
    yield "export after serving", export(keepgate, path)
    if not relabel:
        return
    yield "analysis", analyse(keepgate, path, path.with_name("exported.jsonl"))

    write_config(folder, config | {"monitor": config["monitor"] | {"window": OTHER_WINDOW}})
    with keepgate.serving(path) as http:
        yield "stats rebuilt", without(stats(http), {"since"})
        # New labels, corrections, and complaints made good, by id and by key.
        chosen = rows[::4]
        labels = [
            {field: row[field], "label": relabel[number % len(relabel)]}
            for number, row in enumerate(chosen)
            for field in [("id", "key")[number % 2]]
        ]
        yield "feedback", body(http.post("/v1/feedback", json=labels))["accepted"]
        yield "new labels", [body(http.get(f"/v1/decisions/{r['id']}"))["label"] for r in chosen]
        timed = {"since", "last_label_time", "mean_label_delay", "guard", "policy"}
        yield "stats with new labels", without(stats(http), timed)


def of_served_model(keepgate, folder):
    """Replies under the config and the calibrator that `tune --write` left."""
    inputs = [[number / 4, 1, -0.5] for number in range(-4, 16)] + [[40, -40, 9]]
    with keepgate.serving(folder / "keepgate.yaml") as http:
        items = [{"input": example} for example in inputs]
        replies = body(http.post("/v1/predict/batch", json={"items": items}))
        return {
            "replies": without(replies, {"id"}),
            "edge_version": current_stats(http)["window"]["edge_version"],
        }


def of_calibrator(keepgate, folder, kind):
    config = {
        "edge": {"plugin": "synthetic.py:Overconfident"},
        "calibrator": f"{kind}.json",
        "policy": {"low": 0.55, "high": 0.75},
    }
    replay = keepgate.json("replay", "-c", write_config(folder, config), folder / "records.npz")
    return without(replay, WORDING)


def flags(keepgate, command):
    """Each option in the command's help, and whether it takes a value."""
    found = re.findall(r"^  (-\S+(?: \S+)*)", keepgate.run(command, "--help"), re.MULTILINE)
    return {
        flag: bool(re.search(r"[^,] [^-]", line))
        for line in found
        for flag in re.findall(r"(?:^|, )(--?[\w-]+)", line)
    }


def config_keys(keepgate):
    """Each dotted key in the config's JSON Schema, and its default."""
    schema = json.loads(keepgate.run("check", "--schema"))

    def walk(node, prefix):
        if "$ref" in node:
            yield from walk(schema["$defs"][node["$ref"].rpartition("/")[2]], prefix)
        for name, child in node.get("properties", {}).items():
            default = child.get("default")
            yield prefix + name, None if isinstance(default, dict) else default
            yield from walk(child, f"{prefix}{name}.")
        for child in [*node.get("anyOf", []), *node.get("oneOf", []), *node.get("allOf", [])]:
            yield from walk(child, prefix)
        if "items" in node:
            yield from walk(node["items"], prefix)

    return dict(walk(schema, ""))


def _fields(value):
    """A reply's fields, without their values."""
    if isinstance(value, dict):
        return {key: _fields(item) for key, item in value.items()}
    return [_fields(item) for item in value[:1]] if isinstance(value, list) else None


def of_routes(keepgate, folder, model):
    """Each route's status, media type and fields, from a gateway with an ONNX model."""
    config = {"edge": {"model": str(model), "scores": "logits"}, "policy": {"high": 0}}
    pixels = [0.5] * 784
    tensor = {"name": "pixels", "datatype": "FP32", "shape": [1, 784], "data": pixels}
    with keepgate.serving(write_config(folder, config)) as http:
        decision = body(http.post("/v1/predict", json={"input": pixels}))["id"]
        pages = "/ /docs /openapi.json /metrics /healthz /readyz /v1/stats /v1/decisions/{id}"
        calls = {f"GET {path}": None for path in pages.split()}
        calls |= {"HEAD /healthz": None, "HEAD /readyz": None, "GET /v1/decisions/unknown": None}
        calls |= {f"GET /v2{path}": None for path in ("", "/", "/health/live", "/health/ready")}
        for base in ("/v2/models/edge", "/v2/models/edge/versions/1", "/v2/models/absent"):
            calls |= {f"GET {base}{path}": None for path in ("", "/ready", "/config")}
            calls[f"POST {base}/infer"] = {"inputs": [tensor]}
        calls["POST /v1/predict"] = {"input": pixels, "key": 1, "slice": "a", "local_only": True}
        calls["POST /v1/predict/batch"] = {"items": [{"input": pixels}]}
        calls["POST /v1/feedback"] = {"id": decision, "label": 3}
        found = {}
        for call, content in calls.items():
            method, path = call.format(id=decision).split()
            reply = http.request(method, path, json=content)
            media = reply.headers.get("content-type", "").partition(";")[0]
            found[call] = {"status": reply.status_code, "media": media}
            if media == "application/json" and reply.content and path != "/openapi.json":
                found[call]["fields"] = _fields(without(reply.json(), WORDING))
        return found
