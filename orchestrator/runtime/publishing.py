"""Sends runs their messages and tells the observers. All of it comes only after a commit."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from orchestrator.machine.routing import resend_time
from orchestrator.runtime.engine import Engine, log
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.records import RunRow, Transition
from orchestrator_stores.runs import due
from orchestrator_tasks.messages import StepMessage

EAGER_ADVICE = (
    "task_always_eager does not run flows. In a test, start them inside `with Harness(flows) as h:` and call "
    "`h.drain()`. Otherwise start a worker, or stay inside `with flows.worker():`."
)
_SENT_TOGETHER = 100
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


def announce(engine: Engine, transition: Transition, *, in_worker: bool = False) -> None:
    run = transition.run
    engine.observers.committed(transition)
    if run.resend_at and run.fence != transition.before.fence:
        send(engine, [run], in_worker=in_worker)
    if transition.children:
        announce_start(engine, transition.children, in_worker=in_worker)


def announce_start(engine: Engine, runs: Sequence[RunRow], *, in_worker: bool = False) -> None:
    """Listeners hear first, or a quick worker could tell them of a step before."""
    for run in runs:
        engine.observers.started(run)
    if not in_worker and engine not in _warned_of_eager and engine.environment.is_eager():
        _warned_of_eager.add(engine)
        log.warning(EAGER_ADVICE)
    due_soon = [run for run in runs if run.resend_at]
    for first in range(0, len(due_soon), _SENT_TOGETHER):
        some = due_soon[first : first + _SENT_TOGETHER]
        # A message that leaves after its run's `resend_at` is taken for lost, so a long batch puts that time off.
        soon = engine.database.estimate() + timedelta(seconds=engine.settings.resend_after / 2)
        if len(due_soon) > _SENT_TOGETHER and any(run.resend_at and run.resend_at < soon for run in some):
            with contextlib.suppress(DatabaseUnavailable):
                some = reserve(engine, some)
        send(engine, some, in_worker=in_worker)
