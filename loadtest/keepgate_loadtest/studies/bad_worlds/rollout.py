"""A rollout to 20 devices, judged twice a day. A broken bundle need only pass its first stage."""

import numpy as np

from keepgate.fleet.hub.rollouts.rules import EligibleDevice, Rollout, RolloutDraws, RolloutSignals
from keepgate.monitor.evidence import Goals, draw_rows
from keepgate.releases.trial import Trial
from keepgate_loadtest.studies.bad_worlds import worlds
from keepgate_loadtest.studies.bad_worlds.worlds import DAY, LIMIT, START, World

PER_LOOK, SECONDS_APART = 150, DAY / 300
REQUESTS = {True: 2100, False: 6000}
"""By whether the world is broken. A sound rollout has three stages to pass."""
_DEVICES = {f"device-{number}": EligibleDevice(running=True) for number in range(20)}


def says_yes(world: World, seed: int) -> bool:
    traffic = world.traffic(np.random.default_rng([5, seed]), REQUESTS[world.broken])
    goals = Goals(LIMIT, None, world.max_miss, world.source)
    decisions = worlds.decisions(world, traffic, SECONDS_APART)
    rollout = Rollout(bundle=str(seed), cascade="edge", key="", started=START, since=START)
    due = np.array([each.time for each in decisions]) + np.nan_to_num(traffic.delay, posinf=0)
    draws, before = RolloutDraws(), -np.inf
    for start in range(0, len(decisions), PER_LOOK):
        new = decisions[start : start + PER_LOOK]
        now = new[-1].time
        answered = np.flatnonzero((before < due) & (due <= now)).tolist()
        for row in answered:
            worlds.answer(world, traffic, row, decisions[row])
        draws.enter(rollout.stage)
        draws.add(draw_rows(new, goals), [True] * len(new), goals)
        late = draw_rows([decisions[row] for row in answered if row < start], goals)
        draws.revise(late, excused=late[:0])
        rollout.step(_DEVICES, draws, Trial(goals, now, 1.0), RolloutSignals())
        if world.broken and rollout.stage > 0:
            return True
        if rollout.state != "running":
            break
        before = now
    return rollout.state == "complete"
