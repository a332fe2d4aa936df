"""Changing values in a config file while its comments, layout and encoding stay as they are."""

import codecs
import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode

from keepgate.config.load import decode_config, parse_config
from keepgate.core.errors import ConfigError
from keepgate.kinds.compare import class_name

_ENCODINGS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    b"": "utf-8",
}


def edit_config(content: bytes, path: Path, changes: Mapping[str, Any]) -> bytes:
    """The config with these values, named like `policy.high`. The result is a valid config."""
    parse_config(content, path)
    original = decode_config(content, path)
    text = original.replace("\r\n", "\n")
    wanted = _load(text)
    for name, value in changes.items():
        keys = name.split(".")
        _assign(wanted, keys, value)
        edited = _splice(text, keys, value)
        # Anchors and merge keys defeat editing in place; the library keeps comments, if not layout.
        text = edited if _says(edited, wanted) else _round_trip(text, keys, value)
        if not _says(text, wanted):
            raise ConfigError(f"{path} uses YAML anchors that tie {name} to others; write it out")
    if "\r\n" in original:
        text = text.replace("\n", "\r\n")
    mark = next(mark for mark in _ENCODINGS if content.startswith(mark))
    result = mark + text.encode(_ENCODINGS[mark])
    parse_config(result, path)
    return result


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old file or the new one, even after a crash. Links are followed."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
                with suppress(OSError, AttributeError):
                    os.chown(draft, target.stat().st_uid, target.stat().st_gid)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise ConfigError(
            f"cannot write {path} ({error.strerror}); it is unchanged. Its folder must be writable"
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
    # Not every system can sync a folder.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _load(text: str) -> Any:
    """The values, with nothing shared between two places and every key as text."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {class_name(key): plain(item) for key, item in value.items()}
        return value

    return plain(YAML(typ="safe", pure=True).load(text))


def _says(text: str, wanted: Any) -> bool:
    try:
        return bool(_load(text) == wanted)
    except YAMLError:
        return False


def _assign(values: Any, keys: Sequence[str], value: Any) -> None:
    for key in keys[:-1]:
        values = values.setdefault(key, {})
    values[keys[-1]] = value


def _round_trip(text: str, keys: Sequence[str], value: Any) -> str:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 10_000
    values, output = yaml.load(text), io.StringIO()
    _assign(values, keys, value)
    yaml.dump(values, output)
    return output.getvalue()


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_inline(k)}: {_inline(v)}" for k, v in value.items()) + "}"
    if isinstance(value, str) and re.fullmatch(r"[a-zA-Z][\w.-]*", value) and _load(value) == value:
        return value
    # YAML 1.1 readers take 1e-05 for text.
    return re.sub(r"^(\d)e", r"\1.0e", json.dumps(value, ensure_ascii=False))


def _splice(text: str, keys: Sequence[str], value: Any) -> str:
    """Change only the characters of one value, or add its key."""
    node, parent_key = YAML(typ="safe", pure=True).compose(text), None
    for depth, key in enumerate(keys):
        if not isinstance(node, MappingNode):
            return text
        found = next((pair for pair in node.value if pair[0].value == key), None)
        if found is None:
            return _insert(text, node, parent_key, keys[depth:], value)
        parent_key, node = found
    if isinstance(node, MappingNode) and not node.flow_style and isinstance(value, Mapping):
        for key, item in reversed(node.value):
            if key.value not in value:
                before, after = text[: key.start_mark.index], text[item.end_mark.index :]
                commented = after.lstrip(" ").startswith("#")
                text = before + after.lstrip(" ") if commented else before.rstrip() + after
        with suppress(YAMLError):
            for name, item in value.items():
                text = _splice(text, [*keys, name], item)
        return text
    return text[: node.start_mark.index] + _inline(value) + text[node.end_mark.index :]


def _insert(text: str, section: MappingNode, title: Any, keys: Sequence[str], value: Any) -> str:
    for key in reversed(keys[1:]):
        value = {key: value}
    entry = f"{_inline(keys[0])}: {_inline(value)}"
    if section.flow_style:
        if not section.value:
            return (
                f"{text[: section.end_mark.index - 1]}{entry}{text[section.end_mark.index - 1 :]}"
            )
        end = section.value[-1][1].end_mark.index
        return f"{text[:end]}, {entry}{text[end:]}"
    indent = " " * section.value[0][0].start_mark.column
    text = text if text.endswith("\n") else text + "\n"
    if title is None:
        return f"{text}{indent}{entry}\n"
    # After the section's last value, and so before any comment that opens the next section.
    last = section
    while not isinstance(last.value, str) and not last.flow_style:
        last = last.value[-1][1] if isinstance(last, MappingNode) else last.value[-1]
    end = text.index("\n", last.end_mark.index - 1) + 1
    return f"{text[:end]}{indent}{entry}\n{text[end:]}"
