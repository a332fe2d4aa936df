"""Reading labelled examples, from a CSV, JSON Lines or NPZ file, or from a folder per class."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from keepgate.core.class_names import class_name
from keepgate.core.errors import RequestError
from keepgate.core.parsing import to_json
from keepgate.data import cells
from keepgate.data.answers import AsWritten, name_classes
from keepgate.data.array_literals import parse_feature, parse_vector
from keepgate.data.cells import CategoricalColumn
from keepgate.data.escape import escape, unescape
from keepgate.data.export import REQUEST_COLUMNS
from keepgate.data.files import parse_json, read_table
from keepgate.data.multilabel import join_label_columns
from keepgate.data.pooling_checks import one_cascade
from keepgate.data.read import check_column_names
from keepgate.data.table import (
    FORMAT_COLUMN,
    TEXT,
    TRAINING_COLUMN,
    ColumnFilter,
    Table,
    as_text,
    column_name,
    is_text,
)
from keepgate.kinds.base import AnswerKind
from keepgate.offline.score.annotations import (
    PHOTOS,
    AnnotatedPhotos,
    read_annotated_photos,
    unreadable,
)
from keepgate.offline.score.label_checks import check_lists, refuse_lists, respell_lists, respeller
from keepgate_models import ModelSettings
from keepgate_models.inputs.numeric import match_names
from keepgate_models.loaded_model import LoadedModel
from keepgate_models.text_encoding import decode_text

COLUMNS = ("input", "label", "slice", "weight", "key", "episode", "cloud_prediction")
_ALIASES = {
    "input": ("inputs", "images", "image", "text", "x"),
    "label": ("labels", "y", "target", "class"),
}
_CHAT_FIELDS = ("messages", "tools", "tool_choice", "response_format")
_READERS: dict[str, Callable[[Path], Any]] = {
    **dict.fromkeys(PHOTOS, Path.read_bytes),
    ".txt": lambda path: decode_text(path.read_bytes(), path).strip(),
    ".json": lambda path: parse_json(decode_text(path.read_bytes(), path)),
    ".npy": lambda path: np.load(path, allow_pickle=False),
}


@dataclass(frozen=True, slots=True)
class ExampleSet:
    table: Table
    """The columns beside the input."""
    input: Callable[[int], Any]
    """One row's input, as a caller would send it. Files are read only when asked for."""
    labels: CategoricalColumn | None = None


def _read_file(path: Path) -> Any:
    try:
        return _READERS[path.suffix.lower()](path)
    except (OSError, ValueError, EOFError) as error:
        raise unreadable(path, error) from error


def _from_folder(folder: Path, inputs_only: bool) -> ExampleSet:
    files = folder.glob("**/*" if inputs_only else "*/**/*")
    found = sorted(path.relative_to(folder) for path in files if path.is_file())
    visible = [p for p in found if not any(part.startswith((".", "__")) for part in p.parts)]
    paths = [path for path in visible if path.suffix.lower() in _READERS]
    if not paths:
        raise RequestError(
            f"{folder} has no examples; give it a folder for each class, with "
            f"{', '.join(_READERS)} files"
        )
    columns = {
        "key": np.array([escape(path.as_posix()) for path in paths], dtype=TEXT),
        "label": np.array([escape(path.parts[0]) for path in paths], dtype=TEXT),
    }
    table = Table(((str(folder), "file"),), columns, columns["key"])
    if others := sorted(set(visible) - set(paths)):
        table.notes.append(
            f"{len(others):,} files of other kinds are left out, such as {others[0]}"
        )
    return ExampleSet(table, lambda row: _read_file(folder / paths[row]))


def _from_annotated(path: Path, found: AnnotatedPhotos) -> ExampleSet:
    texts = {"key": list(map(escape, found.keys))}
    if found.labels is not None:
        texts["label"] = [to_json(label).decode() for label in found.labels]
    if found.episodes is not None:
        texts["episode"] = ["" if each is None else escape(str(each)) for each in found.episodes]
    columns = {name: np.array(column, dtype=TEXT) for name, column in texts.items()}
    table = Table(((str(path), "file"),), columns, columns["key"])
    table.notes.extend(found.notes)
    return ExampleSet(table, lambda row: _read_file(found.photos[row]))


def _from_one_column(table: Table, folder: Path, takes_text: bool) -> ExampleSet:
    column = as_text(table.columns["input"]) if takes_text else table.columns["input"]
    blank_is_text = takes_text and FORMAT_COLUMN not in table
    if is_text(column) and (absent := column == "").any() and (absent.all() or not blank_is_text):
        if FORMAT_COLUMN not in table or absent.all():
            raise table.error(int(absent.argmax()), "input is empty; fill in or remove the row")
        table.note(absent, "have no stored input, and are left out")
        table, column = table.take(~absent), column[~absent]
    if column.dtype == np.uint8 and column.max() > 1:
        table.notes.append(
            "the inputs are bytes, and reach the model unscaled; "
            "divide them by 255 first if it was trained on 0 to 1"
        )

    def read(row: int) -> Any:
        if not is_text(column):
            return column[row]
        cell = str(column[row])
        text = unescape(cell)
        if text == cell and (not takes_text or FORMAT_COLUMN in table or table.delimiter is None):
            with suppress(ValueError, RecursionError):
                if isinstance(value := parse_json(cell), list | dict) or not takes_text:
                    return value
        if not takes_text and FORMAT_COLUMN not in table:
            if text.lower().endswith(PHOTOS):
                return _read_file(folder / text)
            with suppress(ValueError):
                return parse_vector(text)
        return text

    return ExampleSet(table.without(["input"]), read)


def _from_messages(table: Table, model: LoadedModel) -> ExampleSet:
    """Each row is a chat request."""
    if not model.takes_text:
        raise table.missing("input", "`messages` is for a chat model, and this one takes no text.")
    fields = {
        name: cells.answers(table, name, AsWritten()).tolist()
        for name in _CHAT_FIELDS
        if name in table
    }
    for row, messages in enumerate(fields["messages"]):
        match messages:
            case [*_, {"role": "assistant"}]:
                raise table.error(row, "messages ends with the answer; move that to `label`")
            case [{"role": _}, *_]:
                continue
        raise table.error(row, 'write messages like [{"role": "user", "content": "Hi"}]')
    return ExampleSet(
        table.without(fields),
        lambda row: {name: each[row] for name, each in fields.items() if each[row] is not None},
    )


def _from_spare_columns(table: Table) -> ExampleSet:
    """The input is every column with no other meaning, in the file's order."""
    names = [name for name in table.columns if name not in (*COLUMNS, "id", TRAINING_COLUMN)]
    remedy = "name the one column that is the input, as in --column input=pixels"
    if not names:
        raise table.missing("input", f"Add one, or {remedy}.")
    table.notes.append(f"the input is the {len(names)} columns from {names[0]} to {names[-1]}")
    try:
        matrix = np.column_stack([cells.numbers(table, name, parse_feature) for name in names])
    except RequestError as error:
        raise RequestError(f"{error}. Or set edge.features, or {remedy}") from error
    return ExampleSet(table.without(names), matrix.__getitem__)


def _from_named_columns(table: Table, named: Sequence[str], model: LoadedModel) -> ExampleSet:
    """A column for each of the model's inputs or features."""
    paired = match_names(list(map(column_name, named)), table.columns)
    inputs = model.inputs
    text_inputs = {info.name for info in inputs if info.datatype == "BYTES"}
    values: dict[str, Any] = {}
    for name in named:
        if (own := paired.get(column_name(name))) is None:
            raise table.missing(f"column for the model's {name!r}", "Add or rename one.")
        if table.columns[own].ndim > 1:
            values[name] = table.columns[own]
        elif name in text_inputs or len(text_inputs) == len(inputs) == 1:
            values[name] = [text or "" for text in cells.texts(table, own).tolist()]
        else:
            numbers = cells.numbers(table, own, parse_feature).tolist()
            values[name] = [None if math.isnan(number) else number for number in numbers]
    return ExampleSet(
        table.without(paired.values()),
        lambda row: {name: column[row] for name, column in values.items()},
    )


def _from_file(
    path: Path,
    column_map: Mapping[str, str],
    settings: ModelSettings,
    model: LoadedModel,
    kind: AnswerKind,
) -> ExampleSet:
    inputs = [info.name for info in model.inputs]
    named = list(settings.features or (inputs if len(inputs) > 1 else ()))
    features = set(map(column_name, named))
    others = {**_ALIASES, "input": (*_ALIASES["input"], *map(column_name, inputs[:1]))}
    known = {*COLUMNS, "messages", *features, *map(column_name, column_map.values())}
    known.update(*others.values(), map(column_name, kind.known_names))
    table = read_table(path, ColumnFilter(known.__contains__)).renamed(column_map)
    for name, spellings in others.items():
        found = [other for other in spellings if other in table and other not in features]
        # In a table of numbers, x and y are as likely to be two of the features.
        if table.delimiter is not None:
            found = [other for other in found if other not in ("x", "y")]
        if found and name not in table:
            table = table.renamed({name: found[0]})
    if FORMAT_COLUMN in table:
        table = one_cascade(table)
        kept = (FORMAT_COLUMN, *REQUEST_COLUMNS, "input")
        table = replace(table, columns={k: v for k, v in table.columns.items() if k in kept})
    table = join_label_columns(table, kind)
    if "input" in table and "input" not in features:
        return _from_one_column(table, path.parent, model.takes_text)
    if FORMAT_COLUMN in table:
        raise table.missing("input", "Export with --inputs.")
    if "messages" in table and "messages" not in features:
        return _from_messages(table, model)
    return _from_named_columns(table, named, model) if named else _from_spare_columns(table)


def _labels(table: Table, kind: AnswerKind, new_classes: bool) -> CategoricalColumn:
    """Labels in the model's own spelling: a folder cannot be called `T-shirt/top`."""
    classes = kind.classes
    names = list(map(class_name, classes or ()))
    refuse_lists(table, kind)
    labels = name_classes(cells.answers(table, "label", kind, names or kind.known_names), classes)
    if kind.scores_each_name:
        labels = respell_lists(kind, labels)
        check_lists(table, kind, labels)
    if kind.annotates_photos:
        _note_unseen_classes(table, kind, labels)
    if not classes:
        return labels
    respell = respeller(classes)
    labels = CategoricalColumn(list(map(respell, labels.values)), labels.codes)
    if new_classes:
        return labels
    unknown = labels.apply(lambda label: label is not None and class_name(label) not in names)
    if unknown.any() and unknown.sum() == labels.given.sum():
        row = int(unknown.argmax())
        raise table.error(
            row,
            f"the label is {labels.values[labels.codes[row]]!r}, and no label is one of the "
            f"model's classes ({', '.join(names[:10])}); set edge.labels to their names, in order",
        )
    shown = labels.values[labels.codes[unknown.argmax()]]
    table.note(
        unknown,
        f"have a label that the model cannot predict, such as {shown!r:.60}, and count as wrong",
    )
    return labels


def _note_unseen_classes(table: Table, kind: AnswerKind, labels: CategoricalColumn) -> None:
    """If the labels name a class differently, an answer that misses it would count as right."""
    shown = {name for each in labels.values if each is not None for name in kind.names(each)}
    if kind.known_names and labels.given.any() and shown.isdisjoint(kind.known_names):
        table.notes.append(
            f"no label shows {' or '.join(kind.known_names):.200}, so every empty answer counts "
            "as right; if the labels have another name for it, rename it there"
        )


def _refuse_image(read: Callable[[int], Any], row: int) -> Any:
    if isinstance(value := read(row), bytes):
        raise RequestError(
            "this is an image file; say how it becomes the model's input in the config, "
            "as in edge.image: {size: 224}"
        )
    return value


def read_examples(
    path: Path,
    column_map: Mapping[str, str],
    settings: ModelSettings,
    model: LoadedModel,
    kind: AnswerKind,
    new_classes: bool = False,
    inputs_only: bool = False,
) -> ExampleSet:
    """With `new_classes`, a label need not be one that the model can predict.

    With `inputs_only`, labels are not read, and the model need not be able to take a photo.
    """
    check_column_names(column_map, COLUMNS)
    if kind.annotates_photos and (found := read_annotated_photos(path, model.labels)):
        examples = _from_annotated(path, found)
    elif path.is_dir():
        examples = _from_folder(path, inputs_only)
    else:
        examples = _from_file(path, column_map, settings, model, kind)
    if inputs_only:
        return examples
    if settings.image is None and settings.plugin is None:
        examples = replace(examples, input=partial(_refuse_image, examples.input))
    if "label" not in examples.table:
        return examples
    return replace(examples, labels=_labels(examples.table, kind, new_classes))
