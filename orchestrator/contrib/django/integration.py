"""How flows meet a Django project's data: its `atomic()` blocks and its models."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import sqlalchemy as sa
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import connections, models, router, transaction

from orchestrator import validation
from orchestrator.authoring.definition import StepSpec
from orchestrator.contrib.django import databases, internals
from orchestrator.contrib.django.steps import DjangoStep, reporting_lost_connection
from orchestrator.errors import InvalidInput
from orchestrator.runtime.coroutines import run_to_end
from orchestrator.runtime.integration import Hero, Integration, Joined
from orchestrator_stores.application import callers, schema_maps
from orchestrator_stores.application.sessions import StepTransaction
from orchestrator_stores.db.connections import Target
from orchestrator_stores.db.database import Database
from orchestrator_stores.errors import ConfigurationError
from orchestrator_stores.records import RunRow

T = TypeVar("T")

aliases: set[str] = set()  # of the databases that hold flows


class DjangoIntegration(Integration):
    """Reads no setting until it is used, since a project makes its Celery application before Django is set up."""

    pytest_fixtures = ("db",)
    session_hook_may_yield = True

    def __init__(self, alias: str) -> None:
        self.alias = validation.name(alias, 'django=, the alias of a database such as "default",', ConfigurationError)
        aliases.add(alias)

    def missing_internals(self) -> list[str]:
        return super().missing_internals() + internals.missing(connections[self.alias])

    def database(self, **options: Any) -> Database:
        databases.url_of(self.alias)
        # Connections of its own would miss a test's rows, outlive its rollback, and block DROP DATABASE.
        if databases.is_test_database(self.alias):
            return databases.BorrowedDatabase(self.alias, **options)
        return Database(databases.target_of(self.alias), **options)

    @contextmanager
    def testing(self, target: Target | None, scratch: Target, **options: Any) -> Iterator[Database]:
        if target is not None:
            raise ConfigurationError("With django=, the harness uses Django's test database. Give it no other.")
        database = databases.HarnessDatabase(self.alias, **options)
        if not databases.is_test_database(self.alias):
            raise ConfigurationError(
                f"The harness would run the real flows in {database}. Use it in a django.test.TestCase, or mark the "
                "test with @pytest.mark.django_db."
            )
        database.check_schema()
        database.schema_map = schema_maps.for_library(database)
        try:
            with internals.checking_statements(connections[self.alias], database.dispatch_before_block):
                yield database
        finally:
            if not connections[self.alias].in_atomic_block:
                database.empty()

    # Callers' transactions.

    @contextmanager
    def join(self, database: Database, session: Any, hero: Any = None) -> Iterator[Joined | None]:
        if session is not None:
            raise InvalidInput("With django=, a call joins the current atomic() block. Leave session= out.")
        wrapper = connections[self.alias]
        if isinstance(database, databases.HarnessDatabase):
            joins = internals.in_own_atomic(wrapper)
        else:
            joins = _in_transaction(wrapper)
        if not joins:
            yield None
            return

        def after_commit(action: Callable[[], None]) -> None:
            # Django has no hook for a transaction that is managed by hand, so a sweeper dispatches for that.
            if wrapper.in_atomic_block:
                wrapper.on_commit(databases.Dispatch(action))

        wrapper.validate_no_broken_transaction()
        hooked = self.session_hook is not None
        try:
            with (
                databases.borrow(self.alias) as connection,
                callers.joining(database, connection, any_search_path=hooked),
            ):
                yield Joined(connection, after_commit)
        except sa.exc.DBAPIError as error:
            # As the ORM does, so that the block cannot commit without the run, and the error is one that callers catch.
            if wrapper.in_atomic_block:
                transaction.set_rollback(True, self.alias)
            with wrapper.wrap_database_errors:
                raise error.orig or error from None

    def pending(self, database: Database) -> list[Callable[[], None]]:
        wrapper = connections[self.alias]
        if isinstance(database, databases.HarnessDatabase) and not internals.in_own_atomic(wrapper):
            return []
        callbacks = [each for each in internals.commit_callbacks(wrapper) if isinstance(each, databases.Dispatch)]
        return [callback.action for callback in callbacks if callback.action]

    async def call_async(self, call: Callable[[Any], T], session: Any, hero: Any = None) -> T:
        result: T = await sync_to_async(call)(session)
        return result

    async def call_long(self, call: Callable[[], T]) -> T:
        def needs_callers_connection() -> bool:
            return _in_transaction(connections[self.alias]) or databases.is_test_database(self.alias)

        def apart() -> T:
            try:
                return call()
            finally:
                connections.close_all()  # the thread's own, which a listener may have opened

        if await sync_to_async(needs_callers_connection)():
            return await self.call_async(lambda _: call(), None)
        return await super().call_long(apart)

    # Heroes.

    def _identify_by_model(self, model: Any, identifier: Any) -> Hero | None:
        if not issubclass(model, models.Model):
            return None
        with suppress(ValidationError, TypeError, ValueError):
            key = model._meta.pk.to_python(identifier)
            if key is not None:
                return _hero(model(pk=key))
        raise InvalidInput(f"{identifier!r:.60} cannot be the primary key of a {model.__name__}.")

    def _identify_row(self, hero: Any) -> Hero:
        if not isinstance(hero, models.Model):
            raise InvalidInput(f"hero must be a Django model instance or a (type, id) pair, not {type(hero).__name__}.")
        meta = hero._meta
        if hero._state.adding:
            raise InvalidInput(f"This {meta.object_name} has no row. Save it before using it as a hero.")
        if hero.pk is None:
            raise InvalidInput(
                f"This {meta.object_name} has no row, and lost its primary key when it was deleted. "
                f"Use a pair instead: hero=({meta.object_name}, id)."
            )
        alias = router.db_for_write(meta.model, instance=hero)
        if alias != self.alias:
            raise InvalidInput(
                f"This {meta.object_name} is in the database {alias!r}, and flows are in {self.alias!r}. "
                f'Use a pair instead: hero=("{meta.label}", id).'
            )
        return _hero(hero)

    def hero_exists(self, database: Database, run: RunRow, transaction: StepTransaction) -> bool:
        with reporting_lost_connection(connections[self.alias], database):
            return bool(self._row(run).exists())

    def load_hero(self, run: RunRow, transaction: StepTransaction) -> Any:
        return next(iter(self._row(run)), None)

    def _row(self, run: RunRow) -> Any:
        model = apps.get_model(run.options.hero_model)
        # The default manager may hide rows, and a hidden hero has not been deleted.
        return model._base_manager.using(self.alias).filter(pk=model._meta.pk.to_python(run.hero_id))

    # Steps.

    def step_transaction(self, database: Database, run: RunRow, spec: StepSpec) -> StepTransaction:
        return DjangoStep(database, run, self.alias, atomic=spec.atomic)

    def begin_attempt(self, ctx: Any, transaction: StepTransaction) -> None:
        super().begin_attempt(ctx, transaction)
        assert isinstance(transaction, DjangoStep)
        transaction.prepare_connection()

    def run_async(self, ctx: Any, awaitable: Awaitable[Any], timeout: float | None) -> Any:
        """The async ORM's queries come back to this thread, and so to the step's connection."""
        _ = ctx.hero  # it cannot be loaded from the event loop
        with internals.forgetting_loop():
            return run_to_end(awaitable, timeout, lambda thread: ThreadSensitiveContext(executor=thread))


def _in_transaction(wrapper: Any) -> bool:
    return bool(wrapper.in_atomic_block or (wrapper.connection is not None and not wrapper.autocommit))


def _hero(row: Any) -> Hero:
    meta = row._meta
    identifier = validation.name(meta.pk.value_to_string(row), "A hero's id")
    return Hero(meta.concrete_model._meta.label, identifier, meta.label)
