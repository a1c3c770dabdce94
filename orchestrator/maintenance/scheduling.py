"""Starts scheduled runs from the sweepers: one run for each due time, however many workers there are."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from orchestrator import validation
from orchestrator.authoring.compiler import accepts
from orchestrator.authoring.definition import NewRun
from orchestrator.authoring.flow import Flow
from orchestrator.authoring.timetables import Cron, Once, Schedule, Timetable
from orchestrator.client.starting import new_run_for
from orchestrator.errors import DefinitionError
from orchestrator.runtime import publishing
from orchestrator.runtime.engine import Engine, log
from orchestrator.runtime.faults import error_info
from orchestrator.runtime.new_runs import new_run
from orchestrator.runtime.outages import log_unexpected
from orchestrator.validation import one_of
from orchestrator_stores import schedules
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.records import Entry, RunRow
from orchestrator_stores.runs import checkpoints
from orchestrator_stores.schedules import ScheduleRow
from orchestrator_tasks.canvas.reading import is_signature, read

_MISSED_AFTER = timedelta(seconds=10)
_RETRY_AFTER = timedelta(seconds=30)
_ASK_EVERY = 5.0
_AT_ONCE = 100
_CALL_PATIENCE = 0.5


def add_schedule(engine: Engine, flow: Any, name: str | None, times: Timetable, overlap: str, catch_up: bool) -> None:
    if is_signature(flow):
        if name is None:
            raise DefinitionError("A schedule of a canvas needs a name=, by which workers know what has been run.")
        flow = _canvas_maker(engine, flow)
    is_class = isinstance(flow, type) and issubclass(flow, Flow)
    if not callable(flow) or (isinstance(flow, type) and not is_class):
        raise DefinitionError(f"A schedule takes a Flow class or a function that makes a flow, not {flow!r}.")
    if is_class and (needed := [field for field, info in flow.model_fields.items() if info.is_required()]):
        raise DefinitionError(
            f"{flow.__name__} needs {needed[0]}, so schedule a function: lambda: {flow.__name__}(...)."
        )
    if inspect.iscoroutinefunction(flow) or not (is_class or accepts(flow, 0) or accepts(flow, 1)):
        raise DefinitionError("A schedule's function must be a plain one that takes nothing, or the due time.")
    if name is None and not is_class:
        raise DefinitionError("A schedule of a function needs a name=, by which workers know what has been run.")
    own_name = engine.registry.of_class(flow).name if is_class else None
    name = validation.name(own_name if name is None else name, "A schedule's name", DefinitionError)
    if name in engine.schedules:
        raise DefinitionError(f"Two schedules are named {name!r}. Give each a name= of its own.")
    one_of(overlap, ("skip", "allow"), "A schedule's overlap")
    if isinstance(times, Cron):
        times = replace(times, default_zone=lambda: engine.timezone)
    make = (lambda due: flow()) if is_class or accepts(flow, 0) else flow
    engine.schedules[name] = Schedule(name, make, times, overlap, catch_up)


def _canvas_maker(engine: Engine, canvas: Any) -> Callable[[], Any]:
    """Refuses now what cannot run. Each run is made when it is due, since the routes may not be configured yet."""
    try:
        read(engine.app, canvas)
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"This canvas cannot be scheduled: {error}.") from None
    return lambda: canvas


def all_schedules(engine: Engine) -> list[Schedule]:
    return [*engine.schedules.values(), *_stored_schedules(engine)]


def _stored_schedules(engine: Engine) -> list[Schedule]:
    return [schedule for source in engine.schedule_sources for schedule in source()]


class _Call:
    """One call of a schedule's function, in a thread: every worker makes it, so a hang would stop every sweeper."""

    def __init__(self, engine: Engine, schedule: Schedule, seen: datetime, due: datetime, began: datetime) -> None:
        self.seen, self.due, self.began = seen, due, began
        self.new_run: futures.Future[NewRun] = futures.Future()
        engine.environment.submit(lambda: self._run(engine, schedule))
        futures.wait([self.new_run], _CALL_PATIENCE)

    def _run(self, engine: Engine, schedule: Schedule) -> None:
        try:
            self.new_run.set_result(new_run_for(engine, schedule.make(self.due)))
        except (Exception, SystemExit) as error:
            self.new_run.set_exception(error)


class Scheduler:
    """Fires only the schedules that this process has, so one that is removed from the code stops."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._next: dict[tuple[str, str], datetime | None] = {}  # when to look at each one's row again
        self._calls: dict[tuple[str, str], _Call] = {}  # those that had not returned
        self._stored: list[Schedule] = []
        self._stored_until: datetime | None = None

    def next_times(self) -> list[datetime | None]:
        return list(self._next.values())

    def fire_due(self) -> None:
        engine = self._engine
        self._refresh_stored()
        current = {schedule.key: schedule for schedule in (*engine.schedules.values(), *self._stored)}
        self._next = {key: at for key, at in self._next.items() if key in current}
        self._calls = {key: call for key, call in self._calls.items() if key in current}
        for schedule in current.values():
            with self._isolated(f"fire schedule {schedule.name!r}"):
                self._serve(schedule)

    @contextlib.contextmanager
    def _isolated(self, doing: str) -> Iterator[None]:
        try:
            yield
        except DatabaseUnavailable:
            raise
        except Exception as error:
            log_unexpected(self._engine, doing, error)

    def _refresh_stored(self) -> None:
        """Asking costs a query, so an idle worker does it seldom; but none fires on the strength of an old answer."""
        engine, now = self._engine, self._engine.database.now()
        times = [self._stored_until or now, *(self._next.get(schedule.key) for schedule in self._stored)]
        if any(at and at <= now for at in times):
            with self._isolated("read stored schedules"):
                self._stored = []
                self._stored = _stored_schedules(engine)
            self._stored_until = now + timedelta(seconds=engine.environment.throttle(_ASK_EVERY))

    def _serve(self, schedule: Schedule) -> None:
        if schedule.key not in self._next:
            self._next[schedule.key] = schedule.times.after(self._adopt(schedule))
        for _ in range(_AT_ONCE):
            due, now = self._next[schedule.key], self._engine.database.now()
            if due is None or due > now or not self._fire(schedule, now):
                return

    def _adopt(self, schedule: Schedule) -> datetime:
        """A new or changed timetable counts from now: times that it never had were not missed."""
        now = self._engine.database.now()
        with schedules.locked(self._engine.database, _first_row(schedule, now)) as (connection, row):
            if row.spec != schedule.spec:
                row.spec, row.handled_until = schedule.spec, max(row.handled_until, _beginning(schedule, now))
                schedules.save(connection, row)
        return row.handled_until

    def _fire(self, schedule: Schedule, now: datetime) -> bool:
        """Deal with one due time. False if it has to wait."""
        engine, times, key = self._engine, schedule.times, schedule.key
        with schedules.locked(engine.database, _first_row(schedule, now)) as (connection, row):
            seen = row.handled_until
            due = self._next[key] = times.after(seen)
            if due is None or due > now:
                return False
            due = due if schedule.catch_up else times.latest(due, now)
            if schedule.overlap == "skip" and (busy := schedules.busy_run(connection, schedule.name)):
                # Missed times that must all run, and must not overlap, take turns.
                if schedule.catch_up and (now - due > _MISSED_AFTER or (times.after(due) or now) < now):
                    return False
                _skip(connection, row, busy, due, now)
                return True
        call = self._calls.pop(key, None)
        if call is None or (call.new_run.done() and call.seen != seen):
            call = _Call(engine, schedule, seen, due, now)
        if call.new_run.done():
            run, error = self._make(schedule, call, now)
        else:
            self._calls[key] = call
            if now - call.began < _RETRY_AFTER:
                return False
            run, error = None, f"Its function has not returned since {call.began.isoformat(timespec='seconds')}."
            log.warning("Schedule %r cannot start its run. %s", schedule.name, error)
        with schedules.locked(engine.database, _first_row(schedule, now)) as (connection, row):
            if row.handled_until != (call.seen if run else seen):
                return True
            row.error = error
            if run:
                checkpoints.insert(connection, [run])
                row.last_run_id, row.handled_until = run.id, call.due
            schedules.save(connection, row)
        self._next[key] = times.after(call.due) if run else now + _RETRY_AFTER
        if run:
            publishing.announce_start(engine, [run], in_worker=True)
        return run is not None

    def _make(self, schedule: Schedule, call: _Call, now: datetime) -> tuple[RunRow | None, str | None]:
        try:
            # In an empty context: a scheduled run takes no headers from whoever fires it.
            fields: dict[str, Any] = {"schedule": schedule.name, "scheduled_for": call.due}
            return contextvars.Context().run(new_run, self._engine, call.new_run.result(), now, **fields), None
        except DatabaseUnavailable:
            raise
        except (Exception, SystemExit) as error:
            log.exception("Schedule %r could not make its flow, and will try again", schedule.name)
            return None, str(error_info(error))


def _first_row(schedule: Schedule, now: datetime) -> ScheduleRow:
    return ScheduleRow(schedule.name, schedule.spec, _beginning(schedule, now))


def _beginning(schedule: Schedule, now: datetime) -> datetime:
    """A fixed time that passed before any worker saw it still runs."""
    return min(now, schedule.times.at - timedelta(microseconds=1)) if isinstance(schedule.times, Once) else now


def _skip(connection: sa.Connection, row: ScheduleRow, busy: str, due: datetime, now: datetime) -> None:
    row.skips, row.last_skipped_at, row.handled_until = row.skips + 1, due, due
    schedules.save(connection, row)
    if run := checkpoints.read(connection, busy):
        detail = f"Schedule {row.name!r} skipped {due.isoformat()}, because this run was still going."
        checkpoints.record(connection, [Entry(busy, "operator", run.step, run.visit, "overlapped", now, detail=detail)])
