"""Folds a start into the run that earlier starts with its hero or key have made, while that has not begun."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from orchestrator.authoring.definition import CANVAS, NewRun
from orchestrator.client.reading import as_left
from orchestrator.durations import Duration, seconds
from orchestrator.errors import InvalidInput
from orchestrator.machine import position
from orchestrator.runtime import delivery
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.transactions import UnitOfWork
from orchestrator_stores.columns import MYSQL
from orchestrator_stores.engine_state import End
from orchestrator_stores.enums import InboxKind
from orchestrator_stores.messages import inbox
from orchestrator_stores.records import InboxMessage, RunRow
from orchestrator_stores.runs import debounces


@dataclass(frozen=True, slots=True)
class Debouncing:
    """The `debounce` and `max_wait` of a start, in seconds."""

    quiet: float
    max_wait: float | None

    @classmethod
    def of(cls, debounce: Duration | None, max_wait: Duration | None) -> Debouncing | None:
        if debounce is None:
            if max_wait is not None:
                raise InvalidInput("max_wait goes with debounce.")
            return None
        return cls(seconds(debounce, "debounce"), None if max_wait is None else seconds(max_wait, "max_wait"))

    @property
    def first_wait(self) -> float:
        return self.quiet if self.max_wait is None else min(self.quiet, self.max_wait)

    def check(self, new: NewRun, delay: Any, *, has_identity: bool) -> None:
        if not has_identity:
            raise InvalidInput("debounce needs a key or a hero, to tell which starts belong together.")
        if delay is not None or new.delay is not None:
            raise InvalidInput("Give either debounce or delay. A debounced run is already delayed.")
        if new.definition.name.startswith(CANVAS):
            raise InvalidInput("A canvas cannot be debounced. Debounce a flow whose step spawns it.")

    def join(self, engine: Engine, unit: UnitOfWork, identity: str, run: RunRow) -> RunRow | None:
        """The waiting run that has taken over this one's values. If there is none, the caller must insert this one."""
        assert run.state is not None and run.due_at is not None
        latest_at = None if self.max_wait is None else run.created_at + timedelta(seconds=self.max_wait)
        mine = debounces.LatestStart(
            identity, run.id, run.version, run.step, run.state, run.context, run.hidden, run.due_at, latest_at
        )
        if unit.joined and unit.connection.dialect.name in MYSQL:
            unit.committed(lambda connection: debounces.provide(connection, identity, run.created_at))
        stored = debounces.lock(unit.connection, mine)
        if stored.run_id == run.id:
            return None
        # The messages before the run, so that a cancel is not missed as it moves from one to the other.
        doomed = unit.latest(lambda connection: delivery.cancel_is_on_its_way(connection, stored.run_id))
        waiting = None if doomed else as_left(engine, unit, stored.run_id)
        if waiting is None or not _will_begin(waiting):
            debounces.replace(unit.connection, stored, mine)
            return None
        mine.run_id, mine.latest_at = waiting.id, stored.latest_at or latest_at
        mine.due_at = min(mine.due_at, mine.latest_at or mine.due_at)
        debounces.save(unit.connection, mine)
        if mine.due_at < stored.due_at:
            inbox.post(unit.connection, [InboxMessage(waiting.id, InboxKind.RESOURCE_FREE)], run.created_at)
            unit.after_commit(lambda: delivery.deliver(engine, [mine.run_id]))
        waiting.state, waiting.context, waiting.hidden, waiting.due_at = run.state, run.context, run.hidden, mine.due_at
        return waiting


def _will_begin(run: RunRow) -> bool:
    return not (run.status.ended or position.is_ending(run) or isinstance(run.control.request, End))
