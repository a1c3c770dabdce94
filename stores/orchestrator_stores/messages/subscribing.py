"""Writes the subscriptions of a run: those of its visit, and those of its handlers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from orchestrator_stores.db.schema import subscriptions
from orchestrator_stores.enums import InboxKind
from orchestrator_stores.messages import inbox
from orchestrator_stores.messages.events import tenant_of
from orchestrator_stores.records import NO_VISIT, InboxMessage, RunRow, Transition

_ADD = subscriptions.insert()
_OF_RUN = subscriptions.c.run_id == sa.bindparam("run")
_REMOVE = subscriptions.delete().where(_OF_RUN)
_REMOVE_OF_VISIT = _REMOVE.where(subscriptions.c.visit != NO_VISIT)
_REMOVE_OF_HANDLERS = _REMOVE.where(subscriptions.c.visit == NO_VISIT)
_TOPICS = sa.select(subscriptions.c.topic).where(_OF_RUN)


def add_for_new(connection: sa.Connection, new: Sequence[RunRow]) -> None:
    """Subscribe the handlers of runs that are being inserted, and have them take the events that came earlier."""
    listening = [run for run in new if run.wait.handler_topics]
    if listening:
        connection.execute(_ADD, [row for run in listening for row in _rows(run, _by_topic(run.wait.handler_topics))])
        notices = [InboxMessage(run.id, InboxKind.SUBSCRIBED) for run in listening]
        inbox.post(connection, notices, listening[0].created_at)


def write(connection: sa.Connection, transition: Transition) -> None:
    this = {"run": transition.run.id}
    if transition.unsubscribe:
        connection.execute(_REMOVE_OF_VISIT, this)
    if transition.unsubscribe_handlers:
        connection.execute(_REMOVE_OF_HANDLERS, this)
    if not transition.subscribe:
        return
    wanted, before = _by_topic(transition.subscribe), transition.before.wait
    if before.handler_topics or (before.subscribed and not transition.unsubscribe):
        # A subscription that stays keeps its row, since a publisher that has just read its id would otherwise miss it.
        dropped = sa.and_(subscriptions.c.name.in_(transition.subscribe), subscriptions.c.topic.not_in(wanted))
        connection.execute(_REMOVE.where(dropped), this)
        for topic in connection.scalars(_TOPICS, this):
            wanted.pop(topic, None)
    if wanted:
        connection.execute(_ADD, _rows(transition.run, wanted))


def _by_topic(topics: Mapping[str, list[str]]) -> dict[str, str]:
    return {topic: name for name, its_topics in topics.items() for topic in its_topics}


def _rows(run: RunRow, names_by_topic: Mapping[str, str]) -> list[dict[str, Any]]:
    common = {"run_id": run.id, "tenant": tenant_of(run.schema_map)}
    return [
        {**common, "name": name, "topic": topic, "visit": NO_VISIT if name in run.wait.handler_topics else run.visit}
        for topic, name in names_by_topic.items()
    ]
