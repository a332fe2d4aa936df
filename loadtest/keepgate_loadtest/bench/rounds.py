"""Loads that take turns, and the ratios between them."""

import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import median
from typing import TypeVar

from keepgate_loadtest.bench.wrk import Burst

Trial = TypeVar("Trial", bound=Hashable)

RATIO_HEADING = "| Figure | Against | Ratio (range) | Target | Met |\n|---|---|--:|--:|---|"


def interleave(
    trials: Mapping[Trial, Callable[[], Burst]], rounds: int, rest: float = 0.4
) -> dict[Trial, list[Burst]]:
    """A shared host's speed wanders within seconds, so what is compared runs close together."""
    bursts: dict[Trial, list[Burst]] = {trial: [] for trial in trials}
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        # Every other round runs backward, so that no server always goes first.
        for trial in list(trials)[:: -1 if number % 2 else 1]:
            bursts[trial].append(trials[trial]())
            # The last server's background work must not run on the next one's time.
            time.sleep(rest)
    return bursts


def ratio_cells(
    figure: str, ours: Sequence[Burst], theirs: Sequence[Burst], target: float | None
) -> str:
    """The last three cells of a row: the median of the rounds' own ratios, beside its target."""
    ratios = [getattr(a, figure) / getattr(b, figure) for a, b in zip(ours, theirs, strict=True)]
    ratio = median(ratios)
    cells = f"{ratio:.2f} ({min(ratios):.2f}–{max(ratios):.2f})"
    if target is None:
        return f"{cells} | | |"
    met, sign = (ratio >= target, "≥") if figure == "throughput" else (ratio <= target, "≤")
    return f"{cells} | {sign} {target:g} | {'yes' if met else 'no'} |"


def print_rates(bursts: Mapping[str, Sequence[Burst]]) -> None:
    print("| Server and load | Requests/s | p50, ms | p99, ms |\n|---|--:|--:|--:|")
    for name, rounds in bursts.items():
        rate, p50, p99 = (
            median(getattr(b, f) for b in rounds) for f in ("throughput", "p50", "p99")
        )
        print(f"| {name} | {rate:,.0f} | {p50 * 1000:.2f} | {p99 * 1000:.2f} |")
