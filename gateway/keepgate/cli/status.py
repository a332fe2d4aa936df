"""`keepgate status`: the four answers of the dashboard's first screen, in a terminal."""

import argparse
import json
import os
import shutil
import textwrap
from collections.abc import Iterator
from typing import Any

from keepgate.cli.options import API_KEY_VARIABLE, add_model_argument
from keepgate.client import DEFAULT_URL, Client, GatewayError
from keepgate.core.errors import Unavailable, UnknownModel

_DEFAULT_HUB_URL = "http://127.0.0.1:8100"
_ANSWERS = ("budget", "local", "changes", "next_step")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url",
        nargs="?",
        metavar="URL",
        help=f"a gateway, hub or proxy (default: {DEFAULT_URL}, or else {_DEFAULT_HUB_URL})",
    )
    add_model_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.epilog = f"If it needs an API key, set {API_KEY_VARIABLE}."


def run(args: argparse.Namespace) -> int:
    if args.url is not None:
        status = _ask(args.url if "://" in args.url else f"http://{args.url}")
    else:
        try:
            status = _ask(DEFAULT_URL)
        except Unavailable:
            try:
                status = _ask(_DEFAULT_HUB_URL)
            except Unavailable:
                raise Unavailable(
                    f"nothing answers at {DEFAULT_URL} or {_DEFAULT_HUB_URL}; start it with "
                    "`keepgate serve`, or give its URL"
                ) from None
    if args.cascade is not None:
        status["cascades"] = [each for each in status["cascades"] if each["name"] == args.cascade]
        if not status["cascades"]:
            raise UnknownModel(f"no model is named {args.cascade!r}; leave out --model to see all")
    print(json.dumps(status, indent=2) if args.json else "\n".join(_lines(status)).rstrip())
    return 0


def _ask(url: str) -> dict[str, Any]:
    given = url.rstrip("/")
    base = given.removesuffix("/v1").removesuffix("/keepgate")
    # A proxy relays every other path to its provider, so its own is tried first.
    places = list(dict.fromkeys([f"{base}/keepgate", given, base]))
    for reached in places:
        try:
            status = _get(reached)
            break
        except GatewayError as error:
            if error.status in (401, 403):
                remedy = f"set {API_KEY_VARIABLE} to a key with the admin right"
                raise GatewayError(f"{error}; {remedy}") from error
            if error.status != 404 or reached == places[-1]:
                raise
    step = (each["next_step"] for each in status["cascades"] if status["role"] == "hub")
    for each in step:
        each["headline"] = each["headline"].replace("HUB_URL", reached)
    return status


def _get(url: str) -> dict[str, Any]:
    with Client(url, api_key=os.environ.get(API_KEY_VARIABLE)) as client:
        return client.status()


def _lines(status: dict[str, Any]) -> Iterator[str]:
    cascades = status["cascades"]
    for cascade in cascades:
        if len(cascades) > 1:
            yield _wrapped(f"== {cascade['name']} ==", "")
        for problem in cascade["problems"]:
            yield _wrapped(f"{problem['headline']}. {problem['detail']}", "! ") + "\n"
        for answer in map(cascade.get, _ANSWERS):
            yield answer["question"]
            yield from (
                _wrapped(answer[key], "  ") for key in ("headline", "detail") if answer[key]
            )
            yield from (_wrapped(note, "  - ") for note in answer["notes"])
            yield ""
    for task in status.get("tasks", ()):
        yield _wrapped(task["summary"], "* ")


def _wrapped(text: str, indent: str) -> str:
    """A command stays on one line. Names come from callers, so control characters are replaced."""
    parts = "".join(each if each.isprintable() else " " for each in text).split("`")
    parts[1::2] = [each.replace(" ", "\0") for each in parts[1::2]]
    lines = textwrap.fill(
        "`".join(parts),
        min(shutil.get_terminal_size().columns, 100),
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace("\0", " ")
