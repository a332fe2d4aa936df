"""Vetoes the answers that the evidence for the thresholds was not about."""

from keepgate.cascade.edge import cloud_lists_classes
from keepgate.cascade.setup import Setup
from keepgate.core.class_names import class_name
from keepgate.core.context import without_cloud_model
from keepgate.core.policy import Reason


class Coverage:
    def __init__(self, setup: Setup) -> None:
        config = self.config = setup.config
        # True labels say the same whichever model the cloud is asked for.
        self._by_model = config.guard.source == "cloud" and setup.edge.callers_choose_model
        contexts = config.certificate.contexts if config.certificate else "any"
        self._contexts = None if contexts == "any" else frozenset(map(self._relevant, contexts))
        self._classes: frozenset[str] = frozenset()
        openai = config.cloud.openai if config.cloud else None
        if config.edge.head is not None and cloud_lists_classes(config) and openai:
            self._classes = frozenset(map(class_name, setup.edge.labels or openai.labels))

    def _relevant(self, context: str | None) -> str | None:
        return context if self._by_model else without_cloud_model(context)

    def veto(self, context: str | None, prediction: object) -> Reason | None:
        if self._contexts is not None and self._relevant(context) not in self._contexts:
            return Reason.NEW_CONTEXT
        if self._classes and class_name(prediction) not in self._classes:
            return Reason.REMOVED_CLASS
        return None
