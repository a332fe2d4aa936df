"""The `keepgate` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from keepgate.core.errors import KeepgateError

EXIT_BAD_INPUT = 2
EXIT_CANNOT_BE_MET = 3
EXIT_INTERRUPTED = 130

JOBS = {
    "Start": {
        "demo": "run everything at once, on bundled models and real images",
        "init": "inspect a model and write a commented config",
        "check": "validate the config, model and calibrator without serving",
    },
    "Run and watch": {
        "serve": "run the gateway",
        "proxy": "stand in front of a paid language model, and learn its repeated tasks",
        "status": "is the budget holding, what is kept, what has changed, and what to do",
        "feedback": "send a file of labels to a gateway",
        "export": "write the ledger as records",
    },
    "Certify thresholds from true labels": {
        "score": "run the model over labelled examples, writing records",
        "report": "show how honest a confidence is",
        "tune": "fit a calibrator and certify thresholds for an error budget",
        "replay": "show what a config would have done with some records",
    },
    "Change what serves": {
        "learn": "fit a head on stored answers, so that less goes to the cloud",
        "shadow": "try another model or thresholds on live traffic, and compare",
        "promote": "put the candidate in force, if the labels show that it is better",
        "rollback": "return to the model and thresholds that were in force before",
    },
    "Run a fleet": {
        "hub": "gather the decisions and labels of many devices",
        "devices": "give out, revoke and list the keys of a hub's devices",
        "rollout": "offer a signed bundle to a fleet, and stop it if its answers are wrong",
    },
    "Test": {"loadtest": "send load and drift scenarios to a gateway"},
}
COMMANDS = {name: summary for job in JOBS.values() for name, summary in job.items()}


def _overview() -> str:
    lines = ["Keep an on-device answer or escalate it, within an error budget."]
    for job, commands in JOBS.items():
        lines += ["", f"{job}:", *(f"  {name:<10}{text}" for name, text in commands.items())]
    return "\n".join(lines)


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding, such as cp1252") from None
    return name


def _add_encoding_argument(parser: argparse.ArgumentParser) -> None:
    """On a command, and on its actions, such as `rollout start`."""
    parser.add_argument(
        "--encoding",
        type=_encoding,
        default=argparse.SUPPRESS,
        metavar="NAME",
        help="of files that are not Unicode, such as cp1252 (default: a guess)",
    )
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in set(action.choices.values()):
                _add_encoding_argument(each)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] != ["score"]:
        # Our matrices are small, so the thread pools of NumPy and SciPy would only compete.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if argv is None and arguments[:1] == ["learn"] and sys.platform != "win32":
        # Leave the processor to a gateway on the same machine.
        os.nice(10)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that cannot show a class's name should not stop the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="keepgate",
        description=_overview(),
        epilog="Commands read ./keepgate.yaml by default. `keepgate COMMAND --help` says more.\n"
        "Exit codes: 0 done, 2 bad input, 3 the goal cannot be met.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"keepgate {version('keepgate')}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", help="one of those above"
    )
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, description=summary)
        # Only the chosen command is imported, so that serving never loads the offline tools.
        if arguments[:1] == [name]:
            module = import_module(f"keepgate.cli.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
            _add_encoding_argument(subparser)
    args = parser.parse_args(arguments)
    if "encoding" in args:
        os.environ["KEEPGATE_ENCODING"] = args.encoding
    try:
        return int(args.run(args))
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The pipe's reader has exited, as `head` does. Silence Python's last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (KeepgateError, OSError) as error:
        print(f"keepgate {args.command}: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
