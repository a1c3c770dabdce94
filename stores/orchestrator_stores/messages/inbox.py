"""Messages: written by anyone without locking the run, then delivered under its lock."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from orchestrator_stores.db.database import Database, insert_unless_duplicate
from orchestrator_stores.db.schema import inbox
from orchestrator_stores.enums import InboxKind
from orchestrator_stores.records import InboxMessage, Transition

BATCH = 500
_SHOWN_PAYLOAD = 4000  # characters, up to which the history keeps a copy
FOR_STEPS = (InboxKind.SIGNAL, InboxKind.EVENT)
# 0.1.0 reads only the state "new". It cannot read an action, and would drop a notice without taking the events.
NEW_STATES = dict.fromkeys((InboxKind.SUBSCRIBED, InboxKind.ACTION, InboxKind.REPORT_END), "pending")
UNDELIVERED = inbox.c.state.in_([sa.literal("new"), sa.literal("pending")])
_FIELDS = ("run_id", "kind", "name", "payload", "visit", "dedupe", "sender", "payload_info", "asked", "event_id", "id")

# Built once, since building a statement costs more than running it.
_INSERT = inbox.insert()
_OF_RUN = inbox.c.run_id == sa.bindparam("run")
_AMONG = inbox.c.id.in_(sa.bindparam("ids", expanding=True))
_HELD = sa.and_(_OF_RUN, inbox.c.state == "held", inbox.c.name.in_(sa.bindparam("names", expanding=True)))
_IN_ORDER = (inbox.c.delivery, inbox.c.id)
_SHORT = sa.func.char_length(sa.cast(inbox.c.payload, sa.Text)) <= _SHOWN_PAYLOAD
_NEWS = sa.case((sa.or_(inbox.c.kind.not_in([sa.literal(kind.value) for kind in FOR_STEPS]), _SHORT), inbox.c.payload))
_UNDELIVERED = (
    sa.select(*(_NEWS if name == "payload" else inbox.c[name] for name in _FIELDS))
    .where(_OF_RUN, UNDELIVERED)
    .order_by(*_IN_ORDER)
    .limit(BATCH)
)
_REMOVE = inbox.delete().where(_AMONG)
_REMOVE_KIND = inbox.delete().where(_OF_RUN, inbox.c.kind == sa.bindparam("of_kind"))
_MARK = inbox.update().where(_AMONG).values(pending_since=sa.null())
_ANSWER = {
    by_id: sa.select(inbox.c.run_id, inbox.c.state, inbox.c.reply).where(column == sa.bindparam("wanted"))
    for by_id, column in ((True, inbox.c.id), (False, inbox.c.dedupe))
}
_DISCARD = inbox.update().where(_HELD).values(state="unused")


def values_of(message: InboxMessage, now: datetime) -> dict[str, Any]:
    values = {name: getattr(message, name) for name in _FIELDS if name != "id"}
    state = NEW_STATES.get(message.kind, "new")
    return {**values, "kind": message.kind.value, "state": state, "created_at": now, "pending_since": now}


def values_of_used(transition: Transition) -> dict[str, Any]:
    return {"state": "rejected" if transition.rejected else "used", "reply": transition.reply}


def _read(rows: Iterable[Any]) -> list[InboxMessage]:
    return [InboxMessage(run_id, InboxKind(kind), *rest) for run_id, kind, *rest in rows]


def post(connection: sa.Connection, messages: Sequence[InboxMessage], now: datetime) -> None:
    if messages:
        connection.execute(_INSERT, [values_of(message, now) for message in messages])


def post_once(connection: sa.Connection, message: InboxMessage, now: datetime) -> int | None:
    """The message's id, or None when one with the same `dedupe` exists."""
    message_id: int | None = insert_unless_duplicate(connection, inbox, values_of(message, now))
    return message_id


def post_to_each(
    connection: sa.Connection, run_ids: sa.Select[Any], kind: InboxKind, payload: str | None, now: datetime
) -> list[InboxMessage]:
    messages = [InboxMessage(run_id, kind, payload=payload) for run_id in connection.execute(run_ids).scalars()]
    post(connection, messages, now)
    return messages


def has_seen(connection: sa.Connection, dedupe: str) -> bool:
    return connection.execute(sa.select(inbox.c.id).where(inbox.c.dedupe == dedupe)).first() is not None


class Answer(NamedTuple):
    """What has become of a signal. `reply` is JSON text."""

    run_id: str
    state: str
    reply: str | None


def answer(connection: sa.Connection, message_id: int | None, dedupe: str | None) -> Answer | None:
    """For the signal with this id, or else with this `dedupe`. None if there is none."""
    row = connection.execute(_ANSWER[message_id is not None], {"wanted": message_id or dedupe}).first()
    return Answer(*row) if row else None


def count_signals(connection: sa.Connection, run_id: str) -> int:
    """How many signals a run has been sent, used or not."""
    sent = sa.select(sa.func.count()).where(inbox.c.run_id == run_id, inbox.c.kind == InboxKind.SIGNAL.value)
    return connection.execute(sent).scalar_one()


def undelivered(connection: sa.Connection, run_id: str) -> list[InboxMessage]:
    """A run's oldest new messages, without the large payloads of signals and events."""
    return _read(connection.execute(_UNDELIVERED, {"run": run_id}))


def next_held(database: Database, run_id: str, names: Collection[str]) -> InboxMessage | None:
    """The message for the next tick or handler: the first delivered, so that a retry sees the same one."""
    values = {"run": run_id} | {f"name{number}": name for number, name in enumerate(names)}
    row = database.first_row(_first_held(len(names)), values)
    return _read([row])[0] if row else None


@functools.lru_cache(maxsize=32)
def _first_held(names: int) -> sa.Executable:
    named = inbox.c.name.in_([sa.bindparam(f"name{number}") for number in range(names)])
    query = sa.select(*(inbox.c[name] for name in _FIELDS)).where(
        _OF_RUN, inbox.c.state == sa.literal_column("'held'"), named
    )
    return query.order_by(*_IN_ORDER).limit(sa.literal_column("1"))


def remove(connection: sa.Connection, ids: Collection[int | None]) -> None:
    if ids:
        connection.execute(_REMOVE, {"ids": list(ids)})


def remove_kind(connection: sa.Connection, run_id: str, kind: InboxKind) -> None:
    connection.execute(_REMOVE_KIND, {"run": run_id, "of_kind": kind.value})


def settle(connection: sa.Connection, transition: Transition) -> None:
    """Mark the messages that a transition held, used or left unused."""
    run = transition.run
    for_steps = {message.id for message in transition.received if message.kind in FOR_STEPS}
    remove(connection, {message.id for message in transition.received} - for_steps)
    if transition.kept:
        connection.execute(_MARK, {"ids": transition.kept, "state": "held", "delivery": run.revision})
    if refused := for_steps.difference(transition.kept):
        connection.execute(_MARK, {"ids": list(refused), "state": "unused"})
    if transition.used:
        connection.execute(_MARK, {"ids": [transition.used], **values_of_used(transition)})
    if transition.discard:
        connection.execute(_DISCARD, {"run": run.id, "names": transition.discard})


def recipients(connection: sa.Connection, before: datetime) -> list[str]:
    """Runs with messages that their senders did not get to deliver."""
    query = sa.select(inbox.c.run_id).where(inbox.c.pending_since <= before).order_by(inbox.c.pending_since)
    return list(dict.fromkeys(connection.execute(query.limit(BATCH)).scalars()))


def all_recipients(connection: sa.Connection) -> Sequence[str]:
    """A run's id for each undelivered message."""
    return connection.execute(sa.select(inbox.c.run_id).where(inbox.c.pending_since.is_not(None))).scalars().all()


def postpone(connection: sa.Connection, run_id: str, until: datetime) -> None:
    """Move a run's messages to the back of the line, so that one bad run holds up no other."""
    connection.execute(inbox.update().where(inbox.c.run_id == run_id, UNDELIVERED).values(pending_since=until))
