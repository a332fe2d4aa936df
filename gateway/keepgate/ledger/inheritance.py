"""Records which named cascade took over a flat config's decisions, so that no edit moves them."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from msgspec import Struct, structs

from keepgate.core.decision import Decision, Scope
from keepgate.core.errors import Unavailable
from keepgate.ledger.protocol import Ledger, StateStore
from keepgate.ledger.state_store import StateCell


class _Heir(Struct):
    cascade: str


def with_recorded_heir(ledger: StateStore, scope: Scope, record: bool = False) -> Scope:
    """The scope, with `inherits` set by the heir that the ledger records for its model. Blocks.

    With no heir on record, the config's order decides. `record` stores that choice.
    """
    cell = StateCell(ledger, f"heir:{scope.edge_version.partition('-')[0]}", _Heir)
    with suppress(Unavailable):
        heir = cell.load_or_discard()
        if not scope.cascade:
            # The config is flat again, and its decisions go with it to its next name.
            if record and heir is not None:
                cell.save(None)
            return scope
        if heir is None and record and scope.inherits == "":
            cell.save(_Heir(scope.cascade))
            heir = cell.load()
        if heir is not None:
            return structs.replace(scope, inherits="" if heir.cascade == scope.cascade else None)
    return scope


def scan_own(ledger: Ledger, scope: Scope, since: float) -> Iterator[Decision]:
    """The cascade's decisions by any model, with those of a flat config that it took over."""
    if not scope.cascade:
        return ledger.scan(scope.cascades, since)

    @cache
    def inherits(edge_version: str) -> bool:
        of_model = structs.replace(scope, edge_version=edge_version)
        return with_recorded_heir(ledger, of_model).inherits == ""

    found = ledger.scan((scope.cascade, ""), since)
    return (each for each in found if each.cascade or inherits(each.edge_version))
