"""The ledger's tables, and the steps from each released schema to the next."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict

from keepgate.core.errors import ConfigError
from keepgate.ledger.database import Session, SqlDialect

_SCHEMA_1 = (
    """CREATE TABLE keepgate_meta (
        version INTEGER NOT NULL,
        name TEXT NOT NULL,
        pruned_decisions BIGINT NOT NULL DEFAULT 0,
        pruned_revisions BIGINT NOT NULL DEFAULT 0,
        spared BIGINT NOT NULL DEFAULT 0,
        pruned_time DOUBLE PRECISION NOT NULL DEFAULT 0)""",
    # `record` never changes; `revised` is the decision with its later label or audit.
    """CREATE TABLE keepgate_decisions (
        sequence {serial_key},
        id TEXT NOT NULL UNIQUE,
        time DOUBLE PRECISION NOT NULL,
        edge_version TEXT NOT NULL,
        review_state SMALLINT NOT NULL,
        key {blob},
        record TEXT NOT NULL,
        revised TEXT,
        logits {blob},
        input {blob})""",
    "CREATE INDEX keepgate_keys ON keepgate_decisions (key, time) WHERE key IS NOT NULL",
    "CREATE INDEX keepgate_reviews ON keepgate_decisions (edge_version, review_state, sequence)",
    """CREATE TABLE keepgate_revisions (
        sequence {serial_key},
        decision BIGINT NOT NULL,
        time DOUBLE PRECISION NOT NULL,
        change TEXT NOT NULL)""",
    """CREATE TABLE keepgate_audits (
        sequence {serial_key},
        id TEXT NOT NULL UNIQUE,
        leased_until DOUBLE PRECISION NOT NULL DEFAULT 0,
        request {blob} NOT NULL)""",
    """CREATE TABLE keepgate_state (
        name TEXT PRIMARY KEY,
        revision BIGINT NOT NULL,
        value {blob} NOT NULL)""",
    """CREATE TABLE keepgate_checkpoints (
        name TEXT NOT NULL,
        part BIGINT NOT NULL,
        expires DOUBLE PRECISION NOT NULL,
        value {blob} NOT NULL,
        PRIMARY KEY (name, part))""",
)

# No statement here reads or rewrites a table, so the step is as quick for any size of ledger.
_SCHEMA_2 = (
    # A keepgate of schema 1 that is still connected fails on these names. It would otherwise
    # store unjudged rows, drop the fields that it does not know, and send others' audits.
    "ALTER TABLE keepgate_audits RENAME COLUMN leased_until TO claimed_until",
    "ALTER TABLE keepgate_decisions RENAME COLUMN key TO request_key",
    "ALTER TABLE keepgate_revisions RENAME COLUMN decision TO decision_sequence",
    "ALTER TABLE keepgate_decisions ADD COLUMN cascade_name TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE keepgate_decisions ADD COLUMN origin TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE keepgate_revisions ADD COLUMN cascade_name TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE keepgate_audits ADD COLUMN cascade_name TEXT NOT NULL DEFAULT ''",
    # Rows up to these numbers may lack their stored judgements.
    "ALTER TABLE keepgate_meta ADD COLUMN unjudged_decisions BIGINT NOT NULL DEFAULT 0",
    "ALTER TABLE keepgate_meta ADD COLUMN unjudged_revisions BIGINT NOT NULL DEFAULT 0",
    """UPDATE keepgate_meta SET
        unjudged_decisions = COALESCE((SELECT max(sequence) FROM keepgate_decisions), 0),
        unjudged_revisions = COALESCE((SELECT max(sequence) FROM keepgate_revisions), 0)""",
    # What a candidate would have answered.
    """CREATE TABLE keepgate_shadow_answers (
        decision_sequence BIGINT NOT NULL,
        candidate TEXT NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (decision_sequence, candidate))""",
    # The rest is reserved, and stays empty.
    "ALTER TABLE keepgate_decisions ADD COLUMN episode {blob}",
    """CREATE TABLE keepgate_review_leases (
        decision_sequence BIGINT PRIMARY KEY,
        reviewer TEXT NOT NULL,
        leased_until DOUBLE PRECISION NOT NULL)""",
    # Labels that came before their decision, which they name by id or by key.
    """CREATE TABLE keepgate_early_labels (
        sequence {serial_key},
        time DOUBLE PRECISION NOT NULL,
        id TEXT,
        request_key {blob},
        label TEXT NOT NULL)""",
    "CREATE INDEX keepgate_early_ids ON keepgate_early_labels (id)",
    "CREATE INDEX keepgate_early_keys ON keepgate_early_labels (request_key)",
    # How far the two logs have been copied, to or from another machine's ledger.
    """CREATE TABLE keepgate_sync_positions (
        peer TEXT NOT NULL,
        ledger_name TEXT NOT NULL,
        sent_decisions BIGINT NOT NULL DEFAULT 0,
        sent_revisions BIGINT NOT NULL DEFAULT 0,
        received_decisions BIGINT NOT NULL DEFAULT 0,
        received_revisions BIGINT NOT NULL DEFAULT 0,
        missed BIGINT NOT NULL DEFAULT 0,
        time DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (peer, ledger_name))""",
)

MIGRATIONS: list[tuple[str, ...]] = [_SCHEMA_1, _SCHEMA_2]
"""Entry n leads from schema n to n + 1. A released entry is never edited."""


def inspect(session: Session, dialect: SqlDialect, where: str) -> tuple[int, str]:
    """The stored schema's version, 0 for none, and the ledger's name. Refuses a newer schema."""
    if not session.execute(dialect.has_meta_table).fetchall():
        return 0, ""
    [(version, name)] = session.execute("SELECT version, name FROM keepgate_meta").fetchall()
    if version > len(MIGRATIONS):
        raise ConfigError(
            f"the ledger {where} has schema {version}, but this keepgate knows only up to "
            f"{len(MIGRATIONS)}; upgrade keepgate, or point ledger.url at another database"
        )
    return version, name


def require_ledger(version: int, where: str) -> None:
    """For readers, which must not migrate. Decisions are read alike from every schema."""
    if version == 0:
        raise ConfigError(f"{where} holds no ledger; check ledger.url, or run the gateway first")


def migrate(session: Session, dialect: SqlDialect, where: str) -> str:
    """Bring the schema up to date within the caller's transaction; return the ledger's name."""
    version, name = inspect(session, dialect, where)
    for step in MIGRATIONS[version:]:
        for statement in step:
            session.execute(statement.format(**asdict(dialect)))
    if version == 0:
        name = secrets.token_hex(6)
        session.execute("INSERT INTO keepgate_meta (version, name) VALUES (0, ?)", [name])
    session.execute("UPDATE keepgate_meta SET version = ?", [len(MIGRATIONS)])
    return name


def migrate_own_tables(
    session: Session, dialect: SqlDialect, owner: str, migrations: Sequence[tuple[str, ...]]
) -> None:
    """The same for a hub's or a proxy's tables. Their version is the revision of a state."""
    name, query = f"{owner}-tables", "SELECT revision FROM keepgate_state WHERE name = ?"
    [(version,)] = session.execute(query, [name]).fetchall() or [(0,)]
    if version > len(migrations):
        raise ConfigError(f"a newer keepgate has used this {owner}'s ledger; upgrade keepgate")
    for step in migrations[version:]:
        for statement in step:
            session.execute(statement.format(**asdict(dialect)))
    session.execute(
        """INSERT INTO keepgate_state (name, revision, value) VALUES (?, ?, ?)
        ON CONFLICT (name) DO UPDATE SET revision = excluded.revision""",
        [name, len(migrations), b""],
    )
