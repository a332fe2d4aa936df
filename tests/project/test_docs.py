"""Every config, keepgate command and Python example in the manual is run.

The walk-throughs make their own files, and have tests of their own. `console` blocks need
Docker, Kubernetes or systemd; tests/deploy covers what can be run of them.
"""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from ruamel.yaml import YAML

from keepgate import Cascade
from keepgate.cli import reference as commands
from keepgate.config import reference
from keepgate.config.load import validate_file
from keepgate.proxy.settings import ProxySettings
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.demo.images import write_cloud_config
from keepgate_models.bundled import FASHION_LABELS, fashion_test_sample, model_path
from keepgate_models.fashion import to_pixels
from support.chat import ChatMock, local_server
from support.clouds import FaultyCloud, reply
from support.commands import keepgate, succeed
from support.gateway import Gateway, write_config
from support.toolcalls import completion

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "docs" / "reference"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WALK_THROUGHS = r"guide/(embedding|image|person|proxy|tabular|text-model)|/(answer-kind|fastapi)"
MANUAL = [page for page in PAGES if not re.search(rf"({WALK_THROUGHS})\.md$", page.as_posix())]
ADDRESS = "http://127.0.0.1:8000"
LLM = "http://127.0.0.1:8080/v1"
ENDPOINT = "http://127.0.0.1:8001/predict"
OLLAMA, OPENAI = "http://127.0.0.1:11434", "https://api.openai.com"

# What the reader of the page on Python is expected to have.
A_CLASSIFIER = """
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
classifier = make_pipeline(CountVectorizer(), MultinomialNB())
classifier.fit(["my parcel", "my refund"], ["shipping", "billing"])
"""


def blocks(page, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if language in languages]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def validator():
    schema = reference.json_schema()
    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    return kind(schema)


@each([page for page in PAGES if blocks(page, "yaml")])
def test_configs_load_and_fit_the_schema(page, tmp_path, validator):
    for _, text in blocks(page, "yaml"):
        config = YAML(typ="safe").load(text)
        if text.startswith("# proxy.yaml"):
            assert ProxySettings.model_validate(config).model_fields_set == config.keys()
            continue
        config = config if "cascades" in config else {"policy": {"high": 0.8}} | config
        file = validate_file(config, tmp_path)
        assert all(file.choose(name) for name in file.cascades)
        validator.validate(config)


@pytest.mark.parametrize(("name", "source"), [("config.md", reference), ("commands.md", commands)])
def test_generated_tables_are_current(name, source):
    assert (REFERENCE / name).read_text().endswith(source.tables() + "\n")


def test_every_page_is_in_its_parts_contents():
    for contents in (ROOT / "docs").glob("*/README.md"):
        for page in set(contents.parent.glob("*.md")) - {contents}:
            assert f"]({page.name})" in contents.read_text(), page


@each([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    """A model, examples, records, labels, a cloud, and a ledger of shadow-mode traffic."""
    folder = tmp_path_factory.mktemp("reader")
    images, numbers = (part[:3000] for part in fashion_test_sample())
    pixels, labels = to_pixels(images), np.array(FASHION_LABELS)[numbers]
    np.savez(folder / "examples.npz", input=pixels, label=labels)
    shutil.copyfile(model_path("fashion-relu"), folder / "model.onnx")
    rows = [f"{key},{label}\n" for key, label in enumerate(labels[:1000])]
    questions = "".join(f"Capital of France {number}?,Paris\n" for number in range(200))
    (folder / "questions.csv").write_text(f"input,label\n{questions}")
    (folder / "labels.csv").write_text("key,label\n" + "".join(rows))
    with ChildGateway(write_cloud_config(tmp_path_factory.mktemp("cloud"))) as cloud:
        config = {
            "edge": {"model": "model.onnx", "scores": "logits", "labels": FASHION_LABELS},
            "cloud": {"url": f"{cloud.url}/v1/predict", "deadline": "60s"},
        }
        path = write_config(folder / "keepgate.yaml", config | {"policy": {"high": "never"}})
        with Cascade(path) as cascade:
            cascade.predict_batch([{"input": pixels[key], "key": key} for key in range(1000)])
            cascade.feedback_batch([{"key": key, "label": labels[key]} for key in range(1000)])
        write_config(path, config | {"policy": {"low": 0.5, "high": 0.8}})
        succeed("score", "-c", path, folder / "examples.npz", "-o", folder / "records.csv")
        yield folder


@pytest.mark.slow
def test_every_metric_of_a_gateway_is_listed(readers_folder, tmp_path):
    with Gateway(shutil.copytree(readers_folder, tmp_path / "reader")) as gateway:
        served = re.findall(r"^# TYPE keepgate_(\w+)", gateway.http.get("/metrics").text, re.M)
    listed = re.findall(r"`(\w+)[`{]", (REFERENCE / "metrics.md").read_text())
    assert served
    # prometheus_client adds a `_created` series to a histogram by itself.
    assert {name.removesuffix("_created") for name in served} - set(listed) == set()


def run_command(line, folder):
    line, _, redirect = line.partition(" > ")
    arguments = shlex.split(re.sub(r"--duration \S+", "--duration 1s", line), comments=True)[1:]
    if arguments[0] == "init":
        (folder / "keepgate.yaml").unlink()
    if arguments[0] == "serve":
        # On a free port, and only until it listens.
        with Gateway(folder, arguments=[*arguments[1:], "--port", "0"]) as gateway:
            assert gateway.http.get("/readyz").status_code == 200
    elif arguments[0] in ("demo", "proxy"):
        # Running these is the job of their own tests.
        assert "unrecognized arguments: --end" in keepgate(*arguments, "--end").err.splitlines()[-1]
    elif redirect:
        (folder / redirect.split()[0]).write_text(succeed(*arguments).out)
    else:
        succeed(*arguments)


def steps(page):
    for language, text in blocks(page, "sh", "python"):
        if language == "sh":
            lines = text.replace("\\\n", " ").splitlines()
            yield from (("sh", line) for line in lines if line.startswith("keepgate "))
        elif "tritonclient" not in text or find_spec("tritonclient"):
            yield language, text


@pytest.mark.slow
@each([page for page in MANUAL if any(steps(page))])
def test_commands_and_code_run(page, readers_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(readers_folder, tmp_path / "reader")
    monkeypatch.chdir(folder)
    with ExitStack() as stack:
        gateway = None
        for language, text in steps(page):
            if ADDRESS in text:
                gateway = gateway or stack.enter_context(Gateway(folder))
                text = text.replace(ADDRESS, gateway.url)
            if ENDPOINT in text:
                cloud = stack.enter_context(FaultyCloud(reply({"label": 3})))
                text = text.replace(ENDPOINT, cloud.url)
            if OLLAMA in text:
                mock = stack.enter_context(ChatMock(local_server())).base_url.removesuffix("/v1")
                text = text.replace(OLLAMA, mock).replace(OPENAI, mock)
                monkeypatch.setenv("OPENAI_API_KEY", "for-the-mock")
            if LLM in text:
                llm = stack.enter_context(FaultyCloud(reply(completion([], content="shipping"))))
                text = A_CLASSIFIER + text.replace(LLM, llm.url.removesuffix("/predict"))
            if language == "sh":
                run_command(text, folder)
            else:
                ran = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True)
                assert ran.returncode == 0, text + ran.stderr
