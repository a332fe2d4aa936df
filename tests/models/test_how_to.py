"""Follow each how-to page from an empty folder, and compare the gateway with the source framework.

The image and text pages ask for the reader's own examples. Here those are synthetic, so the tests
show that the steps work and the scores match, and nothing about either model's accuracy.
"""

import base64
import csv
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

from keepgate.offline.records.read import read_records
from support.gateway import Gateway

PAGES = Path(__file__).parents[2] / "docs" / "how-to"
EXPORT_PYTHON = os.environ.get("KEEPGATE_EXPORT_PYTHON")

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="the pages use curl")
needs_exporters = pytest.mark.skipif(
    not EXPORT_PYTHON, reason="set KEEPGATE_EXPORT_PYTHON; .ci/install-exporters builds it"
)


class Reader:
    """Does what a page says, block by block, leaving out only its `pip install`."""

    def __init__(self, page, folder, python):
        text = (PAGES / page).read_text()
        self.blocks = re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        self.folder, self.python = folder, python

    def shell(self, script):
        commands = f"""
            python() {{ {shlex.quote(self.python)} "$@"; }}
            keepgate() {{ {shlex.quote(sys.executable)} -m keepgate "$@"; }}
            curl() {{ command curl --silent --noproxy '*' --fail-with-body "$@"; }}
        """
        done = subprocess.run(
            ["bash", "-ec", commands + script], cwd=self.folder, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{script}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    def follow(self, after_export):
        """Everything before `keepgate serve`. `after_export` runs in export.py's own process."""
        for language, block in self.blocks[: self.blocks.index(("sh", "keepgate serve\n"))]:
            if language == "python":
                (self.folder / "export.py").write_text(block + after_export)
            elif language == "yaml":
                config = self.folder / "keepgate.yaml"
                config.write_text(re.sub(r"(?m)^edge:\n( .*\n)+", block, config.read_text()))
            elif language == "sh" and not block.startswith("pip install"):
                self.shell(block)

    def ask(self, gateway):
        return json.loads(
            self.shell(self.blocks[-1][1].replace("http://127.0.0.1:8000", gateway.url))
        )

    def serve_and_compare(self, inputs, records, kind="logits"):
        """Returns the reply to the page's own request."""
        source = np.load(self.folder / "source.npy").astype(np.float64)
        logits = read_records([self.folder / records]).scores.logits
        gap = np.abs((logits if kind == "logits" else np.exp(logits)) - source).max()
        print(f"largest gap in {kind}, over {len(source)} examples: {gap:.1e}")
        assert gap <= 1e-4
        with Gateway(self.folder) as gateway:
            replies = gateway.batch([{"input": example} for example in inputs])
            reply = self.ask(gateway)
        chances = softmax(source, axis=1) if kind == "logits" else source
        served = [item["edge"]["raw_confidence"] for item in replies]
        assert served == pytest.approx(chances[: len(inputs)].max(1), abs=1e-4)
        assert "kept" in [item["outcome"] for item in replies]
        return reply


def test_the_tabular_page(tmp_path):
    reader = Reader("tabular.md", tmp_path, sys.executable)
    reader.follow("import numpy\nnumpy.save('source.npy', model.predict_proba(x_held))")
    rows = csv.DictReader((tmp_path / "examples.csv").read_text().splitlines())
    inputs = [{k: float(v) for k, v in row.items() if k != "label"} for row in rows][:100]
    reply = reader.serve_and_compare(inputs, "records.csv", "probabilities")
    assert (reply["prediction"], reply["outcome"]) == ("benign", "kept")


# Each crop is filed under the source model's own answer.
SORT_PHOTOS = """
import numpy
from PIL import Image
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
names, source = Path("labels.txt").read_text().split(), {}
for crop in Path("crops").iterdir():
    with torch.no_grad():
        logits = model(transform(Image.open(crop).convert("RGB"))[None])[0].numpy()
    (folder := Path("photos", names[logits.argmax()])).mkdir(parents=True, exist_ok=True)
    source[crop.rename(folder / crop.name)] = logits
numpy.save("source.npy", [source[path] for path in sorted(source)])
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
@needs_exporters
def test_the_image_page(tmp_path):
    from sklearn.datasets import load_sample_images

    photos, random = load_sample_images().images, np.random.default_rng(0)
    (tmp_path / "crops").mkdir()
    for index in range(240):
        top, left, height, width = random.integers([0, 0, 150, 150], [200, 300, 400, 400])
        crop = Image.fromarray(photos[index % 2][top : top + height, left : left + width])
        crop.save(tmp_path / "crops" / f"{index}.{'jpg' if index % 3 else 'png'}")
    Image.fromarray(photos[1]).save(tmp_path / "photo.jpg")

    reader = Reader("image.md", tmp_path, EXPORT_PYTHON)
    reader.follow(SORT_PHOTOS)
    files = sorted(tmp_path.glob("photos/*/*"))[:16]
    inputs = [base64.b64encode(file.read_bytes()).decode() for file in files]
    reply = reader.serve_and_compare(inputs, "records.npz")
    assert re.fullmatch(r"n\d{8}", reply["edge"]["prediction"])


SCORE_REVIEWS = """
import csv, numpy
with torch.no_grad():
    numpy.save("source.npy", [
        model(**tokenizer(row["text"], truncation=True, return_tensors="pt")).logits[0].numpy()
        for row in csv.DictReader(open("reviews.csv", encoding="utf-8"))
    ])
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
@needs_exporters
def test_the_text_page(tmp_path):
    verdicts = {
        "POSITIVE": ["wonderful", "a delight", "moving and clever", "superb", "really good fun"],
        "NEGATIVE": ["awful", "a mess", "dull and pointless", "terrible", "a waste of time"],
    }
    subjects = ["film", "plot", "acting", "ending", "café scene", "script", "music", "cast"]
    frames = ["The {} is {}.", "Honestly, I thought the {} was {}!", 'The "{}"? {} 🎬']
    rows = [("The film is wonderful. " * 200, "POSITIVE")] + [
        (frame.format(subject, verdict), label)
        for subject, frame, label in itertools.product(subjects, frames, verdicts)
        for verdict in verdicts[label]
    ]
    with (tmp_path / "reviews.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])

    reader = Reader("text.md", tmp_path, EXPORT_PYTHON)
    reader.follow(SCORE_REVIEWS)
    reply = reader.serve_and_compare([text for text, _ in rows[:31]], "records.csv")
    assert reply["edge"]["prediction"] == "POSITIVE"
