"""Which instructions, schemas and tools a certificate covers."""

import numpy as np

from keepgate.data import cells
from keepgate.data.records import Records

Contexts = frozenset[str | None]
MAX_CONTEXTS = 1000
"""A certificate lists at most this many, the commonest."""
_ALWAYS_NEW = 0.9
"""If this share of the rows have a context of their own, there are none to list."""


def rows_with_common_contexts(records: Records) -> tuple[Records, Contexts | None, str | None]:
    """The rows to certify on, their contexts (None if not recorded), and a warning.

    A context that only one episode has stands for those still to come (the Good-Turing estimate).
    Where those will escalate, its rows must not vouch for the contexts that recur.
    """
    if "context" not in records.table or not len(records):
        return records, None, None
    context = cells.texts(records.table, "context")
    if len(context.values) == 1:
        return records, frozenset(context.values), None
    episode = -1 - np.arange(len(records))
    if records.episode is not None:
        episode = np.where(records.episode < 0, episode, records.episode)
    episodes = np.bincount(np.unique([context.codes, episode], axis=1)[0])
    if (episodes[context.codes] == 1).mean() >= _ALWAYS_NEW:
        warning = (
            "Nearly every request has instructions, a schema or tools of its own, so the "
            "certificate can list none, and every request will escalate. Move the part that varies "
            "into a user message. Or set `certificate.contexts: any` in the config, under which a "
            "new template goes unnoticed."
        )
        return records, frozenset(), warning
    listed = np.argsort(-episodes, kind="stable")[:MAX_CONTEXTS]
    listed = listed[episodes[listed] > 1]
    contexts = frozenset(context.values[code] for code in listed)
    if (covered := np.isin(context.codes, listed)).all():
        return records, contexts, None
    warning = (
        f"{(~covered).sum():,} rows ({(~covered).mean():.1%}) have instructions, a schema or tools "
        "that are too rare to certify. They are left out of these figures, and such requests will "
        "escalate."
    )
    return records.take(np.flatnonzero(covered)), contexts, warning
