"""`keepgate tune`: fit a calibrator, certify thresholds, and write both."""

import argparse
import json
from dataclasses import replace
from functools import partial

from keepgate.cli.main import EXIT_CANNOT_BE_MET
from keepgate.cli.options import print_notes, share
from keepgate.cli.record_options import (
    add_optional_config,
    add_record_arguments,
    budget_from,
    find_config,
    records_from_args,
)
from keepgate.cli.shadow import shadow_message
from keepgate.core.errors import RequestError
from keepgate.data.dataset import is_export
from keepgate.data.read import require_labels
from keepgate.data.records import Records
from keepgate.offline.tune.configured import ConfigSnapshot
from keepgate.offline.tune.fit import FitOptions
from keepgate.offline.tune.goal import Goal
from keepgate.offline.tune.output import as_json, as_text
from keepgate.offline.tune.repeated_tries import tune_counting_tries
from keepgate.offline.tune.tune import tune
from keepgate_calibrators.fitting import KINDS
from keepgate_calibrators.novelty import NOVELTY_KINDS


def _miss_goal(text: str) -> tuple[str, float]:
    name, _, limit = text.rpartition("=")
    if not name.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not CLASS=SHARE, as in defect=0.05")
    return name.strip(), share(limit)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_record_arguments(parser)
    goal = parser.add_argument_group("the goal")
    goal.add_argument(
        "--target",
        type=share,
        metavar="SHARE",
        help="the most kept answers that may be wrong, such as 0.05 (default: guard.limit)",
    )
    goal.add_argument(
        "--fallback-target",
        type=share,
        metavar="SHARE",
        help="the same for all answers served in an outage (default: twice the target)",
    )
    goal.add_argument(
        "--max-escalation",
        type=share,
        metavar="SHARE",
        help="the most traffic that may go to the cloud",
    )
    goal.add_argument(
        "--max-miss",
        type=_miss_goal,
        action="append",
        default=[],
        metavar="CLASS=SHARE",
        help="the most true cases of a class that may be kept as something else; repeatable",
    )
    goal.add_argument(
        "--level",
        type=share,
        default=0.95,
        help="the chance that all of the goal holds at once (default: 0.95)",
    )
    goal.add_argument(
        "--missing",
        choices=("unknown", "random"),
        help="rows that lack their label may all be wrong (unknown), or are like the labelled "
        "ones (random); default: unknown, or for an export the config's review.missing",
    )
    fitting = parser.add_argument_group("what to fit")
    fitting.add_argument(
        "--calibrator",
        default="auto",
        metavar="KIND",
        help=f"{', '.join(KINDS)}, auto (the default), or your own as package.module:Class",
    )
    fitting.add_argument(
        "--by-slice",
        action="store_true",
        help="correct the calibration in each slice (auto does when it helps)",
    )
    fitting.add_argument(
        "--novelty",
        metavar="KIND",
        help=f"veto foreign inputs by {', '.join(NOVELTY_KINDS)} or none "
        "(default: as the config's calibrator does)",
    )
    fitting.add_argument(
        "--novelty-share",
        type=share,
        metavar="SHARE",
        help="the familiar traffic that the veto may fire on (default: 0.05)",
    )
    add_optional_config(parser, "certify with this config's vetoes and kind of answer")
    apply = parser.add_mutually_exclusive_group()
    apply.add_argument(
        "--write", action="store_true", help="save the calibrator and update the config"
    )
    apply.add_argument(
        "--candidate", action="store_true", help="save it, and run the result in shadow first"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    if find_config(args) is None and (args.write or args.candidate):
        flag = "--write" if args.write else "--candidate"
        raise RequestError(f"{flag} needs the config to change; add -c keepgate.yaml")
    snapshot = None if args.config is None else ConfigSnapshot.load(args.config, args.cascade)
    config, kind = (snapshot.config, snapshot.edge.kind) if snapshot else (None, None)
    if (target := budget_from(args, config)) is None:
        raise RequestError("say how many kept answers may be wrong, as in --target 0.05")
    goal = Goal(target, args.fallback_target, args.level, args.max_escalation, dict(args.max_miss))
    records = records_from_args(args, config, kind)
    require_labels(records)
    if snapshot is not None:
        snapshot.check_model(records)
        goal = snapshot.complete_goal(goal)
    options = _fit_options(args, snapshot, records)
    missing = args.missing
    if missing is None and config and is_export(records.table) and records.source == "truth":
        missing = config.review.missing
    served = config.policy if config else None
    at_random = missing == "random"
    tuner = partial(tune, records, options=options, served=served, missing_at_random=at_random)
    tuning = tune_counting_tries(tuner, goal, records, snapshot)

    written, closing = None, ""
    if tuning.policy is None:
        closing = f"{args.config} is unchanged." if args.write else ""
    elif snapshot is not None and (args.write or args.candidate):
        change = snapshot.release_change(tuning, records)
        written = args.config.with_name(change.changes["calibrator"])
        print_notes(snapshot.audit_note(change))
        if args.write:
            snapshot.store.put_in_force(change, snapshot.content)
            closing = f"Wrote {written}, and set {', '.join(change.changes)} in {args.config}."
        else:
            name = snapshot.store.put_in_shadow(change, snapshot.content)
            closing = shadow_message(name, args.config)
    else:
        closing = (
            "Nothing was written. The thresholds hold only with their calibrator: "
            f"apply both with {'' if snapshot else '-c keepgate.yaml '}--write."
        )
    if args.json:
        file = written and str(written)
        print(json.dumps(as_json(tuning, records.source) | {"calibrator_file": file}, indent=2))
    else:
        print(f"{as_text(tuning, records.source)}\n\n{closing}".rstrip())
    return EXIT_CANNOT_BE_MET if tuning.policy is None else 0


def _fit_options(
    args: argparse.Namespace, snapshot: ConfigSnapshot | None, records: Records
) -> FitOptions:
    if args.by_slice and records.slices is None:
        raise records.table.missing("slice", "Name yours, as in --column slice=camera.")
    options = FitOptions(
        args.calibrator, args.by_slice, None if args.novelty == "none" else args.novelty
    )
    if snapshot is not None:
        options = replace(options, classes=snapshot.edge.labels)
        if args.novelty is None:
            options = snapshot.keep_novelty(options, records)
        if snapshot.edge.model is None and records.scores.logits is not None:
            if args.calibrator == "auto":
                options = replace(options, use_logits=False)
            elif args.calibrator in ("temperature", "learned"):
                print_notes(
                    [f"{args.calibrator} uses logits, so each request must carry edge.logits"]
                )
    if args.novelty_share is not None:
        if not isinstance(options.novelty, str):
            raise RequestError("--novelty-share needs a score to fit; add --novelty KIND")
        if not 0 < args.novelty_share < 1:
            raise RequestError("--novelty-share must be above 0 and below 1, such as 0.05")
        options = replace(options, novelty_share=args.novelty_share)
    return options
