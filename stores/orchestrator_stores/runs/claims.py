"""Claims a run for an attempt: the one that a message names, or the one whose turn it is in the backlog."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from orchestrator_stores.columns import Instant, ServerTime
from orchestrator_stores.db.database import Database
from orchestrator_stores.db.schema import runs
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import backlog
from orchestrator_stores.runs.rows import WITH_STATE, read_run

_THIS_RUN = runs.c.id == sa.bindparam("run")
_NOW = sa.bindparam("now", type_=Instant)
_READ = sa.select(*WITH_STATE, backlog.ANY).where(_THIS_RUN)


class Claimant(NamedTuple):
    """`number` tells it from a doubled message. `timeout` is its task's time limit, for a run that has none."""

    worker: str
    task_id: str
    number: int = 0
    timeout: float | None = None

    def values(self) -> dict[str, Any]:
        return {"by_worker": self.worker, "by_task": self.task_id, "by_number": self.number, "by_timeout": self.timeout}


@dataclass(slots=True)
class Turn:
    """Asks for the next run in the backlog of `like`'s window, after the place `after`.

    That run is claimed only if it has the same flow, and this `timeout`. It is then in `claimed`.
    """

    claimant: Claimant
    like: RunRow
    timeout: float | None
    after: str
    attempt_task_id: str
    now: datetime
    claimed: RunRow | None = None

    def values(self) -> dict[str, Any]:
        window = self.after[: backlog.KEY_LENGTH]
        return {
            **self.claimant.values(),
            "after": self.after,
            "start": window,
            "end": window + backlog.END,
            # The clock's estimate can lag, and a claim from before the task came would look lost.
            "now": max(self.now, self.like.claimed_at or self.now),
            "like_flow": self.like.flow,
            "like_queue": self.like.queue,
            "like_timeout": self.timeout or 0.0,
            "by_attempt_task": self.attempt_task_id,
        }


def _claiming(now: Any, attempt_task_id: Any, *where: Any) -> sa.Update:
    # Only a ready or waiting run has a time to send or re-send, and testing that keeps the planner on the key.
    claimable = sa.func.coalesce(runs.c.send_at, runs.c.resend_at).is_not(None)
    return (
        runs.update()
        .where(*where, claimable, runs.c.due_at <= now)
        .values(
            status=sa.literal_column("'running'"),
            revision=runs.c.revision + sa.literal_column("1"),
            worker=sa.bindparam("by_worker"),
            task_id=sa.bindparam("by_task"),
            attempt_task_id=attempt_task_id,
            claim=sa.bindparam("by_number"),
            claimed_at=now,
            timeout=sa.func.coalesce(runs.c.timeout, sa.bindparam("by_timeout", type_=runs.c.timeout.type)),
            **dict.fromkeys(("reason", "send_at", "resend_at", "backlog"), sa.null()),
        )
    )


@functools.cache
def _for_message(server_clock: bool, returning: bool) -> sa.Update:
    this_fence = runs.c.fence == sa.bindparam("old_fence")
    statement = _claiming(ServerTime() if server_clock else _NOW, sa.null(), _THIS_RUN, this_fence)
    return statement.returning(*WITH_STATE, backlog.ANY) if returning else statement


def claim(database: Database, run_id: str, fence: int, claimant: Claimant) -> tuple[RunRow | None, bool]:
    """Mark a due run as running. Returns it, and whether any run waits in a backlog.

    The run is None when the message is stale, doubled or early.
    """
    values: dict[str, Any] = {"run": run_id, "old_fence": fence, **claimant.values()}
    asked = time.monotonic()
    if database.is_postgres and not database.clock:
        row = database.first_row(_for_message(True, True), values)
    else:
        with database.transaction() as connection:
            if database.clock:  # only now, since the wait for SQLite's lock may have been long
                values["now"] = database.clock()
            won = connection.execute(_for_message(not database.clock, False), values).rowcount
            row = connection.execute(_READ, {"run": run_id}).first() if won else None
    if row is None:
        return None, False
    run = read_run(row[:-1])
    if run.claimed_at:
        database.set_time(run.claimed_at, asked)
    return run, row[-1] is not None


def _for_turn(*where: Any) -> sa.Update:
    timeout = sa.func.coalesce(runs.c.timeout, sa.literal_column("0")) == sa.bindparam("like_timeout")
    # Not the bare column: a plan that was made while the table was small would go by its index for ever after.
    flow = sa.func.coalesce(runs.c.flow, runs.c.id) == sa.bindparam("like_flow")
    queue = runs.c.queue == sa.bindparam("like_queue")
    return _claiming(_NOW, sa.bindparam("by_attempt_task"), *where, flow, queue, timeout)


_FIRST_IDS = [backlog.first_after(after, _NOW, runs.c.id).correlate(None) for after in ("after", "start")]
_NEXT_IDS = [query.limit(8) for query in _FIRST_IDS]
# Skipping locked rows is what lets a checkpoint take a second run: it never waits for one.
_LOCK = sa.select(runs.c.backlog).where(_THIS_RUN).with_for_update(skip_locked=True)
_TAKE_TURN = _for_turn(_THIS_RUN)


def turn_statement(condition: Any) -> sa.Update:
    """`take_turn` as one statement for PostgreSQL, which does nothing unless the condition holds."""
    next_id = sa.func.coalesce(*(query.with_for_update(skip_locked=True).scalar_subquery() for query in _FIRST_IDS))
    return _for_turn(condition, runs.c.id == next_id).returning(*WITH_STATE)


def take_turn(connection: sa.Connection, turn: Turn) -> None:
    values = turn.values()
    to_claim = {name: value for name, value in values.items() if name not in ("after", "start", "end")}
    for query in _NEXT_IDS:
        for run_id in connection.execute(query, values).scalars().all():
            if connection.execute(_LOCK, {"run": run_id}).scalar():
                if connection.execute(_TAKE_TURN, {**to_claim, "run": run_id}).rowcount:
                    turn.claimed = read_run(connection.execute(_READ, {"run": run_id}).one()[:-1])
                return


def find_turn(database: Database, turns: Sequence[Turn]) -> RunRow | None:
    """The run that one of these turns claimed, if the answer to its commit was lost."""
    query = sa.select(*WITH_STATE).where(
        runs.c.status == Status.RUNNING.value, runs.c.attempt_task_id.in_([turn.attempt_task_id for turn in turns])
    )
    with database.connect() as connection:
        row = connection.execute(query).first()
    return read_run(row) if row else None
