"""`keepgate learn`: fit a head on stored answers, and certify it on rows that it never saw."""

import argparse
import json
from contextlib import ExitStack, closing
from pathlib import Path

from keepgate.cli.main import EXIT_CANNOT_BE_MET
from keepgate.cli.options import (
    add_config_argument,
    add_hub_argument,
    add_since_argument,
    print_notes,
    share,
)
from keepgate.cli.record_options import add_column_argument
from keepgate.core.errors import RequestError
from keepgate.fleet.hub.feedback import stored_names
from keepgate.fleet.hub.read_only import read_hub
from keepgate.ledger.open import open_ledger
from keepgate.offline.learn.configured import ConfiguredLearner
from keepgate.offline.learn.learn import learn, publish
from keepgate.offline.learn.output import as_json, as_text, reason
from keepgate.offline.learn.sources import from_file, from_ledger
from keepgate.offline.tune.goal import Goal
from keepgate.releases.auto_learn import end_with_gateway
from keepgate_models.heads.model import EMBEDDING, INNER, INPUT, SCORES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument(
        "data",
        nargs="?",
        type=Path,
        metavar="EXAMPLES",
        help="a file or folder as `keepgate score` reads it (default: the config's ledger)",
    )
    add_hub_argument(parser)
    add_column_argument(parser, "label=intent")
    parser.add_argument(
        "--target",
        type=share,
        metavar="SHARE",
        help="the most kept answers that may be wrong, such as 0.05 (default: guard.limit)",
    )
    parser.add_argument(
        "--source",
        choices=("truth", "cloud"),
        help="certify against true labels, or only agreement with the cloud "
        "(default: guard.source)",
    )
    parser.add_argument(
        "--level",
        type=share,
        default=0.95,
        help="the chance that the promise holds (default: 0.95)",
    )
    add_since_argument(parser)
    parser.add_argument(
        "--missing",
        choices=("unknown", "random"),
        help="rows that lack their label may all be wrong (unknown), or are like the labelled "
        "ones (random); default: the config's review.missing",
    )
    parser.add_argument(
        "--features",
        choices=(EMBEDDING, INNER, INPUT, SCORES),
        help="which of a classifier's values the head reads (default: those that do best)",
    )
    outcome = parser.add_mutually_exclusive_group()
    outcome.add_argument(
        "--write", action="store_true", help="put head, calibrator and thresholds in force"
    )
    outcome.add_argument("--candidate", action="store_true", help="run them in shadow first")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    end_with_gateway()
    if args.data is not None and args.since:
        raise RequestError("--since applies to the ledger; leave it out, or leave out the file")
    if args.data is not None and args.hub is not None:
        raise RequestError("--hub names a ledger; leave it out, or leave out the file")
    if args.data is None and args.column:
        raise RequestError("--column needs a file of examples; name one")
    learner = ConfiguredLearner.load(args.config, args.cascade, args.features)
    snapshot = learner.snapshot
    config = snapshot.config
    if (target := config.guard.limit if args.target is None else args.target) is None:
        raise RequestError("say how many kept answers may be wrong, as in --target 0.05")
    goal = snapshot.complete_goal(Goal(target, level=args.level))
    source = args.source or config.guard.source
    with ExitStack() as stack:
        if args.hub is not None:
            hub = stack.enter_context(read_hub(args.hub))
            data = from_ledger(hub, config, args.since, at_hub=stored_names(config.name))
        elif args.data is None:
            ledger = stack.enter_context(closing(open_ledger(config.ledger, read_only=True)))
            data = from_ledger(ledger, config, args.since)
        else:
            columns = dict(args.column)
            data = from_file(args.data, columns, config, learner.base, snapshot.edge.kind)
        print_notes(data.notes)
        missing = args.missing or (config.review.missing if source == "truth" else None)
        result = learn(learner, data, goal, source, missing == "random")

    files: dict[str, str | None] = {"head_file": None, "calibrator_file": None}
    if result.obstacle:
        closing_text = f"{args.config} is unchanged." if args.write or args.candidate else ""
    elif args.write or args.candidate:
        change = publish(learner, result, reason(result), in_shadow=args.candidate)
        changes = change.changes
        print_notes(snapshot.audit_note(change))
        head, calibrator = (args.config.with_name(changes[k]) for k in ("edge.head", "calibrator"))
        files = {"head_file": str(head), "calibrator_file": str(calibrator)}
        closing_text = f"Wrote {head} and {calibrator}. " + (
            "They run in shadow; `keepgate promote` puts them in force."
            if args.candidate
            else f"They are in force in {args.config}; `keepgate rollback` undoes that."
        )
    else:
        closing_text = "No head was written. Add --write, or --candidate to try it in shadow."
    # With a cloud section, writing the head also sets a rate.
    audited = config.audit.rate > 0 or config.cloud is not None
    if args.json:
        print(json.dumps(as_json(result, audited) | files, indent=2))
    else:
        print(f"{as_text(result, audited)}\n\n{closing_text}".rstrip())
    return EXIT_CANNOT_BE_MET if result.obstacle else 0
