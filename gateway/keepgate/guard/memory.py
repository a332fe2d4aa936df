"""The bounded record of recent labels and traffic that every alarm reads."""

import numpy as np

from keepgate.core.policy import Policy
from keepgate.guard.batch import Batch
from keepgate.guard.episodes import thinned
from keepgate.guard.rows import RowMaker, Rows, join, keepable, pick
from keepgate.guard.settings import GuardSettings
from keepgate.guard.state import State

_TRAFFIC_ROWS = 2048


def remember_traffic(state: State, batch: Batch, maker: RowMaker) -> None:
    new = maker.traffic(batch.traffic)
    traffic = join(state.traffic[-(_TRAFFIC_ROWS - len(new)) :], new)
    kept = int(new["kept"].sum())
    state.kept_chance.note(pick(traffic, traffic["kept"]), kept)
    state.other_chance.note(pick(traffic, ~traffic["kept"]), len(new) - kept)
    state.traffic = traffic
    state.drawn += batch.drawn


def apply_corrections(state: State, batch: Batch, maker: RowMaker) -> tuple[Rows, bool]:
    """Returns the first-time labels, and whether a label already held has changed."""
    held, changed = state.labels, False
    first_time = [d for id, d in batch.labelled.items() if id not in batch.corrected]
    new = maker.labels(first_time)
    repeats = maker.labels([batch.labelled[id] for id in batch.corrected])
    if maker.settings.label_delay:
        # A label can reach a decision just as it falls due, and so be read from both logs.
        known = np.isin(new["id"], held["id"])
        new, repeats = pick(new, ~known), join(repeats, pick(new, known))
    if len(repeats):
        _, at, source = np.intersect1d(held["id"], repeats["id"], return_indices=True)
        changed = bool((held["wrong"][at] != repeats["wrong"][source]).any())
        held["wrong"][at] = repeats["wrong"][source]
    new["stake"] = np.where(
        new["kept"], state.kept_chance.stakes(new), state.other_chance.stakes(new)
    )
    return new, changed


def forget_oldest(state: State, settings: GuardSettings, policy: Policy) -> None:
    """Give each tenth of the confidences its own room, or escalations would crowd out audits."""
    labels = state.labels
    # Room for about 250 errors at the limit, among the answers that the config would keep.
    room = int(np.clip(250 / (settings.limit or 1), 5_000, 25_000))
    if len(labels) <= 2.2 * room:
        return
    # Or a few long episodes would fill the room, and never be evidence enough to end an alarm.
    labels = thinned(labels)
    ranked = np.sort(state.traffic["confidence"][keepable(state.traffic, policy.high)])
    edges = np.unique(ranked[np.arange(1, 10) * len(ranked) // 10]) if len(ranked) else ranked
    shares = np.diff(np.r_[0, np.searchsorted(ranked, edges), len(ranked)]) / max(len(ranked), 1)
    rooms = room * np.r_[np.maximum(shares, 0.05) if len(ranked) else 1, 0.5]
    bins = np.searchsorted(edges, labels["confidence"], side="right")
    bins[~keepable(labels, policy.high)] = len(rooms) - 1
    stays = np.zeros(len(labels), dtype=bool)
    for number, size in enumerate(rooms.astype(int)):
        stays[np.flatnonzero(bins == number)[-size:]] = True
    state.labels = pick(labels, stays)
