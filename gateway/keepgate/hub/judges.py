"""The answer kinds by which the hub judges labels. It runs no code that a device names."""

from functools import lru_cache
from typing import Any

import msgspec

from keepgate.cascade.labels import apply_label
from keepgate.core.decision import Decision, Label
from keepgate.core.errors import KeepgateError
from keepgate.hub.roster import DEFAULT_CASCADE, Device
from keepgate.kinds.base import AnswerKind
from keepgate.kinds.load import load_kind
from keepgate_models import ModelSettings


class Foreign(AnswerKind):
    """Stands in for a kind that only the device has. It can store "right" and "wrong"."""

    def read(self, value: Any) -> Any:
        return value


def kind_on(device: Device, decision: Decision) -> tuple[AnswerKind, bool]:
    """The kind to show a decision by, and whether it also judges as the device's does."""
    cascade = device.cascade(decision.cascade or DEFAULT_CASCADE)
    if cascade is None:
        return Foreign(), False
    kind = _kind(
        cascade.task, msgspec.msgpack.encode([cascade.classes, cascade.boxes]), cascade.runs_model
    )
    return kind, not isinstance(kind, Foreign) and kind.identity == cascade.kind


@lru_cache(maxsize=256)
def _kind(task: str, details: bytes, runs_model: bool) -> AnswerKind:
    if not task.isalpha():
        return Foreign()
    try:
        classes, boxes = msgspec.msgpack.decode(details)
        return load_kind(ModelSettings(task=task, boxes=boxes), classes, runs_model=runs_model)
    except (KeepgateError, ValueError, TypeError):
        return Foreign()


def judge_label(device: Device, decision: Decision, label: Label, now: float) -> str | None:
    """Raises RequestError, or may return a warning. The device judges it again, and that stands."""
    kind, judges = kind_on(device, decision)
    if judges or label.label is None or label.complaint:
        cascade = device.cascade(decision.cascade or DEFAULT_CASCADE)
        current = cascade is not None and cascade.edge_version == decision.edge_version
        return apply_label(kind, decision, label, now, current)
    if repr(read := kind.read(label.label)) != repr(decision.label):
        decision.label, decision.label_time = read, now
        decision.judgement = decision.cloud_judgement = None
    return "only the device can judge this kind of label, so it counts after the next report"
