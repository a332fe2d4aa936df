import argparse
import json

from keepgate.api.access import Access
from keepgate.cascade.setup import LoadedConfig, load
from keepgate.cli import init_cloud
from keepgate.cli.options import add_config_argument
from keepgate.cloud.backends.load import open_backend, open_judge
from keepgate.config.certificate import changed_since_certified
from keepgate.config.load import parse_file, read_config
from keepgate.config.reference import json_schema
from keepgate.config.schema import Config
from keepgate.core.errors import ConfigError
from keepgate.core.policy import finite_or_none
from keepgate.fleet.device.client import read_key
from keepgate.ledger.open import check_ledger
from keepgate.offline.init.chat import check_server
from keepgate.offline.init.template import flow_yaml
from keepgate.offline.probe import round_trip
from keepgate.releases.auto_learn import read_only_problem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument(
        "--cloud", action="store_true", help="also try the cloud, and show how its reply is read"
    )
    init_cloud.add_input_arguments(parser)
    parser.add_argument(
        "--schema", action="store_true", help="only print the config's JSON Schema, for editors"
    )


def run(args: argparse.Namespace) -> int:
    if args.schema:
        print(json.dumps(json_schema(), indent=2))
        return 0
    file = parse_file(read_config(args.config), args.config)
    Access(file.shared.server)
    ledger = check_ledger(file.shared.ledger)
    if args.cascade is not None or len(file.cascades) == 1:
        _check(file.choose(args.cascade), ledger, args)
        return 0
    problems = []
    for name in file.cascades:
        try:
            _check(file.choose(name), ledger, args)
            print()
        except ConfigError as error:
            problems.append(f"cascade {name}: {error}")
    if problems:
        raise ConfigError("\n".join(problems))
    return 0


def _check(config: Config, ledger: str, args: argparse.Namespace) -> None:
    if config.autopilot is not None and config.cloud is None:
        raise ConfigError("autopilot checks answers against the cloud; add `cloud: {url: URL}`")
    loaded = load(config)
    backend = open_backend(config.cloud, loaded.edge.kind) if config.cloud else None
    cloud = "none, so unsure answers fall back or abstain"
    if config.cloud and backend:
        cloud = f"{config.cloud.kind}, {backend.endpoint.url if backend.endpoint else 'a plug-in'}"
    judge = {}
    if address := config.judge.as_cloud(config.cloud):
        endpoint = open_judge(address).endpoint
        assert address.openai is not None and endpoint is not None
        judge["judge"] = f"{address.openai.model}, at {endpoint.url}"
    what = f"{config.name} in {args.config}" if config.stored_as else args.config
    print(f"{what} is valid (config_version {loaded.config_version})")
    for name, text in (_describe(loaded) | {"cloud": cloud, **judge, "ledger": ledger}).items():
        print(f"{name:<11} {text}")
    if (hub := config.hub) is not None:
        key = "with no key" if read_key(hub) is None else "with its key"
        print(f"{'hub':<11} {hub.url}, as {hub.device}, {key}")
        if hub.inputs == "review" and not config.ledger.store_inputs:
            print(f"{'':<11} no input is sent until ledger.store_inputs is true")
    if config.changes_by_itself and (problem := read_only_problem(args.config)):
        print(f"{'warning':<11} {problem}")
    if loaded.edge.kind.is_chat and not loaded.edge.chats:
        print(
            f"{'warning':<11} with no server, /v1/chat/completions answers 404; add "
            "`edge.chat: {url: URL, model: NAME}`, or send your own answers to /v1/predict"
        )
    for line in check_server(loaded.edge.server.settings) if loaded.edge.server else ():
        print(f"{'server':<11} {line}")
    if args.cloud:
        _try_cloud(loaded, args)


def _describe(loaded: LoadedConfig) -> dict[str, str]:
    config, edge = loaded.config, loaded.edge
    model = f"none: each request carries its own answer (version {edge.fingerprint})"
    if edge.model is not None:
        classes = f", {len(edge.labels)} classes" if edge.labels else ""
        model = f"{config.edge.model or config.edge.plugin} ({edge.fingerprint[:12]}{classes})"
        if config.edge.head is not None:
            model += f", with the head {config.edge.head}"
        elif not edge.model.can_answer:
            model += ", with no head yet" + ", so every request escalates" * (not config.autopilot)
    elif edge.server is not None:
        model = f"{edge.server.settings.model}, at {edge.server.endpoint.url}"
    calibrator = "none, so confidence passes through"
    if edge.calibration is not None:
        veto = "with" if edge.calibration.novelty else "without"
        calibrator = f"{config.calibrator}, {veto} a novelty veto"
    low, high = finite_or_none(config.policy.low), finite_or_none(config.policy.high)
    if config.autopilot is not None:
        return {"model": model, "autopilot": _autopilot(config.autopilot.budget, high)}
    keep = "keep nothing" if high is None else f"keep from {high}"
    fall_back = "never fall back" if low is None else f"fall back from {low}"
    return {
        "model": model,
        "calibrator": calibrator,
        "policy": f"{keep}; {fall_back}",
        "certificate": _certificate(config, edge.version),
    }


def _autopilot(budget: float, floor: float | None) -> str:
    if floor is None:
        return "keeps nothing, since policy.high is never"
    return (
        f"at most {budget * 100:g}% of answers may differ from the cloud's, which is not truth"
        + f"; keeps nothing below {floor}" * (floor > 0)
    )


def _certificate(config: Config, edge_version: str) -> str:
    if (certificate := config.certificate) is None:
        return "none, so the thresholds are not certified; `keepgate tune --write` records one"
    if changed := changed_since_certified(config, edge_version):
        return (
            f"no longer certified: the {' and '.join(changed)} changed since "
            f"{certificate.time:%Y-%m-%d}; undo the edit, or run `keepgate tune --write` again"
        )
    return f"certified on {certificate.rows:,} rows, on {certificate.time:%Y-%m-%d}"


def _try_cloud(loaded: LoadedConfig, args: argparse.Namespace) -> None:
    config, edge = loaded.config, loaded.edge
    if config.cloud is None:
        raise ConfigError("the config has no cloud section; add one, or leave out --cloud")
    inputs = init_cloud.inputs_of(args, config, edge)
    trip = round_trip.ask_once(config.cloud, edge.kind, inputs.values[0])
    print("", *round_trip.lines(trip.shown()), sep="\n", flush=True)
    if trip.failure is not None:
        found = round_trip.find_format(trip, edge.kind)
        keys, shown = flow_yaml(round_trip.json_keys(found.settings)), found.shown()
        if found.failure is None:
            remedy = (
                f"it answers {shown['prediction']:.200} with this in the cloud section:\n"
                f"  json: {keys}"
            )
        else:
            remedy = round_trip.remedy(found, edge.kind)
            if found is not trip:
                remedy = f"with `json: {keys}` it replies {shown.get('reply')}; {remedy}"
        raise ConfigError(f"the cloud gave no usable answer ({trip.failure}); {remedy}")
    compared = round_trip.compare(trip, edge, inputs)
    warning = {"warning": compared.mismatch.problem} if compared.mismatch else {}
    for line in round_trip.lines(compared.shown | warning):
        print(line)
