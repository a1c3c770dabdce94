"""Delivers messages: right after their commit where it can, and from the sweeper where that failed."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime, timedelta

import sqlalchemy as sa

from orchestrator.machine import position
from orchestrator.machine.decide import decide
from orchestrator.machine.inbox import answers_for_pruned_run, cancels, needs_state
from orchestrator.machine.inputs import Delivered, Input
from orchestrator.machine.payloads import TicketRelease
from orchestrator.runtime import publishing
from orchestrator.runtime.current import outside_steps
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.outages import log_unexpected
from orchestrator_stores import limits
from orchestrator_stores.enums import InboxKind
from orchestrator_stores.messages import events, inbox, keyed_events
from orchestrator_stores.records import InboxMessage, RunRow, Transition
from orchestrator_stores.runs import checkpoints

# A caller delivers to this many runs itself. The rest of a large broadcast or cancel is the sweepers' work.
_AT_ONCE = 200
_FOLLOW_UPS = (InboxKind.SUBSCRIBED, InboxKind.RELEASE_TICKET, InboxKind.REPORT_END)


def move(engine: Engine, connection: sa.Connection, run: RunRow, happened: Input) -> Transition:
    """Decide and write, for a run that the connection has locked."""
    transition = decide(run, happened, engine.database.estimate(), engine.rules, engine.registry.find_exact(run))
    if transition.run.fence != run.fence:
        engine.environment.windows.admit(transition.run)
    for child in transition.children:
        engine.environment.windows.admit(child)
    if not checkpoints.write(connection, transition):
        raise AssertionError(f"Run {run.id} changed while it was locked.")
    return transition


def dispatch(engine: Engine, transition: Transition, *, in_worker: bool = False, delivers: bool = True) -> None:
    """All that follows a transition's commit. Without `delivers`, its inbox messages are left to the caller."""
    _announce(engine, transition, in_worker)
    recipients = [message.run_id for message in transition.messages if message.kind is not InboxKind.REPORT_END]
    if len(recipients) < len(transition.messages):
        _report_end(engine, transition.run, in_worker)
    if recipients and delivers:
        deliver(engine, recipients, in_worker=in_worker)
    if position.is_rerunning(transition.before):
        deliver(engine, [transition.run.id], in_worker=in_worker)


def _announce(engine: Engine, transition: Transition, in_worker: bool) -> None:
    if transition.answers:
        engine.database.notifications.notify(transition.run.id, other_processes=True)
    with outside_steps():
        for action in transition.after_commit:
            action()
        publishing.announce(engine, transition, in_worker=in_worker)


def deliver(engine: Engine, run_ids: Iterable[str], *, in_worker: bool = False, wait: bool = True) -> None:
    """Never raises: the messages are committed, and a sweeper will find those that are left."""
    line = dict.fromkeys(run_ids)
    for _ in range(_AT_ONCE):
        if not line:
            return
        run_id = next(iter(line))
        del line[run_id]
        try:
            line |= dict.fromkeys(_deliver_to(engine, run_id, in_worker, wait))
        except Exception as error:
            log_unexpected(engine, f"deliver to run {run_id}", error)
            if not _postpone(engine, run_id):
                return


def _report_end(engine: Engine, run: RunRow, in_worker: bool) -> None:
    """Never raises. A process that is no worker may lack the settings for it, and then leaves it to the sweepers."""
    try:
        definition = engine.registry.find(run)
        if not (definition and definition.report and definition.report(run, in_worker)):
            _postpone(engine, run.id)
            return
        with engine.database.connect() as connection:
            inbox.remove_kind(connection, run.id, InboxKind.REPORT_END)
    except Exception as error:
        log_unexpected(engine, f"report the ending of run {run.id}", error)


def _postpone(engine: Engine, run_id: str) -> bool:
    try:
        with engine.database.connect() as connection:
            inbox.postpone(
                connection,
                run_id,
                engine.database.estimate() + timedelta(seconds=engine.settings.resend_after),
            )
    except Exception:
        return False
    return True


def cancel_is_on_its_way(connection: sa.Connection, run_id: str) -> bool:
    """True if a cancel has been committed for the run, and not yet delivered."""
    return any(map(cancels, inbox.undelivered(connection, run_id)))


def read_messages(
    engine: Engine, connection: sa.Connection, run: RunRow
) -> tuple[Transition | None, list[InboxMessage]]:
    """Deliver a batch to a locked run. Returns the transition, if any, and the messages found."""
    messages = inbox.undelivered(connection, run.id)
    if asked := [message.id for message in messages if message.kind is InboxKind.SUBSCRIBED]:
        inbox.remove(connection, asked)
        noticed = [message.event_id for message in messages if message.id in asked and message.event_id]
        if noticed and run.wait.handler_topics:
            keyed_events.rewind(connection, run.id, min(noticed))
        if _take_events(engine, connection, run):
            messages = inbox.undelivered(connection, run.id)
    news = [message for message in messages if message.kind not in _FOLLOW_UPS]
    if run.state is None and any(map(needs_state, news)):
        run = checkpoints.read(connection, run.id, state=True) or run
    return (move(engine, connection, run, Delivered(news)) if news else None), messages


def _take_events(engine: Engine, connection: sa.Connection, run: RunRow) -> bool:
    keep = timedelta(seconds=engine.settings.keep_events)
    listens = position.has_subscriptions(run) and not position.is_ending(run)
    owed = keyed_events.owed_to(connection, run, keep) if listens else []
    keyed_events.give_back(connection, run.id, owed)
    if not owed:
        return False
    database = engine.database
    return keyed_events.take(connection, run, owed, database.estimate(), keep, server_clock=database.clock is None)


def _hold_back(engine: Engine, connection: sa.Connection, run: RunRow) -> bool:
    """Leave signals and events until a rerun has ended. A steady stream of them would make every rerun conflict."""
    if not position.is_rerunning(run):
        return False
    if any(
        message.kind not in (InboxKind.SIGNAL, InboxKind.EVENT) for message in inbox.undelivered(connection, run.id)
    ):
        return False
    inbox.postpone(connection, run.id, engine.database.estimate() + timedelta(seconds=engine.settings.resend_after))
    return True


def _deliver_to(engine: Engine, run_id: str, in_worker: bool, wait: bool, *, at_once: bool = False) -> list[str]:
    """Returns the runs that now have messages."""
    database, transition = engine.database, None
    more: list[str] = []
    database.now()
    with database.transaction() as connection:
        if run := checkpoints.lock(connection, run_id, wait=wait):
            if not at_once and _hold_back(engine, connection, run):
                return []
            transition, messages = read_messages(engine, connection, run)
        elif checkpoints.read(connection, run_id):
            return []
        else:  # pruned
            messages = inbox.undelivered(connection, run_id)
            inbox.remove(
                connection, [message.id for message in messages if message.kind is not InboxKind.RELEASE_TICKET]
            )
            answers = answers_for_pruned_run(messages)
            inbox.post(connection, answers, database.estimate())
            more += [message.run_id for message in answers]
    more += [run_id] if len(messages) == inbox.BATCH else []
    if transition:
        _announce(engine, transition, in_worker)
        more += [message.run_id for message in transition.messages]
    if run and any(message.kind is InboxKind.REPORT_END for message in messages):
        _report_end(engine, run, in_worker)
    if vacating := [message for message in messages if message.kind is InboxKind.RELEASE_TICKET]:
        for follow_up in vacating:
            more += limits.vacate(database, run_id, TicketRelease.of(follow_up).ticket)
        with database.connect() as connection:
            inbox.remove(connection, [follow_up.id for follow_up in vacating])
    return more


def _route_new_events(engine: Engine, run_id: str) -> list[str]:
    with engine.database.connect() as connection:
        unrouted = events.unrouted_for(connection, run_id)
    return [reached for event_id in unrouted for reached in events.route(engine.database, event_id)]


def collect(engine: Engine, run: RunRow) -> None:
    """Bring in all that has been committed for one run, before a deadline or a step that it might forestall."""
    others = _route_new_events(engine, run.id) if position.has_subscriptions(run) else []
    while run.id in (more := _deliver_to(engine, run.id, in_worker=True, wait=True, at_once=True)):
        others += more
    deliver(engine, others + more, in_worker=True)


def broadcast(engine: Engine, event_id: int, *, in_worker: bool = False) -> None:
    try:
        reached = events.route(engine.database, event_id)
    except Exception as error:
        log_unexpected(engine, f"route event {event_id}", error)
    else:
        deliver(engine, reached, in_worker=in_worker)


def catch_up(engine: Engine, before: datetime) -> int:
    """Deliver a batch of what was committed by `before` and left. Returns how many events and runs it found."""
    with engine.database.connect() as connection:
        unrouted, recipients = events.unrouted(connection, before), inbox.recipients(connection, before)
    for event_id in unrouted:
        broadcast(engine, event_id, in_worker=True)
    deliver(engine, recipients, in_worker=True, wait=False)
    return len(unrouted) + len(recipients)
