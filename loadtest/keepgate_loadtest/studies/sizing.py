"""What one gateway on one core does, and what it stores, for each kind of ledger."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from keepgate.client import Client
from keepgate.core.errors import KeepgateError
from keepgate.core.parsing import to_json
from keepgate_loadtest.bench.cores import require_all_recorded, split_cores
from keepgate_loadtest.bench.servers import JSON, resident_bytes_of
from keepgate_loadtest.bench.wrk import Burst, Load
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.demo import runner
from keepgate_loadtest.demo.images import write_cloud_config, write_gateway_config
from keepgate_models.bundled import fashion_input, fashion_test_sample

POSTGRES = "PostgreSQL"
BUSY, ALONE = 32, 1
"""Connections."""


def _configs(folder: Path, postgres: str | None) -> dict[str, Path]:
    ledgers: dict[str, dict[str, Any]] = {
        "SQLite": {},
        "SQLite, `durability: power`": {"durability": "power"},
        "SQLite, `store_inputs: true`": {"store_inputs": True},
    }
    if postgres:
        ledgers[POSTGRES] = {"url": postgres}
    configs = {}
    for number, (name, ledger) in enumerate(ledgers.items()):
        config = write_gateway_config(folder / str(number), None)
        configs[name] = runner.write_config(config, {"ledger": ledger})
    (folder / "cnn").mkdir()
    return configs | {"SQLite, with the CNN as the model": write_cloud_config(folder / "cnn")}


def _decisions(gateway: ChildGateway) -> int:
    with Client(gateway.url) as client:
        stats = client.stats()
    require_all_recorded(gateway)
    if stats["window"]["status"] != "current":
        raise KeepgateError("the ledger did not keep up, so the run is void")
    return int(sum(stats["decisions"].values()))


def _postgres_bytes(url: str) -> int:
    import psycopg

    with psycopg.connect(url) as connection:
        [(size,)] = connection.execute("SELECT pg_total_relation_size('keepgate_decisions')")
    return int(size)


def _row(gateway: ChildGateway, bursts: dict[int, list[Burst]], postgres: str | None) -> str:
    assert gateway.process is not None
    decisions, memory = _decisions(gateway), resident_bytes_of(gateway.process.pid)
    gateway.stop()
    files = gateway.config.parent.glob("*.db")
    size = _postgres_bytes(postgres) if postgres else sum(file.stat().st_size for file in files)
    rates = [burst.throughput for burst in bursts[BUSY]]
    alone = median(burst.p50 for burst in bursts[ALONE])
    return (
        f"{median(rates):,.0f} ({min(rates):,.0f}–{max(rates):,.0f}) | {alone * 1000:.1f} "
        f"| {memory / 1e6:.0f} | {size / decisions:,.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", metavar="URL", help="an empty database, which it fills")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    pinned = split_cores(parser)
    bodies = [to_json({"input": fashion_input(image)}) for image in fashion_test_sample()[0][:256]]

    with TemporaryDirectory() as temporary, ExitStack() as stack:
        folder = Path(temporary)
        gateways = {
            name: stack.enter_context(ChildGateway(config, launcher=pinned))
            for name, config in _configs(folder, args.postgres).items()
        }
        if args.postgres and _decisions(gateways[POSTGRES]):
            parser.error("that database already holds decisions; give an empty one")
        bursts: dict[str, dict[int, list[Burst]]] = {name: {} for name in gateways}
        for _ in range(args.rounds):
            for name, gateway in gateways.items():
                for connections in (BUSY, ALONE):
                    load = Load(f"{gateway.url}/v1/predict", bodies, connections, JSON)
                    bursts[name].setdefault(connections, []).append(load.run(2, folder))
        print("| Ledger | Decisions/s (range) | p50 alone, ms | Memory, MB | Bytes a decision |")
        print("|---|--:|--:|--:|--:|")
        for name, gateway in gateways.items():
            postgres = args.postgres if name == POSTGRES else None
            print(f"| {name} | {_row(gateway, bursts[name], postgres)} |")


if __name__ == "__main__":
    main()
