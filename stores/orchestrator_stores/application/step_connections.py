"""What is set on a step's connection, so that the engine can check its transaction and end it from outside."""

from __future__ import annotations

import contextlib
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.application import isolation
from orchestrator_stores.columns import MYSQL
from orchestrator_stores.records import RunRow

# Only the role that logged in may end its own sessions, so this statement leaves a role that it has assumed.
_END_TAGGED_BACKENDS = sa.text(
    "SELECT CASE WHEN set_config('role', 'none', true) IS NOT NULL THEN pg_terminate_backend(pid) END "
    "FROM pg_stat_activity WHERE application_name = :tag AND usename = session_user"
)
_TAG = sa.text("SELECT set_config('application_name', :tag, true), current_setting('transaction_isolation')")
_READ_SETTINGS = "SELECT current_setting('role') AS role, current_setting('search_path') AS search_path"
_RESTORE_SETTINGS = "SELECT set_config('role', :role, {local}), set_config('search_path', :search_path, {local})"
_MARK = "orchestrator_step"


def read_settings(connection: sa.Connection) -> dict[str, Any] | None:
    """On PostgreSQL, the settings that decide whether the library can reach its own tables."""
    if connection.dialect.name != "postgresql":
        return None
    return dict(connection.exec_driver_sql(_READ_SETTINGS).mappings().one())


def restore_settings(connection: sa.Connection, settings: dict[str, Any], *, local: bool) -> None:
    """Put back what `read_settings` returned: with `local`, until the transaction ends."""
    connection.execute(sa.text(_RESTORE_SETTINGS.format(local=local)), settings)


def mark(connection: sa.Connection) -> None:
    """MySQL silently begins anew after a deadlock that the step has swallowed. A savepoint shows whether it did."""
    if connection.dialect.name in MYSQL:
        connection.exec_driver_sql(f"SAVEPOINT {_MARK}")


def is_intact(connection: sa.Connection) -> bool:
    """Whether the transaction is still the one that was marked."""
    if connection.dialect.name in MYSQL:
        try:
            connection.exec_driver_sql(f"RELEASE SAVEPOINT {_MARK}")
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise
            return False
    return True


def label_of(run: RunRow) -> dict[str, Any]:
    return {"tag": f"flow:{run.id}:{run.fence}"}


def tag(connection: sa.Connection, run: RunRow) -> bool:
    """Mark a step's transaction, so that `evict` can find it.

    Returns whether the transaction will fail if it writes a row that someone else has changed since it began.
    """
    if connection.dialect.name == "postgresql":
        return connection.execute(_TAG, label_of(run)).one()[1] in ("repeatable read", "serializable")
    if connection.dialect.name in MYSQL:
        connection.execute(sa.text("SELECT GET_LOCK(:tag, 0)"), label_of(run))
        return getattr(connection.dialect, "is_mariadb", False) and isolation.mariadb_checks_snapshot(connection)
    return False


def untag(connection: sa.Connection, run: RunRow) -> None:
    if connection.dialect.name in MYSQL:
        connection.execute(sa.text("SELECT RELEASE_LOCK(:tag)"), label_of(run))


def evict(connection: sa.Connection, run: RunRow) -> None:
    """End the transaction of a lost attempt. A frozen worker would keep its row locks and block its replacement."""
    if connection.dialect.name == "postgresql":
        connection.execute(_END_TAGGED_BACKENDS, label_of(run))
    elif connection.dialect.name in MYSQL:
        holder = connection.execute(sa.text("SELECT IS_USED_LOCK(:tag)"), label_of(run)).scalar()
        if holder:
            with contextlib.suppress(sa.exc.OperationalError):  # it ended in between
                connection.exec_driver_sql(f"KILL {int(holder)}")
