"""Sends runs their messages and tells the observers. All of it comes only after a commit."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from datetime import datetime

from orchestrator.machine.routing import resend_time
from orchestrator.runtime.engine import Engine, log
from orchestrator.runtime.outages import log_unexpected
from orchestrator_stores.enums import Status
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.records import RunRow, Transition
from orchestrator_stores.runs import due
from orchestrator_tasks.messages import StepMessage

EAGER_ADVICE = (
    "task_always_eager does not run flows. In a test, start them inside `with Harness(flows) as h:` and call "
    "`h.drain()`. Otherwise start a worker, or stay inside `with flows.worker():`."
)
_warned_of_eager: weakref.WeakSet[Engine] = weakref.WeakSet()


def message_for(run: RunRow, now: datetime) -> StepMessage:
    countdown = max(((run.due_at or now) - now).total_seconds(), 0.0)
    label = run.label or run.flow
    return StepMessage(run.id, run.fence, label, run.queue, run.priority, countdown, run.timeout, run.headers)


def send(engine: Engine, runs: Iterable[RunRow], *, in_worker: bool = False) -> None:
    now = engine.database.estimate()
    messages = [message_for(run, now) for run in runs]
    if messages and in_worker:
        engine.environment.sender.send(messages)
    elif messages:
        engine.environment.sender.send_promptly(messages)


def reserve(engine: Engine, runs: Sequence[RunRow]) -> list[RunRow]:
    """Put off the time at which these runs' messages count as lost. Returns those that no one else has just sent."""
    now = engine.database.now()
    return due.mark_sent(engine.database, runs, lambda run: resend_time(run, now, engine.settings))


def refill(engine: Engine, run: RunRow, *, from_backlog: bool = True, in_worker: bool = False) -> None:
    """Count this run's window, and send as much of its backlog as there is room for."""
    if not engine.environment.reaches_workers:
        return
    try:
        chosen = engine.environment.windows.next_to_send(engine.database, run, from_backlog=from_backlog)
        found = reserve(engine, chosen)
    except DatabaseUnavailable as error:
        log_unexpected(engine, f"send the backlog of the queue {run.queue!r}", error)
        return
    send(engine, found, in_worker=in_worker)


def announce(engine: Engine, transition: Transition, *, in_worker: bool = False) -> None:
    engine.observers.committed(transition)
    if transition.run.fence != transition.before.fence:
        _send_new(engine, [transition.run], in_worker)
    if transition.run.status.ended or transition.run.status is Status.PAUSED:
        # Hardly anyone waits for a child, and a fan-out would pay for each.
        engine.database.notifications.notify(transition.run.id, other_processes=transition.run.parent_id is None)
    if transition.children:
        announce_start(engine, transition.children, in_worker=in_worker)


def announce_start(engine: Engine, runs: Sequence[RunRow], *, in_worker: bool = False) -> None:
    """Listeners hear first, or a quick worker could tell them of a step before."""
    for run in runs:
        engine.observers.started(run)
    if not in_worker and engine not in _warned_of_eager and engine.environment.is_eager():
        _warned_of_eager.add(engine)
        log.warning(EAGER_ADVICE)
    _send_new(engine, runs, in_worker)


def _send_new(engine: Engine, runs: Sequence[RunRow], in_worker: bool) -> None:
    send(engine, [run for run in runs if run.resend_at], in_worker=in_worker)
    windows, to_count = engine.environment.windows, {}
    for run in runs:
        if run.backlog or ((run.queue, run.priority) not in to_count and windows.needs_count(run)):
            to_count[run.queue, run.priority] = run
    for run in to_count.values():
        refill(engine, run, from_backlog=run.backlog is not None, in_worker=in_worker)
