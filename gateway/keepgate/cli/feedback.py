"""`keepgate feedback`: send a file of labels to a gateway."""

import argparse
import os
import sys

from keepgate.cascade.edge import kind_of
from keepgate.cli.main import EXIT_BAD_INPUT
from keepgate.cli.options import API_KEY_VARIABLE, print_notes
from keepgate.cli.record_options import add_column_argument, add_optional_config, optional_config
from keepgate.client import Client, GatewayError
from keepgate.data.answers import AsWritten
from keepgate.offline.feedback import FeedbackProgress, read_labels

_MAX_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the gateway, such as http://127.0.0.1:8000")
    parser.add_argument(
        "labels",
        metavar="LABELS",
        help="a CSV, JSON Lines or NPZ file with label or correct, and id or key",
    )
    add_column_argument(parser, "key=ticket")
    add_optional_config(parser, "read the labels as this config's kind of answer")
    parser.epilog = f"If the gateway needs an API key, set {API_KEY_VARIABLE}."


def run(args: argparse.Namespace) -> int:
    config = optional_config(args)
    kind = kind_of(config) if config else AsWritten()
    labels = read_labels(args.labels, dict(args.column), kind, args.cascade)
    print_notes(labels.table.notes)
    progress = FeedbackProgress()
    url = args.url.rstrip("/").removesuffix("/v1/feedback")
    with Client(url, api_key=os.environ.get(API_KEY_VARIABLE)) as client:
        try:
            progress.send(client, labels)
        except GatewayError as error:
            if error.status in (401, 403):
                remedy = f"set {API_KEY_VARIABLE} to a key with the feedback right"
                raise GatewayError(f"{error}; {remedy}") from error
            raise
        finally:
            for problems in progress.unknown, progress.refused:
                for problem in problems[:_MAX_SHOWN]:
                    print(problem, file=sys.stderr)
                if problems[_MAX_SHOWN:]:
                    print(f"and {len(problems) - _MAX_SHOWN:,} more", file=sys.stderr)
            print_notes(progress.warnings)
            print(
                f"accepted {progress.accepted:,} of {len(labels.items):,} labels; "
                f"{len(progress.unknown):,} unknown, {len(progress.refused):,} refused"
            )
    return EXIT_BAD_INPUT if progress.refused or not progress.accepted else 0
