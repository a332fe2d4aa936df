"""`keepgate score`: run the model over labelled examples, writing records."""

import argparse
import math
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from keepgate.cascade.edge import load_edge
from keepgate.cli.options import add_config_argument, positive_integer, print_notes
from keepgate.cli.record_options import add_column_argument, add_output_argument
from keepgate.config.load import load_config
from keepgate.config.schema import Config
from keepgate.core.errors import ConfigError, RequestError, Unavailable
from keepgate.data.cells import flags
from keepgate.data.records import COMPARISON_COLUMNS, JUDGE_AGREES
from keepgate.data.table import TRAINING_COLUMN
from keepgate.data.training_log import TrainingLogFile, among, identities
from keepgate.data.write import format_of, refuse_overwrite, write_records
from keepgate.offline.report.confidence_methods import compare_confidences
from keepgate.offline.report.render import section_lines
from keepgate.offline.report.sections import confidences
from keepgate.offline.score.chat_model import ServerModel, runnable
from keepgate.offline.score.cloud import ask_cloud, ask_judge, with_judge_verdicts
from keepgate.offline.score.examples import ExampleSet, read_examples
from keepgate.offline.score.label_checks import note_multilabel_signs
from keepgate.offline.score.run import Columns, score
from keepgate_calibrators import CalibrationError, load_calibration
from keepgate_calibrators.novelty import InputDistance

_MAX_TEXT_FEATURES = 64
"""Wider features are left out of CSV and JSON Lines, unless they are needed or asked for."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument(
        "data",
        type=Path,
        metavar="DATA",
        help="a CSV, JSON Lines or NPZ file with input and label, or a folder for each class; "
        "for a detector, also COCO JSON or a folder of photos with YOLO text files",
    )
    add_output_argument(parser)
    add_column_argument(parser, "input=pixels")
    parser.add_argument(
        "--features",
        action="store_true",
        help=f"write the numeric inputs, for the input novelty score, even if they are over "
        f"{_MAX_TEXT_FEATURES} wide (an .npz file always has them)",
    )
    parser.add_argument("--cloud", action="store_true", help="also ask the config's cloud")
    parser.add_argument(
        "--cloud-limit",
        type=positive_integer,
        default=1000,
        metavar="N",
        help="ask it about at most N examples, drawn at random (default 1000)",
    )
    parser.add_argument(
        "--compare",
        type=int,
        default=300,
        metavar="N",
        help="for edge.chat: try every way to a confidence on N random examples (default 300)",
    )
    parser.add_argument(
        "--trust-judge",
        action="store_true",
        help="for the judge `llm`: let the model say whether an answer matches its label",
    )


def _vetoes_by_input(config: Config) -> bool:
    """Whether the calibrator has an input veto, which `tune` and `replay` need features for."""
    with suppress(OSError, CalibrationError):
        if config.calibrator is not None:
            return isinstance(load_calibration(config.calibrator).novelty, InputDistance)
    return False


def _training_rows(examples: ExampleSet, used: set[int]) -> dict[str, list[int]]:
    """The column by which `tune` leaves out what the model may have learned from."""
    table = examples.table
    trained = flags(table, TRAINING_COLUMN)
    if used:
        trained |= among(identities(table, examples.input), used)
    table.note(trained, "were used for training; `tune` and `report` will leave them out")
    return {TRAINING_COLUMN: trained.astype(int).tolist()} if trained.any() else {}


def _print_comparison(columns: Columns) -> None:
    if "correct" not in columns:
        return
    correct = np.array(columns["correct"], np.float64)
    known = ~np.isnan(correct)
    comparison = {name: columns[name][known] for name in COMPARISON_COLUMNS if name in columns}
    weight = np.array(columns.get("weight", np.ones(len(known))))[known]
    found = compare_confidences(comparison, correct[known] == 1, np.nan_to_num(weight, nan=1))
    if (section := confidences(found)) is not None:
        print("\n".join(section_lines(section)), file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    wide = format_of(args.output) == "npz" or args.features
    refuse_overwrite(args.output, [args.data])
    if args.output is None and sys.stdout.isatty():
        raise RequestError("name a file for the records, as in -o records.csv, or redirect them")
    config = load_config(args.config, args.cascade)
    # The calibrator may still be an earlier model's: these records are for fitting the next.
    edge = runnable(load_edge(config, calibrated=False))
    if edge.model is None:
        raise ConfigError(f"{args.config} has no edge.model to run; `keepgate init` writes one")
    if not edge.model.can_answer:
        raise ConfigError(
            f"the embedding model in {args.config} has no head yet, and so no answers; "
            f"`keepgate learn {args.data} --target 0.05 --write` fits one"
        )
    if args.cloud and config.cloud is None:
        raise ConfigError(f"{args.config} has no cloud section; add one, or leave out --cloud")
    if args.trust_judge and config.judge.kind != "llm":
        raise ConfigError(f"{args.config} has no `judge: {{kind: llm}}` for --trust-judge to trust")
    if args.compare < 0:
        raise RequestError(f"--compare is {args.compare}; give a number of examples, or 0 for none")

    examples = read_examples(args.data, dict(args.column), config.edge, edge.model, edge.kind)
    try:
        if examples.labels is None and not args.cloud:
            raise examples.table.missing(
                "label", "Add one, name yours, as in --column label=truth, or use --cloud."
            )
        wide = wide or _vetoes_by_input(config)
        server = edge.model if isinstance(edge.model, ServerModel) else None
        if server is not None:
            server.compare_on(args.compare, len(examples.table))
        columns = score(edge, examples, math.inf if wide else _MAX_TEXT_FEATURES)
        note_multilabel_signs(examples.table, edge.model, config.edge, columns)
        columns |= _training_rows(examples, TrainingLogFile(args.config, config).used())
        if server is not None:
            columns |= server.comparison() | {"context": server.contexts}
            failures = Counter(server.failures).items()
            examples.table.notes.extend(f"on {n:,} examples, {why}" for why, n in failures)
        if args.trust_judge and examples.labels is not None:
            columns = with_judge_verdicts(examples, config, edge.kind, columns)
        if args.cloud:
            columns |= ask_cloud(examples, config, edge.kind, args.cloud_limit)
            if config.judge.kind == "llm":
                answers = columns["prediction"], columns["cloud_prediction"]
                columns[JUDGE_AGREES] = ask_judge(examples, config, edge.kind, *answers)
    finally:
        print_notes(examples.table.notes)
    write_records(args.output, [columns])

    judged = [right for right in columns.get("correct", ()) if right is not None]
    print(
        f"wrote {len(examples.table):,} records to {args.output or 'standard output'}"
        + (f"; {sum(judged):,} of {len(judged):,} labelled answers are right" if judged else ""),
        file=sys.stderr,
    )
    _print_comparison(columns)
    if args.cloud and all(answer is None for answer in columns["cloud_prediction"]):
        raise Unavailable("the records have no cloud answer; check the config's cloud section")
    return 0
