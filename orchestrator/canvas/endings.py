"""Makes the result backend agree with a run that has ended, or has been restarted, from SQL alone.

Each task's state is written after its checkpoint, where a crash or an outage can skip it. This is what still ends a
caller's `get()`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.authoring.definition import CANVAS
from orchestrator.canvas.state import CanvasState, load, remaining
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.observers import Observer
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import checkpoints, lineage, queries
from orchestrator_tasks import serializing
from orchestrator_tasks.canvas import backend, nodes
from orchestrator_tasks.canvas.backend import states


class _Ended(NamedTuple):
    run: RunRow
    state: CanvasState


def _with_members(engine: Engine, run: RunRow) -> Iterator[_Ended]:
    """The members of the group at which the run ended, at any depth, and then the run."""
    state, group = load(run.state or "{}"), run.related.child_group
    ended_in_group = not state.nodes and (state.spliced or (state.done and nodes.is_group(state.done)))
    if group and (state.begun or ended_in_group):
        with engine.database.connect() as connection:
            members = lineage.children(connection, group.parent, group.visit)
        for member in members:
            yield from _with_members(engine, member)
    yield _Ended(run, state)


def report(engine: Engine, mirror: backend.Mirror, run: RunRow, in_worker: bool) -> bool:
    """False if it has to be done again."""
    if not backend.has_backend(engine.app):
        return in_worker
    if run.state is None or run.status is not Status.FINISHED:
        with engine.database.connect() as connection:
            if queries.was_restarted(connection, run.id):
                return True
            run = checkpoints.read(connection, run.id, state=True) or run

    def write() -> None:
        for each in _with_members(engine, run):
            _write(engine, mirror, each.run if each.run.status.ended else run, each.state)

    return mirror.attempt(write)


def _write(engine: Engine, mirror: backend.Mirror, run: RunRow, state: CanvasState) -> None:
    request = {"reply_to": state.reply_to}
    if not state.nodes and state.done and "task" in state.done:
        mirror.complete([state.done], states.SUCCESS, serializing.decode(state.value or "null"), request)
    if run.status is Status.FINISHED:
        return
    left = nodes.tasks_in(remaining(engine, state))
    if run.status is Status.FAILED and state.failure:
        error = backend.decode_error(engine.app, state.failure["error"])
        mirror.complete(left, states.FAILURE, error, request, state.failure["traceback"])
    else:
        mirror.complete(left, states.REVOKED, backend.TaskRevokedError(run.reason), request)


class Reopening(Observer):
    """Lets `AsyncResult` wait again for the tasks of a canvas that is restarted."""

    def __init__(self, engine: Engine, mirror: backend.Mirror) -> None:
        self._engine, self._mirror = engine, mirror

    def started(self, run: RunRow) -> None:
        if run.restart.earlier and run.options.reports_end and run.flow.startswith(CANVAS):
            self._mirror.attempt(lambda: self._reopen(run))

    def _reopen(self, run: RunRow) -> None:
        if carried := run.restart.carried:  # it was waiting for its members
            run = run.copy()
            run.related.child_group = carried.group
        for _, state in _with_members(self._engine, run):
            self._mirror.reopen(nodes.tasks_in(remaining(self._engine, state)))
