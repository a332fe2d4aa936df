"""Sending a file of labels to a gateway, past the ones that it refuses."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keepgate.client import Client
from keepgate.core.errors import RequestError, Unavailable, UnknownDecision
from keepgate.core.messages import FeedbackReply
from keepgate.offline.records import cells
from keepgate.offline.records.files import read_table
from keepgate.offline.records.read import FilePath, check_column_names
from keepgate.offline.records.table import Interest, Table, column_name

COLUMNS = ("id", "key", "label", "complaint")
_BATCH = 1000
_WAITS = (0.5, 1.5)
_ITEM = re.compile(r"\Aitem (\d+): |`(?:\$)?\[(\d+)\]")


@dataclass(frozen=True, slots=True)
class Labels:
    table: Table
    items: list[dict[str, Any]]


def read_labels(path: FilePath, own_names: Mapping[str, str]) -> Labels:
    """Rows with a label, in the file's order. Where a row has both, `id` outranks `key`."""
    check_column_names(own_names, COLUMNS)
    known = {*COLUMNS, *map(column_name, own_names.values())}
    table = read_table(path, Interest(known.__contains__)).renamed(own_names)
    if "label" not in table:
        raise table.missing("label", "Name yours, as in --column label=truth.")
    # An `id` column that the user did not choose is their own, once they have chosen a key.
    names = ["key"] if "key" in own_names and "id" not in own_names else ["id", "key"]
    handles = {name: cells.texts(table, name).tolist() for name in names if name in table}
    if not handles:
        raise table.missing("id or key", "Name yours, as in --column key=ticket.")
    labels = cells.answers(table, "label", ())
    complaints = np.zeros(len(table), bool)
    if "complaint" in table:
        complaints = cells.truths(table, "complaint")[0]

    items = []
    for row, label in enumerate(labels.tolist()):
        if label is not None:
            name = next((name for name in handles if handles[name][row] is not None), None)
            if name is None:
                raise table.error(
                    row, f"{' or '.join(handles)} is empty; fill in or remove the row"
                )
            items.append(
                {name: handles[name][row], "label": label, "complaint": bool(complaints[row])}
            )
    if not items:
        raise RequestError(f"{table.name}: no row has a label")
    table.note(~labels.given, "have no label, and are not sent")
    return Labels(table.take(labels.given), items)


@dataclass(slots=True)
class Delivery:
    """What became of the labels so far, even if the gateway is lost on the way."""

    accepted: int = 0
    unknown: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def send(self, client: Client, labels: Labels) -> None:
        """Keep the file's order, because the last label wins."""
        start, size = 0, _BATCH
        while batch := labels.items[start : start + size]:
            try:
                reply = _patiently(client, batch)
            except (RequestError, UnknownDecision) as error:
                found = _ITEM.search(str(error))
                index = int(found[1] or found[2]) if found else len(batch) // 2
                if index:
                    # A list is refused whole, so send what comes before the bad item.
                    size = index
                    continue
                self._skip(labels, start, error)
                start += 1
                continue
            self.accepted += reply.accepted
            self.warnings += [text for text in reply.warnings if text not in self.warnings]
            start, size = start + len(batch), min(2 * size, _BATCH)

    def _skip(self, labels: Labels, row: int, error: Exception) -> None:
        where = labels.table.where(row)
        if isinstance(error, UnknownDecision):
            name, value = next(iter(labels.items[row].items()))
            self.unknown.append(f"{where}: no decision has the {name} {value!r}")
        else:
            self.refused.append(f"{where}: {str(error).removeprefix('item 0: ')}")


def _patiently(client: Client, batch: list[dict[str, Any]]) -> FeedbackReply:
    """Sending a label twice does no harm."""
    for wait in _WAITS:
        try:
            return client.feedback_batch(batch)
        except Unavailable:
            time.sleep(wait)
    return client.feedback_batch(batch)
