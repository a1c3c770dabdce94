"""Delivers letters: right after their commit where it can, and from the sweeper where that failed."""

from __future__ import annotations

import json
from collections.abc import Iterable
from datetime import datetime, timedelta

import sqlalchemy as sa

from orchestrator.context import outside_steps
from orchestrator.engine import Engine
from orchestrator.machine import position, rollbacks
from orchestrator.machine.decide import decide
from orchestrator.machine.happenings import Delivered, Happening
from orchestrator.machine.outside import turns_owed
from orchestrator_stores import checkpoints, events, inbox, keyed_events, limits
from orchestrator_stores.records import Letter, Post, RunRow, Transition

# A caller delivers to this many runs itself. The rest of a large broadcast or cancel is the sweepers' work.
_AT_ONCE = 200
_CHORES = (Post.SUBSCRIBED, Post.VACATE)


def move(engine: Engine, connection: sa.Connection, run: RunRow, happened: Happening) -> Transition:
    """Decide and write, for a run that the connection has locked."""
    transition = decide(run, happened, engine.database.estimate(), engine.rules, engine.registry.plan(run))
    if not checkpoints.write(connection, transition):
        raise AssertionError(f"Run {run.id} changed while it was locked.")
    return transition


def dispatch(engine: Engine, transition: Transition, *, in_worker: bool = False) -> None:
    """All that follows a transition's commit."""
    with outside_steps():
        engine.announce(transition, in_worker=in_worker)
    if transition.letters:
        deliver(engine, (letter.run_id for letter in transition.letters), in_worker=in_worker)
    if rollbacks.is_rerunning(transition.before):
        deliver(engine, [transition.run.id], in_worker=in_worker)


def deliver(engine: Engine, run_ids: Iterable[str], *, in_worker: bool = False, wait: bool = True) -> None:
    """Never raises: the letters are committed, and a sweeper will find those that are left."""
    line = dict.fromkeys(run_ids)
    for _ in range(_AT_ONCE):
        if not line:
            return
        run_id = next(iter(line))
        del line[run_id]
        try:
            line |= dict.fromkeys(_deliver_to(engine, run_id, in_worker, wait))
        except Exception as error:
            engine.unclassified(f"deliver to run {run_id}", error)
            if not _postpone(engine, run_id):
                return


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


def read_letters(engine: Engine, connection: sa.Connection, run: RunRow) -> tuple[Transition | None, list[Letter]]:
    """Deliver a batch to a locked run. Returns the transition, if any, and the letters found."""
    letters = inbox.undelivered(connection, run.id)
    if asked := [letter.id for letter in letters if letter.kind is Post.SUBSCRIBED]:
        inbox.remove(connection, asked)
        if _take_events(engine, connection, run):
            letters = inbox.undelivered(connection, run.id)
    news = [letter for letter in letters if letter.kind not in _CHORES]
    return (move(engine, connection, run, Delivered(news)) if news else None), letters


def _take_events(engine: Engine, connection: sa.Connection, run: RunRow) -> bool:
    keep = timedelta(seconds=engine.settings.keep_events)
    listens = run.subscribed and not position.doomed(run)
    owed = keyed_events.owed_to(connection, run, keep) if listens else []
    keyed_events.give_back(connection, run.id, owed)
    if not owed:
        return False
    database = engine.database
    return keyed_events.take(connection, run, owed, database.estimate(), keep, server_clock=database.clock is None)


def _hold_back(engine: Engine, connection: sa.Connection, run: RunRow) -> bool:
    """Leave signals and events until a rerun has ended. A steady stream of them would make every rerun conflict."""
    if not rollbacks.is_rerunning(run):
        return False
    if any(letter.kind not in (Post.SIGNAL, Post.EVENT) for letter in inbox.undelivered(connection, run.id)):
        return False
    inbox.postpone(connection, run.id, engine.database.estimate() + timedelta(seconds=engine.settings.resend_after))
    return True


def _deliver_to(engine: Engine, run_id: str, in_worker: bool, wait: bool, *, at_once: bool = False) -> list[str]:
    """Returns the runs that now have letters."""
    database, transition = engine.database, None
    more: list[str] = []
    database.now()
    with database.transaction() as connection:
        if run := checkpoints.lock(connection, run_id, wait=wait):
            if not at_once and _hold_back(engine, connection, run):
                return []
            transition, letters = read_letters(engine, connection, run)
        elif checkpoints.read(connection, run_id):
            return []
        else:  # pruned
            letters = inbox.undelivered(connection, run_id)
            inbox.remove(connection, [letter.id for letter in letters if letter.kind is not Post.VACATE])
            answers = turns_owed(letters)
            inbox.post(connection, answers, database.estimate())
            more += [letter.run_id for letter in answers]
    more += [run_id] if len(letters) == inbox.BATCH else []
    if transition:
        with outside_steps():
            engine.announce(transition, in_worker=in_worker)
        more += [letter.run_id for letter in transition.letters]
    if vacating := [letter for letter in letters if letter.kind is Post.VACATE]:
        for chore in vacating:
            more += limits.vacate(database, run_id, json.loads(chore.payload or "")["ticket"])
        with database.connect() as connection:
            inbox.remove(connection, [chore.id for chore in vacating])
    return more


def _route_new_events(engine: Engine, run_id: str) -> list[str]:
    with engine.database.connect() as connection:
        unrouted = events.unrouted_for(connection, run_id)
    return [reached for event_id in unrouted for reached in events.route(engine.database, event_id)]


def collect(engine: Engine, run: RunRow) -> None:
    """Bring in all that has been committed for one run, before its deadline is acted on."""
    others = _route_new_events(engine, run.id) if run.subscribed else []
    while run.id in (more := _deliver_to(engine, run.id, in_worker=True, wait=True, at_once=True)):
        others += more
    deliver(engine, others + more, in_worker=True)


def broadcast(engine: Engine, event_id: int, *, in_worker: bool = False) -> None:
    try:
        reached = events.route(engine.database, event_id)
    except Exception as error:
        engine.unclassified(f"route event {event_id}", error)
    else:
        deliver(engine, reached, in_worker=in_worker)


def catch_up(engine: Engine, before: datetime) -> int:
    """Deliver a batch of what was committed by `before` and left. Returns how many events and runs it found."""
    with engine.database.connect() as connection:
        unrouted, addressees = events.unrouted(connection, before), inbox.addressees(connection, before)
    for event_id in unrouted:
        broadcast(engine, event_id, in_worker=True)
    deliver(engine, addressees, in_worker=True, wait=False)
    return len(unrouted) + len(addressees)
