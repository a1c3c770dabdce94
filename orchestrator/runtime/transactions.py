"""Where a call reads and writes: in the caller's transaction, or in one of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import sqlalchemy as sa

from orchestrator.runtime.current import outside_steps, step_of
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.outages import log_unexpected, retry_during_outage
from orchestrator_stores.application.callers import off_the_loop
from orchestrator_stores.records import NO_MAP
from orchestrator_stores.runs import checkpoints

T = TypeVar("T")


class UnitOfWork:
    """The connection that a call uses. Calling it does what must follow the commit."""

    def __init__(self, engine: Engine, connection: sa.Connection, *, joined: bool) -> None:
        self._engine = engine
        self.connection = connection
        self.joined = joined
        self.actions: list[Callable[[], None]] = []
        self.started: set[str] = set()

    def after_commit(self, action: Callable[[], None]) -> None:
        self.actions.append(action)

    def latest(self, read: Callable[[sa.Connection], T]) -> T:
        """Read what is committed now, which a caller's snapshot may hide, or failing that the caller's own writes."""
        return (self._apart and self.committed(read)) or read(self.connection)

    def committed(self, read: Callable[[sa.Connection], T]) -> T:
        """Read what is committed now, and nothing from a caller's snapshot."""

        def read_apart() -> T:
            with self._engine.database.connect() as connection:
                return read(connection)

        return off_the_loop(read_apart) if self._apart else read(self.connection)

    def is_committed(self, run_id: str) -> bool:
        """Whether others can see this run, as they cannot if the caller's open transaction has started it."""
        if started_here(self._engine, run_id):
            return False
        return self.committed(lambda connection: checkpoints.read(connection, run_id)) is not None

    @property
    def _apart(self) -> bool:
        # Until the check, a SQLite file's tables may exist only in the caller's transaction.
        return self.joined and self._engine.database.checked

    def __call__(self) -> None:
        # An error here must not look like a failed commit. The sweeper does what is left undone.
        with outside_steps():
            for action in self.actions:
                try:
                    action()
                except Exception as error:
                    log_unexpected(self._engine, "dispatch after a commit", error)


def implied_session(engine: Engine, hero: Any) -> Any:
    """The session that a call without `session=` joins: its hero's, or else that of the step that is calling."""
    session = None if hero is None else engine.integration.session_of(hero)
    step = step_of(engine)
    if session is None and step is not None:
        return retry_during_outage(lambda: engine.integration.session_in_step(step.transaction))
    return session


def schema_map_of(engine: Engine, session: Any, hero: Any = None) -> str | None:
    """The schema map of the caller's session or hero, or else that of the step that is calling."""
    if found := engine.integration.schema_map(session, hero):
        return found
    step = step_of(engine)
    return step.run.schema_map if step else NO_MAP


def started_here(engine: Engine, run_id: str) -> bool:
    """Whether the transaction that calls join without being asked to, such as Django's, has started this run."""
    return any(
        isinstance(unit, UnitOfWork) and run_id in unit.started for unit in engine.integration.pending(engine.database)
    )


@contextmanager
def viewing(engine: Engine, session: Any) -> Iterator[UnitOfWork]:
    """Where a read is made: in the caller's transaction if that is given or may hold writes, else apart from any."""
    step = step_of(engine)
    if session is not None or engine.integration.pending(engine.database) or (step and step.transaction.used):
        with writing(engine, session, one_statement=True) as unit:
            yield unit
    else:
        with engine.database.connect() as connection:
            yield UnitOfWork(engine, connection, joined=False)


@contextmanager
def writing(engine: Engine, session: Any, hero: Any = None, *, one_statement: bool = False) -> Iterator[UnitOfWork]:
    database = engine.database
    if session is None:
        session = implied_session(engine, hero)
    with engine.integration.join(database, session, hero) as joined:
        if joined:
            off_the_loop(database.now)
            unit = UnitOfWork(engine, joined.connection, joined=True)
            yield unit
            if unit.actions:
                joined.after_commit(unit)
            return
    with writing_apart(engine, one_statement=one_statement) as unit:
        yield unit


@contextmanager
def writing_apart(engine: Engine, *, one_statement: bool = False) -> Iterator[UnitOfWork]:
    """A unit that commits by itself, whatever transaction the caller is in."""
    with engine.database.connect() if one_statement else engine.database.transaction() as connection:
        unit = UnitOfWork(engine, connection, joined=False)
        yield unit
    unit()
