"""Removes the keyed events that no run has a use for, ahead of their expiry."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from orchestrator_stores.db.schema import events, inbox, runs, subscriptions
from orchestrator_stores.enums import InboxKind
from orchestrator_stores.messages.events import ADDRESSED

_BATCH = 500
_OLD_RECEIPT = "event/"  # how 0.1.0 marked an event's copy


class Address(NamedTuple):
    """A topic, and a digest of a schema map. None stands for every tenant."""

    topic: str
    tenant: str | None

    def meets(self, other: Address) -> bool:
        return self.topic == other.topic and (None in (self.tenant, other.tenant) or self.tenant == other.tenant)


class KeyedEvent(NamedTuple):
    id: int
    name: str
    address: Address


def addresses_of(connection: sa.Connection, run_ids: Collection[str]) -> set[Address]:
    """Those that these runs wait on, or have taken an event from."""
    waits = sa.select(subscriptions.c.topic, subscriptions.c.tenant).where(subscriptions.c.run_id.in_(run_ids))
    copies = sa.and_(inbox.c.run_id.in_(run_ids), inbox.c.kind == InboxKind.EVENT.value)
    taken = sa.select(events.c.topic, events.c.tenant).distinct()
    queries = [waits, taken.join(inbox, inbox.c.event_id == events.c.id).where(copies)]
    for receipt in connection.scalars(sa.select(inbox.c.dedupe).where(copies, inbox.c.dedupe.startswith(_OLD_RECEIPT))):
        queries.append(taken.where(events.c.id == int(receipt.removeprefix(_OLD_RECEIPT))))
    return {Address(*row) for query in queries for row in connection.execute(query)}


def sent_to(connection: sa.Connection, addresses: Collection[Address]) -> list[KeyedEvent]:
    found = _keyed(connection, events.c.topic.in_({each.topic for each in addresses}))
    return [event for event in found if any(map(event.address.meets, addresses))]


def read(connection: sa.Connection, event_ids: Collection[int]) -> list[KeyedEvent]:
    """Those of the events that still have their key."""
    return _keyed(connection, events.c.id.in_(event_ids))


def _keyed(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> list[KeyedEvent]:
    query = sa.select(events.c.id, events.c.name, events.c.topic, events.c.tenant)
    rows = connection.execute(query.where(condition, events.c.event_key.is_not(None)))
    return [KeyedEvent(row.id, row.name, Address(row.topic, row.tenant)) for row in rows]


def remove_unless_held(connection: sa.Connection, event_ids: Sequence[int]) -> None:
    """In a transaction, remove those of at most a batch of events that no run has a copy of, or waits for.

    One with a `dedupe` stays without its key and payload, to recognise a repeat.
    """
    # A run takes its copy under this lock.
    connection.execute(sa.select(events.c.id).where(events.c.id.in_(event_ids)).order_by(events.c.id).with_for_update())
    copies = sa.select(inbox.c.event_id).where(inbox.c.kind == InboxKind.EVENT.value).distinct()
    held = set(connection.scalars(copies.where(inbox.c.event_id.in_(event_ids))))
    awaited = sa.select(events.c.id).join(subscriptions, ADDRESSED).where(events.c.id.in_(event_ids)).distinct()
    spent = events.c.id.in_(set(event_ids) - held - set(connection.scalars(awaited)))
    connection.execute(events.delete().where(spent, events.c.dedupe.is_(None)))
    blank = {"event_key": sa.null(), "payload": sa.null(), "payload_info": sa.null()}
    connection.execute(events.update().where(spent).values(state="old", topic="-", **blank))


def taken_by_pruned_runs(connection: sa.Connection, before: datetime, after_id: int) -> Sequence[int]:
    """A batch of the events that were taken before any stored run began. No run can be owed one, or take it early."""
    query = sa.select(events.c.id).where(events.c.id > after_id, events.c.created_at <= before)
    taken = sa.or_(
        events.c.state == "old", sa.and_(events.c.state == "routed", sa.func.coalesce(events.c.takers, 1) > 0)
    )
    query = query.where(taken, events.c.event_key.is_not(None))
    # Ids are in the order of time. An ended run counts, since its restart is owed what it was.
    if oldest := connection.execute(sa.select(runs.c.id, runs.c.created_at).order_by(runs.c.id).limit(1)).first():
        routed_at = sa.func.coalesce(events.c.routed_at, events.c.created_at)
        query = query.where(sa.or_(events.c.last_run_id < oldest.id, routed_at < oldest.created_at))
    return connection.scalars(query.order_by(events.c.id).limit(_BATCH)).all()
