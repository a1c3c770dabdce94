"""The steps that get a stalled run going again. The sweeper, `repair` and the harness all take these."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from orchestrator.client import actions
from orchestrator.client.targets import RunTarget
from orchestrator.errors import InvalidTransition
from orchestrator.machine import position
from orchestrator.machine.inputs import Lost, Resume
from orchestrator.machine.missing_code import missing_code
from orchestrator.maintenance import processes
from orchestrator.runtime import delivery, logs, publishing
from orchestrator.runtime.engine import Engine, log
from orchestrator_stores import workers
from orchestrator_stores.application import step_connections
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import backlog, checkpoints, due, queries
from orchestrator_stores.workers import WorkerRow

BATCH = 500


def reserve(engine: Engine, runs: Sequence[RunRow]) -> list[RunRow]:
    """Those of the runs that this process should now send. Sending again never changes the fence."""
    won = publishing.reserve(engine, runs)
    for run in won:
        if run.sends:
            engine.observers.resent(run)
    return won


def send_timers(engine: Engine) -> bool:
    """Deal with a batch of the timers within the horizon, and refill every window. True if more timers are due.

    Those that are due join the backlog. The others get a countdown if their window has room for one.
    """
    database, windows, now = engine.database, engine.environment.windows, engine.database.now()
    with database.connect() as connection:
        found = due.timers(connection, now + timedelta(seconds=engine.settings.horizon), BATCH)
    due_now = [run for run in found if run.send_at and run.send_at <= now]
    if due_now:
        backlog.add_stored(database, due_now)
    for run in backlog.windows(database, now):
        publishing.refill(engine, run, in_worker=True)
    sent: list[RunRow] = []
    full = set()
    for run in found[len(due_now) :]:
        if (run.queue, run.priority) not in full and windows.needs_count(run):
            publishing.send(engine, reserve(engine, sent), in_worker=True)
            publishing.refill(engine, run, from_backlog=False)
            sent = []
        if windows.take_countdown(run):
            sent.append(run)
        else:
            full.add((run.queue, run.priority))
    publishing.send(engine, reserve(engine, sent), in_worker=True)
    return len(due_now) == BATCH


def reserve_overdue(engine: Engine, queues: Collection[str] | None, limit: int) -> list[RunRow]:
    """The longest overdue runs of these queues, or of all, for a worker that has nothing to do."""
    now = engine.database.now()
    with engine.database.connect() as connection:
        queues = due.overdue_queues(connection, now) if queues is None else queues
        found = [run for queue in queues for run in due.overdue(connection, queue, now, limit)]
    return reserve(engine, sorted(found, key=lambda run: run.resend_at or now)[:limit])


def reserve_prefetched(
    engine: Engine, run_ids: Collection[str], queues: Collection[str] | None, limit: int
) -> list[RunRow]:
    """The longest overdue of these runs, which wait inside other workers."""
    now = engine.database.now()
    with engine.database.connect() as connection:
        found = due.overdue_among(connection, run_ids, now)
    return reserve(engine, [run for run in found if queues is None or run.queue in queues][:limit])


def attempts(engine: Engine) -> list[tuple[RunRow, Lost | None]]:
    """Each running attempt, with the reason to give it up if there is one."""
    now = engine.database.now()
    with engine.database.connect() as connection:
        # Workers first: a task that they no longer list has checkpointed by the time the runs are read.
        known = workers.seen_since(connection, now - timedelta(hours=1))
        running = due.running(connection)
    expiry = now - timedelta(seconds=engine.settings.lease)
    # One that is also late, since machines that were cloned while running can share their names.
    beat = timedelta(seconds=engine.settings.heartbeat + 1)
    dead = [worker for worker in known if expiry < worker.seen_at < now - beat and processes.has_died(worker.report)]
    holders = {task: worker for worker in known if worker.seen_at > expiry for task in worker.report.tasks}
    return [
        (run, _died(run, known, dead, expiry, beat) or _verdict(run, known, holders.get(run.task_id or ""), expiry))
        for run in running
    ]


def _died(
    run: RunRow, known: Sequence[WorkerRow], dead: Sequence[WorkerRow], expiry: datetime, beat: timedelta
) -> Lost | None:
    """The attempt is lost if every worker of its name that may have claimed it is known to be dead.

    A claim from over a `beat` after their last renewal may be that of a successor whose first renewal has failed.
    """
    claimed = run.claimed_at or expiry
    named = [worker for worker in known if worker.name == run.worker and worker.seen_at > expiry]
    possible = [
        worker
        for worker in named
        if worker.report.since <= claimed.timestamp() + 1 or run.task_id in worker.report.tasks
    ]
    if all(worker in dead for worker in possible) and any(claimed <= worker.seen_at + beat for worker in possible):
        return Lost("crashed", f"worker {run.worker} died", certain=True)
    return None


def _verdict(run: RunRow, known: Sequence[WorkerRow], holder: WorkerRow | None, expiry: datetime) -> Lost | None:
    claimed = run.claimed_at or expiry
    limit = claimed + timedelta(seconds=run.timeout) if run.timeout else None
    if holder:
        overrun = limit and holder.seen_at > limit + timedelta(seconds=holder.report.kill_grace)
        return timed_out(run) if overrun else None
    # Two workers may share a node name, and a restarted one does.
    named = [worker for worker in known if worker.name == run.worker]
    live = [worker for worker in named if worker.seen_at > expiry]
    if not (all(worker.listed_at > claimed for worker in live) if live else claimed <= expiry):
        return None
    own = [worker for worker in named if worker.report.since <= claimed.timestamp()]
    if limit and any(worker.seen_at > limit for worker in own):
        return timed_out(run)
    gone = "no longer has its task" if any(worker in live for worker in own) else "stopped renewing its lease"
    return Lost("crashed", f"worker {run.worker} {gone}")


def timed_out(run: RunRow) -> Lost:
    return Lost("timeout", f"it ran past its timeout of {run.timeout:g} s")


def take_over(engine: Engine, run: RunRow, lost: Lost) -> bool:
    """Give up on a running attempt. False if it has reported in the meantime, or holds its run's row just now."""
    database = engine.database
    with database.connect() as connection:
        step_connections.evict(connection, run)
    with database.transaction() as connection:
        locked = checkpoints.lock(connection, run.id, wait=False)
        if locked is None or (locked.status, locked.fence, locked.task_id) != (
            Status.RUNNING,
            run.fence,
            run.task_id,
        ):
            return False
        transition = delivery.move(engine, connection, locked, lost)
    log.warning("Run %s lost its attempt at %s.%s: %s", run.id, run.flow, run.step, lost.why, extra=logs.fields(run))
    delivery.dispatch(engine, transition, in_worker=True)
    return True


def resume_parked(engine: Engine, queues: Collection[str] | None, by: str) -> None:
    """Resume the runs that paused for want of code that this worker has."""
    parked = queries.RunFilter(statuses=[Status.PAUSED], error_type=position.UNKNOWN_CODE)
    for run in due.paused(engine.database, BATCH, position.UNKNOWN_CODE):
        if (queues is None or run.queue in queues) and not missing_code(engine.registry.find(run), run):
            with contextlib.suppress(InvalidTransition):
                # Another worker may have resumed it, and it may since have paused for a person.
                actions.perform(engine, Resume(by), RunTarget(run.id, run.visit, filter=parked))
