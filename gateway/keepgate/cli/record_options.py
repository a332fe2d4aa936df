"""The command-line options of every command that reads records."""

import argparse
from pathlib import Path

from keepgate.cascade.edge import kind_of
from keepgate.cli.options import DEFAULT_CONFIG, add_model_argument, print_notes
from keepgate.cloud.version import cloud_version
from keepgate.config.load import load_config, read_source
from keepgate.config.schema import Config
from keepgate.data.read import read_records
from keepgate.data.records import Records
from keepgate.data.table import column_name
from keepgate.kinds.base import AnswerKind


def _mapping(text: str) -> tuple[str, str]:
    name, _, own = text.partition("=")
    if not name.strip() or not own.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=YOURS, as in confidence=score")
    return column_name(name), own


def add_column_argument(parser: argparse.ArgumentParser, example: str) -> None:
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        type=_mapping,
        metavar="NAME=YOURS",
        help=f"the file's own name for a column, as in {example}; repeatable",
    )


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="a .csv, .jsonl or .npz file (default: CSV on standard output)",
    )


def add_optional_config(parser: argparse.ArgumentParser, purpose: str) -> None:
    choice = parser.add_mutually_exclusive_group()
    text = f"{purpose} (default: {DEFAULT_CONFIG}, if there is one)"
    choice.add_argument("-c", "--config", type=Path, metavar="FILE", help=text)
    choice.add_argument("--no-config", action="store_true", help=f"ignore {DEFAULT_CONFIG}")
    add_model_argument(parser)


def find_config(args: argparse.Namespace) -> Path | None:
    """Sets `args.config` to the default file, if there is one and it is clear what it means."""
    if args.config is None and not args.no_config and DEFAULT_CONFIG.exists():
        if args.cascade is None and len(read_source(DEFAULT_CONFIG)[0].cascades) > 1:
            print_notes([f"{DEFAULT_CONFIG} has several cascades, and is used only with --model"])
        else:
            print_notes([f"using {DEFAULT_CONFIG}; add --no-config to go without it"])
            args.config = DEFAULT_CONFIG
    found: Path | None = args.config
    return found


def optional_config(args: argparse.Namespace) -> Config | None:
    return None if find_config(args) is None else load_config(args.config, args.cascade)


def budget_from(args: argparse.Namespace, config: Config | None) -> float | None:
    """`--target`, or the config's budget. Autopilot's budget makes the cloud the default source."""
    if args.target is not None or config is None:
        target: float | None = args.target
        return target
    if config.guard.limit is None and config.autopilot is not None:
        args.source = args.source or "cloud"
        return config.autopilot.budget
    return config.guard.limit


def add_record_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "records",
        nargs="+",
        metavar="RECORDS",
        help="CSV, JSON Lines or NPZ files, which are pooled; - reads standard input",
    )
    add_column_argument(parser, "confidence=score")
    parser.add_argument(
        "--dedupe-by",
        action="extend",
        default=[],
        type=lambda text: text.split(","),
        metavar="COLUMN,...",
        help="count rows that agree in these columns once: for overlapping exports and evaluation "
        "pools, never for the repeats of real traffic",
    )
    parser.add_argument(
        "--correctness",
        choices=("call", "tool"),
        help="judge tool calls with their arguments, or by the tool alone "
        "(default: guard.correctness, or call)",
    )
    parser.add_argument(
        "--source",
        choices=("truth", "cloud"),
        help="judge answers against true labels, or against the cloud's answers "
        "(default: guard.source, or truth)",
    )


def records_from_args(
    args: argparse.Namespace,
    config: Config | None,
    kind: AnswerKind | None = None,
    *,
    lean: bool = False,
) -> Records:
    """Read all rows, labelled or not, and say on standard error what the reader assumed."""
    records = read_records(
        args.records,
        dict(args.column),
        dedupe_by=args.dedupe_by,
        source=args.source or (config.guard.source if config else "truth"),
        correctness=args.correctness or (config.guard.correctness if config else "call"),
        kind=kind or (kind_of(config) if config else None),
        cascade=(config.stored_as or None) if config else args.cascade,
        cloud=cloud_version(config.cloud) if config else None,
        keep_unlabelled=True,
        lean=lean,
    )
    print_notes(records.notes)
    return records
