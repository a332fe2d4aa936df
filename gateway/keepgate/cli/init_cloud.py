"""`keepgate init --cloud`: the flags for a cloud, and the section that trying it leads to."""

import argparse
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from keepgate.cascade.edge import Edge, load_edge
from keepgate.cli.options import share
from keepgate.config.schema import Config
from keepgate.core.errors import ConfigError
from keepgate.offline.init.template import flow_yaml
from keepgate.offline.probe import inputs, round_trip

ADDRESS_KEYS = ("cloud", "cloud_model", "cloud_key_env")
KEYS = (*ADDRESS_KEYS, "cloud_request", "cloud_prediction", "input", "examples", "target")

_HOST_AND_PORT = re.compile(r"[\w.-]+:\d+(/.*)?")
_FIRST_CALL_SECONDS = 30.0
"""The cloud may have to load its model first."""
_DEADLINE_OVER_TIME_TAKEN = 4


def url_in(text: str) -> str | None:
    if "://" in text:
        return text
    return f"http://{text}" if _HOST_AND_PORT.fullmatch(text) else None


def add_address_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("the cloud")
    group.add_argument("--cloud", metavar="URL", help="its endpoint, or a chat cloud's base URL")
    group.add_argument("--cloud-model", metavar="NAME", help="the model to ask at a chat cloud")
    group.add_argument("--cloud-key-env", metavar="NAME", help="the variable with the cloud's key")
    return group


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = add_address_arguments(parser)
    group.add_argument(
        "--target",
        type=_budget,
        metavar="SHARE",
        help="run on autopilot: at most this share of all answers may differ from the cloud's",
    )
    group.add_argument(
        "--cloud-request",
        metavar="TEMPLATE",
        help="its request, such as '{instances: [$input]}' (default: try the usual ones)",
    )
    group.add_argument(
        "--cloud-prediction",
        metavar="PATH",
        help="where its reply has the answer, such as 'predictions[0].label' (default: look)",
    )
    add_input_arguments(group)


def add_input_arguments(parser: argparse._ActionsContainer) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--input",
        metavar="JSON",
        help="the input for --cloud, or @FILE with JSON or a photo (one is made up otherwise)",
    )
    group.add_argument(
        "--examples",
        type=Path,
        metavar="FILE",
        help=f"compare the cloud with the model on {inputs.MAX_EXAMPLES} of these inputs",
    )


def _budget(text: str) -> float:
    with suppress(argparse.ArgumentTypeError):
        if 0 < (budget := share(text)) < 1:
            return budget
    raise argparse.ArgumentTypeError(f"{text!r} is not between 0 and 1; write 5% as 0.05")


def inputs_of(args: argparse.Namespace, config: Config, edge: Edge) -> inputs.Inputs:
    if args.examples is not None:
        return inputs.from_file(args.examples, config.edge, edge)
    return inputs.one_input(args.input, edge)


def address_section(args: argparse.Namespace, chat: bool) -> dict[str, Any] | None:
    """The `cloud` keys that the flags give. `chat`: the edge is a chat server."""
    if not any(getattr(args, key) for key in ADDRESS_KEYS):
        return None
    url = args.cloud and (url_in(args.cloud.strip()) or args.cloud)
    try:
        path = urlsplit(url or "").path.rstrip("/")
    except ValueError:
        # The config's own check names the fault.
        path = ""
    if not url or (not args.cloud_model and (chat or path.endswith("/chat/completions"))):
        model = " and a model; give --cloud and --cloud-model" if url or chat else "; give --cloud"
        raise ConfigError(f"a cloud needs an address{model}")
    section: dict[str, Any] = {"url": url}
    if args.cloud_key_env:
        section["api_key_env"] = args.cloud_key_env
    if args.cloud_model:
        slow = {} if chat else {"deadline": "30s"}
        return {"kind": "openai", **section, **slow, "openai": {"model": args.cloud_model}}
    return {"kind": "oip", **section} if "/v2/models/" in path else section


def section_of(args: argparse.Namespace, chat: bool) -> dict[str, Any] | None:
    if (section := address_section(args, chat)) is None:
        if key := next((key for key in KEYS if getattr(args, key)), None):
            raise ConfigError(f"--{key.replace('_', '-')} needs a cloud; add --cloud URL")
        return None
    given = {"prediction": args.cloud_prediction} if args.cloud_prediction else {}
    if args.cloud_request:
        try:
            given = {"request": YAML(typ="safe", pure=True).load(args.cloud_request), **given}
        except YAMLError:
            raise ConfigError(
                "--cloud-request is not JSON or YAML; write it like '{instances: [$input]}', "
                "in single quotes"
            ) from None
    if given and section.get("kind") == "oip":
        del section["kind"]
    return section | {"json": given} if given else section


class CloudCheck(NamedTuple):
    section: dict[str, Any]
    lines: list[str]
    problem: str | None
    """What the user must put right before serving."""
    example: Any
    """The input that it was tried with."""


def try_cloud(section: dict[str, Any], config: Config, args: argparse.Namespace) -> CloudCheck:
    """A cloud that fails is no error, since it may be down or lack its key for now."""
    assert config.cloud is not None
    edge = load_edge(config)
    given, deadline = inputs_of(args, config, edge), config.cloud.deadline
    patient = config.cloud.model_copy(update={"deadline": max(deadline, _FIRST_CALL_SECONDS)})
    try:
        trip = round_trip.ask_once(patient, edge.kind, given.values[0])
    except ConfigError as error:
        return CloudCheck(section, [], f"the cloud was not tried ({error})", given.values[0])
    found = round_trip.find_format(trip, edge.kind) if trip.failure else trip
    keys = round_trip.json_keys(found.settings)
    if found.failure:
        remedy = round_trip.remedy(found, edge.kind)
        problem = f"the cloud gave no usable answer ({found.failure}); {remedy}"
        section = section | ({"json": keys} if keys else {})
        return CloudCheck(section, round_trip.lines(found.shown()), problem, trip.example)
    if args.cloud_prediction not in (None, keys.get("prediction")):
        remedy = f"it does with `json: {flow_yaml(keys)}`"
        problem = f"the cloud gave no usable answer ({trip.failure}); {remedy}"
        return CloudCheck(section, round_trip.lines(trip.shown()), problem, trip.example)

    compared = round_trip.compare(found, edge, given)
    if compared.mismatch and compared.mismatch.respelling and config.cloud.kind == "json":
        respelt = round_trip.with_json(found.settings, {"labels": compared.mismatch.respelling})
        note = "the cloud spells the classes differently, so cloud.json.labels maps its names"
        compared = round_trip.Comparison({"labels": note})
        keys = round_trip.json_keys(respelt)
    section = section | ({"json": keys} if keys else {})
    if (needed := math.ceil(found.seconds * _DEADLINE_OVER_TIME_TAKEN)) > deadline:
        section["deadline"], deadline = f"{needed}s", needed
    found.settings = found.settings.model_copy(update={"deadline": deadline})
    shown = found.shown()
    if paths := {key: value for key, value in keys.items() if key != "labels"}:
        shown["cloud.json"] = flow_yaml(paths)
    mismatch = compared.mismatch and compared.mismatch.problem
    return CloudCheck(section, round_trip.lines(shown | compared.shown), mismatch, trip.example)
