"""Running the `keepgate` command in this process."""

import contextlib
import io
import json
from dataclasses import dataclass

from keepgate.cli.main import main


@dataclass
class Ran:
    code: int
    out: str
    err: str


def keepgate(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", newline=""), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
    out.flush()
    return Ran(code, out.buffer.getvalue().decode(), err.getvalue())


def succeed(*arguments):
    ran = keepgate(*arguments)
    assert ran.code == 0, ran.err + ran.out
    return ran


def answer(*arguments):
    """What the command prints with --json, which must be strict JSON."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(succeed(*arguments, "--json").out, parse_constant=refuse)


def refusal(*arguments):
    ran = keepgate(*arguments)
    assert ran.code == 2, ran.err + ran.out
    return ran.err


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
