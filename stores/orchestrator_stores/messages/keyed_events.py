"""Copies keyed events into a locked run's inbox, and takes back the copies that it did not use.

A run is owed each event on its topics that was published while it was alive. It may also take an earlier one that
no run has. Its copy, held or used, is what keeps it from getting that event again.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.columns import Instant
from orchestrator_stores.db.schema import events, inbox, subscriptions
from orchestrator_stores.enums import InboxKind
from orchestrator_stores.messages.events import ADDRESSED, route_within
from orchestrator_stores.records import NO_VISIT, RunRow

# A step that uses one event in each visit would otherwise copy and give back all the rest each time.
_AT_ONCE = 20
# How 0.1.0 marked the only copy of an event, whose payload it then removed from the event.
_OLD_RECEIPT = "event/"

# Built once, since building a statement costs more than running it.
_RUN: sa.BindParameter[str] = sa.bindparam("run")
_AMONG = events.c.id.in_(sa.bindparam("ids", expanding=True))
_TAKERS = sa.func.coalesce(events.c.takers, 0)
_UNUSED = sa.select(inbox.c.id, inbox.c.event_id, inbox.c.dedupe).where(
    inbox.c.run_id == _RUN,
    inbox.c.state == "unused",
    inbox.c.kind == InboxKind.EVENT.value,
    sa.or_(inbox.c.event_id.is_not(None), inbox.c.dedupe.is_not(None)),
)
# The id tells a run that existed from one begun in the same instant, and the time from one begun on a slow clock.
_WHILE_ALIVE = sa.or_(
    sa.and_(events.c.state == "new", events.c.routed_at.is_(None)),
    sa.and_(
        sa.func.coalesce(events.c.routed_at, events.c.created_at) >= sa.bindparam("began", type_=Instant),
        sa.or_(events.c.last_run_id.is_(None), events.c.last_run_id >= sa.bindparam("first_id")),
    ),
)
_UNTAKEN = sa.and_(_TAKERS == 0, events.c.created_at >= sa.bindparam("earliest", type_=Instant))
# A count, since PostgreSQL would make a join of EXISTS, and without statistics compare each event with each copy.
_MY_COPIES = (
    sa.select(sa.func.count())
    .where(inbox.c.run_id.in_(sa.bindparam("runs", expanding=True)), inbox.c.event_id == events.c.id)
    .where(inbox.c.kind == InboxKind.EVENT.value, inbox.c.state != "unused")
    .scalar_subquery()
)
_OWED = (
    sa.select(events.c.id)
    .join(subscriptions, ADDRESSED)
    .where(subscriptions.c.run_id == _RUN, events.c.event_key.is_not(None), events.c.payload.is_not(None))
    .where(sa.or_(_WHILE_ALIVE, _UNTAKEN), _MY_COPIES == 0)
    .where(events.c.id > sa.func.coalesce(subscriptions.c.taken_until, 0))
    .order_by(subscriptions.c.visit, events.c.id)  # those for handlers first
    .limit(_AT_ONCE)
)
_OF_HANDLERS = subscriptions.update().where(subscriptions.c.run_id == _RUN, subscriptions.c.visit == NO_VISIT)
_UNTIL = sa.bindparam("until", type_=sa.BigInteger)
_REWIND = _OF_HANDLERS.where(subscriptions.c.taken_until > _UNTIL).values(taken_until=_UNTIL)
_ADVANCE = _OF_HANDLERS.where(subscriptions.c.topic == sa.bindparam("of_topic")).values(taken_until=_UNTIL)
_LAST_OF_TOPICS = sa.select(events.c.topic, sa.func.max(events.c.id)).where(_AMONG).group_by(events.c.topic)
_LOCK = sa.select(events.c.id).where(_AMONG).order_by(events.c.id).with_for_update()
_NEW = sa.select(events.c.id).where(_AMONG, events.c.state == "new")
_REMOVE_COPY = inbox.delete().where(inbox.c.id == sa.bindparam("copy"))
_NOW = sa.bindparam("now", type_=Instant)
_FOR_HANDLER = events.c.name.in_(sa.bindparam("handled", expanding=True))
_COPY_COLUMNS: dict[str, sa.ColumnElement[Any]] = {
    "run_id": sa.bindparam("run", type_=inbox.c.run_id.type).label("run_id"),
    "visit": sa.case((_FOR_HANDLER, NO_VISIT), else_=sa.bindparam("run_visit", type_=sa.BigInteger)).label("visit"),
    "kind": sa.literal(InboxKind.EVENT.value),
    "name": events.c.name,
    "payload": events.c.payload,
    "payload_info": events.c.payload_info,
    "event_id": events.c.id,
    "state": sa.literal("new"),
    "created_at": _NOW.label("created_at"),
    "pending_since": _NOW.label("pending_since"),
}
_COPY = inbox.insert().from_select(
    list(_COPY_COLUMNS), sa.select(*_COPY_COLUMNS.values()).where(_AMONG).order_by(events.c.id)
)
_TAKE = (
    events.update()
    .where(_AMONG)
    .values(takers=_TAKERS + 1, state=sa.case((events.c.state == "kept", "routed"), else_=events.c.state))
)
_LAST_TAKER = sa.and_(events.c.takers == 1, events.c.state != "old")
# With its last taker gone, an event is routed again: a run that began after it may be waiting.
# MySQL assigns from left to right, so the state comes first. With the state in the WHERE clause, it would go
# by that index and lock other events, out of order.
_GIVE_BACK = (
    events.update()
    .where(_AMONG)
    .ordered_values(
        (events.c.state, sa.case((_LAST_TAKER, "new"), else_=events.c.state)),
        (events.c.takers, events.c.takers - 1),
    )
)


def give_back(connection: sa.Connection, run_id: str, to_take: Sequence[int]) -> None:
    """Remove the run's unused copies, so that it gets those events again.

    `to_take` are the events that the transaction takes next. All are locked together, so that they are in order.
    """
    unused = connection.execute(_UNUSED, {"run": run_id}).all()
    if not unused:
        return
    ids = [copy.event_id or _restore(connection, copy) for copy in unused]
    connection.execute(_LOCK, {"ids": [*ids, *to_take]})
    connection.execute(_GIVE_BACK, {"ids": ids})
    # One by one: for a list of ids, MySQL may scan a small table and wait for other runs' rows.
    connection.execute(_REMOVE_COPY, [{"copy": copy.id} for copy in unused])


def _restore(connection: sa.Connection, copy: Any) -> int:
    """Put the payload of a copy that 0.1.0 made back into its event, and return that event's id."""
    event_id = int(copy.dedupe.removeprefix(_OLD_RECEIPT))
    payload = sa.select(inbox.c.payload).where(inbox.c.id == copy.id).scalar_subquery()
    connection.execute(events.update().where(events.c.id == event_id).values(payload=payload, takers=1, state="routed"))
    return event_id


def rewind(connection: sa.Connection, run_id: str, event_id: int) -> None:
    """Have the run's handlers look from this event on again. Events do not commit in the order of their ids."""
    connection.execute(_REWIND, {"run": run_id, "until": event_id - 1})


def owed_to(connection: sa.Connection, run: RunRow, keep: timedelta) -> Sequence[int]:
    """The ids of the oldest events that the run is owed, among them those of its unused copies."""
    began, ids = run.created_at, [run.id]
    if run.restart.earlier:  # a restart goes on with the life of the runs before it
        began, ids = run.restart.earlier.since, [*run.restart.earlier.ids, run.id]
    values = {"run": run.id, "runs": ids, "began": began, "first_id": ids[0], "earliest": began - keep}
    return connection.scalars(_OWED, values).all()


def take(
    connection: sa.Connection, run: RunRow, found: Sequence[int], now: datetime, keep: timedelta, *, server_clock: bool
) -> bool:
    """Copy into the run's inbox the events that `owed_to` has found. True if it was still owed any."""
    owed: list[int] = []
    while found and not owed:
        connection.execute(_LOCK, {"ids": found})
        # Again under their locks: another run may have taken an early event in between.
        # One that has only just been committed waits for its own notice, since its lock would come out of order.
        locked, found = found, owed_to(connection, run, keep)
        owed = [event_id for event_id in found if event_id in locked]
    if owed:
        # A publisher on 0.1.0 would copy an event that is still new to this run a second time.
        for event_id in connection.scalars(_NEW, {"ids": owed}).all():
            route_within(connection, event_id, now, server_clock=server_clock)
        recipient = {"run": run.id, "run_visit": run.visit, "handled": list(run.wait.handler_topics)}
        connection.execute(_COPY, {"ids": owed, "now": now, **recipient})
        connection.execute(_TAKE, {"ids": owed})
    if owed and run.wait.handler_topics:  # or each event would cost as much as all those before it
        for topic, last in connection.execute(_LAST_OF_TOPICS, {"ids": owed}).all():
            connection.execute(_ADVANCE, {"run": run.id, "of_topic": topic, "until": last})
    return bool(owed)
