"""What several commands share: flags, the types of their values, and notes to the user."""

import argparse
import sys
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from keepgate.core import clock
from keepgate.core.fields import parse_duration

API_KEY_VARIABLE = "KEEPGATE_API_KEY"
DEFAULT_CONFIG = Path("keepgate.yaml")


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--config",
        type=Path,
        default=DEFAULT_CONFIG,
        metavar="FILE",
        help="the config (keepgate.yaml)",
    )
    add_model_argument(parser)


def add_hub_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c", "--config", type=Path, metavar="FILE", help="the hub's config (hub.yaml, if any)"
    )


def add_hub_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hub", type=Path, metavar="FILE", help="read the ledger of the hub that has this config"
    )


def add_since_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--since",
        type=start_time,
        default=0.0,
        metavar="WHEN",
        help="only decisions from then on: an age such as 7d, or a time such as 2026-03-01T14:30",
    )


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", dest="cascade", metavar="NAME", help="which cascade, where there are several"
    )


def start_time(text: str) -> float:
    """The Unix time that an age or an ISO 8601 time stands for. A time with no zone is local."""
    try:
        start = datetime.fromisoformat(text).timestamp() if "-" in text else None
        start = clock.now() - duration(text) if start is None else start
    except (ValueError, OverflowError, OSError, argparse.ArgumentTypeError):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not understood; write an age like 12h or 7d, or a time like "
            "2026-03-01T14:30"
        ) from None
    if start > clock.now():
        raise argparse.ArgumentTypeError(f"{text} is in the future; add its zone, as in +02:00")
    return start


def duration(text: str) -> float:
    """Seconds, from `90` or `90s` or `1.5m`."""
    try:
        return parse_duration(f"{text}s" if text[-1:].isdigit() else text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def share(text: str) -> float:
    """From `0.05` or `5%`."""
    number = text.strip()
    try:
        # Rounded, or 1.1% would be just over 0.011.
        return round(float(number[:-1]) / 100, 12) if number.endswith("%") else float(number)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share, such as 0.05 or 5%") from None


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
