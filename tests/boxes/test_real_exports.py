"""Real exports against their own libraries, and the how-to page from an empty folder."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML

from keepgate.config.load import load_config
from keepgate_models import load_model
from support.browser import chromium, visit
from support.commands import succeed
from support.detectors import LAYOUTS, NAMES, fixed_model
from support.gateway import Gateway
from support.how_to import EXPORT_PYTHON, Reader, needs_exporters
from support.onnx_models import answer
from support.pages import files_on
from support.reviewing import drawn_boxes, press

OFFLINE = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}


def gaps(ours, theirs, floor):
    """For each box of either, from `floor` up: how far its corners are from the other's nearest."""
    return [
        min(
            (
                np.abs(np.subtract(box["box"], other["box"])).max()
                for other in others
                if other["label"] == box["label"]
            ),
            default=np.inf,
        )
        for boxes, others in ((ours, theirs), (theirs, ours))
        for box in boxes
        if box["score"] >= floor
    ]


def compare(name, config, photos, expected, floor, unpaired=0):
    model, found = load_model(load_config(config).edge), []
    for photo, theirs in expected.items():
        [ours] = answer(model, (photos / photo).read_bytes()).predictions
        found += gaps(ours, theirs, floor)
    close = [gap for gap in found if gap <= 1]
    apart = len(found) - len(close)
    print(f"{name}: {len(close) // 2} boxes within {max(close):.2f} pixels, {apart} unpaired")
    assert len(close) >= 20 and apart <= unpaired


@pytest.mark.slow
@pytest.mark.timeout(1200)
@needs_exporters
def test_yolo_exports_give_ultralytics_boxes(tmp_path):
    script, env = Path(__file__).with_name("export_yolo.py"), {"YOLO_CONFIG_DIR": str(tmp_path)}
    subprocess.run(
        [EXPORT_PYTHON, script], cwd=tmp_path, env=os.environ | OFFLINE | env, check=True
    )
    models = sorted(tmp_path.glob("*.onnx"))
    assert len(models) == 4
    for model in models:
        succeed("init", model, "-c", config := model.with_suffix(".yaml"))
        expected = {
            photo: [
                {"label": box["name"], "score": box["confidence"], "box": [*box["box"].values()]}
                for box in boxes
            ]
            for photo, boxes in json.loads(model.with_suffix(".json").read_text()).items()
        }
        # Ultralytics suppresses in float32, which tips an overlap that is right at the limit.
        unpaired = 4 if model.stem in ("yolo11", "yolo11-free-size") else 0
        compare(model.stem, config, tmp_path / "photos", expected, 0.25, unpaired)


# Whole photos get Transformers' boxes. Crops are labelled by where they were cut from.
AFTER_EXPORT = """
import json, random
from importlib.util import find_spec
from pathlib import Path
from PIL import Image
assets = Path(find_spec("ultralytics").origin).with_name("assets")
bus, men = (Image.open(assets / name) for name in ("bus.jpg", "zidane.jpg"))
processor, expected = AutoImageProcessor.from_pretrained(name), {}
strip = bus.crop((0, 400, 810, 700))
for file, photo in {"photo.jpg": bus, "men.png": men, "strip.png": strip}.items():
    photo.save(file)
    with torch.no_grad():
        raw = model(**processor(Image.open(file), return_tensors="pt"))
    [found] = processor.post_process_object_detection(raw, 0.05, [photo.size[::-1]])
    inside = found["boxes"].clamp(min=0).minimum(torch.tensor(photo.size * 2))
    rows = zip(found["labels"].tolist(), found["scores"].tolist(), inside.tolist())
    expected[file] = [{"label": model.config.id2label[c], "score": s, "box": b} for c, s, b in rows]
Path("expected.json").write_text(json.dumps(expected))
Path("photos").mkdir()
Path("photos/classes.txt").write_text("person")
random.seed(0)
for index in range(160):
    x, y = random.randrange(40), random.randrange(40)
    if index % 4:
        men.crop((600 + x, y, 1200 + x, 680)).save(f"photos/{index}.jpg")
        Path(f"photos/{index}.txt").write_text("0 0.55 0.5 0.7 0.9")
    else:
        bus.crop((300 + x, y, 600 + x, 200 + y)).save(f"photos/{index}.jpg")
"""


@pytest.mark.slow
@pytest.mark.timeout(1800)
@needs_exporters
def test_the_page_and_detr_gives_transformers_boxes(tmp_path):
    reader, config = Reader("person.md", tmp_path, EXPORT_PYTHON), tmp_path / "keepgate.yaml"
    export, certify, serve, ask = [text for kind, text in reader.blocks if kind == "sh"][1:]
    (tmp_path / "export.py").write_text(files_on("person.md")["export.py"] + AFTER_EXPORT)
    reader.shell(export)
    compare("DETR", config, tmp_path, json.loads((tmp_path / "expected.json").read_text()), 0.1)
    # Smaller, to save minutes.
    config.write_text(re.sub(r"resize: 800", "resize: 192", config.read_text()))
    reader.shell(certify)
    assert serve == "keepgate serve\n"
    served = YAML(typ="safe").load(config) | {"ledger": {"store_inputs": True}, "review": {}}
    with Gateway(tmp_path, served) as gateway:
        reply = json.loads(reader.shell(ask.replace("http://127.0.0.1:8000", gateway.url)))
        assert {"person", "bus"} <= {box["label"] for box in reply["edge"]["prediction"]}
        review(gateway, reply, Image.open(tmp_path / "photo.jpg").size)


def review(gateway, reply, size):
    people = [box["box"] for box in reply["edge"]["prediction"] if box["label"] == "person"]
    with chromium() as browser, visit(browser, gateway.url, path="/review") as page:
        page.click("#review-start")
        names, corners = zip(*drawn_boxes(page), strict=True)
        assert set(names) == {"person"}
        assert np.array(corners) == pytest.approx(np.divide(people, size * 2), abs=0.01)
        press(page, "y", "Saved: person: yes")
    assert gateway.decision(reply["id"])["correct"] is True


@pytest.mark.slow
@pytest.mark.parametrize("script", ["from_frigate.py", "from_rtsp.py"])
def test_the_pages_feeders(tmp_path, script):
    if "rtsp" in script and not shutil.which("ffmpeg"):
        pytest.skip("needs ffmpeg")
    (tmp_path / "api/door").mkdir(parents=True)
    Image.new("RGB", (256, 128)).save(photo := tmp_path / "api/door/latest.jpg")
    (tmp_path / "api/events").write_text('[{"id": "1607123955.475377-mxklsc", "camera": "door"}]')
    model = fixed_model(tmp_path / "model.onnx", LAYOUTS["yolo"])
    config = {"edge": {"task": "boxes", "model": model, "labels": NAMES}, "policy": {"high": 0.1}}
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), files) as frigate,
        Gateway(tmp_path, config) as gateway,
    ):
        threading.Thread(target=frigate.serve_forever, daemon=True).start()
        code = files_on("person.md")[script].replace(":5000", f":{frigate.server_port}")
        code = code.replace("http://127.0.0.1:8000", gateway.url).replace("time.sleep(1)", "break")
        ran = subprocess.run([sys.executable, "-c", code, photo], capture_output=True, text=True)
        frigate.shutdown()
    assert ran.stdout.split()[-1:] == ["person"], ran.stderr
    [row] = succeed("export", "-c", tmp_path / "keepgate.yaml").out.splitlines()[1:]
    assert re.search(r"mxklsc|door-\d+", row)
