"""Feedback from the hub, judged and stored by the device's own cascades."""

import logging
from collections.abc import Sequence

from keepgate.cascade.labels import apply_label
from keepgate.cascade.setup import Setup
from keepgate.core import clock
from keepgate.core.errors import RequestError
from keepgate.ledger.database import Database
from keepgate.ledger.rows import Reviser, marks
from keepgate.sync.messages import Return

log = logging.getLogger(__name__)


def store_returns(
    database: Database, returns: Sequence[Return], setups: Sequence[Setup], sent_revisions: int
) -> None:
    """Blocks. Storing them twice changes nothing."""
    with database.transaction() as session:
        reviser = Reviser(session, database.dialect)
        by_id = reviser.by_id({each.label.id or "" for each in returns})
        if not (numbers := [found.sequence for found in by_id.values()]):
            return
        query = f"""SELECT decision_sequence FROM keepgate_revisions
            WHERE sequence > ? AND decision_sequence IN ({marks(len(numbers))})"""
        unsent = {n for (n,) in session.execute(query, [sent_revisions, *numbers]).fetchall()}
        for each in returns:
            if (found := by_id.get(each.label.id or "")) is None:
                continue
            decision = found.decision
            overtaken = found.sequence in unsent and (decision.label_time or 0) > each.time
            if overtaken and not each.label.complaint:
                continue
            owners = [setup for setup in setups if decision.cascade in setup.scope.cascades]
            owners.sort(key=lambda setup: not setup.scope.holds(decision))
            try:
                if not owners:
                    raise RequestError("its cascade is not running")
                apply_label(owners[0].edge.kind, decision, each.label, each.time, current=False)
            except RequestError as error:
                log.warning("the hub's label for %s was not stored: %s", decision.id, error)
        reviser.store_changes(by_id.values(), clock.now())
