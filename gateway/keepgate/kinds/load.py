"""From `edge.task` to an answer kind."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keepgate.core.errors import ConfigError
from keepgate.kinds.base import AnswerKind
from keepgate.kinds.boxes.kind import Boxes
from keepgate.kinds.catalog import load_catalog
from keepgate.kinds.chat import Chat
from keepgate.kinds.class_or_calls import ClassOrCalls
from keepgate.kinds.classes import Classes
from keepgate.kinds.labels.kind import Labels
from keepgate.kinds.text import NORMALISED, Text
from keepgate.kinds.text_judges import TextJudge
from keepgate.kinds.tool_calls import ToolCalls
from keepgate.kinds.user_kind import UserKind
from keepgate_models import ModelError, ModelSettings
from keepgate_models.files import ModelFiles
from keepgate_models.loader import load_factory
from keepgate_models.settings import BoxSettings


def kind_of_records(identity: str) -> AnswerKind | None:
    """The kind that wrote this in a file, if it can judge without its config."""
    kind = Labels()
    if not identity.startswith(f"{kind.name}/{kind.version}/"):
        return None
    kind.identity = identity
    return kind


def load_kind(
    settings: ModelSettings,
    classes: Sequence[Any] | None = None,
    catalog: Path | None = None,
    *,
    runs_model: bool = False,
    files: ModelFiles | None = None,
    judge: TextJudge = NORMALISED,
) -> AnswerKind:
    """Raises ConfigError. `files` is told of the user's file, if the kind comes from one."""
    task = settings.task
    if task in ("classification", "tools"):
        return ClassOrCalls(
            Classes(classes),
            ToolCalls(load_catalog(catalog) if catalog else None),
            expects_calls=task == "tools",
            classifier=runs_model and task != "tools",
        )
    if task == "chat":
        if catalog or classes:
            raise ConfigError(
                "a chat request brings its own tools, and its answer is no class; remove "
                "edge.catalog and edge.labels, or set edge.task to tools or classification"
            )
        return Chat(judge)
    if task == "text":
        if catalog or classes:
            raise ConfigError(
                "a text is no class and no call; remove edge.catalog and edge.labels, "
                "or set edge.task to classification or tools"
            )
        return Text(judge)
    if task == "labels":
        return Labels(classes, settings.cutoff)
    if task == "boxes":
        return Boxes(settings.boxes or BoxSettings(), classes)
    try:
        factory = load_factory(task, "edge.task", files or ModelFiles())
    except ModelError as error:
        raise ConfigError(str(error)) from error
    try:
        kind = factory(settings)
    except Exception as error:
        raise ConfigError(
            f"edge.task {task} failed: {type(error).__name__}: {error}; it must name a function "
            "that takes the edge settings and returns an AnswerKind"
        ) from error
    return UserKind(kind, task)
