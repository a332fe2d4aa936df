"""A guard on a real ledger, with a clock and traffic under the test's control."""

import itertools

import numpy as np

from keepgate.core.decision import Label, Scope
from keepgate.core.policy import REASON_NAMES, Evidence, Policy, Reason, decide
from keepgate.guard.guard import Guard
from keepgate.guard.settings import GuardSettings
from keepgate.monitor.follower import follow
from support.decisions import add_labels, decision, sqlite_ledger


class Bench:
    """Every edge answer is "cat"; a wrong one is labelled "dog"."""

    def __init__(self, path=":memory:", policy=None, **settings):
        self.now = 1_000_000.0
        self.ledger = sqlite_ledger(path, clock=lambda: self.now)
        self.rng = np.random.default_rng(7)
        self.policy = policy or Policy(low=0.5, high=0.8)
        self.settings = {"limit": 0.05} | settings
        self._ids = itertools.count()
        self.guard = self.replica()

    def replica(self, policy=None, version="v1", **settings):
        settings = GuardSettings(**self.settings | settings)
        guard = Guard(
            self.ledger, settings, policy or self.policy, Scope(version), lambda answer: [answer]
        )
        follow(self.ledger, [guard], self.now)
        return guard

    def step(self, *guards, after=1.0):
        self.now += after
        follow(self.ledger, guards or [self.guard], self.now)

    def decide(self, confidence, cloud_up=True, wrong=None, **fields):
        """Record what the policy in force does. With `wrong`, the cloud's answers are given."""
        confidence = np.asarray(confidence, dtype=float)
        reasons = decide(self.guard.policy, Evidence(confidence, confidence))
        made = []
        for index, (value, reason) in enumerate(zip(confidence.tolist(), reasons, strict=True)):
            self.now += 0.001
            unanswered = "fallback" if reason == Reason.UNCERTAIN else "abstained"
            outcome = "kept" if not reason else "escalated" if cloud_up else unanswered
            values = {"outcome": outcome, "reason": REASON_NAMES[reason]}
            if reason:
                values |= {"cloud_chance": 1.0, "cloud_drawn": True}
            if outcome == "escalated" and wrong is not None:
                values["cloud_prediction"] = "dog" if wrong[index] else "cat"
            id = f"{next(self._ids):08d}"
            made.append(decision(id=id, time=self.now, confidence=value, **fields | values))
        self.ledger.append(made)
        return made

    def label(self, made, wrong, **fields):
        wrong = np.broadcast_to(wrong, len(made))
        add_labels(
            self.ledger,
            [
                Label(id=each.id, label="dog" if bad else "cat", **fields)
                for each, bad in zip(made, wrong, strict=True)
            ],
        )

    def send(self, count, error, labelled=lambda each: True, **options):
        """Labelled traffic of confidence 0.6 to 1, whose chance of error is `error(confidence)`."""
        made = []
        for _ in range(count // 100):
            confidence = self.rng.uniform(0.6, 1, 100)
            batch = self.decide(confidence, **options)
            wrong = self.rng.random(100) < error(confidence)
            asked = [index for index, each in enumerate(batch) if labelled(each)]
            self.label([batch[index] for index in asked], wrong[asked])
            self.step()
            made += batch
        return made

    @property
    def alarm(self):
        return self.guard.status()["alarm"]

    def state(self, alarm="kept_error"):
        return self.guard.status()["alarms"][alarm]["state"]

    def events(self, alarm="kept_error"):
        return [event["event"] for event in self.guard.history() if event["alarm"] == alarm]


def healthy(confidence):
    return np.where(confidence >= 0.8, 0.01, 0.1)


def sagging(confidence):
    """Wrong often under 0.9: a `high` of 0.8 keeps 16% errors, and one of 0.9 keeps 1%."""
    return np.where(confidence >= 0.9, 0.01, 0.3)


def broken(confidence):
    return 0.5
