import argparse
import json
import math
import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from keepgate.api.server import run_loop
from keepgate.cascade.edge import load_edge
from keepgate.cli.options import API_KEY_VARIABLE, duration, positive_integer
from keepgate.cli.record_options import add_optional_config, optional_config
from keepgate.core.errors import RequestError
from keepgate.kinds.class_or_calls import ClassOrCalls
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.demo.images import write_cloud_config, write_gateway_config
from keepgate_loadtest.load import phases, report
from keepgate_loadtest.load.generator import Plan
from keepgate_loadtest.load.run import run_load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", nargs="?", metavar="URL", help="a gateway; without one, the demo's is started")
    add("--rate", type=float, metavar="N", help="open loop: N requests a second, come what may")
    add(
        "--connections",
        type=positive_integer,
        metavar="N",
        help="closed loop: N callers that each wait for an answer (32); with --rate, a cap (256)",
    )
    add("--duration", type=duration, default="30s", help="how long to send (30s)")
    add(
        "--scenario",
        default="clean",
        metavar="NAME[,NAME…]",
        help=f"phases of equal length, from: {', '.join(phases.NAMES)}",
    )
    add("--data", type=Path, metavar="PATH", help="your own examples, in place of bundled images")
    add_optional_config(parser, "read --data as `score` does, and judge by this config's kind")
    add("--feedback", type=float, default=0.2, metavar="SHARE", help="labels to send back (0.2)")
    add("--feedback-delay", type=duration, default="1s", help="how late they come (1s)")
    add("--json", action="store_true", help="print the result as JSON")
    add("--plot", type=Path, metavar="FILE.html", help="also write a page of plots")
    parser.epilog = (
        "The gateway records this traffic like any other. "
        f"If it needs an API key, set {API_KEY_VARIABLE}."
    )


def _check(args: argparse.Namespace) -> None:
    problems = {
        "--duration must be above 0": args.duration <= 0,
        "--rate must give at least one request": args.rate is not None
        and not 1 <= args.rate * args.duration < math.inf,
        "--feedback must be from 0 to 1": not 0 <= args.feedback <= 1,
        "the URL must start with http:// or https://": args.url
        and not args.url.startswith(("http://", "https://")),
        "--data needs the URL of the gateway that it is for": args.data and not args.url,
        "--model needs the URL of the gateway that serves it": args.cascade and not args.url,
        "-c only says how to read --data; add --data": args.config and not args.data,
        "--plot writes a web page; name it FILE.html, in a folder that exists": args.plot
        and not (args.plot.suffix == ".html" and args.plot.parent.is_dir()),
    }
    for problem, found in problems.items():
        if found:
            raise RequestError(problem)


def run(args: argparse.Namespace) -> int:
    _check(args)
    config = optional_config(args) if args.data else None
    edge = load_edge(config, calibrated=False) if config else None
    kind = edge.kind if edge else ClassOrCalls()
    own = None
    if config and edge and edge.model:
        own = phases.scored_examples(args.data, config.edge, edge.model, kind)
    elif args.data:
        own = phases.whole_requests(args.data, kind)
    with ExitStack() as stack:
        url, cloud = args.url, None
        if url is None:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="keepgate-loadtest-")))
            cloud = stack.enter_context(ChildGateway(write_cloud_config(folder)))
            url = stack.enter_context(ChildGateway(write_gateway_config(folder, cloud.url))).url
        plan = Plan(
            url.rstrip("/").removesuffix("/v1/predict"),
            phases.build_phases(args.scenario.split(","), own, cloud, args.cascade),
            args.duration,
            args.rate,
            args.connections or (256 if args.rate else 32),
            args.feedback,
            args.feedback_delay,
            os.environ.get(API_KEY_VARIABLE),
            kind=kind,
            model=args.cascade,
        )
        result = run_loop(run_load(plan))
    print(json.dumps(result, indent=2) if args.json else report.as_text(result))
    if args.plot:
        args.plot.write_text(report.as_page(result), "utf-8")
    return 0
