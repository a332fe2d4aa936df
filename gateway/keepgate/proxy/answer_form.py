"""The form of a task's answers, and the class name that stands for each whole answer."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import product
from math import prod
from typing import Any

from keepgate.dialects.base import MISSHAPEN
from keepgate_models.heads.fit import MAX_CLASSES

MAX_REPLY_CHARACTERS = 200
"""A longer plain-text reply is taken for free text."""
MAX_FIELDS = 400
_MAX_DEPTH = 16
_MAX_STEPS = 5000
"""Bounds the work on a schema, since nested references can expand to any size."""
_MAX_VALUES = 20_000
"""Over all enums. The form is read for each call."""
_SEPARATOR, _ABSENT = " | ", "(absent)"
_EMPTY: dict[str, Any] = {"string": "", "array": [], "null": None}
_FORBID_EMPTY = ("minLength", "minItems", "pattern", "format")

Path = tuple[str, ...]


class Unlearnable(Exception):
    """The message says why the schema's answers are no small set."""


class AnswerForm:
    """Plain text, where there is no schema. Otherwise fields that each have a few values."""

    def __init__(self, schema: Any = None, may_be_empty: Collection[str] = ()) -> None:
        """Raises Unlearnable."""
        self.typed = schema is not None
        self._root, self._may_be_empty = schema, may_be_empty
        self._values: dict[Path, dict[str, Any]] = {}
        """For each learned field, its values by their spelling."""
        self._order: list[Path] = []
        self._steps = self._value_count = 0
        self._emptied: dict[Path, Any] = {}
        if self.typed:
            try:
                self._add(schema, (), True)
            except MISSHAPEN:
                raise Unlearnable("its schema cannot be read") from None
            if not self._values:
                raise Unlearnable("its schema has no enum or boolean field")
        # Some clients write a schema's keys in a different order each time.
        self._values = dict(sorted(self._values.items()))

    @property
    def classes(self) -> list[str] | None:
        """Every answer, if there are few enough to list."""
        if not self.typed or prod(map(len, self._values.values())) > MAX_CLASSES:
            return None
        return [_SEPARATOR.join(each) for each in product(*self._values.values())]

    def class_of(self, text: str | None) -> str | None:
        """None for a reply that no local answer could equal."""
        if text is None or not self.typed:
            text = (text or "").strip()
            return text if 0 < len(text) <= MAX_REPLY_CHARACTERS and _encodable(text) else None
        with suppress(*MISSHAPEN):
            given = dict(self._leaves(json.loads(text), ()))
            names = [_spelling(given[p]) if p in given else _ABSENT for p in self._values]
            if all(name in known for name, known in zip(names, self._values.values(), strict=True)):
                return _SEPARATOR.join(names)
        return None

    def text_of(self, name: str) -> str:
        """The reply that a class stands for."""
        if not self.typed:
            return name
        pairs = zip(self._values.items(), name.split(_SEPARATOR), strict=True)
        values = {path: known[each] for (path, known), each in pairs if each != _ABSENT}
        values |= self._emptied
        whole: dict[str, Any] = {}
        for path in filter(values.__contains__, self._order):
            *parents, last = "", *path
            node = whole
            for key in parents:
                node = node.setdefault(key, {})
            node[last] = values[path]
        return json.dumps(whole.get("", {}), ensure_ascii=False, separators=(",", ":"))

    def _leaves(self, value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        """Raises for a field that the schema does not name."""
        if path in self._values:
            yield path, value
        elif path not in self._emptied:
            if not value and path:
                raise ValueError("an empty object is never written")
            for key, child in value.items():
                yield from self._leaves(child, (*path, key))

    def _add(self, node: Any, path: Path, required: bool) -> None:
        name, options = ".".join(path), list(self._options(node))
        if len(path) > _MAX_DEPTH or len(self._order) >= MAX_FIELDS:
            raise Unlearnable(f"its schema has over {MAX_FIELDS} fields, or nests too deeply")
        sets = list(map(_few_values, options))
        if None not in sets:
            self._order.append(path)
            self._values[path] = {_spelling(each): each for few in sets for each in few or ()}
            if not required:
                self._values[path][_ABSENT] = None
        elif len(options) == 1 and options[0].get("properties") and required:
            for key, child in options[0]["properties"].items():
                self._add(child, (*path, key), key in options[0].get("required", ()))
        elif not path or not (empty := [v for each in options for v in _empty_values(each)]):
            raise Unlearnable(f"`{name or 'the answer':.60}` is neither an enum nor a boolean")
        elif name in self._may_be_empty or path[-1] in self._may_be_empty:
            self._order.append(path)
            self._emptied[path] = empty[0]
        else:
            raise Unlearnable(
                f"`{name:.60}` is free text; if local answers may leave it empty, add "
                f"`may_be_empty: [{name:.60}]` to the proxy's config"
            )

    def _options(self, node: Any) -> Iterator[dict[str, Any]]:
        """The alternatives that a schema allows, with its references followed."""
        self._steps += 1
        self._value_count += len(node.get("enum", ()))
        if self._steps > _MAX_STEPS or self._value_count > _MAX_VALUES:
            raise Unlearnable("its schema is too large")
        if "$ref" in node:
            first, *keys = node["$ref"].split("/")
            target = {"#": self._root}[first]
            for key in keys:
                target = target[key.replace("~1", "/").replace("~0", "~")]
            yield from self._options(target)
        elif len(node.get("allOf", ())) == 1:
            yield from self._options(node["allOf"][0])
        elif choices := node.get("anyOf") or node.get("oneOf"):
            for choice in choices:
                yield from self._options(choice)
        else:
            yield node


def _types(node: dict[str, Any]) -> Sequence[str]:
    given = node.get("type", [])
    return [given] if isinstance(given, str) else given


def _few_values(node: dict[str, Any]) -> list[Any] | None:
    if "const" in node or "enum" in node:
        return [node["const"]] if "const" in node else list(node["enum"])
    by_type: dict[str, list[Any]] = {"boolean": [False, True], "null": [None]}
    if (types := _types(node)) and by_type.keys() >= set(types):
        return [value for each in types for value in by_type[each]]
    return None


def _empty_values(node: dict[str, Any]) -> list[Any]:
    allowed = ["null"] if any(map(node.get, _FORBID_EMPTY)) else _EMPTY
    return [_EMPTY[each] for each in allowed if each in _types(node)]


def _spelling(value: Any) -> str:
    """A plain word stands for itself, and all else is JSON. No two values share a spelling."""
    plain = isinstance(value, str) and value[:1].isalpha() and value.isprintable()
    if (
        plain
        and value == value.strip()
        and "|" not in value
        and value not in ("true", "false", "null")
    ):
        return str(value)
    whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if whole else value, sort_keys=True).replace("|", "\\u007c")


def _encodable(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
