"""`keepgate export`: write the ledger as records."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from keepgate.cascade.edge import learns_head, load_edge
from keepgate.cli.options import (
    add_config_argument,
    add_hub_argument,
    add_since_argument,
    print_notes,
    share,
)
from keepgate.cli.record_options import add_output_argument
from keepgate.config.load import load_config
from keepgate.config.schema import Config
from keepgate.core.decision import Decision
from keepgate.core.errors import ConfigError, RequestError
from keepgate.data.export import Export
from keepgate.data.training_log import TrainingLogFile, head_checksums, pack
from keepgate.data.write import format_of
from keepgate.fleet.hub.config import is_hub_config
from keepgate.fleet.hub.feedback import stored_names
from keepgate.fleet.hub.read_only import commonest_model, read_hub
from keepgate.guard.state import SharedState
from keepgate.ledger.inheritance import scan_own
from keepgate.ledger.open import open_ledger
from keepgate.ledger.protocol import Ledger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    add_output_argument(parser)
    add_hub_argument(parser)
    parser.add_argument("--device", metavar="NAME", help="only this device's, from a hub's ledger")
    add_since_argument(parser)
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
    parser.add_argument(
        "--training-split",
        type=share,
        metavar="SHARE",
        help="mark this share of the episodes as used_for_training, and never certify on them",
    )


def _own_decisions(
    ledger: Ledger, config: Config, since: float, all_models: bool
) -> Iterator[Decision]:
    """The cascade's decisions, with its model's decisions from before the cascade had a name."""
    scope, version = config.scope(), ""
    if all_models and scope.inherits == "":
        version = load_edge(config, calibrated=False).version
    for decision in scan_own(ledger, scope, since):
        if decision.cascade == scope.cascade or decision.edge_version.startswith(version):
            yield decision


def _alarm_onset(ledger: Ledger, config: Config) -> float:
    """When the errors behind the kept-error alarm began, or 0 if it is off."""
    state = None
    # A config whose calibrator does not load has never served, so it has no alarm.
    with suppress(ConfigError):
        scope = config.scope(load_edge(config).version)
        state, _ = SharedState(ledger, config.guard, config.policy, scope).open()
    return state.fresh.start if state and state.kept_error.since is not None else 0.0


def run(args: argparse.Namespace) -> int:
    format_of(args.output)
    if (split := args.training_split) is not None and not 0 < split < 1:
        raise RequestError("--training-split must be above 0 and below 1, such as 0.65")
    if args.hub is None and is_hub_config(args.config):
        export = _from_hub_alone(args, args.since)
    else:
        export = _for_config(args, args.since)
    print_notes(export.notes())
    counts = export.counts
    print(
        f"wrote {counts['rows']:,} decisions, {counts['labelled']:,} of them labelled, to "
        f"{args.output or 'standard output'}",
        file=sys.stderr,
    )
    return 0


def _from_hub_alone(args: argparse.Namespace, since: float) -> Export:
    """Export with only a hub's config. The devices' reports say which model is meant."""
    if args.training_split is not None:
        raise RequestError("--training-split needs a device's config; pass it with -c, and --hub")
    with read_hub(args.config) as ledger:
        profile, others = commonest_model(ledger, args.cascade, args.device)
        export = Export(None, inputs=True)
        if not args.all_models:
            export = Export(profile.model, profile.model_hash, args.inputs, kind=profile.kind)
            if others:
                note = f"this is {profile.model}, the model on the most devices"
                print_notes([f"{note}; for another, name a device that runs it with --device"])
        decisions = _fleet_decisions(ledger, profile.name, args.device, since)
        export.write(decisions, args.output, ledger.horizon().time)
    return export


def _fleet_decisions(
    ledger: Ledger, name: str, device: str | None, since: float
) -> Iterator[Decision]:
    return (d for d in ledger.scan(stored_names(name), since) if device in (None, d.origin))


def _for_config(args: argparse.Namespace, since: float) -> Export:
    config, split = load_config(args.config, args.cascade), args.training_split
    if args.device is not None and args.hub is None:
        raise RequestError("--device needs a hub's ledger; add --hub FILE")
    export = Export(None, inputs=True, cascade=config.stored_as)
    if not args.all_models:
        edge, inputs = load_edge(config, calibrated=False), args.inputs or bool(split)
        # Autopilot's heads may have answered, so `tune` must not take these rows for the model's.
        by_heads = edge.model is not None and learns_head(config)
        model_hash = edge.version if by_heads else edge.fingerprint
        export = Export(edge.version, model_hash, inputs, config.stored_as, edge.kind.identity)
    training_log = TrainingLogFile(args.config, config)
    # A model's own decisions came after its training, so only a shared episode can mark them.
    export.used = training_log.used() if split or args.all_models else head_checksums(config)
    export.training_share = split or 0.0
    opened = read_hub(args.hub) if args.hub else closing(open_ledger(config.ledger, read_only=True))
    with opened as ledger:
        if args.hub is None:
            decisions = _own_decisions(ledger, config, since, args.all_models)
            export.alarm_onset = 0.0 if args.all_models else _alarm_onset(ledger, config)
        else:
            decisions = _fleet_decisions(ledger, config.name, args.device, since)
        export.write(decisions, args.output, ledger.horizon().time)
    if split:
        training_log.change(lambda log: log.with_rows(pack(export.for_training)))
        print_notes(
            [f"train only on the {export.counts['training']:,} rows with used_for_training 1"]
        )
    return export
