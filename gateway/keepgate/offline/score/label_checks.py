"""The checks of `score` on labels: their spelling, and signs of a multi-label task."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from keepgate.core.class_names import class_name
from keepgate.core.errors import RequestError
from keepgate.data import cells
from keepgate.data.answers import AsWritten
from keepgate.data.cells import CategoricalColumn
from keepgate.data.correctness import normalize_name
from keepgate.data.multilabel import refuse_blank_labels
from keepgate.data.table import Table
from keepgate.kinds.base import AnswerKind
from keepgate.offline.init.huggingface import declares_several_labels
from keepgate_calibrators.numerics import are_log_probabilities
from keepgate_models import ModelSettings
from keepgate_models.loaded_model import LoadedModel

_REMEDY = "set edge.task: labels if several can apply at once"
_ABSENT_LOGIT = -2.0
"""A logit whose sigmoid is 12%."""
_MIN_SHARE = 0.1
_MIN_RENAMED_ROWS = 3


def refuse_lists(table: Table, kind: AnswerKind) -> None:
    """Refuse a label that names several classes, for a model that gives one."""
    names = set(map(class_name, kind.classes or ()))

    def several(label: Any) -> bool:
        if isinstance(label, list):
            return bool(label) and not any(isinstance(each, dict) for each in label)
        parts = re.split(r"\s*[,;|]\s*", label) if isinstance(label, str) else []
        return len(parts) > 1 and label not in names and names.issuperset(parts)

    found = np.zeros(0, bool)
    with suppress(RequestError):
        found = cells.answers(table, "label", AsWritten()).apply(several) if names else found
    if found.any():
        raise table.error(int(found.argmax()), f"the label is not one class; {_REMEDY}")


def refuse_other_names(
    table: Table,
    kind: AnswerKind,
    model: LoadedModel,
    predictions: Sequence[Any],
    labels: CategoricalColumn,
) -> None:
    """Refuse a label that is the file's own name for one of the model's classes.

    A label for a class that the model lacks is a true error. A label is taken for another name
    if, on most of its rows, the model predicts one class that no label in the file names.
    """

    def names_in(label: Any) -> set[str]:
        # A detector's `names` are only those that its question is about.
        return {box["label"] for box in label} if kind.annotates_photos else {*kind.names(label)}

    if not (known := {*kind.known_names, *map(class_name, model.labels or ())}):
        return
    named = [set() if each is None else names_in(each) for each in labels.values]
    absent = known.difference(*named)
    rows = [
        (row, named[code] - known, absent.intersection(kind.names(predictions[row])))
        for row, code in enumerate(labels.codes.tolist())
        if labels.values[code] is not None and predictions[row] is not None
    ]
    theirs = Counter(name for _, names, _ in rows for name in names)
    ours = Counter(name for _, _, names in rows for name in names)
    pairs = Counter((label, own) for _, names, said in rows for label in names for own in said)
    for (label, own), count in pairs.most_common():
        if count >= _MIN_RENAMED_ROWS and 2 * count > max(theirs[label], ours[own]):
            raise table.error(
                next(row for row, names, _ in rows if label in names),
                f"the label {label!r} is not a class of the model, which calls {count:,} of those "
                f"rows {own!r}, and no label says {own!r}. Use one name in both (if one looks "
                f"garbled, give --encoding); if they are two classes, add an example of {own!r}",
            )


def respeller(classes: Sequence[Any]) -> Callable[[Any], Any]:
    """A function that maps a label to the one class from which only its case, punctuation or
    Unicode form differs. A label with a digit is left alone: 1.5 is not 15."""
    names, alike = set(map(class_name, classes)), defaultdict(list)
    for each in classes:
        alike[normalize_name(class_name(each))].append(each)

    def respell(label: Any) -> Any:
        if not isinstance(label, str) or label in names or re.search(r"\d", label):
            return label
        matches = alike[normalize_name(label)]
        return matches[0] if len(matches) == 1 else label

    return respell


def respell_lists(kind: AnswerKind, labels: CategoricalColumn) -> CategoricalColumn:
    respell = respeller(kind.known_names)
    values = [each and kind.read(list(map(respell, kind.names(each)))) for each in labels.values]
    return CategoricalColumn(values, labels.codes)


def check_lists(table: Table, kind: AnswerKind, labels: CategoricalColumn) -> None:
    """Point out labels that would be left out, or that no answer could equal."""
    refuse_blank_labels(table, kind, labels)
    table.note(~labels.given, "have an empty label, and are not judged; write [] if none applies")
    known = set(kind.known_names)
    used = {name for each in labels.values if each is not None for name in kind.names(each)}
    if not known or not (unknown := used - known):
        return
    rows = labels.apply(lambda each: each is not None and not known.issuperset(kind.names(each)))
    if unknown == used:
        raise table.error(
            int(rows.argmax()),
            f"no label is one of the model's ({', '.join(kind.known_names):.200}); set "
            "edge.labels to their names, in order",
        )
    table.note(rows, f"have a label that the model lacks, such as {min(unknown)!r:.60}")


def note_multilabel_signs(
    table: Table, model: LoadedModel, settings: ModelSettings, columns: Mapping[str, Any]
) -> None:
    """Note a model that looks multi-label, unless the config sets `edge.task` itself."""
    if "task" in settings.model_fields_set:
        return
    sign = model.multi_label_hint
    if settings.model and declares_several_labels(settings.model):
        sign = "its config.json says so"
    if not sign and (logits := columns.get("logits")) is not None:
        logits = logits[np.isfinite(logits).all(axis=1)]
        top = logits.max(axis=1)
        shares = (top < _ABSENT_LOGIT).sum(), (top > 0).sum()
        if min(shares) > _MIN_SHARE * len(top) and not are_log_probabilities(logits):
            sign = f"in {shares[0] / len(top):.0%} of rows every logit is far below 0"
    if sign:
        table.notes.append(
            f"this looks like a multi-label model ({sign}), yet only its top class is read, "
            f"with too high a confidence; {_REMEDY}, or else edge.task: classification"
        )
