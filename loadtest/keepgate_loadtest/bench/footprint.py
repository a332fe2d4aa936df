"""Prints the bytes that these distributions and all they need take up. Standard library and
`packaging` only, as it also runs in a peer's environment."""

import marshal
import sys
import warnings
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def installed_files(names: list[str]) -> set[Path]:
    files: set[Path] = set()
    seen: set[tuple[str, str]] = set()
    waiting = [(name, "") for name in names]
    while waiting:
        name, extra = waiting.pop()
        if (canonicalize_name(name), extra) in seen:
            continue
        seen.add((canonicalize_name(name), extra))
        found = distribution(name)
        files.update(Path(str(file.locate())) for file in found.files or ())
        for needed in map(Requirement, found.requires or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                waiting += [(needed.name, wanted) for wanted in ("", *needed.extras)]
    return files


def sizes(files: set[Path]) -> tuple[int, int]:
    """With bytecode, as pip installs; and without it, as uv does."""
    shipped = [file for file in files if file.is_file() and file.suffix != ".pyc"]
    bare = sum(file.stat().st_size for file in shipped)
    return bare + sum(_bytecode_size(file) for file in shipped if file.suffix == ".py"), bare


def _bytecode_size(source: Path) -> int:
    try:
        with warnings.catch_warnings(action="ignore"):
            return len(marshal.dumps(compile(source.read_bytes(), source.name, "exec")))
    except (SyntaxError, ValueError):
        return 0


if __name__ == "__main__":
    print(*sizes(installed_files(sys.argv[1:])))
