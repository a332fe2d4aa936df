"""`keepgate init`: inspect a model and write a commented config."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keepgate.cli.options import add_config_argument
from keepgate.core.errors import ConfigError
from keepgate.offline.onboarding.discover import Discovery, discover
from keepgate.offline.onboarding.template import config_text
from keepgate_models.onnx_model import OnnxModel

_KEYS = ("scores", "output", "confidence_output", "labels", "labels_file", "features")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        type=Path,
        metavar="MODEL.onnx",
        help="leave out if callers bring their own edge answer",
    )
    add_config_argument(parser)
    parser.add_argument(
        "--scores", choices=["logits", "probabilities"], help="what the model's output holds"
    )
    parser.add_argument("--output", metavar="NAME", help="the model output with the class scores")
    parser.add_argument(
        "--confidence-output", metavar="NAME", help="the model's own confidence, from 0 to 1"
    )
    labels = parser.add_mutually_exclusive_group()
    labels.add_argument("--labels", type=_names, metavar="A,B", help="classes, in output order")
    labels.add_argument("--labels-file", type=Path, metavar="FILE", help="one class to a line")
    parser.add_argument("--features", type=_names, metavar="A,B", help="input columns, in order")


def run(args: argparse.Namespace) -> int:
    config: Path = args.config
    if config.exists() or config.is_symlink():
        raise ConfigError(f"{config} already exists; move it away, or name another file with -c")
    given: dict[str, Any] = {key: getattr(args, key) for key in _KEYS if getattr(args, key)}
    if given and args.model is None:
        raise ConfigError(f"--{next(iter(given)).replace('_', '-')} needs a model; name its file")
    found = discover(args.model, given, _ask) if args.model else None
    config.parent.mkdir(parents=True, exist_ok=True)
    text = config_text(found, config.parent)
    with config.open("x", encoding="utf-8") as file:
        file.write(text)
    if found:
        _describe(found)
    print(f"Wrote {config} in shadow mode: it serves no edge answer until it is tuned. Next:")
    option = f"-c {shlex.quote(str(config))}"
    if found:
        print(f"  keepgate score {option} YOUR-LABELLED-EXAMPLES -o records.csv")
    print(f"  keepgate tune records.csv --target 0.05 {option} --write")
    print(f"  keepgate serve {option}")
    if not found:
        print("records.csv needs your engine's `confidence` and whether it was `correct`.")
    return 0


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


def _describe(found: Discovery) -> None:
    if not isinstance(model := found.model, OnnxModel):
        print("A tool-calling model: it takes text and answers with calls.")
        return
    for role, tensors in (("Input", model.inputs), ("Output", model.outputs)):
        for tensor in tensors[:6]:
            shape = ", ".join("any" if size < 0 else str(size) for size in tensor.shape)
            use = f": {model.head.kind or 'the class'}" * (tensor.name == model.head.output)
            print(f"{role:8}{tensor.name}, {tensor.datatype} [{shape}]{use}")
        if len(tensors) > 6:
            print(f"{'':8}and {len(tensors) - 6} more")
    if labels := list(model.labels or ()):
        shown = ", ".join(map(str, labels[:10])) + ", ..." * (len(labels) > 10)
        print(f"{'Classes':8}{len(labels)}: {shown}")
    for note in found.notes:
        print(note)
