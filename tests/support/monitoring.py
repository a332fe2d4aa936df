"""A ledger and a monitor on a clock that the test moves."""

from keepgate.core.decision import Label, Scope
from keepgate.monitor.follower import follow
from keepgate.monitor.monitor import Monitor
from keepgate.monitor.settings import MonitorSettings
from support.decisions import add_labels, decision, sqlite_ledger

HOUR, DAY = 3600.0, 86400.0


def flat(value, path=()):
    """Nested figures as one mapping, which pytest.approx can compare."""
    if isinstance(value, dict):
        return {k: v for key, item in value.items() for k, v in flat(item, (*path, key)).items()}
    return {path: str(value) if isinstance(value, list) else value}


class Watched:
    def __init__(self, path=":memory:", **settings):
        self.now = 1_800_000_000.0
        self.ledger = sqlite_ledger(path, clock=lambda: self.now)
        self.settings = settings
        self.monitor = self.new_monitor()

    def new_monitor(self, version="v1", level="call", **changes):
        return Monitor(
            self.ledger, MonitorSettings(**self.settings | changes), Scope(version), level
        )

    def decide(self, count=1, right=0, wrong=0, **fields):
        """Record "cat" decisions, then label the first few as right and the next few as wrong."""
        made = [decision(time=self.now, **fields) for _ in range(count)]
        self.ledger.append(made)
        self.label(made[:right], "cat")
        self.label(made[right : right + wrong], "dog")
        return made

    def label(self, decisions, label, complaint=False):
        add_labels(
            self.ledger, [Label(id=d.id, label=label, complaint=complaint) for d in decisions]
        )

    def follow(self, *consumers):
        follow(self.ledger, consumers, self.now)

    def stats(self, monitor=None):
        monitor = monitor or self.monitor
        for _ in range(100):
            self.follow(monitor)
            if monitor.stats()["window"]["status"] != "rebuilding":
                break
        return monitor.stats()

    def source(self, name="truth", monitor=None):
        return self.stats(monitor)["sources"][name]

    def warnings(self, source="truth"):
        return {each["code"] for each in self.stats()["warnings"] if each["source"] == source}

    def metric(self, name, **labels):
        self.stats()
        samples = [sample for family in self.monitor.collect() for sample in family.samples]
        [value] = [s.value for s in samples if s.name == name and s.labels == labels]
        return value
