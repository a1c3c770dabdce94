"""Says why a run is not moving, in the cases that the run cannot tell itself."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from datetime import datetime, timedelta

from orchestrator.machine import position
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.publishing import EAGER_ADVICE
from orchestrator_stores import workers
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow
from orchestrator_stores.reports import snapshots
from orchestrator_stores.runs import due
from orchestrator_stores.workers import WorkerRow

OLD_SNAPSHOT = 20_000  # transactions


def live_workers(engine: Engine) -> list[WorkerRow]:
    since = engine.database.now() - timedelta(seconds=engine.settings.lease)
    with engine.database.connect() as connection:
        return workers.seen_since(connection, since)


def unserved(engine: Engine, queue: str, live: Sequence[WorkerRow]) -> str | None:
    """Why no worker can take a run from this queue, if none can."""
    reports = [worker.report for worker in live if worker.report.queues is None or queue in worker.report.queues]
    if not reports:
        return _no_consumer(engine, queue)
    return None if any(report.connected for report in reports) else _no_broker(queue)


def _no_consumer(engine: Engine, queue: str) -> str:
    if engine.private_queue:
        return "No worker is running. Keep a process inside `with flows.worker():`."
    return f"No worker consumes the queue {queue!r}. Start one with `celery worker -Q {shlex.quote(queue)}`."


def _no_broker(queue: str) -> str:
    return f"The workers of the queue {queue!r} cannot reach the broker. Restore it, and the run goes on by itself."


def explain_queues(engine: Engine) -> None:
    now = engine.database.now()
    with engine.database.connect() as connection:
        queues = due.overdue_queues(connection, now)
    live = live_workers(engine) if queues else []
    for queue in queues:
        known = [_no_consumer(engine, queue), _no_broker(queue)]
        due.explain_queue(engine.database, queue, now, unserved(engine, queue, live), known)


def old_snapshot(engine: Engine) -> str | None:
    """Says what is slowing the database down by holding an old snapshot, if anything is."""
    with engine.database.connect() as connection:
        found = snapshots.oldest(connection, OLD_SNAPSHOT)
    if found is None:
        return None
    return (
        f"The database is slowed by {found[0]}, which holds a snapshot from {found[1]:,} transactions ago, so dead "
        "rows cannot be cleared. End it."
    )


def long_step(engine: Engine, run: RunRow, now: datetime) -> str | None:
    limit = engine.settings.long_step
    if run.claimed_at is None or (now - run.claimed_at).total_seconds() < limit:
        return None
    return (
        f"{run.step} has been running on {run.worker} for over {timedelta(seconds=limit)}. If it hangs, end its "
        "process or cancel the run with force, and give the step a timeout."
    )


def _lease_old(engine: Engine, run: RunRow, now: datetime) -> bool:
    return (now - (run.claimed_at or now)).total_seconds() > engine.settings.lease


def explain_on_reading(engine: Engine, runs: Sequence[RunRow]) -> None:
    """With no worker at all there is no sweeper to write the reason, so a reader works it out."""
    now, patience = engine.database.estimate(), timedelta(seconds=engine.settings.resend_after)
    overdue = [run for run in runs if (at := run.resend_at or (run.send_at and run.send_at + patience)) and at <= now]
    if engine.environment.is_eager():  # its caller expects the run to have ended by now
        overdue = [run for run in runs if run.resend_at or run.send_at]
    abandoned = [run for run in runs if run.status is Status.RUNNING and _lease_old(engine, run, now)]
    live = live_workers(engine) if overdue or abandoned else []
    for run in abandoned:
        if not live and (why := engine.environment.missing_worker(run.queue, live)):
            run.reason = f"Its worker {run.worker} is gone. {why}"
    for run in filter(position.is_rerunning, runs):  # the sweeper leaves their rows alone
        run.reason = run.reason or long_step(engine, run, now)
    slowed = old_snapshot(engine) if overdue and live else None
    for run in overdue:
        if engine.environment.is_eager() and not live:
            run.reason = f"No worker is running. {EAGER_ADVICE}"
        else:
            run.reason = unserved(engine, run.queue, live) or run.reason or slowed
