"""Leases. Each worker rewrites one row of its own, so that no run's lock can hold up a renewal."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime

import sqlalchemy as sa

from orchestrator_stores.columns import ServerTime
from orchestrator_stores.db.schema import workers


@dataclass(frozen=True, slots=True)
class Report:
    """What a worker says of itself. `queues` is None for one that takes them all."""

    tasks: list[str] = field(default_factory=list)
    runs: list[str] = field(default_factory=list)
    queues: list[str] | None = None
    connected: bool = True  # false once it has lost its broker
    since: float = 0.0  # when it first reported
    kill_grace: float = 0.0  # how long its pool lets a step go on past its timeout
    capacity: int = 0  # how many messages it runs and prefetches at once
    machine: str | None = None  # the same for workers that can see each other's processes
    pid: int = 0


@dataclass(frozen=True, slots=True)
class WorkerRow:
    """The report was made after `listed_at`, so it names every task claimed before then that still runs."""

    id: str
    name: str
    seen_at: datetime
    listed_at: datetime
    report: Report


def renew(connection: sa.Connection, worker: WorkerRow, *, server_clock: bool = False) -> None:
    """With `server_clock` the database says when, since a process that was held up misjudges the time."""
    values = {
        "seen_at": ServerTime() if server_clock else worker.seen_at,
        "listed_at": worker.listed_at,
        "report": json.dumps(asdict(worker.report)),
    }
    if not connection.execute(workers.update().where(workers.c.id == worker.id).values(values)).rowcount:
        connection.execute(workers.insert().values(id=worker.id, name=worker.name, **values))


def remove(connection: sa.Connection, worker_id: str) -> None:
    connection.execute(workers.delete().where(workers.c.id == worker_id))


def seen_since(connection: sa.Connection, since: datetime) -> list[WorkerRow]:
    rows = connection.execute(sa.select(workers).where(workers.c.seen_at > since).order_by(workers.c.name))
    return [WorkerRow(r.id, r.name, r.seen_at, r.listed_at, _report(r.report)) for r in rows]


def _report(text: str) -> Report:
    """During a deploy, a newer worker may say more than this one knows."""
    said = json.loads(text)
    return Report(**{known.name: said[known.name] for known in fields(Report) if known.name in said})


def forget(connection: sa.Connection, before: datetime) -> None:
    connection.execute(workers.delete().where(workers.c.seen_at < before))
