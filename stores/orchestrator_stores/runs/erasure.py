"""The list of what is still to be erased, and the statements that erase it.

The list is an inbox that no run has. A caller's transaction can add to it without locking a run, and each batch adds
what it leads to as it commits, so anyone can finish an erasure whose process has died.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

import sqlalchemy as sa

from orchestrator_stores.columns import Instant
from orchestrator_stores.db.schema import history, inbox, runs, subscriptions
from orchestrator_stores.enums import InboxKind
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import pruning, relatives
from orchestrator_stores.runs.rows import WITHOUT_STATE, read_run

_WITH_DATA = [kind.value for kind in (InboxKind.SIGNAL, InboxKind.EVENT, InboxKind.CHILD, InboxKind.ACTION)]
LIST = "erasures"  # in place of a run's id


class Kind(StrEnum):
    RUN = "run"  # delete the run `name`
    QUOTE = "quote"  # remove from the run `name`, and its ancestors, the failure of the child `detail`
    TOPIC = "topic"  # erase the events with the topic `name` that are for the tenant `detail`
    EVENT = "event"  # erase the event `name`, which no run is owed of the flows in the JSON list `detail`


class Item(NamedTuple):
    name: str
    detail: str | None = None
    id: int = 0


def add(connection: sa.Connection, request: str, kind: Kind, items: Iterable[Item], now: datetime) -> None:
    """`request` tells one call's items from another's."""
    common = {"run_id": LIST, "kind": "erase", "state": kind.value, "sender": request, "created_at": now}
    if rows := [{**common, "name": item.name, "payload": json.dumps(item.detail)} for item in items]:
        connection.execute(inbox.insert(), rows)


def listed(connection: sa.Connection, request: str, kind: Kind, after: int = 0) -> list[Item]:
    query = sa.select(inbox.c.name, inbox.c.payload, inbox.c.id).where(inbox.c.run_id == LIST, inbox.c.id > after)
    query = query.where(inbox.c.state == kind.value, inbox.c.delivery.is_(None), inbox.c.sender == request)
    rows = connection.execute(query.order_by(inbox.c.delivery, inbox.c.id).limit(relatives.BATCH))
    return [Item(name, json.loads(detail or "null"), item_id) for name, detail, item_id in rows]


def lists_run(connection: sa.Connection, run_id: str) -> bool:
    this = sa.and_(inbox.c.run_id == LIST, inbox.c.state == Kind.RUN.value, inbox.c.name == run_id)
    return connection.execute(sa.select(inbox.c.id).where(this).limit(1)).first() is not None


def requests(connection: sa.Connection) -> list[str]:
    """The erasures that are not complete."""
    return list(connection.scalars(sa.select(inbox.c.sender).where(inbox.c.run_id == LIST).distinct()))


def lock(connection: sa.Connection, ids: Sequence[str]) -> list[RunRow]:
    """Lock those of the runs that are free. If none is, wait for the first alone, which cannot deadlock."""
    query = sa.select(*WITHOUT_STATE)
    found = connection.execute(query.where(runs.c.id.in_(ids)).with_for_update(skip_locked=True)).all()
    return list(map(read_run, found or connection.execute(query.where(runs.c.id == ids[0]).with_for_update())))


def delete(connection: sa.Connection, request: str, ids: Collection[str], now: datetime) -> None:
    """Delete these locked runs with their rows, and list their children and the runs that are linked to them."""
    constants = {"run_id": LIST, "kind": "erase", "state": Kind.RUN.value, "sender": request}
    values: dict[str, Any] = {name: sa.literal(value).label(name) for name, value in constants.items()}
    values |= {"created_at": sa.literal(now, Instant), "name": runs.c.id}
    children = sa.select(*values.values()).where(runs.c.parent_id.in_(ids))
    connection.execute(inbox.insert().from_select(list(values), children))
    add(connection, request, Kind.RUN, map(Item, relatives.linked(connection, ids) - set(ids)), now)
    connection.execute(subscriptions.delete().where(subscriptions.c.run_id.in_(ids)))
    # The engine's own messages may free a limit's slot, or a run that waits for an answer. Their delivery removes them.
    connection.execute(inbox.delete().where(inbox.c.run_id.in_(ids), inbox.c.kind.in_(_WITH_DATA)))
    pruning.delete(connection, ids)


def with_messages(connection: sa.Connection, ids: Collection[str]) -> list[str]:
    return list(connection.scalars(sa.select(inbox.c.run_id).where(inbox.c.run_id.in_(ids)).distinct()))


def remove_quotes(connection: sa.Connection, run_id: str, child_id: str) -> str | None:
    """Lock a run, and cut from its texts what they quote of this descendant's failure. Returns its parent's id."""
    columns = (runs.c.parent_id, runs.c.reason, runs.c.memo, runs.c.memo2)
    this = runs.c.id == run_id
    run = connection.execute(sa.select(*columns).where(this).with_for_update()).first()
    if run is None:
        return None
    # A quote runs from here to the end of its text.
    opening = f"run {child_id}) "

    def cut(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cut(item) for key, item in value.items()}
        if isinstance(value, list):
            return [cut(item) for item in value]
        if isinstance(value, str) and opening in value:
            return f"{value.partition(opening)[0]}{opening}was erased."
        return value

    def cut_json(text: str | None) -> str | None:
        return json.dumps(cut(json.loads(text))) if text and opening in text else text

    if any(opening in text for text in run[1:] if text):
        changes = {"reason": cut(run.reason), "memo": cut_json(run.memo), "memo2": cut_json(run.memo2)}
        # The new revision makes a running attempt read the row again.
        connection.execute(runs.update().where(this).values(**changes, revision=runs.c.revision + 1))
    from_children = sa.and_(inbox.c.run_id == run_id, inbox.c.kind == InboxKind.CHILD.value)
    for table, own, column, change in (
        (inbox, from_children, inbox.c.payload, cut_json),
        (history, history.c.run_id == run_id, history.c.detail, cut),
        (history, history.c.run_id == run_id, history.c.error, cut),
        (history, history.c.run_id == run_id, history.c.traceback, cut),
    ):
        quoting = sa.select(table.c.id, column).where(own, sa.cast(column, sa.Text).contains(opening))
        for row_id, text in connection.execute(quoting).all():
            connection.execute(table.update().where(table.c.id == row_id).values({column: change(text)}))
    parent_id: str | None = run.parent_id
    return parent_id
