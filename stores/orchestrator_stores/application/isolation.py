"""What isolation levels above READ COMMITTED mean for a step's transaction."""

from __future__ import annotations

import sqlalchemy as sa

from orchestrator_stores.db.database import Database
from orchestrator_stores.db.outages import code_of
from orchestrator_stores.db.schema import runs

# PostgreSQL's serialization failure and deadlock; MySQL's row changed since the snapshot, and its deadlock.
_CONFLICTS = ("40001", "40P01", 1020, 1213)
_SNAPSHOT_ISOLATION = "orchestrator.snapshot_isolation"


def find_conflict(error: BaseException | None) -> BaseException | None:
    """The driver's error, if this one comes from a serialization failure or a deadlock. A rerun cures both."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if error is None or id(error) in seen:
            continue
        if _is_conflict(error):
            return error
        seen.add(id(error))
        pending.append(error.__cause__ or error.__context__)
        if isinstance(error, BaseExceptionGroup):
            pending.extend(error.exceptions)
    return None


def _is_conflict(error: BaseException) -> bool:
    if type(error).__module__.startswith("oracledb"):
        return str(error).startswith(("ORA-08177", "ORA-00060"))
    return code_of(error) in _CONFLICTS


def reach_run_directly(database: Database, connection: sa.Connection, run_id: str) -> str | None:
    """Return the physical address of a run's row in PostgreSQL, and make the transaction prefer it to any scan.

    At SERIALIZABLE, a search counts as reading a whole page of an index or a whole table. The checkpoints of
    unrelated runs would then conflict, so the search is made on another connection.
    """
    connection.exec_driver_sql("SET LOCAL enable_seqscan = off")
    query = sa.select(sa.literal_column("CAST(ctid AS text)", sa.Text)).where(runs.c.id == run_id)
    with database.connect() as other:
        return other.scalar(query)


def mariadb_checks_snapshot(connection: sa.Connection) -> bool:
    """Whether MariaDB refuses this transaction's write to a row that has changed since its first read."""
    if _SNAPSHOT_ISOLATION not in connection.info:
        query = "SHOW VARIABLES WHERE Variable_name IN ('innodb_snapshot_isolation', 'tx_isolation')"
        values = {value for _, value in connection.exec_driver_sql(query)}
        connection.info[_SNAPSHOT_ISOLATION] = "ON" in values and "READ-COMMITTED" not in values
    return bool(connection.info[_SNAPSHOT_ISOLATION])
