"""What a load test sends in each of its phases."""

import asyncio
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from keepgate.cli.options import print_notes
from keepgate.core.errors import RequestError
from keepgate.core.parsing import PREDICT, to_json
from keepgate.kinds.base import AnswerKind
from keepgate.kinds.json_values import is_blank
from keepgate.offline.score.examples import read_examples
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.drift import FOREIGN_LABEL, SCENARIOS
from keepgate_loadtest.load.generator import Phase
from keepgate_models import ModelSettings
from keepgate_models.bundled import FASHION_LABELS, fashion_input, fashion_test_sample
from keepgate_models.loaded_model import LoadedModel
from keepgate_models.text_encoding import decode_text

OUTAGE = "outage"
NAMES = (*SCENARIOS, OUTAGE)
MAX_EXAMPLES = 5000
"""Bodies are encoded before the run, and held in memory."""

Example = tuple[dict[str, Any], Any]
"""A request, and its true label or None."""


def scored_examples(
    data: Path, settings: ModelSettings, model: LoadedModel, kind: AnswerKind
) -> list[Example]:
    """Examples as `score` reads them."""
    examples = read_examples(data, {}, settings, model, kind)
    print_notes(examples.table.notes)
    labels = examples.labels.tolist() if examples.labels else [None] * len(examples.table)
    # At random, as a folder for each class is in the order of its classes.
    rows = np.random.default_rng(0).permutation(len(labels))[:MAX_EXAMPLES].tolist()
    return [({"input": examples.input(row)}, labels[row]) for row in rows]


def whole_requests(path: Path, kind: AnswerKind) -> list[Example]:
    examples: list[Example] = []
    remedy = "write one request a line, or add -c FILE to read examples as `score` does"
    try:
        lines = decode_text(path.read_bytes()).split("\n")
    except (UnicodeError, IsADirectoryError):
        raise RequestError(f"{path} is not UTF-8 text; {remedy}") from None
    for number, line in enumerate(lines, 1):
        if line.strip() and len(examples) < MAX_EXAMPLES:
            try:
                request = msgspec.json.decode(line, type=dict[str, Any])
                label = request.pop("label", None)
                PREDICT.from_values(request)
                examples.append((request, None if is_blank(label) else kind.read(label)))
            except (msgspec.DecodeError, RequestError) as error:
                raise RequestError(f"{path}, line {number}: {error}; {remedy}") from None
    if not examples:
        raise RequestError(f"{path} is empty; {remedy}")
    return examples


def _images(name: str) -> list[Example]:
    images, labels = fashion_test_sample()
    scenario = SCENARIOS[name]
    return [
        (
            {"input": fashion_input(image)},
            FOREIGN_LABEL if scenario.synthetic else FASHION_LABELS[n],
        )
        for image, n in zip(scenario.apply(images, np.random.default_rng(0)), labels, strict=True)
    ]


def build_phases(
    names: Sequence[str],
    own: list[Example] | None,
    cloud: ChildGateway | None,
    model: str | None = None,
) -> list[Phase]:
    """An outage stops `cloud`; someone else's cloud is cut off by marking requests local only."""
    phases: list[Phase] = []
    bodies: dict[str, list[tuple[bytes, Any]]] = {}
    for name in names:
        if name not in NAMES:
            raise RequestError(f"there is no scenario {name!r}; choose from {', '.join(NAMES)}")
        if own is not None and name not in ("clean", OUTAGE):
            raise RequestError(
                f"{name} alters the bundled images; with --data, use clean or outage"
            )
        cut_off = name == OUTAGE and cloud is None
        if name not in bodies:
            examples = own or _images("clean" if name == OUTAGE else name)
            extra: dict[str, Any] = {"model": model} if model else {}
            extra |= {"local_only": True} if cut_off else {}
            bodies[name] = [(to_json(request | extra), label) for request, label in examples]
        shown = name
        if cut_off:
            shown += " (simulated with local_only)"
        elif name != OUTAGE and SCENARIOS[name].synthetic:
            shown += " (synthetic images)"
        begin = partial(asyncio.to_thread, cloud.set_running, name != OUTAGE) if cloud else None
        phases.append(Phase(shown, bodies[name], begin))
    return phases
