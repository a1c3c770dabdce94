"""The transaction that a step writes in, which the engine commits with the checkpoint."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable
from typing import Any, NoReturn

import sqlalchemy as sa
from sqlalchemy.orm import Session

from orchestrator_stores.application import isolation, lent_engines, schema_maps
from orchestrator_stores.application.callers import log
from orchestrator_stores.application.step_connections import (
    is_intact,
    label_of,
    mark,
    read_settings,
    restore_settings,
    tag,
    untag,
)
from orchestrator_stores.db.connections import sqlite_has_begun
from orchestrator_stores.db.database import Database
from orchestrator_stores.db.outages import is_outage
from orchestrator_stores.records import RunRow, Transition
from orchestrator_stores.runs import checkpoints

# One statement whose only effect is a setting that ends with the transaction.
LOCAL_SETTING = re.compile(
    r"\s*(SET\s+LOCAL\s[^;]*|SELECT\s+set_config\(([^;()]|\(\w+\))*,\s*true\s*\))[\s;]*\Z", re.IGNORECASE
)
_COMMENT = re.compile(r"/\*.*?\*/|--[^\n]*", re.DOTALL)
_SESSION_SETTING = re.compile(
    r"(^|;)\s*(USE|SET(?!\s+(LOCAL|CONSTRAINTS|TRANSACTION)\b))\s"
    r"|\bset_config\s*\((?!([^;()]|\(\w+\))*,\s*true\s*\))",
    re.IGNORECASE,
)
_SQLITE_READ = re.compile(r"\s*(SELECT|PRAGMA|BEGIN)\b", re.IGNORECASE)


class _StepSession(Session):
    def __init__(self, connection: sa.Connection, refuse: Callable[[str], Exception]) -> None:
        super().__init__(connection, expire_on_commit=False, join_transaction_mode="rollback_only")
        self._refuse = refuse
        self.used = False

    def connection(self, *args: Any, **kwargs: Any) -> sa.Connection:
        self.used = True  # its driver's cursors would write unseen
        return super().connection(*args, **kwargs)

    def commit(self) -> NoReturn:
        raise self._refuse("commit")

    def rollback(self) -> NoReturn:
        raise self._refuse("rollback")

    def close(self) -> None:
        """Leaves the session open: `with ctx.session:` must not drop the writes that it holds."""


class StepTransaction:
    """Opens on first use.

    `refuse` makes the error for a step that tries to end the transaction itself. `run_blocking` makes each call
    that may wait for the database. `set_up` is the application's `prepare_session` hook, if it has one.
    """

    def __init__(
        self,
        database: Database,
        run: RunRow,
        refuse: Callable[[str], Exception],
        run_blocking: Callable[[Callable[[], Any]], Any] = operator.call,
    ) -> None:
        self._database = database
        self._run = run
        self._refuse = refuse
        self._run_blocking = run_blocking
        self._session: _StepSession | None = None
        self._root: sa.RootTransaction | None = None
        self.connection: sa.Connection | None = None
        self.set_up: Callable[[Any], Any] | None = None
        self.over = False
        self._dropped = False  # on purpose, to stop a commit of the step's own
        self._has_snapshot = False  # it cannot write a row that someone else has changed since it began
        self._settings: dict[str, Any] | None = None  # PostgreSQL's role and search_path before `set_up`
        self._setting_up = False
        self._mentions_search_path = False
        self._altered = False  # the connection may keep a setting of this run's, so no other run may get it

    @staticmethod
    def owns(session: Session) -> bool:
        return isinstance(session, _StepSession)

    def prepare(self, hook: str | None) -> None:
        """Called before each piece of the flow's code."""

    @property
    def session(self) -> Session:
        if self.over:
            raise RuntimeError(f"The attempt at {self._run.flow}.{self._run.step} is over, and so is its ctx.session.")
        if self._session is None:
            self._run_blocking(self._open)
        assert self._session is not None
        return self._session

    def _open(self) -> None:
        self._release()
        try:
            connection = self._begin()
            session = self._session = _StepSession(connection, self._refuse)
            if self.set_up is not None:
                self._set_up(session, self.set_up)
        except BaseException:
            # A step that catches the error must not get a session that is only half prepared.
            self._release()
            raise

    def _begin(self) -> sa.Connection:
        database = self._database
        connection = self.connection = database.checkout_for_step(label_of(self._run)["tag"])
        sa.event.listen(connection, "before_cursor_execute", self._note_use)
        with database.reporting_outages():
            lent_engines.add_listeners(database, connection)
            level = lent_engines.isolation_level(database, connection)
            self._root = connection.execution_options(isolation_level=level).begin()
            self._has_snapshot = tag(connection, self._run)
            mark(connection)
            if self.set_up is not None:
                self._settings = read_settings(connection)
        if tenant := schema_maps.of_run(self._run):
            connection.execution_options(schema_translate_map=tenant)
        sa.event.listen(connection, "commit", self._refuse_commit)
        for name in ("execute", "exec_driver_sql", "scalar"):
            setattr(connection, name, functools.partial(self._send, getattr(connection, name)))
        return connection

    def _send(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._run_blocking(functools.partial(method, *args, **kwargs))

    def _set_up(self, session: _StepSession, set_up: Callable[[Any], Any]) -> None:
        self._setting_up = True
        try:
            set_up(session)
        except sa.exc.DBAPIError as error:
            if not is_outage(error):
                raise
            with self._database.reporting_outages():
                raise
        finally:
            self._setting_up = False
            self._altered = self._altered or session.used  # it took the connection, and may have used it unseen
            session.used = False

    def _note_use(self, connection: sa.Connection, cursor: Any, statement: str, *_: Any) -> None:
        if self._setting_up:
            self._altered = self._altered or not LOCAL_SETTING.match(statement)
        elif self._session is not None:
            self._session.used = True
        if not self._database.is_sqlite:
            if _SESSION_SETTING.search(_COMMENT.sub(" ", statement)):
                self._altered = True
            if "search_path" in statement.lower():
                self._mentions_search_path = True
        # The driver begins only before statements that it recognises, and would commit `WITH ... UPDATE` at once,
        # or a savepoint at its release.
        elif self._root and not cursor.connection.in_transaction and not _SQLITE_READ.match(statement):
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    @property
    def used(self) -> bool:
        """Whether the step may have written. Any statement of its own counts: a SELECT can call a function."""
        return self._session is not None and self._session.used

    @property
    def locks_sqlite(self) -> bool:
        """Whether the step holds SQLite's only write lock, so that any other write would wait for it."""
        if not self._database.is_sqlite or self.connection is None or self.connection.invalidated:
            return False
        return sqlite_has_begun(self.connection)

    @property
    def blocks_run_writes(self) -> bool:
        """Whether a write to the run's row on another connection would wait for this transaction, or make it fail."""
        return self._has_snapshot or self.locks_sqlite

    def peek(self, load: Callable[[Session], Any]) -> Any:
        """Read as the step would, and leave no transaction open that was not open before."""
        was_open = self._session is not None
        try:
            return self.read(load)
        finally:
            if not was_open:
                self._release()

    def read(self, load: Callable[[Session], Any]) -> Any:
        """Load something for the step, which leaves it nothing to redo if the connection is lost."""
        session: Any = self.session
        used = session.used
        with session.no_autoflush:
            loaded = load(session)
        session.used = used
        return loaded

    def _refuse_commit(self, connection: sa.Connection) -> None:
        if self._root is not None:
            self._dropped = True
            connection.invalidate()
            raise self._refuse("commit")

    @property
    def broken(self) -> bool:
        """Whether the connection was lost, and the step's writes with it."""
        return self.connection is not None and self.connection.invalidated and not self._dropped

    def flush(self) -> None:
        """Send the step's pending writes, so that their errors and their locks come before the checkpoint's."""
        if self._session is None or self.connection is None:
            return
        self._session.dispatch.before_commit(self._session)
        self._session.flush()
        if not self.used:
            return
        if self._root is None or not self._root.is_active or not is_intact(self.connection):
            raise self._refuse("rollback")
        if self._database.is_postgres:
            self.connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")

    def write(self, transition: Transition) -> bool:
        """Write the checkpoint in this transaction, after `flush`. False if the run has changed since it was read."""
        connection = self.connection
        assert connection is not None
        lent_engines.remove_error_handlers(connection)
        ours = schema_maps.of_bind(self._database.target)
        if self.set_up is not None or self._altered or self._mentions_search_path:
            ours = schema_maps.for_library(self._database)
        if ours != schema_maps.of_bind(connection):
            connection.execution_options(schema_translate_map=ours)
        if self._settings is not None:
            restore_settings(connection, self._settings, local=True)
        address = None
        if self._has_snapshot and self._database.is_postgres:
            address = isolation.reach_run_directly(self._database, connection, self._run.id)
        if checkpoints.write(connection, transition, address):
            return True
        if self._has_snapshot:
            # This fails if the run's latest revision is newer than the snapshot, where no later try could find it.
            checkpoints.lock(connection, self._run.id)
        return False

    def commit(self) -> None:
        root, self._root = self._root, None
        if root is not None and self._session is not None:
            root.commit()
            try:
                self._session.dispatch.after_commit(self._session)
            except Exception:
                log.exception("An after_commit listener failed after %s.%s", self._run.flow, self._run.step)

    def close(self) -> None:
        """Roll back whatever is not committed. A connection that cannot even do that is thrown away."""
        self.over = True
        self._release()

    def _release(self) -> None:
        connection, session = self.connection, self._session
        self.connection = self._session = self._root = self._settings = None
        self._has_snapshot = False
        if connection is None:
            return
        try:
            if session is not None:
                Session.close(session)
            connection.rollback()
            untag(connection, self._run)
            if self._altered:
                connection.invalidate()
        except Exception:
            connection.invalidate()
        finally:
            self._altered = False
            connection.close()
