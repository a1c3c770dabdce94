"""How flows meet the application's own data. `sqlalchemy_integration` and `contrib.django` each implement this."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import sqlalchemy as sa

from orchestrator import validation
from orchestrator.authoring.definition import StepSpec
from orchestrator.errors import DefinitionError
from orchestrator.runtime.coroutines import run_to_end
from orchestrator_stores.application.sessions import StepTransaction
from orchestrator_stores.db import sqlalchemy_internals
from orchestrator_stores.db.connections import Target
from orchestrator_stores.db.database import Database
from orchestrator_stores.records import RunRow

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Hero:
    """`model` is how to find the hero's class again. A `(type, id)` pair has none, unless its type is a model."""

    type: str
    id: str
    model: str | None = None


@dataclass(frozen=True, slots=True)
class Joined:
    """A caller's open transaction."""

    connection: sa.Connection
    after_commit: Callable[[Callable[[], None]], None]


class CallerTransactions(ABC):
    """Finds the transaction that a start, a signal or an action joins. The defaults suit one that has no sessions."""

    @abstractmethod
    def join(self, database: Database, session: Any, hero: Any = None) -> AbstractContextManager[Joined | None]:
        """The caller's transaction, or None if the call has to commit by itself."""

    @abstractmethod
    async def call_async(self, call: Callable[[Any], T], session: Any, hero: Any = None) -> T:
        """Make a blocking call, which takes a session, without blocking the event loop."""

    async def call_long(self, call: Callable[[], T]) -> T:
        """Make a blocking call that has no session and may take minutes, on a thread that no other call needs."""
        pool = ThreadPoolExecutor(1, "orchestrator-call")
        try:
            return await asyncio.wrap_future(pool.submit(contextvars.copy_context().run, call))
        finally:
            pool.shutdown(wait=False)

    def session_in_step(self, transaction: StepTransaction) -> Any:
        return None

    def session_of(self, hero: Any) -> Any:
        return None

    def schema_map(self, session: Any, hero: Any = None) -> str | None:
        """The schema map of this session and hero, as a run stores it. None if neither of them tells."""
        return None

    def pending(self, database: Database) -> list[Callable[[], None]]:
        """What waits for the commit of a transaction that calls join without being given a session."""
        return []


class HeroResolver(ABC):
    """Names a hero in a run's row, and finds it again."""

    def identify(self, hero: Any) -> Hero:
        if not (isinstance(hero, tuple | list) and len(hero) == 2):
            return self._identify_row(hero)
        kind, identifier = hero
        if isinstance(kind, type):
            if found := self._identify_by_model(kind, identifier):
                return found
            kind = kind.__name__
        return Hero(validation.name(kind, "A hero's type"), validation.key(identifier, "A hero's id"))

    @abstractmethod
    def _identify_by_model(self, model: type, identifier: Any) -> Hero | None: ...

    @abstractmethod
    def _identify_row(self, hero: Any) -> Hero: ...

    @abstractmethod
    def hero_exists(self, database: Database, run: RunRow, transaction: StepTransaction) -> bool: ...

    @abstractmethod
    def load_hero(self, run: RunRow, transaction: StepTransaction) -> Any: ...


class StepTransactions(ABC):
    """Gives a step the transaction that commits with its checkpoint."""

    session_hook: Callable[[Any, Any], Any] | None = None
    session_hook_may_yield = False

    @abstractmethod
    def step_transaction(self, database: Database, run: RunRow, spec: StepSpec) -> StepTransaction: ...

    def set_session_hook(self, hook: Callable[[Any, Any], Any]) -> None:
        """Check and keep the application's `prepare_session` hook."""
        if not callable(hook) or inspect.iscoroutinefunction(hook) or inspect.isasyncgenfunction(hook):
            raise DefinitionError("prepare_session takes a plain function of (session, ctx). It cannot be async.")
        if inspect.isgeneratorfunction(hook) and not self.session_hook_may_yield:
            raise DefinitionError("Only under Django may a prepare_session hook yield. Remove the `yield`.")
        if self.session_hook not in (None, hook):
            raise DefinitionError("This Orchestrator already has a prepare_session hook. Make one call the other.")
        self.session_hook = hook

    def begin_attempt(self, ctx: Any, transaction: StepTransaction) -> None:
        """Called before any of the flow's code, and before the check for a deleted hero."""
        hook = self.session_hook
        if hook is not None:
            transaction.set_up = lambda session: hook(session, ctx)

    def run_async(self, ctx: Any, awaitable: Awaitable[Any], timeout: float | None) -> Any:
        """Run an `async def` step or hook to its end."""
        return run_to_end(awaitable, timeout)

    def check(self, flow: str, spec: StepSpec) -> str | None:
        """What is wrong with a step under this integration, if anything."""
        return None


class Integration(CallerTransactions, HeroResolver, StepTransactions):
    pytest_fixtures: tuple[str, ...] = ()  # what `flow_harness` needs set up first

    @abstractmethod
    def database(self, **options: Any) -> Database: ...

    @abstractmethod
    def testing(self, target: Target | None, scratch: Target, **options: Any) -> AbstractContextManager[Database]:
        """The harness's database: the given one, or else a temporary one."""

    def missing_internals(self) -> list[str]:
        """The private attributes of other libraries that this needs and their installed versions lack."""
        return sqlalchemy_internals.missing()
