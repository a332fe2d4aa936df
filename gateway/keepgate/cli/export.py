"""`keepgate export`: the ledger, as records."""

import argparse
import sys
import time
from contextlib import closing

from keepgate.cascade.edge import load_edge
from keepgate.cli.options import add_config_argument, duration
from keepgate.cli.record_options import add_output_argument, print_notes
from keepgate.config.load import load_config
from keepgate.ledger.open import open_ledger
from keepgate.offline.records.export import Export
from keepgate.offline.records.write import format_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    add_output_argument(parser)
    parser.add_argument(
        "--since", type=duration, metavar="AGE", help="only decisions this recent, such as 7d"
    )
    parser.add_argument(
        "--inputs",
        action="store_true",
        help="add the stored inputs, as `keepgate score` reads them",
    )
    parser.add_argument(
        "--all-models",
        action="store_true",
        help="write the inputs and labels of every model's decisions, without the models' answers",
    )


def run(args: argparse.Namespace) -> int:
    format_of(args.output)
    config = load_config(args.config)
    export = Export(None, inputs=True)
    if not args.all_models:
        edge = load_edge(config, calibrated=False)
        export = Export(edge.version, edge.fingerprint, args.inputs)
    with closing(open_ledger(config.ledger, read_only=True)) as ledger:
        since = 0.0 if args.since is None else time.time() - args.since
        export.write(ledger.scan(since=since), args.output, ledger.horizon().time)
    print_notes(export.notes())
    counts = export.counts
    print(
        f"wrote {counts['rows']:,} decisions, {counts['labelled']:,} of them labelled, to "
        f"{args.output or 'standard output'}",
        file=sys.stderr,
    )
    return 0
