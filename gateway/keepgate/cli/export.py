"""`keepgate export`: the ledger, as records."""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import closing

from keepgate.cascade.edge import load_edge
from keepgate.cli.options import add_config_argument, duration
from keepgate.cli.record_options import add_output_argument, print_notes
from keepgate.config.load import load_config
from keepgate.config.schema import Config
from keepgate.core.decision import Decision
from keepgate.ledger.open import open_ledger
from keepgate.ledger.protocol import Ledger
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


def _own_decisions(
    ledger: Ledger, config: Config, since: float, all_models: bool
) -> Iterator[Decision]:
    """Of what a flat config stored, a named cascade takes only what its own model decided."""
    scope, version = config.scope(), ""
    if all_models and scope.inherits == "":
        version = load_edge(config, calibrated=False).version
    for decision in ledger.scan(scope.cascades, since):
        if decision.cascade == scope.cascade or decision.edge_version.startswith(version):
            yield decision


def run(args: argparse.Namespace) -> int:
    format_of(args.output)
    config = load_config(args.config, args.cascade)
    export = Export(None, inputs=True, cascade=config.stored_as)
    if not args.all_models:
        edge = load_edge(config, calibrated=False)
        export = Export(
            edge.version, edge.fingerprint, args.inputs, config.stored_as, edge.kind.identity
        )
    with closing(open_ledger(config.ledger, read_only=True)) as ledger:
        since = 0.0 if args.since is None else time.time() - args.since
        export.write(
            _own_decisions(ledger, config, since, args.all_models),
            args.output,
            ledger.horizon().time,
        )
    print_notes(export.notes())
    counts = export.counts
    print(
        f"wrote {counts['rows']:,} decisions, {counts['labelled']:,} of them labelled, to "
        f"{args.output or 'standard output'}",
        file=sys.stderr,
    )
    return 0
