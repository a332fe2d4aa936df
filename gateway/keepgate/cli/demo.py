import argparse
from pathlib import Path

from keepgate.cli.options import duration
from keepgate.core.errors import KeepgateError
from keepgate.core.logs import set_log_level, start_logging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help="the gateway's port (8000, or a free one)")
    parser.add_argument("--task", choices=["images", "tools"], default="images")
    traffic = parser.add_mutually_exclusive_group()
    traffic.add_argument(
        "--data", type=Path, metavar="PATH", help="labelled HWU64 requests, for --task tools"
    )
    traffic.add_argument(
        "--fetch", action="store_true", help="download those requests from GitHub (2 MB)"
    )
    parser.add_argument(
        "--duration", type=duration, default="1h", help="stop after this long, such as 30s (1h)"
    )


def run(args: argparse.Namespace) -> int:
    start_logging()
    set_log_level("warning")
    if args.task == "tools":
        from keepgate_loadtest.demo import tools, tools_fetch

        tools.run(args.port, args.duration, tools_fetch.fetch() if args.fetch else args.data)
        return 0
    if args.data is not None or args.fetch:
        raise KeepgateError("--data and --fetch are for --task tools; the images are bundled")
    from keepgate_loadtest.demo import images

    images.run(args.port, args.duration)
    return 0
