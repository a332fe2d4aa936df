"""`keepgate report`: show how well a confidence is calibrated, and how well it ranks."""

import argparse
import sys
from pathlib import Path

from keepgate.cli.options import positive_integer, share
from keepgate.cli.record_options import (
    add_optional_config,
    add_record_arguments,
    budget_from,
    optional_config,
    records_from_args,
)
from keepgate.core.errors import RequestError
from keepgate.core.files import replacing
from keepgate.core.memory import keep_large_blocks
from keepgate.data.read import require_labels
from keepgate.data.write import refuse_overwrite
from keepgate.offline.report.build import build_report
from keepgate.offline.report.render import as_html, as_json, as_text

_MAX_BINS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_record_arguments(parser)
    add_optional_config(parser, "judge by this config's kind of answer")
    parser.add_argument(
        "--bins", type=positive_integer, default=15, metavar="N", help="ECE bins (default 15)"
    )
    parser.add_argument(
        "--target",
        type=share,
        help="the kept error that the verdict and the band aim for (default: guard.limit, or 0.05)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with plots")


def run(args: argparse.Namespace) -> int:
    keep_large_blocks()
    config = optional_config(args)
    target = 0.05 if (budget := budget_from(args, config)) is None else budget
    if not 0 < target < 1:
        raise RequestError(f"--target is {target:g}; give a fraction, such as 0.05")
    if args.bins > _MAX_BINS:
        raise RequestError(f"--bins is {args.bins}; use at most {_MAX_BINS}")
    refuse_overwrite(args.html, args.records)
    records = records_from_args(args, config, lean=True)
    require_labels(records)
    report = build_report(records, args.bins, target)
    if args.html is not None:
        with replacing(args.html) as stream:
            stream.write(as_html(report).encode())
        print(f"wrote {args.html}", file=sys.stderr)
    print(as_json(report) if args.json else as_text(report))
    return 0
