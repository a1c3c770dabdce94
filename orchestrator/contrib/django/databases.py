"""Reaches the database of a Django alias: on connections of the library's own, or on the calling thread's."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from django.db import connections, transaction

from orchestrator.contrib.django import internals
from orchestrator.errors import nearest
from orchestrator_stores.application import borrowed
from orchestrator_stores.application.schema_maps import SchemaMap
from orchestrator_stores.db import migrate
from orchestrator_stores.db.connections import Target
from orchestrator_stores.db.database import Database
from orchestrator_stores.db.drivers import CONNECT_ARGUMENTS
from orchestrator_stores.db.notifications import Notifications
from orchestrator_stores.errors import ConfigurationError, SchemaError

_DRIVERS = {
    "psycopg": "postgresql+psycopg",
    "psycopg2": "postgresql+psycopg2",
    "MySQLdb": "mysql+mysqldb",
    "pymysql": "mysql+pymysql",
    "sqlite3.dbapi2": "sqlite",
}
# These make psycopg read and write values in the way that Django's ORM expects, which is not SQLAlchemy's.
_DJANGOS_OWN = ("cursor_factory", "context")


def url_of(alias: str) -> sa.URL:
    """Names the database and its driver. It is never connected to, so it holds no password."""
    if alias not in connections:
        raise ConfigurationError(f"settings.DATABASES has no {alias!r}.{nearest(alias, connections)}")
    wrapper = connections[alias]
    given, driver = wrapper.settings_dict, getattr(getattr(wrapper, "Database", None), "__name__", None)
    if driver not in _DRIVERS:
        raise ConfigurationError(
            f"The database {alias!r} is {given['ENGINE']}. With django=, it must be PostgreSQL, MySQL or SQLite."
        )
    if wrapper.vendor == "sqlite":
        in_memory = wrapper.is_in_memory_db()
        return sa.URL.create("sqlite", database=":memory:" if in_memory else str(Path(given["NAME"]).resolve()))
    return sa.URL.create(_DRIVERS[driver], host=given["HOST"] or None, database=given["NAME"] or None)


def target_of(alias: str) -> Target:
    """Connects as Django would, with the same credentials and options."""
    url = url_of(alias)
    if url.get_backend_name() == "sqlite":
        return url

    def connect() -> Any:
        wrapper = connections.create_connection(alias)
        options = wrapper.settings_dict["OPTIONS"]
        given = {name: value for name, value in wrapper.get_connection_params().items() if name not in _DJANGOS_OWN}
        if "prepare_threshold" not in options:
            given.pop("prepare_threshold", None)
        raw = wrapper.Database.connect(**(CONNECT_ARGUMENTS.get(url.get_driver_name(), {}) | given))
        if role := options.get("assume_role"):
            borrowed.assume_role(raw, role)
        return raw

    return sa.create_engine(url, creator=connect, pool_size=10, max_overflow=-1, pool_use_lifo=True)


def borrow(alias: str) -> sa.Connection:
    """The calling thread's Django connection, in whatever transaction it is."""
    return _lender(alias, url_of(alias)).borrow()


@functools.cache
def _lender(alias: str, url: sa.URL) -> borrowed.Lender:
    def current() -> Any:
        connections[alias].ensure_connection()
        return connections[alias].connection

    return borrowed.Lender(url, current)


def is_test_database(alias: str) -> bool:
    """Whether Django's test runner, or pytest-django, has replaced the alias's database."""
    if not internals.is_testing():
        return False
    wrapper = connections[alias]
    if wrapper.vendor == "sqlite" and wrapper.is_in_memory_db():
        return True
    given = wrapper.settings_dict
    # A parallel run adds a suffix, before a file's extension.
    return str(given["NAME"]).startswith(os.path.splitext(given["TEST"]["NAME"] or "test_")[0])


class Dispatch:
    """An `on_commit` callback of the library's. It acts once, since a test may run such callbacks too."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action: Callable[[], None] | None = action

    def __call__(self) -> None:
        action, self.action = self.action, None
        if action:
            action()


class BorrowedDatabase(Database):
    """Does everything on Django's connection, where it sees a test's uncommitted rows and is rolled back with them."""

    def __init__(self, alias: str, **options: Any) -> None:
        super().__init__(url_of(alias), **options)
        self._alias, self._keeps_one = alias, False

    def _make_notifications(self) -> Notifications:
        return Notifications(None)

    def checkout(self) -> sa.Connection:
        return borrow(self._alias)

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        with self.connect() as connection, transaction.atomic(self._alias):
            yield connection

    def check_schema(self) -> None:
        if not self._checked:
            with self.checkout() as connection:
                if migrate.problem(connection):
                    raise SchemaError(
                        'The test database has no orchestrator tables. Add "orchestrator.contrib.django" to '
                        "INSTALLED_APPS, and import the Orchestrator's module in the project's __init__.py."
                    )
            self._checked = True

    def migrate(self) -> None:
        whole = transaction.atomic(self._alias) if connections[self._alias].features.can_rollback_ddl else nullcontext()
        with whole, self.checkout() as connection:
            if migrate.problem(connection):
                migrate.apply(connection)
        self._checked = True

    def empty(self) -> None:
        with self.transaction() as connection:
            borrowed.empty(connection)


class HarnessDatabase(BorrowedDatabase):
    """A test case never commits, so what would have been committed is dispatched at the next use or `atomic()`."""

    schema_map: SchemaMap | None = None  # names the tables' schema, since a step may change the `search_path`

    def checkout(self) -> sa.Connection:
        self._dispatch_ended()
        return super().checkout().execution_options(schema_translate_map=self.schema_map)

    def dispatch_before_block(self, execute: Callable[..., Any], sql: Any, *arguments: Any) -> Any:
        """An execute wrapper. Without it, a block would take what earlier ones had started for its own."""
        if str(sql).startswith("SAVEPOINT "):
            self._dispatch_ended()
        return execute(sql, *arguments)

    def _dispatch_ended(self) -> None:
        wrapper = connections[self._alias]
        if not internals.in_own_atomic(wrapper):
            for callback in internals.commit_callbacks(wrapper):
                if isinstance(callback, Dispatch):
                    callback()
