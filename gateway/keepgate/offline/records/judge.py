"""Whether each row's answer was right, from its label or from the file's own verdict."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from keepgate.kinds.compare import Result, class_name, compare
from keepgate.offline.records.cells import Coded, truths
from keepgate.offline.records.records import Bools
from keepgate.offline.records.table import FORMAT_COLUMN, Table

UNKNOWN = -1
_RIGHT = [result for result in Result if result.correct]
_RIGHT_TOOL = [result for result in Result if result.correct_tool]


@dataclass(frozen=True, slots=True)
class Verdicts:
    known: Bools
    correct: Bools
    correct_tool: Bools | None
    results: NDArray[np.int8] | None


def compare_rows(predictions: Coded, labels: Coded) -> NDArray[np.int8]:
    """Each row's `Result`, or UNKNOWN where it has no label."""
    width = len(labels.values)
    pairs, inverse = np.unique(predictions.codes * width + labels.codes, return_inverse=True)
    results = [
        UNKNOWN
        if (label := labels.values[pair % width]) is None
        else compare(predictions.values[pair // width], label)
        for pair in pairs.tolist()
    ]
    return np.array(results, dtype=np.int8)[inverse]


def is_right(results: NDArray[np.int8], tool_level: bool = False) -> Bools:
    return np.isin(results, _RIGHT_TOOL if tool_level else _RIGHT)


def _require_one_kind(table: Table, predictions: Coded, labels: Coded) -> None:
    calls = [side.apply(lambda value: isinstance(value, list)) for side in (predictions, labels)]
    if (mixed := predictions.given & labels.given & (calls[0] != calls[1])).any():
        raise table.error(
            int(mixed.argmax()),
            "one of the prediction and the label is a class, and the other a list of tool calls; "
            'write calls as [{"name": …, "arguments": {…}}], and "no tool" as []',
        )


def loosely(name: str) -> str:
    """A name without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def _note_near_misses(table: Table, predictions: Coded, labels: Coded) -> None:
    """Names that differ at all are different classes to a gateway, but seldom by intent."""
    said, true = (
        {class_name(v) for v in side.values if v is not None and not isinstance(v, list)}
        for side in (predictions, labels)
    )
    if said and true and said.isdisjoint(true) and len(said) + len(true) > 2:
        table.notes.append(
            f"no label names a class that is ever predicted (a label: {min(true)!r}; a "
            f"prediction: {min(said)!r}); is one column names and the other ids?"
        )
        return
    spellings, numbered = set(map(loosely, said)), all(map(str.isdecimal, said))
    suspects = {name for name in true - said if numbered or loosely(name) in spellings}
    rows = labels.apply(lambda value: isinstance(value, str) and value in suspects)
    table.note(rows, "count as wrong, with a label that is not spelt as the predictions are")


def judge(table: Table, predictions: Coded | None, labels: Coded | None, stated: bool) -> Verdicts:
    """Compare answers with labels. With `stated`, the file's `correct` columns count too."""
    results, correct_tool = None, None
    known, correct = np.zeros(len(table), bool), np.zeros(len(table), bool)
    if predictions is not None and labels is not None:
        _require_one_kind(table, predictions, labels)
        results = compare_rows(predictions, labels)
        known, correct = results != UNKNOWN, is_right(results)
        _note_near_misses(table, predictions, labels)
        if any(isinstance(value, list) for value in labels.values):
            correct_tool = is_right(results, tool_level=True)
    if not stated or "correct" not in table:
        return Verdicts(known, correct, correct_tool, results)

    # In keepgate's own files `correct` was computed, and goes stale when a label is edited.
    overridden = known if FORMAT_COLUMN in table else np.zeros(len(table), bool)
    said, given = truths(table, "correct")
    given &= ~overridden
    differs = given & known & (said != correct)
    table.note(differs, "follow `correct`, though their label and prediction say otherwise")
    correct = np.where(given, said, correct)
    if "correct_tool" in table:
        tool_said, tool_given = truths(table, "correct_tool")
        tool_given &= ~overridden
        if (impossible := given & tool_given & correct & ~tool_said).any():
            raise table.error(
                int(impossible.argmax()),
                "correct is true but correct_tool is false, and a right call has the right tool; "
                "are the two columns swapped?",
            )
        if tool_given.any():
            if (lacking := given & ~known & ~tool_given & ~correct).any():
                raise table.error(int(lacking.argmax()), "correct_tool is empty; write 1 or 0")
            derived = correct if correct_tool is None else correct_tool
            if correct_tool is not None:
                differs |= tool_given & known & (tool_said != derived)
            correct_tool = np.where(tool_given, tool_said, derived)
    if correct_tool is not None:
        correct_tool |= correct
    if results is not None:
        results[differs] = UNKNOWN
    return Verdicts(known | given, correct, correct_tool, results)
