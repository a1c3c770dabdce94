"""How a run begins: its first position, and its waits for its hero or key and for its starts to stop."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime

from orchestrator.authoring.definition import Definition
from orchestrator.machine.builder import HELD_REASON, TransitionBuilder
from orchestrator.machine.payloads import Successor, replacement
from orchestrator.machine.routing import Rules
from orchestrator_stores.engine_state import End
from orchestrator_stores.enums import InboxKind, PausedFrom, Phase, Status
from orchestrator_stores.records import RunRow

DEBOUNCE_REASON = "Waiting for its starts to stop. It begins with the state of the latest."


def first(run: RunRow, now: datetime, rules: Rules, definition: Definition, arrival: datetime | None = None) -> RunRow:
    """A new run's first position. Its `due_at` is when its first step's own delay begins."""
    builder = TransitionBuilder(run, now, rules, definition)
    builder.arrival = arrival
    builder.run.wait.handled = tuple(sorted(definition.handlers))
    builder.run.control.unprepared = definition.described or run.options.debounce is not None
    if (run.control.held or run.wanted_key or builder.run.control.unprepared) and not run.options.debounce:
        builder.run.wait.tick_at = run.due_at
    if run.options.debounce:
        builder.begin(Phase.ACQUIRE_KEY)
        builder.ready(run.due_at, DEBOUNCE_REASON)
    elif run.control.held:
        builder.wait(None, HELD_REASON)
    elif run.wanted_key:
        builder.begin(Phase.ACQUIRE_KEY)
        builder.wait(None, "Waiting for the run that it replaces to end.")
    elif run.phase is Phase.LEAVE:
        builder.ready()
    elif run.phase is Phase.TICK:
        builder.arrived(now)
    elif builder.run.control.unprepared:
        builder.start_after_hold()
    else:
        builder.arrive(run.due_at or now)
    return builder.finish().run


def starts_go_on(builder: TransitionBuilder, until: datetime) -> None:
    builder.ready(None if builder.run.attempts.woken_while_running else until, DEBOUNCE_REASON)


def look_again(builder: TransitionBuilder) -> None:
    """The run's hero or key may be free, or its latest start may be due sooner than the one before."""
    run = builder.run
    if run.options.debounce and run.status is Status.READY:
        builder.ready(None, run.reason)
    elif run.control.paused_from is PausedFrom.READY:
        run.due_at = builder.now
    else:
        builder.wake()


def key_checked(builder: TransitionBuilder, others: Sequence[str]) -> None:
    run, debounce = builder.run, builder.run.options.debounce
    if not others:
        run.wanted_key = run.options.debounce = None
        builder.start_after_hold()
    elif others[-1] > run.id and debounce is None:
        builder.close_handlers()
        builder.leave(End(status=Status.CANCELLED, reason=f"Replaced by run {others[-1]}."))
    elif run.attempts.woken_while_running:
        builder.ready()
    elif debounce and (not debounce.replaces or others[-1] > run.id):  # or the two would cancel each other
        for other in others:
            builder.post(other, InboxKind.AWAIT_END, Successor(successor=run.id))
        builder.wait(None, f"Waiting for run {others[0]}, which has its hero or key, to end.")
    else:
        builder.out.messages += [replacement(other, run.id) for other in others]
        builder.wait(None, f"Waiting for run {others[0]}, which it replaces, to end.")
