"""`keepgate promote`: put the candidate in force, if the labels show that it is better."""

import argparse
import json

from keepgate.cli.main import EXIT_CANNOT_BE_MET
from keepgate.cli.options import add_config_argument
from keepgate.cli.shadow import comparison_of
from keepgate.releases.store import ReleaseStore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument("--force", action="store_true", help="promote it without the evidence")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(args: argparse.Namespace) -> int:
    releases = ReleaseStore(args.config, args.cascade)
    state = releases.read()
    candidate = state.candidate()
    if args.force:
        result = {"set": candidate.release, "message": "Forced, without asking the labels."}
    else:
        result = comparison_of(state)
    if promoted := args.force or result["state"] == "better":
        releases.promote(result["message"], candidate)
        text = f"Candidate {candidate.release} is now in force; `keepgate rollback` undoes that."
    else:
        text = f"Candidate {candidate.release} is not promoted, and {args.config} is unchanged."
    shown = json.dumps({"promoted": promoted} | result, indent=2)
    print(shown if args.json else f"{result['message']}\n{text}")
    return 0 if promoted else EXIT_CANNOT_BE_MET
