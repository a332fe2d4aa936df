"""`keepgate init`: inspect a model and write a commented config."""

import argparse
import json
import shlex
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from ruamel.yaml import YAML

from keepgate.cli import init_chat, init_cloud
from keepgate.cli.options import add_config_argument
from keepgate.config.load import parse_config, parse_file, read_config
from keepgate.config.rewrite import edit_config
from keepgate.core.errors import ConfigError
from keepgate.core.files import write_atomically
from keepgate.offline.init import embedding, template
from keepgate.offline.init.detector import discover_detector
from keepgate.offline.init.discover import DiscoveredModel, discover
from keepgate.offline.init.huggingface import model_in
from keepgate_models.detection.model import OnnxDetector
from keepgate_models.onnx_model import OnnxModel
from keepgate_models.photo_formats import format_in_base64
from keepgate_models.settings import BoxFormat

_KEYS = (
    *("task", "scores", "output", "confidence_output"),
    *("labels", "labels_file", "features", "format"),
)
"""The flags that set keys of `edge`."""
_MAX_REQUEST_SHOWN = 160


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="an ONNX file, a Hugging Face folder that has one, or a chat server's URL; none if "
        "callers bring their own edge answer",
    )
    add_config_argument(parser)
    parser.add_argument(
        "--task",
        choices=["classification", "labels"],
        help="one class, or several labels at once (default: what the model shows)",
    )
    parser.add_argument(
        "--scores", choices=["logits", "probabilities"], help="what the model's output holds"
    )
    parser.add_argument("--output", metavar="NAME", help="the model output with the class scores")
    parser.add_argument(
        "--confidence-output", metavar="NAME", help="the model's own confidence, from 0 to 1"
    )
    parser.add_argument("--format", choices=get_args(BoxFormat), help="a detector's output layout")
    labels = parser.add_mutually_exclusive_group()
    labels.add_argument("--labels", type=_names, metavar="A,B", help="classes, in output order")
    labels.add_argument("--labels-file", type=Path, metavar="FILE", help="one class to a line")
    parser.add_argument("--features", type=_names, metavar="A,B", help="input columns, in order")
    parser.add_argument(
        "--embedding",
        action="store_true",
        help="the model gives features to learn from, though its outputs' names do not show it",
    )
    init_chat.add_arguments(parser)
    init_cloud.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    config: Path = args.config
    name: str | None = args.cascade
    existing = _file_to_extend(config, name) if config.exists() or config.is_symlink() else None
    url = args.model and init_cloud.url_in(args.model)
    cloud = init_cloud.section_of(args, chat=bool(url))
    draft, lines, is_embedding = _inspect(url, args)
    problem = example = None
    if cloud is not None:
        planned = parse_config(draft.text(cloud, args.target).encode(), config)
        cloud, tried, problem, example = init_cloud.try_cloud(cloud, planned, args)
        lines += ["", *tried, ""] if tried else []
    elif url:
        lines.append("There is no cloud yet; fill in the config's `cloud` section.")
    _write(config, existing, name, draft.text(cloud, args.target))
    print(*lines, *_next_steps(args, is_embedding, example), sep="\n")
    if problem:
        print(f"\nWarning: {problem}.")
        check = f"keepgate check {_options(args)[1]} --cloud"
        print(f"Put that right before you serve, and try it with `{check}`.")
    return 0


def _inspect(url: str | None, args: argparse.Namespace) -> tuple[template.Draft, list[str], bool]:
    """The config, lines that describe the model, and whether it is an embedding model."""
    folder = args.config.parent
    if url or args.model is None:
        _refuse_flags(args, (*_KEYS, "embedding"), "a model; name its file")
    if url:
        return *init_chat.inspect(url, args), False
    _refuse_flags(args, init_chat.KEYS, "a chat server; give its URL")
    if args.model is None:
        return template.draft(None, folder), [], False
    given: dict[str, Any] = {key: getattr(args, key) for key in _KEYS if getattr(args, key)}
    if args.format:
        given["boxes"] = {"format": given.pop("format")}
    path = model_in(Path(args.model))
    if found := embedding.discover_embedding(path, given, _ask, args.embedding):
        if args.cloud_model and not given.keys() & {"labels", "labels_file"}:
            raise ConfigError("a chat cloud must be told the classes; list them with --labels A,B")
        draft = embedding.draft(found, folder, shares_ledger=args.cascade is not None)
        return draft, embedding.describe(found), True
    found = discover_detector(path, given, _ask) or discover(path, given, _ask)
    return template.draft(found, folder), list(_describe(found)), False


def _options(args: argparse.Namespace) -> tuple[str, str]:
    """The flags that name the config, and those that name the cascade in it."""
    file = f"-c {shlex.quote(str(args.config))}"
    return file, file if args.cascade is None else f"{file} --model {args.cascade}"


def _curl_line(args: argparse.Namespace, example: Any) -> str:
    curl, name = "curl http://127.0.0.1:8000/v1/predict", args.cascade
    if isinstance(example, str) and format_in_base64(example):
        return curl + " -F input=@photo.jpg" + f" -F model={name}" * (name is not None)
    request = {"input": example} | ({} if name is None else {"model": name})
    if args.model is None:
        request["edge"] = {"prediction": "cat", "confidence": 0.93}
    if len(body := json.dumps(request)) > _MAX_REQUEST_SHOWN:
        body = json.dumps(request | {"input": None}).replace("null", "YOUR-INPUT", 1)
    return f"{curl} -H 'Content-Type: application/json' -d {shlex.quote(body)}"


def _next_steps(args: argparse.Namespace, is_embedding: bool, example: Any) -> Iterator[str]:
    config, name = args.config, args.cascade
    what = config if name is None else f"{name} to {config}"
    file, option = _options(args)
    if args.target:
        yield (
            f"Wrote {what}, on autopilot: with 95% confidence, at most {args.target * 100:g}% of "
            "all answers will differ from the cloud's."
        )
        yield "Agreement with the cloud is not truth; `keepgate tune` certifies true error. Next:"
        yield "  keepgate serve" + f" {file}" * (config != Path("keepgate.yaml"))
        yield f"  {_curl_line(args, example)}"
    elif is_embedding:
        yield f"Wrote {what}."
        yield from embedding.next_steps(file, option, name is not None, bool(args.cloud))
    else:
        yield f"Wrote {what}. It serves no edge answer until it is tuned. Next:"
        if args.model:
            yield f"  keepgate score {option} YOUR-LABELLED-EXAMPLES -o records.csv"
        yield f"  keepgate tune records.csv --target 0.05 {option} --write"
        yield f"  keepgate serve {file}"
        if not args.model:
            yield "records.csv needs your engine's `confidence` and whether it was `correct`."


def _refuse_flags(args: argparse.Namespace, keys: Sequence[str], needed: str) -> None:
    for key in keys:
        if getattr(args, key):
            raise ConfigError(f"--{key.replace('_', '-')} needs {needed}")


def _file_to_extend(config: Path, name: str | None) -> bytes:
    if name is None:
        raise ConfigError(
            f"{config} already exists; move it away, name another file with -c, or add a cascade "
            "to it with --model NAME"
        )
    file = parse_file(content := read_config(config), config)
    if not file.named:
        raise ConfigError(
            f"{config} is for one model; first move its sections, all but `server` and `ledger`, "
            f"under `cascades:` and the name `{next(iter(file.cascades))}:`"
        )
    if name in file.cascades:
        raise ConfigError(f"{config} already has a cascade named {name}; choose another name")
    return content


def _write(config: Path, existing: bytes | None, name: str | None, text: str) -> None:
    if name is not None and existing is not None:
        sections = YAML(typ="safe", pure=True).load(text)
        edited = edit_config(existing, config, {("cascades", name): sections})
        if read_config(config) != existing:
            raise ConfigError(f"{config} changed meanwhile and is left alone; run this again")
        write_atomically(config, edited)
        return
    if name is not None:
        title, _, sections = text.partition("\n")
        key = json.dumps(name, ensure_ascii=False)
        text = f"{title}\ncascades:\n  {key}:\n{textwrap.indent(sections, '    ')}"
        parse_config(text.encode(), config, name)
    config.parent.mkdir(parents=True, exist_ok=True)
    with config.open("x", encoding="utf-8") as file:
        file.write(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _ask(key: str, question: str, choices: Sequence[str]) -> str:
    remedy = f"{question} Run again with " + " or ".join(f"--{key} {name}" for name in choices)
    if not sys.stdin or not sys.stdin.isatty():
        raise ConfigError(remedy)
    print(question)
    while True:
        try:
            answer = input(f"Type {' or '.join(choices)}: ").strip()
        except EOFError:
            raise ConfigError(remedy) from None
        if answer in choices:
            return answer


def _describe(found: DiscoveredModel) -> Iterator[str]:
    if isinstance(found.model, OnnxDetector):
        yield from found.notes
        return
    if not isinstance(model := found.model, OnnxModel):
        yield "A tool-calling model: it takes text and answers with calls."
        return
    for role, tensors in (("Input", model.inputs), ("Output", model.outputs)):
        for tensor in tensors[:6]:
            shape = ", ".join("any" if size < 0 else str(size) for size in tensor.shape)
            use = f": {model.score_kind or 'the class'}" * (tensor.name == model.scores_output)
            yield f"{role:8}{tensor.name}, {tensor.datatype} [{shape}]{use}"
        if len(tensors) > 6:
            yield f"{'':8}and {len(tensors) - 6} more"
    if labels := list(model.labels or ()):
        shown = ", ".join(map(str, labels[:10])) + ", ..." * (len(labels) > 10)
        yield f"{'Classes':8}{len(labels)}: {shown}"
    yield from found.notes
