"""Notices that the files a config names have changed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

Signature = tuple[int, ...] | None


def signature(path: Path) -> Signature:
    """Changes on any write, rename or symlink swap, even with equal size and modified time."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def named_files(value: Any) -> Iterator[Path]:
    """Every path in a section, at any depth."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, BaseModel):
        for _, child in value:
            yield from named_files(child)
    elif isinstance(value, list | tuple):
        for child in value:
            yield from named_files(child)
