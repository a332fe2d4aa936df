"""Changing values in a config file while its comments, layout and encoding stay as they are."""

import copy
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import Comment, CommentedMap, Format, LineCol
from ruamel.yaml.util import load_yaml_guess_indent

from keepgate.config.load import parse_file
from keepgate.config.reload_checks import END_MARK, ValidConfig, truncated_at
from keepgate.core.class_names import class_name
from keepgate.core.errors import ConfigError
from keepgate_models.text_encoding import decode_text, encoding_of


def edit_config(content: bytes, path: Path, changes: Mapping[tuple[str, ...], Any]) -> bytes:
    """The config with these values, keyed like `("policy", "high")`. None removes a key."""
    before = ValidConfig(content, parse_file(content, path).shared.server)
    original = decode_text(content)
    text = original.replace("\r\n", "\n")
    yaml, values = _open(text)
    wanted = _plain_values(text)
    for keys, value in changes.items():
        section, expected = values, wanted
        for key in keys[:-1]:
            section, expected = _copy_section(section, key), expected.setdefault(key, {})
        if value is None and not _inherits(section, keys[-1]):
            section.pop(keys[-1], None)
            expected.pop(keys[-1], None)
            continue
        _assign(section, keys[-1], value)
        expected[keys[-1]] = value
        if keys[:-1] == ("cascades",):
            # The first cascade with a model inherits its flat-config data, so new ones go last.
            section.move_to_end(_actual_key(section, keys[-1]))
    edited = io.StringIO(newline="\r\n" if "\r\n" in original else "\n")
    yaml.dump(values, edited)
    if _plain_values(edited.getvalue()) != wanted:
        raise ConfigError(f"{path} cannot be edited without changing other values; edit it by hand")
    if truncated_at(before, ValidConfig(edited.getvalue().encode(), before.server)):
        # Otherwise a running gateway would refuse the shorter file as truncated.
        edited.write(f"{END_MARK}\n")
    try:
        result = edited.getvalue().encode(encoding_of(content))
    except UnicodeError:
        raise ConfigError(f"{path} cannot hold the new names; save it as UTF-8") from None
    file = parse_file(result, path)
    for name in {keys[1] for keys in changes if keys[0] == "cascades"}:
        file.choose(name)
    return result


def written_values(content: bytes) -> Any:
    """A valid config's values as the file has them, with no defaults and no paths resolved."""
    return _plain_values(decode_text(content))


def _inherits(section: CommentedMap, name: str) -> bool:
    """Whether the key comes from a YAML merge, so that it can be overridden but not removed."""
    merged = CommentedMap()
    if section.merge:
        merged.add_yaml_merge(section.merge)
    return name in merged


def _open(text: str) -> tuple[YAML, CommentedMap]:
    """The values, and a writer that lays them out as the text does."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 10_000
    values, sequence, offset = load_yaml_guess_indent(text, yaml=yaml)
    sections = (v for v in values.values() if isinstance(v, CommentedMap) and not v.fa.flow_style())
    yaml.indent(mapping=next((v.lc.col for v in sections), 2), sequence=sequence, offset=offset)
    yaml.explicit_start = bool(re.search("^---", text, re.MULTILINE))
    # Write YAML aliases only for the anchors that the user named.
    yaml.representer.ignore_aliases = lambda v: not (hasattr(v, "anchor") and v.anchor.value)
    return yaml, values


def _plain_values(text: str) -> Any:
    """The values, with nothing shared between two places and every key as text."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {class_name(key): plain(item) for key, item in value.items()}
        return value

    return plain(YAML(typ="safe", pure=True).load(text))


def _actual_key(section: CommentedMap, name: str) -> Any:
    """The key for a name, since YAML reads an unquoted `3` as a number."""
    return next((key for key in section if class_name(key) == name), name)


def _copy_section(parent: CommentedMap, name: str, inherit: bool = True) -> CommentedMap:
    """Replaces a section by a copy, so that editing it leaves the section's aliases unchanged."""
    shared, own = parent.get(_actual_key(parent, name)), CommentedMap()
    if isinstance(shared, CommentedMap):
        own.update(dict(shared.non_merged_items()))
        if inherit and shared.merge:
            own.add_yaml_merge(shared.merge)
        for layout in (Comment.attrib, Format.attrib, LineCol.attrib):
            if hasattr(shared, layout):
                setattr(own, layout, copy.deepcopy(getattr(shared, layout)))
    _set_key(parent, name, own)
    return own


def _set_key(section: CommentedMap, name: str, value: Any) -> None:
    key = _actual_key(section, name)
    is_new = key not in section
    section[key] = value
    # Placed last, a new key would follow the comment that opens the next section.
    if is_new and section.lc.col and not section.fa.flow_style():
        section.move_to_end(key, last=False)


def _assign(section: CommentedMap, name: str, value: Any) -> None:
    if not isinstance(value, Mapping):
        _set_key(section, name, value)
        return
    table = _copy_section(section, name, inherit=False)
    for key in [key for key in table if class_name(key) not in value]:
        del table[key]
    for key, item in value.items():
        _assign(table, key, item)
