"""Django's connections during one attempt: alive when it begins and, if it is atomic, committed with the checkpoint."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import sqlalchemy as sa
from django import db
from django.db import connections, transaction
from django.db.backends.signals import connection_created

from orchestrator.contrib.django import databases, internals
from orchestrator.errors import StepMisuse
from orchestrator.runtime.engine import log
from orchestrator_stores.application import sessions, step_connections
from orchestrator_stores.db.database import Database
from orchestrator_stores.db.outages import refuses_writes
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.records import RunRow, Transition

# The engine may write after these and before the step's body, which on SQLite would wait for the step's own lock.
_QUESTIONS = ("cancel_if", "guard")


def _has_lost_connection(wrapper: Any) -> bool:
    if wrapper.connection is None or internals.closed_in_transaction(wrapper):
        return True
    # PostgreSQL refuses Django's test query in a transaction that has merely failed.
    return bool(wrapper.connection.closed) if wrapper.vendor == "postgresql" else not wrapper.is_usable()


@contextlib.contextmanager
def reporting_lost_connection(wrapper: Any, database: Database) -> Iterator[None]:
    """Close a connection that the block has lost, and raise `DatabaseUnavailable` in place of Django's error."""
    try:
        yield
    except (db.OperationalError, db.InterfaceError, DatabaseUnavailable) as error:
        if not _has_lost_connection(wrapper):
            raise
        _close(wrapper)
        raise DatabaseUnavailable(f"Cannot use the database at {database}: {error}") from error


def _close(wrapper: Any) -> None:
    with contextlib.suppress(db.Error):
        wrapper.close()


def _refuse_local_setting(execute: Callable[..., Any], sql: str, *arguments: Any) -> Any:
    if sessions.LOCAL_SETTING.match(str(sql)):
        raise StepMisuse(
            "The prepare_session hook makes a local setting, which would end at once: under Django the hook runs "
            "outside any transaction. Use SET without LOCAL, or set_config(name, value, false)."
        )
    return execute(sql, *arguments)


class DjangoStep(sessions.StepTransaction):
    def __init__(self, database: Database, run: RunRow, alias: str, *, atomic: bool) -> None:
        super().__init__(database, run, self._misuse)
        self._wrapper = connections[alias]
        self._atomic = atomic
        self._block: Any = None
        self._earlier_callbacks = 0
        self._prepared = False
        self._write_refused = False
        self._on_close = contextlib.ExitStack()
        self._in_test = isinstance(database, databases.HarnessDatabase)
        self._on_close.enter_context(internals.checking_statements(self._wrapper, self._note_refused_write))
        # A kept connection may have died while the worker was idle, which must not cost the step an attempt.
        for wrapper in self._idle_connections():
            if not wrapper.is_usable():
                _close(wrapper)

    def _idle_connections(self) -> list[Any]:
        """The thread's open connections that are in no transaction. A test's are left alone."""
        if self._in_test:
            return []
        opened = [wrapper for wrapper in connections.all(initialized_only=True) if wrapper.connection is not None]
        return [wrapper for wrapper in opened if not wrapper.in_atomic_block]

    def _note_refused_write(self, execute: Callable[..., Any], *arguments: Any) -> Any:
        """After a failover a kept connection stays read-only, and Django takes it for usable."""
        try:
            return execute(*arguments)
        except (db.Error, sa.exc.DBAPIError) as error:
            if refuses_writes(error) and not isinstance(self._database, databases.BorrowedDatabase):
                self._write_refused = self._altered = True
            raise

    def _misuse(self, action: str) -> Exception:
        return StepMisuse(
            f"{self._run.flow}.{self._run.step} caused a {action} of its transaction, perhaps by catching a database "
            "error. Raise to roll back, and wrap what may fail in its own `with transaction.atomic():`."
        )

    @property
    def session(self) -> NoReturn:
        raise StepMisuse(
            f"{self._run.flow}.{self._run.step} uses ctx.session, which a Django project does not have. Use the ORM, "
            "with @step(atomic=True) to commit its writes with the checkpoint."
        )

    def prepare_connection(self) -> None:
        """Call the `prepare_session` hook now, and again if Django reconnects during the attempt."""
        wrapper = self._wrapper
        if self.set_up is None or self._prepared:
            return
        with reporting_lost_connection(wrapper, self._database):
            wrapper.ensure_connection()
            with databases.borrow(wrapper.alias) as connection, self._database.reporting_outages():
                self._settings = step_connections.read_settings(connection)
            self._call_hook()
        self._prepared = True
        connection_created.connect(self._reconnected)
        self._on_close.callback(connection_created.disconnect, self._reconnected)

    def _reconnected(self, connection: Any, **_: Any) -> None:
        if connection is self._wrapper:
            self._call_hook()

    def _call_hook(self) -> None:
        assert self.set_up is not None
        self._altered = True
        with internals.checking_statements(self._wrapper, _refuse_local_setting):
            result = self.set_up(self._wrapper)
            if inspect.isgenerator(result):
                next(result, None)
                self._on_close.callback(next, result, None)  # runs what follows the `yield`

    def _reset_connection(self) -> None:
        """Leave the next run or task nothing of what the hook set, and no connection that refuses writes."""
        wrapper = self._wrapper
        try:
            self._on_close.close()
        except Exception:
            log.exception("The prepare_session hook failed after %s.%s", self._run.flow, self._run.step)
        if not self._altered or wrapper.connection is None:
            return
        self._altered = False
        if isinstance(self._database, databases.BorrowedDatabase):  # a test's connection must stay open
            if self._settings is not None:
                # It fails only in a transaction that has failed, whose rollback will do the same.
                with contextlib.suppress(sa.exc.DBAPIError), databases.borrow(wrapper.alias) as connection:
                    step_connections.restore_settings(connection, self._settings, local=False)
            return
        if wrapper.vendor == "postgresql":
            wrapper.connection.close()  # Django's own `close` would put it back in a pool
        _close(wrapper)

    def prepare(self, hook: str | None) -> None:
        if not self._atomic or self._block or hook in _QUESTIONS:
            return
        wrapper = self._wrapper
        try:
            wrapper.ensure_connection()
            with internals.beginning_immediately(wrapper):
                block = transaction.atomic(wrapper.alias)
                block.__enter__()
            self._block, self._earlier_callbacks = block, len(internals.commit_callbacks(wrapper))
            self.connection = databases.borrow(wrapper.alias)
            if not self._in_test:
                with self._database.reporting_outages():
                    self._has_snapshot = step_connections.tag(self.connection, self._run)
            step_connections.mark(self.connection)
        except (db.OperationalError, db.InterfaceError, DatabaseUnavailable) as error:
            self._release()
            _close(wrapper)
            raise DatabaseUnavailable(f"Cannot use the database at {self._database}: {error}") from error

    @property
    def used(self) -> bool:
        return self._block is not None

    @property
    def broken(self) -> bool:
        return self.used and (self._write_refused or _has_lost_connection(self._wrapper))

    def flush(self) -> None:
        if self.connection is None:
            return
        if transaction.get_rollback(self._wrapper.alias) or not step_connections.is_intact(self.connection):
            raise self._misuse("rollback")
        if self._database.is_postgres:  # Django's foreign keys are deferred, and their errors are the step's
            self._wrapper.check_constraints()

    def write(self, transition: Transition) -> bool:
        return bool(self._note_refused_write(super().write, transition))

    def commit(self) -> None:
        wrapper = self._wrapper
        # Django would let one callback's error stop the others, and look like a failed commit.
        callbacks = internals.take_commit_callbacks(wrapper, self._earlier_callbacks)
        block, self._block = self._block, None
        try:
            block.__exit__(None, None, None)
        except db.Error as error:
            raise sa.exc.InvalidRequestError(f"{type(error).__name__}: {error}") from error
        for callback in callbacks:
            try:
                callback()
            except Exception:
                log.exception("An on_commit callback of %s.%s failed", self._run.flow, self._run.step)

    def close(self) -> None:
        super().close()
        self._reset_connection()
        for wrapper in self._idle_connections():
            with contextlib.suppress(db.Error):
                wrapper.close_if_unusable_or_obsolete()

    def _release(self) -> None:
        wrapper, block, connection = self._wrapper, self._block, self.connection
        self._block = self.connection = None
        self._has_snapshot = False
        try:
            # A time limit can strike between the start of one of the step's own blocks and its `with`.
            while block in internals.open_blocks(wrapper):
                internals.open_blocks(wrapper)[-1].__exit__(Exception, None, None)
            if connection is not None and wrapper.connection is not None and not self._in_test:
                step_connections.untag(connection, self._run)
        except Exception:
            _close(wrapper)
        finally:
            if connection is not None:
                connection.close()
