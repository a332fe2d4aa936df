"""The model's answers to examples, as the columns of records."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from keepgate.core.errors import RequestError
from keepgate.kinds.catalog import Catalog
from keepgate.kinds.compare import compare
from keepgate.offline.records import cells
from keepgate.offline.records.export import ABOUT_THE_MODEL
from keepgate.offline.records.read import read_weight
from keepgate.offline.records.table import FORMAT_COLUMN, OUTPUT_PREFIX, is_text
from keepgate.offline.scoring.examples import Examples
from keepgate_models import InputError, Model, ModelOutput

Columns = dict[str, Any]

_BATCH = 64
_WIDEST_OUTPUT = 4096
_NUMBERS = ("weight", "cloud_weight")
_ANSWERS = ("cloud_prediction", "unweighted_label", "complaint_label")
_WRITTEN_HERE = (*ABOUT_THE_MODEL, FORMAT_COLUMN, "label", "features", "probabilities")


def _prepared(model: Model, examples: Examples, row: int) -> Any:
    try:
        return model.prepare(examples.input(row))
    except (InputError, RequestError) as error:
        raise examples.table.error(row, str(error)) from error


def _arrays(model: Model, output: ModelOutput, widest_features: float) -> Iterator[tuple[str, Any]]:
    if output.logits is not None:
        yield "logits", output.logits
    scores = getattr(getattr(model, "head", None), "output", None)
    for name, values in output.outputs.items():
        if name != scores and values.dtype.kind == "f" and 0 < values[0].size <= _WIDEST_OUTPUT:
            yield OUTPUT_PREFIX + name, values.reshape(len(values), -1)
    if output.features is not None and output.features.shape[1] <= widest_features:
        yield "features", output.features


def _run(model: Model, examples: Examples, widest_features: float) -> tuple[Columns, str | None]:
    count = len(examples.table)
    predictions: list[Any] = []
    confidence, fault = np.empty(count), None
    arrays: dict[str, NDArray[Any]] = {}
    ragged = set()
    with tqdm(total=count, desc="scoring", unit=" examples", disable=None) as progress:
        for start in range(0, count, _BATCH):
            rows = range(start, min(start + _BATCH, count))
            output = model.run([_prepared(model, examples, row) for row in rows])
            predictions += output.predictions
            confidence[rows.start : rows.stop] = output.confidence
            fault = fault or output.fault
            for name, values in _arrays(model, output, widest_features):
                if name not in arrays:
                    kind = np.promote_types(values.dtype, np.float32)
                    arrays[name] = np.full((count, values.shape[1]), np.nan, kind)
                if values.shape[1] == arrays[name].shape[1]:
                    arrays[name][rows.start : rows.stop] = values
                else:
                    ragged.add(name)
            progress.update(len(rows))
    whole = {name: values for name, values in arrays.items() if name not in ragged}
    return {"prediction": predictions, "confidence": confidence, **whole}, fault


def _carried_over(examples: Examples) -> Columns:
    """The examples' other columns, which the report can test against its errors."""
    table = examples.table
    columns: Columns = {}
    for name, column in table.columns.items():
        if name in _WRITTEN_HERE or name.startswith(OUTPUT_PREFIX) or column.ndim > 1:
            continue
        if name in _ANSWERS:
            columns[name] = cells.answers(table, name).tolist()
        elif name in _NUMBERS:
            columns[name] = cells.numbers(table, name)
        else:
            columns[name] = cells.values(table, name) if is_text(column) else column
    return columns


def score(
    model: Model, examples: Examples, catalog: Catalog | None, widest_features: float
) -> Columns:
    """Features are written only if there are at most `widest_features` to a row."""
    table, labels = examples.table, examples.labels
    if labels is not None:
        read_weight(table, "weight", labels.given)
    columns = _carried_over(examples)
    answers, fault = _run(model, examples, widest_features)
    predictions = answers["prediction"]
    failed = np.array([prediction is None for prediction in predictions])
    if failed.all():
        raise RequestError(f"the model failed on every example: {fault}")
    table.note(failed, f"made the model fail, and would be escalated: {fault}")

    calls = any(isinstance(prediction, list) for prediction in predictions)
    if labels is not None:
        if (unfit := labels.given & (labels.apply(lambda v: isinstance(v, list)) != calls)).any():
            wanted = 'calls, as [{"name": …, "arguments": {…}}] or []' if calls else "one class"
            raise table.error(int(unfit.argmax()), f"this model's labels must be {wanted}")
        columns["label"] = labels.tolist()
        results = [
            None if label is None else compare(prediction, label)
            for prediction, label in zip(predictions, columns["label"], strict=True)
        ]
        columns["correct"] = [None if r is None else int(r.correct) for r in results]
        if calls:
            columns["correct_tool"] = [None if r is None else int(r.correct_tool) for r in results]
    if catalog is not None and calls:
        columns["flagged"] = [int(p is not None and bool(catalog.problem(p))) for p in predictions]
    first = {name: answers.pop(name) for name in ("prediction", "confidence")}
    return first | columns | {"model_hash": [model.fingerprint] * len(table)} | answers
