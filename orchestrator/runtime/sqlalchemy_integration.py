"""How flows meet the sessions and models of a SQLAlchemy application."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy import orm

from orchestrator import validation
from orchestrator.authoring.definition import StepSpec
from orchestrator.errors import InvalidInput, StepMisuse
from orchestrator.runtime.event_loop import off_loop
from orchestrator.runtime.integration import Hero, Integration, Joined
from orchestrator_stores.application import callers, heroes, schema_maps
from orchestrator_stores.application.sessions import StepTransaction
from orchestrator_stores.db.connections import Target
from orchestrator_stores.db.database import Database
from orchestrator_stores.records import RunRow

T = TypeVar("T")

_ASYNC = "sqlalchemy.ext.asyncio"  # by name, since importing it needs greenlet
_USE_ASYNC = (
    "The session or the hero's session is async. Use the call's async twin, such as `await flows.astart`, and give "
    "it that session."
)


class SqlAlchemyIntegration(Integration):
    def __init__(self, target: Target) -> None:
        self._target = target

    def database(self, **options: Any) -> Database:
        return Database(self._target, **options)

    @contextmanager
    def testing(self, target: Target | None, scratch: Target, **options: Any) -> Iterator[Database]:
        database = Database(target or scratch, durable=target is not None, **options)
        try:
            database.migrate()
            yield database
        finally:
            database.close()

    # Callers' transactions.

    def session_in_step(self, transaction: StepTransaction) -> Any:
        return transaction.session

    def session_of(self, hero: Any) -> orm.Session | None:
        state = _state(hero)
        return state.session if state else None

    @contextmanager
    def join(self, database: Database, session: Any, hero: Any = None) -> Iterator[Joined | None]:
        if session is None:
            yield None
            return
        session = session() if isinstance(session, orm.scoped_session) else session
        connection = _connection_of(session, hero)

        def after_commit(action: Callable[[], None]) -> None:
            callers.after_commit(connection, action)
            if isinstance(session, orm.Session) and not StepTransaction.owns(session):
                callers.warn_if_abandoned(session, connection)

        with callers.joining(database, connection, any_search_path=self.session_hook is not None):
            yield Joined(connection, after_commit)

    def schema_map(self, session: Any, hero: Any = None) -> str | None:
        default = schema_maps.of_bind(self._target)
        found = set()
        state = _state(hero)
        if state is not None and state.session is not None:
            found.add(schema_maps.encode(_map_of_session(state.session, hero), default))
        elif state is not None and schema_maps.of_detached(state):
            found.add(schema_maps.encode(schema_maps.of_detached(state), default))
        if session is not None:
            session = session() if isinstance(session, orm.scoped_session) else session
            found.add(schema_maps.encode(schema_maps.of_bind(_connection_of(session, hero)), default))
        if len(found) > 1:
            raise InvalidInput(
                f"The hero and session= have different schema_translate_maps, {' and '.join(sorted(found))}, and a "
                "run keeps one. Load the hero in that session."
            )
        return found.pop() if found else None

    async def call_async(self, call: Callable[[Any], T], session: Any, hero: Any = None) -> T:
        if session is None:
            session = self.session_of(hero)
            if session is not None and _is_async(session, hero):
                from sqlalchemy.ext.asyncio import async_session

                session = async_session(session) or session
        if _comes_from(session, f"{_ASYNC}.scoping"):
            session = session()
        if _comes_from(session, _ASYNC) and hasattr(session, "run_sync"):
            result: T = await session.run_sync(call)
            return result
        if session is None:
            return await asyncio.to_thread(call, None)
        if isinstance(session, orm.Session) and StepTransaction.owns(session):
            return off_loop(lambda: call(session))
        return call(session)  # a blocking session belongs to this thread

    # Heroes.

    def _identify_by_model(self, model: type, identifier: Any) -> Hero | None:
        mapper: object = sa.inspect(model, raiseerr=False)
        if not isinstance(mapper, orm.Mapper):
            return None
        parts = tuple(identifier) if isinstance(identifier, tuple | list) else (identifier,)
        with suppress(ValueError):
            if None not in parts:
                return _hero(mapper, heroes.identity_of(mapper, heroes.id_text(parts)))
        raise InvalidInput(f"{identifier!r:.60} cannot be the primary key of a {model.__name__}.")

    def _identify_row(self, hero: Any) -> Hero:
        state = _state(hero)
        if state is None:
            raise InvalidInput(f"hero must be a model instance or a (type, id) pair, not {type(hero).__name__}.")
        if state.pending and state.session is not None:
            _refuse_async(state.session, hero)
            state.session.flush()
        if state.identity is None:
            raise InvalidInput(
                f"This {type(hero).__name__} has no row yet. Add it to a session before using it as a hero."
            )
        if not _can_be_found_again(state, state.identity):
            raise InvalidInput(
                f"The primary key of this {type(hero).__name__} cannot be read back from text, so a worker would "
                'take the row for deleted. Give its column type a python_type, or use a ("Type", id) pair.'
            )
        return _hero(state.mapper, state.identity)

    def hero_exists(self, database: Database, run: RunRow, transaction: StepTransaction) -> bool:
        return heroes.exists(database, run, transaction)

    def load_hero(self, run: RunRow, transaction: StepTransaction) -> Any:
        mapper, identity = heroes.locate(run)
        return transaction.read(lambda session: session.get(mapper, identity))

    # Steps.

    def step_transaction(self, database: Database, run: RunRow, spec: StepSpec) -> StepTransaction:
        def refuse(action: str) -> Exception:
            return StepMisuse(
                f"{run.flow}.{run.step} caused a {action} of ctx.session, which only the engine may end. Return to "
                "commit, raise to roll back, and wrap what may fail in `with ctx.session.begin_nested():`."
            )

        return StepTransaction(database, run, refuse, off_loop)

    def check(self, flow: str, spec: StepSpec) -> str | None:
        if spec.atomic:
            return f"{flow}.{spec.name} is atomic, which needs Orchestrator(app, django=...). Else use ctx.session."
        return None


def _state(hero: Any) -> orm.InstanceState[Any] | None:
    state = sa.inspect(hero, raiseerr=False)
    return state if isinstance(state, orm.InstanceState) else None


def _comes_from(thing: Any, module: str) -> bool:
    return any(base.__module__.startswith(module) for base in type(thing).__mro__)


def _bind_arguments(hero: Any) -> dict[str, Any]:
    model = hero[0] if isinstance(hero, tuple | list) and hero else type(hero)
    mapper = sa.inspect(model, raiseerr=False) if isinstance(model, type) else None
    return {"mapper": mapper} if isinstance(mapper, orm.Mapper) else {}


def _is_async(session: orm.Session | sa.Connection, hero: Any) -> bool:
    if isinstance(session, sa.Connection):
        return session.dialect.is_async
    try:
        return session.get_bind(**_bind_arguments(hero)).dialect.is_async
    except sa.exc.UnboundExecutionError:
        raise InvalidInput(
            "The session has no default bind. Pass session=session.connection(bind_arguments={'mapper': Model})."
        ) from None


def _refuse_async(session: orm.Session | sa.Connection, hero: Any) -> None:
    if _is_async(session, hero) and not callers.may_await():
        raise InvalidInput(_USE_ASYNC)


def _connection_of(session: Any, hero: Any) -> sa.Connection:
    if _comes_from(session, f"{_ASYNC}.scoping") or hasattr(session, "run_sync"):
        raise InvalidInput(_USE_ASYNC)
    if not isinstance(session, sa.Connection | orm.Session):
        raise InvalidInput(f"session must be a Session, AsyncSession or Connection, not {type(session).__name__}.")
    _refuse_async(session, hero)
    return session if isinstance(session, sa.Connection) else session.connection(bind_arguments=_bind_arguments(hero))


def _map_of_session(session: orm.Session, hero: Any) -> schema_maps.SchemaMap | None:
    if session.in_transaction() and (callers.may_await() or not _is_async(session, hero)):
        return schema_maps.of_bind(session.connection(bind_arguments=_bind_arguments(hero)))
    return schema_maps.last_used_by(session)


def _can_be_found_again(state: orm.InstanceState[Any], identity: tuple[Any, ...]) -> bool:
    """A custom column type may give back another Python type, and then only the database can tell."""
    try:
        again = heroes.identity_of(state.mapper, heroes.id_text(identity))
    except ValueError:
        return False
    if again == identity or state.session is None:
        return True
    _refuse_async(state.session, state.obj())
    try:
        query = heroes.lookup(state.mapper, again)
        return state.session.execute(query, bind_arguments={"mapper": state.mapper}).first() is not None
    except sa.exc.StatementError as error:
        if isinstance(error, sa.exc.DBAPIError):
            raise
        return False


def _hero(mapper: orm.Mapper[Any], identity: tuple[Any, ...]) -> Hero:
    base = mapper.base_mapper
    return Hero(base.class_.__name__, validation.name(heroes.id_text(identity), "A hero's id"), heroes.model_name(base))
