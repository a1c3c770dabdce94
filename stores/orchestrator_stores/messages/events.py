"""Events: stored once, then copied into the inbox of each run that they are for.

An event without a key is copied at once to the runs that subscribe to it. One with a key stays in its table, and
each run takes its own copy when it waits for it: see `keyed_events`.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.columns import Instant, ServerTime, digest
from orchestrator_stores.db.database import Database, insert_unless_duplicate
from orchestrator_stores.db.schema import events, inbox, runs, subscriptions
from orchestrator_stores.enums import LIVE, InboxKind, Phase, Status
from orchestrator_stores.messages.inbox import NEW_STATES, UNDELIVERED
from orchestrator_stores.records import NO_MAP, RunRow

_BATCH = 500

# Built once, since building a statement costs more than running it.
_THIS = events.c.id == sa.bindparam("event")
# An event or a subscription without a tenant is for every tenant.
ADDRESSED = sa.and_(
    subscriptions.c.topic == events.c.topic,
    sa.or_(events.c.tenant.is_(None), subscriptions.c.tenant.is_(None), events.c.tenant == subscriptions.c.tenant),
)
_LOCK = sa.select(events.c.state, events.c.event_key, events.c.routed_at).where(_THIS).with_for_update()
_SUBSCRIBERS = (
    sa.select(subscriptions.c.id, subscriptions.c.run_id)
    .join(events, ADDRESSED)
    .where(_THIS)
    .order_by(subscriptions.c.id)
)
_NOW = sa.bindparam("now", type_=Instant)
_CHOSEN = subscriptions.c.id.in_(sa.bindparam("chosen", expanding=True))
_NO_PAYLOAD = {"payload": sa.null(), "payload_info": sa.null()}
_ROUTED = events.update().where(_THIS).values(state="routed", **_NO_PAYLOAD)
# An event with subscribers is never "kept": 0.1.0 would give it to the first of them and remove its payload.
_KEPT = (
    events.update().where(_THIS).values(state=sa.bindparam("new_state"), takers=sa.func.coalesce(events.c.takers, 0))
)
_UNTAKEN = sa.or_(events.c.state == "kept", sa.and_(events.c.state == "routed", events.c.takers == 0))
_NEWEST_RUN = sa.select(sa.func.max(runs.c.id)).scalar_subquery()
_FIRST_KEPT = {
    True: _KEPT.values(last_run_id=_NEWEST_RUN, routed_at=ServerTime()),
    False: _KEPT.values(last_run_id=_NEWEST_RUN, routed_at=_NOW),
}
_UNROUTED_FOR_RUN = (
    sa.select(events.c.id)
    .join(subscriptions, ADDRESSED)
    .where(subscriptions.c.run_id == sa.bindparam("run"), events.c.state == "new")
    .order_by(events.c.id)
)


# One statement, so that a message is not missed as it moves from the events to the inbox and on to the run's row.
_NEWS_FOR_RUN = sa.select(runs.c.id).where(
    runs.c.id == sa.bindparam("run"),
    sa.or_(
        runs.c.revision != sa.bindparam("known_revision"),
        sa.exists().where(inbox.c.run_id == sa.bindparam("run"), UNDELIVERED),
        _UNROUTED_FOR_RUN.order_by(None).exists(),
    ),
)


def _write_to_subscribers(source: sa.FromClause, kind: InboxKind, **columns: sa.ColumnElement[Any]) -> sa.Insert:
    values = {
        "run_id": subscriptions.c.run_id,
        "kind": sa.literal(kind.value),
        "state": sa.literal(NEW_STATES.get(kind, "new")),
        "created_at": _NOW.label("created_at"),
        "pending_since": _NOW.label("pending_since"),
        **columns,
    }
    return inbox.insert().from_select(list(values), sa.select(*values.values()).select_from(source).where(_CHOSEN))


_NOTIFY = _write_to_subscribers(subscriptions.join(events, _THIS), InboxKind.SUBSCRIBED, event_id=events.c.id)
_COPY = _write_to_subscribers(
    subscriptions.join(events, _THIS),
    InboxKind.EVENT,
    visit=subscriptions.c.visit,
    name=events.c.name,
    payload=events.c.payload,
    payload_info=events.c.payload_info,
)


def topic(name: str, key: str | None) -> str:
    return digest(name, key)


def tenant_of(schema_map: str | None) -> str | None:
    """What stands for a schema map in an event or a subscription, or None for no map."""
    return None if schema_map in (None, NO_MAP) else digest(schema_map)


def token(name: str, key: str | None, dedupe: str, schema_map: str | None) -> str:
    """What stands for a publisher's `dedupe` in the table."""
    tenant = tenant_of(schema_map)
    return digest(name, key, dedupe, tenant) if tenant else digest(name, key, dedupe)


def add(
    connection: sa.Connection,
    name: str,
    key: str | None,
    payload: str,
    dedupe: str | None,
    now: datetime,
    payload_info: str | None = None,
    schema_map: str | None = None,
) -> int | None:
    """The new event's id, or None for a repeated `dedupe`."""
    values = {
        "tenant": tenant_of(schema_map),
        "name": name,
        "event_key": key,
        "topic": topic(name, key),
        "payload": payload,
        "payload_info": payload_info,
        "dedupe": None if dedupe is None else token(name, key, dedupe, schema_map),
        "state": "new",
        "created_at": now,
    }
    event_id: int | None = insert_unless_duplicate(connection, events, values)
    return event_id


def expired(connection: sa.Connection, dedupe_token: str, before: datetime) -> int | None:
    """The id of the keyed event with this token, if it was published before then and no run has taken it."""
    query = sa.select(events.c.id).where(events.c.dedupe == dedupe_token, _UNTAKEN, events.c.created_at < before)
    event_id: int | None = connection.scalar(query)
    return event_id


def renew(connection: sa.Connection, event_id: int, before: datetime, now: datetime) -> bool:
    """Publish an expired event again. It stays one event, so an older run that is still owed it gets it once."""
    still_expired = events.update().where(events.c.id == event_id, _UNTAKEN, events.c.created_at < before)
    anew = still_expired.values(state="new", created_at=now, routed_at=None, last_run_id=None)
    return bool(connection.execute(anew).rowcount)


def route(database: Database, event_id: int) -> list[str]:
    """Write to a new event's subscribers and return their ids. A keyed one only tells them to take their copy."""
    now = database.now()
    with database.transaction() as connection:
        return route_within(connection, event_id, now, server_clock=database.clock is None)


def route_within(connection: sa.Connection, event_id: int, now: datetime, *, server_clock: bool) -> list[str]:
    """`route`, in a transaction that is already open."""
    this = {"event": event_id}
    event = connection.execute(_LOCK, this).first()
    if event is None:
        return []
    found = connection.execute(_SUBSCRIBERS, this).all()
    if event.state == "new":
        write = _COPY if event.event_key is None else _NOTIFY
        for start in range(0, len(found), _BATCH):
            chosen = [row.id for row in found[start : start + _BATCH]]
            connection.execute(write, {**this, "now": now, "chosen": chosen})
        if event.event_key is None:
            connection.execute(_ROUTED, this)
        else:
            mark = _KEPT if event.routed_at else _FIRST_KEPT[server_clock]
            connection.execute(mark, {**this, "now": now, "new_state": "routed" if found else "kept"})
    # Even if another has routed it, who may have left the delivery to the sweepers.
    return [row.run_id for row in found]


def unrouted(connection: sa.Connection, before: datetime) -> list[int]:
    query = sa.select(events.c.id).where(events.c.state == "new", events.c.created_at <= before)
    return list(connection.execute(query.order_by(events.c.created_at, events.c.id).limit(_BATCH)).scalars())


def unrouted_for(connection: sa.Connection, run_id: str) -> list[int]:
    """The events on a run's topics whose publisher has not routed them yet, and may have died."""
    return list(connection.scalars(_UNROUTED_FOR_RUN, {"run": run_id}))


def has_subscribers(connection: sa.Connection, name: str, key: str | None) -> bool:
    query = sa.select(subscriptions.c.id).where(subscriptions.c.topic == topic(name, key))
    return connection.execute(query.limit(1)).first() is not None


def has_news(database: Database, run: RunRow) -> bool:
    """True if anything has been committed for the run that this row of it does not show."""
    with database.connect() as connection:
        return connection.scalar(_NEWS_FOR_RUN, {"run": run.id, "known_revision": run.revision}) is not None


def handling_otherwise(
    connection: sa.Connection, flow: str, version: int, handler_digest: str, after: str, limit: int
) -> Sequence[str]:
    """Ids, above `after`, of the runs at rest whose handlers do not listen for the events of this digest."""
    query = sa.select(runs.c.id).where(
        runs.c.flow == flow,
        runs.c.version <= version,
        runs.c.status.in_([Status.READY.value, Status.WAITING.value]),
        runs.c.id > after,
        sa.func.coalesce(runs.c.handler_digest, "-") != handler_digest,
    )
    return connection.scalars(query.order_by(runs.c.id).limit(limit)).all()


def waiting_otherwise(
    connection: sa.Connection, flow: str, version: int, steps: Sequence[str], wait_digest: str, limit: int
) -> Sequence[str]:
    """Ids of the runs that wait at these steps, but not for the events that this digest stands for."""
    query = sa.select(runs.c.id).where(
        runs.c.flow == flow,
        runs.c.version <= version,
        runs.c.step.in_(steps),
        runs.c.status == Status.WAITING.value,
        runs.c.phase == Phase.TICK.value,
        runs.c.entered_at.is_not(None),
        runs.c.ticket.is_(None),
        sa.func.coalesce(runs.c.wait_digest, "-") != wait_digest,
    )
    return connection.scalars(query.limit(limit)).all()


def needed_since(connection: sa.Connection, now: datetime, keep: timedelta) -> datetime:
    """The time of the oldest event that a live run, a restart or a run that starts now may still be owed."""
    # Ids are in the order of time. One statement, so that no run is missed as it moves between statuses.
    oldest = [
        sa.select(runs.c.created_at).where(runs.c.status == status.value).order_by(runs.c.id).limit(1).scalar_subquery()
        for status in (*LIVE, Status.FAILED, Status.CANCELLED)
    ]
    starts = [time for time in connection.execute(sa.select(*oldest)).one() if time is not None]
    return min([now, *starts]) - keep


def forget(connection: sa.Connection, before: datetime) -> None:
    """Drop old events. One that reached a run and has a `dedupe` stays without its payload, to recognise a repeat."""
    old = sa.and_(events.c.state.in_(["kept", "routed"]), events.c.created_at < before)
    # The ids first: on MySQL, a write that goes by the index on the state also locks the young event after its range.
    while ids := connection.scalars(sa.select(events.c.id).where(old).limit(_BATCH)).all():
        chosen = sa.and_(events.c.id.in_(ids), old)
        connection.execute(events.delete().where(chosen, sa.or_(events.c.dedupe.is_(None), _UNTAKEN)))
        connection.execute(events.update().where(chosen).values(state="old", **_NO_PAYLOAD))
