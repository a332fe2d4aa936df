"""`keepgate rollout`: sign a bundle, and offer it to a fleet. It works beside a running hub."""

import argparse
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from keepgate.cli.options import (
    add_config_argument,
    add_hub_config_argument,
    add_model_argument,
    duration,
    share,
)
from keepgate.core.errors import RequestError
from keepgate.core.fields import parse_fraction
from keepgate.fleet.hub.config import HubConfig, load_hub_config
from keepgate.fleet.hub.devices import DeviceRegistry
from keepgate.fleet.hub.ledger import HubLedger
from keepgate.fleet.hub.rollouts.rules import PATIENCE, STAGES
from keepgate.fleet.hub.rollouts.store import RolloutStore, describe, devices_with, edit_of
from keepgate.ledger.open import open_database
from keepgate.releases.bundle import pack, read_bundle, write_bundle
from keepgate.releases.release import BUNDLE_KEYS
from keepgate.releases.signing import SigningKey, key_name
from keepgate.releases.store import ReleaseStore


def _stages(text: str) -> tuple[float, ...]:
    try:
        shares = [parse_fraction(share(each)) for each in text.split(",")]
    except (ValueError, argparse.ArgumentTypeError):
        shares = []
    if not shares or shares[0] <= 0 or shares != sorted(set(shares)):
        raise argparse.ArgumentTypeError("give rising shares of the devices, such as 5%,20%,100%")
    return tuple(dict.fromkeys([*shares, 1.0]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    key = actions.add_parser("key", help="make a signing key, and print its public half")
    key.add_argument("file", type=Path, metavar="FILE", help="one that exists is only read")
    key.set_defaults(act=_key)

    sign = actions.add_parser("sign", help="make a bundle of a config's model and thresholds")
    add_config_argument(sign)
    sign.add_argument("--key", type=Path, required=True, metavar="FILE", help="the signing key")
    sign.add_argument(
        "-o", "--output", type=Path, required=True, metavar="BUNDLE", help="the file to write"
    )
    sign.set_defaults(act=_sign)

    start = actions.add_parser("start", help="offer a bundle to the fleet, stage by stage")
    start.add_argument("bundle", type=Path, metavar="BUNDLE", help="a file from `rollout sign`")
    start.add_argument(
        "--stages", type=_stages, default=STAGES, help="shares of the devices (5%%,20%%,100%%)"
    )
    start.add_argument(
        "--patience", type=duration, default=PATIENCE, help="the most that a stage may take (60d)"
    )
    start.add_argument(
        "--again", action="store_true", help="even if it was stopped, or keeps much less"
    )
    start.set_defaults(act=_start)

    status = actions.add_parser("status", help="list the rollouts, the latest first")
    status.add_argument("--json", action="store_true", help="print JSON instead of text")
    status.set_defaults(act=_status)

    stop = actions.add_parser("stop", help="stop the rollout, and roll its devices back")
    add_model_argument(stop)
    stop.add_argument("--withdraw", action="store_true", help="even if it is complete")
    stop.set_defaults(act=_stop)
    for each in (start, status, stop):
        add_hub_config_argument(each)


def run(args: argparse.Namespace) -> int:
    args.act(args)
    return 0


def _key(args: argparse.Namespace) -> None:
    print((SigningKey.load if args.file.exists() else SigningKey.create)(args.file).public)


def _sign(args: argparse.Namespace) -> None:
    if args.output.exists() and any(map(args.output.samefile, (args.key, args.config))):
        raise RequestError(f"{args.output} is the key or the config; name a new file with -o")
    source = ReleaseStore(args.config, args.cascade).read()
    bundle = pack(source, SigningKey.load(args.key))
    write_bundle(args.output, bundle)
    print(f"Bundle {bundle.signed.name} for {bundle.manifest.cascade} is in {args.output}.")
    print(f"It carries {', '.join(sorted(bundle.manifest.values))}.")
    if left := sorted(source.values.keys() - BUNDLE_KEYS - {"certificate"}):
        print(f"Each device keeps its own {', '.join(left)}.")


@contextmanager
def _hub(args: argparse.Namespace) -> Iterator[tuple[HubConfig, RolloutStore, DeviceRegistry]]:
    config = load_hub_config(args.config)
    if (file := config.ledger.sqlite_file) is not None and not Path(file).exists():
        raise RequestError(f"no hub has used {file}; name the hub's config with -c")
    with closing(HubLedger(open_database(config.ledger, "guest"))) as ledger:
        registry = DeviceRegistry(ledger)
        registry.refresh()
        yield config, RolloutStore(ledger), registry


def _start(args: argparse.Namespace) -> None:
    bundle = read_bundle(args.bundle)
    cascade, signer = bundle.manifest.cascade, bundle.signed.signer
    with _hub(args) as (config, store, registry):
        found = (each.cascade(cascade) for each in registry.devices.values() if not each.revoked)
        if not (profiles := [each for each in found if each]):
            raise RequestError(
                f"no device runs a model named {cascade}; give the signed config the devices' name"
            )
        eligible = sum(bool(p.bundles and p.bundles.key == key_name(signer)) for p in profiles)
        if not eligible:
            raise RequestError(f"no device takes this key's bundles; set hub.rollout_key: {signer}")
        if config.guard.limit is None and not any(each.limit for each in profiles):
            raise RequestError("there is no error budget to test; set guard.limit for the hub")
        rollout = store.start(bundle, args.again, stages=args.stages, patience=args.patience)
    shares = ", then ".join(f"{stage * 100:g}%" for stage in rollout.stages)
    print(f"Bundle {rollout.bundle} goes to {shares} of the devices that take it.")
    print(f"{eligible:,} of {len(profiles):,} do. `keepgate rollout status` shows how far it is.")


def _status(args: argparse.Namespace) -> None:
    with _hub(args) as (_, store, registry):
        rollout_log = store.read()
        rollouts = describe(rollout_log, registry.devices, len(rollout_log.rollouts))
    if args.json:
        print(json.dumps(rollouts, indent=2))
        return
    lines = [f"{e['bundle']} ({e['cascade']}) is {e['state']}. {e['message']}" for e in rollouts]
    print("\n".join(lines) or "There has been no rollout.")


def _stop(args: argparse.Namespace) -> None:
    with _hub(args) as (_, store, registry):
        names = (
            [args.cascade] if args.cascade else sorted({e.cascade for e in store.read().rollouts})
        )
        if len(names) != 1:
            several = f"add --model with one of {', '.join(names)}"
            raise RequestError(several if names else "there has been no rollout")
        rollout = store.stop(names[0], args.withdraw)
    print(f"Bundle {rollout.bundle} is stopped. Each device rolls back after its next report.")
    for name in devices_with(rollout, registry.devices):
        device = registry.devices[name]
        own = device.cascade(rollout.cascade)
        if device.revoked or (own and edit_of(device, own)):
            why = "is revoked" if device.revoked else "was edited"
            print(f"{name} will not, because it {why}; run `keepgate rollback` there.")
