"""The inputs with which a cloud is tried, and the edge model's answers to them."""

import base64
from collections import defaultdict
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from keepgate.cascade.edge import Edge
from keepgate.cascade.setup import example_input
from keepgate.core.class_names import class_name
from keepgate.core.errors import KeepgateError, RequestError
from keepgate.core.parsing import to_json
from keepgate.offline.score.examples import read_examples
from keepgate_models import InputError, ModelError, ModelSettings
from keepgate_models.photo_formats import format_in_base64, photo_format
from keepgate_models.text_encoding import decode_text

MAX_EXAMPLES = 50
MADE_UP_INPUTS = 12
_RANDOM_DRAWS = 120
_MAX_RANDOM_BYTES = 20_000


class Inputs(NamedTuple):
    values: list[Any]
    made_up: bool


def one_input(given: str | None, edge: Edge) -> Inputs:
    """From `--input`: JSON, or @FILE with JSON or a photo."""
    if given is None:
        return Inputs([example_input(edge.model) or "hello"], made_up=True)
    content = Path(given[1:]).read_bytes() if given.startswith("@") else None
    if content and photo_format(content):
        return Inputs([base64.b64encode(content).decode()], made_up=False)
    try:
        value = msgspec.json.decode(given if content is None else decode_text(content))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"--input is not JSON ({error}); put text in double quotes") from None
    return Inputs([value], made_up=False)


def from_file(path: Path, settings: ModelSettings, edge: Edge) -> Inputs:
    """A random sample of a file that `score` could read. It needs no labels."""
    if edge.model is None:
        raise RequestError("--examples needs an edge model's file; give one example with --input")
    examples = read_examples(path, {}, settings, edge.model, edge.kind, inputs_only=True)
    rows = np.random.default_rng(0).permutation(len(examples.table))[:MAX_EXAMPLES]
    values = [msgspec.json.decode(to_json(examples.input(row))) for row in rows.tolist()]
    return Inputs(values, made_up=False)


def edge_refusal(edge: Edge, value: Any) -> str | None:
    """Why the edge model cannot take this input."""
    try:
        if edge.model is not None:
            edge.model.prepare(value)
    except InputError as error:
        photo = isinstance(value, str) and format_in_base64(value)
        return (
            "it is a photo; give the model's preprocessing in edge.image" if photo else str(error)
        )
    return None


def edge_answer(edge: Edge, value: Any) -> tuple[Any, float]:
    """The prediction, which is None if there is none, and its raw confidence."""
    if edge.model is not None and edge.model.can_answer:
        with suppress(InputError, ModelError, KeepgateError):
            output = edge.read_output(edge.model.run([edge.model.prepare(value)]))
            return output.predictions[0], float(np.nan_to_num(output.confidence[0]))
    return None, 0.0


def random_inputs(edge: Edge, example: Any) -> list[Any]:
    """Numbers in the form of `example`, which the edge puts firmly in different classes."""
    if not edge.labels or isinstance(example, str) or len(to_json(example)) > _MAX_RANDOM_BYTES:
        return []
    random, by_class = np.random.default_rng(0), defaultdict(list)

    def vary(value: Any, low: float, high: float) -> Any:
        if isinstance(value, dict):
            return {name: vary(each, low, high) for name, each in value.items()}
        if isinstance(value, list):
            return [vary(each, low, high) for each in value]
        # A made-up input has 0 for each real number, and 1 for each whole one.
        return round(random.uniform(low, high), 3) if value == 0 else value

    for low, high in [(0, 1), (-3, 3), (0, 10)] * (_RANDOM_DRAWS // 3):
        if (value := vary(example, low, high)) == example:
            return []
        prediction, confidence = edge_answer(edge, value)
        if prediction is not None:
            by_class[class_name(prediction)].append((confidence, value))
    # Four classes at most, so that each is asked about several times.
    commonest = sorted(by_class.values(), key=len, reverse=True)[:4]
    firmest = [sorted(found, key=lambda pair: -pair[0]) for found in commonest]
    in_turn = filter(None, chain.from_iterable(zip_longest(*firmest)))
    return [value for _, value in in_turn][:MADE_UP_INPUTS] if len(firmest) > 1 else []
