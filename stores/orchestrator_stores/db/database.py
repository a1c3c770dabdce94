"""One database: its connections, its transactions and its clock."""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from orchestrator_stores.columns import MYSQL, ServerTime
from orchestrator_stores.db import health, migrate
from orchestrator_stores.db.connections import PING_AFTER_IDLE, Target, limit_of, make_engine, shown, url_of
from orchestrator_stores.db.direct import first_row
from orchestrator_stores.db.notifications import Notifications
from orchestrator_stores.db.outages import cause_of, is_outage
from orchestrator_stores.db.slots import DEFAULT_LIMIT, Slots
from orchestrator_stores.errors import DatabaseUnavailable, SchemaError

Clock = Callable[[], datetime]

_CLOCK_TRUSTED_FOR = 30.0
# A frozen process must not keep a run locked for longer than its lease would last.
_IDLE_SECONDS = 15
_KEPT_FOR = 0.2
_RELEASE_SLOT = "orchestrator.release_slot"


class _Reading(NamedTuple):
    """The database's time, as it was at some moment between the question and the answer, by `time.monotonic`."""

    time: datetime
    asked: float
    answered: float


class Database:
    """Connects on first use, and again in each forked process.

    A given `clock` replaces the database's own. With `create` off, a missing SQLite file or schema is an error.
    `durable` is off only for a SQLite file that will be thrown away. A connection that has been idle for
    `ping_after` seconds is tested before its next use. `max_connections` caps the connections of this process, by
    default at a lent Engine's limit or else at `DEFAULT_LIMIT`.
    """

    def __init__(
        self,
        target: Target,
        *,
        clock: Clock | None = None,
        create: bool = True,
        durable: bool = True,
        ping_after: float = PING_AFTER_IDLE,
        max_connections: int | None = None,
    ) -> None:
        self.target = target
        self.url = url_of(target)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.is_postgres = self.url.get_backend_name() == "postgresql"
        self.clock: Clock | None = clock or (_system_time if self.is_sqlite else None)
        self.create = create
        self._durable, self._ping_after = durable, ping_after
        self._engine: sa.Engine | None = None
        self._gate = threading.RLock()
        self._slots = Slots(max_connections or limit_of(target) or DEFAULT_LIMIT)
        self._checked = False
        self._reading: _Reading | None = None
        self._keeps_one = self.is_postgres and self._slots.limit >= 10
        self._kept: sa.Connection | None = None
        self._kept_lock, self._kept_until = threading.Lock(), 0.0
        self.notifications = self._make_notifications()
        _databases.add(self)

    def _make_notifications(self) -> Notifications:
        return Notifications(self if self.is_postgres else None)

    def __str__(self) -> str:
        return shown(self.url)

    @property
    def engine(self) -> sa.Engine:
        with self._gate:
            if self._engine is None:
                if self.is_sqlite and not self.create and not Path(self.url.database or "").exists():
                    raise SchemaError(
                        f"There is no database at {self}. Name your application with -A, or create the database "
                        "with `orchestrator migrate`."
                    )
                self._engine = make_engine(self.target, self._ping_after)
                sa.event.listen(self._engine, "checkin", _release_slot)
                sa.event.listen(self._engine, "detach", _release_slot)
                if not self._durable:
                    sa.event.listen(self._engine, "connect", lambda raw, _: raw.execute("PRAGMA synchronous = OFF"))
            return self._engine

    def close(self) -> None:
        self.notifications.close()
        with self._kept_lock:
            self._return_kept()
        if self._engine is not None:
            self._engine.dispose()

    @contextmanager
    def reporting_outages(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.SQLAlchemyError as error:
            if not isinstance(error, sa.exc.OperationalError | sa.exc.TimeoutError) and not is_outage(error):
                raise
            raise DatabaseUnavailable(f"Cannot use the database at {self}: {cause_of(error)}") from error

    def checkout(self) -> sa.Connection:
        """An autocommit connection that the caller must close."""
        if not self.is_sqlite:
            return self._checkout_in_slot(for_step=False)
        engine = self.engine
        with self.reporting_outages(), self._gate:
            return engine.connect()

    def checkout_for_step(self, name: str) -> sa.Connection:
        """Like `checkout`, for a step's session, whose transaction will have the application name `name`.

        It waits until the process has a connection to spare, and its statements may take any time.
        """
        if self.is_sqlite:
            return self.checkout()
        connection = self._checkout_in_slot(for_step=True)
        health.allow_slow_statements(connection, name)
        return connection

    def _checkout_in_slot(self, *, for_step: bool) -> sa.Connection:
        engine, slots = self.engine, self._slots
        slot = slots.acquire(for_step=for_step)
        try:
            with self.reporting_outages():
                connection = engine.connect()
            kept: Any = connection.connection.record_info  # unlike `info`, it outlives a lost connection
            kept[_RELEASE_SLOT] = functools.partial(slots.release, slot)
        except BaseException:
            slots.release(slot)
            raise
        return connection

    def migrate(self) -> None:
        with self.reporting_outages(), self.checkout() as connection:
            health.allow_slow_statements(connection)
            migrate.upgrade(connection)
        self._checked = True

    def check_schema(self) -> None:
        if self._checked:
            return
        with self.reporting_outages(), self.checkout() as connection:
            problem = migrate.problem(connection)
        if problem and self.is_sqlite and self.create:
            self.migrate()
        elif problem:
            raise SchemaError(f"The database at {self} {problem}")
        self._checked = True

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """A connection on which each statement commits by itself."""
        self.check_schema()
        with self.reporting_outages(), self.checkout() as connection:
            yield connection

    def first_row(self, statement: Any, values: dict[str, Any]) -> Any:
        """Run one cached statement, which commits by itself.

        Taking a connection from the pool costs a tenth of an empty step, so on PostgreSQL one is kept for this.
        """
        if not self._keeps_one or not self._kept_lock.acquire(blocking=False):
            with self.connect() as connection:
                return first_row(connection, statement, values)
        try:
            if time.monotonic() > self._kept_until:  # the pool tests a connection that has been idle
                self._return_kept()
                self.check_schema()
            self._kept = self._kept or self.checkout()
            with self.reporting_outages():
                row = first_row(self._kept, statement, values)
            self._kept_until = time.monotonic() + _KEPT_FOR
            return row
        except BaseException:
            self._return_kept()
            raise
        finally:
            self._kept_lock.release()

    def _return_kept(self) -> None:
        connection, self._kept = self._kept, None
        if connection is not None:
            connection.close()

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """A short READ COMMITTED transaction. No user code runs inside one."""
        with self.connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.execution_options(isolation_level="READ COMMITTED")
            if self.is_postgres:
                connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = {_IDLE_SECONDS * 1000}")
            with _limiting_idle(connection) if connection.dialect.name in MYSQL else nullcontext():
                yield connection
                connection.commit()

    @property
    def checked(self) -> bool:
        """Whether the tables are known to be committed, so that other connections can read them."""
        return self._checked

    @property
    def may_create_tables(self) -> bool:
        """Whether the next use might first make a SQLite file or its tables. It ignores `create`, which can change."""
        return self.is_sqlite and not self._checked

    def now(self) -> datetime:
        """The database's time, carried forward from its last reading. It lags a little, and never leads."""
        if self.clock:
            return self.clock()
        if self._reading is None or time.monotonic() - self._reading.answered > _CLOCK_TRUSTED_FOR:
            with self.connect() as connection:
                self.read_time(connection)
        return self.estimate()

    def ping(self) -> None:
        """Raises `DatabaseUnavailable` in an outage."""
        with self.connect() as connection:
            connection.execute(sa.select(sa.literal_column("1")))

    def estimate(self) -> datetime:
        """Like `now`, but never asks the database, so it works through an outage."""
        return self.estimate_with_lag()[0]

    def estimate_with_lag(self) -> tuple[datetime, float]:
        """The estimate, and the most seconds by which it can be behind the database's clock."""
        reading = self._reading
        if self.clock or reading is None:
            return (self.clock or _system_time)(), 0.0
        return reading.time + timedelta(seconds=time.monotonic() - reading.answered), reading.answered - reading.asked

    def read_time(self, connection: sa.Connection) -> None:
        asked = time.monotonic()
        self.set_time(connection.execute(sa.select(ServerTime())).scalar_one(), asked)

    def set_time(self, reading: datetime, asked: float) -> None:
        """Take the time from a statement that was sent at `asked`, by `time.monotonic`."""
        self._reading = _Reading(reading, asked, time.monotonic())


@contextmanager
def _limiting_idle(connection: sa.Connection) -> Iterator[None]:
    """MySQL's limit is the session's, and must not stay on for a step that uses this connection next."""
    connection.exec_driver_sql(f"SET SESSION wait_timeout = {_IDLE_SECONDS}")
    try:
        yield
    finally:
        try:
            connection.exec_driver_sql("SET SESSION wait_timeout = DEFAULT")
        except sa.exc.SQLAlchemyError:
            connection.invalidate()


def _release_slot(_: Any, record: Any) -> None:
    if release := record.record_info.pop(_RELEASE_SLOT, None):
        release()


def _system_time() -> datetime:
    return datetime.now(UTC)


@functools.cache
def _forgiving_insert(table: sa.Table, dialect: str) -> sa.Executable:
    from sqlalchemy.dialects import postgresql, sqlite

    insert = (postgresql.insert if dialect == "postgresql" else sqlite.insert)(table)
    return insert.on_conflict_do_nothing().returning(*table.primary_key)


def insert_unless_duplicate(connection: sa.Connection, table: sa.Table, values: dict[str, Any]) -> Any:
    """Insert a row and return its key, or None if a unique index refuses it. The transaction stays usable."""
    if connection.dialect.name in ("postgresql", "sqlite"):
        return connection.execute(_forgiving_insert(table, connection.dialect.name), values).scalar()
    try:
        key = connection.execute(table.insert(), values).inserted_primary_key
    except sa.exc.IntegrityError:
        return None
    return key[0] if key else None


def ensure_row(connection: sa.Connection, table: sa.Table, values: dict[str, Any]) -> None:
    """Insert a row unless its key exists, in a transaction that goes on to lock or change it."""
    if connection.dialect.name in MYSQL:
        from sqlalchemy.dialects import mysql

        # A refused insert would keep a shared lock, and two holders that then want the row deadlock.
        unchanged = {column.name: column for column in table.primary_key}
        connection.execute(mysql.insert(table).values(values).on_duplicate_key_update(unchanged))
    else:
        insert_unless_duplicate(connection, table, values)


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_inherited: list[object] = []  # never collected: closing them would end the parent's connections
_gated: list[Database] = []


def _before_fork() -> None:
    # SQLite keeps its locks in process memory. A child that inherited one would wait on it for ever.
    for database in list(_databases):
        if database.is_sqlite and database._engine is not None:
            database._gate.acquire()
            _gated.append(database)
            pool: Any = database._engine.pool
            give_up = time.monotonic() + 1
            while pool.checkedout() and time.monotonic() < give_up:
                time.sleep(0.002)
            database.close()


def _after_fork_in_parent() -> None:
    while _gated:
        _gated.pop()._gate.release()


def _after_fork_in_child() -> None:
    _gated.clear()
    for database in _databases:
        database._gate, database._kept_lock = threading.RLock(), threading.Lock()
        database._slots = Slots(database._slots.limit)
        database.notifications = database._make_notifications()
        if database._engine is not None:
            _inherited.append((database._engine, database._kept))
            database._engine = database._kept = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
