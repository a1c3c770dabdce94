"""Pipelines' runs as jobs, and their visits as tasks, in the words of the HTTP API.

Nothing is stored for these views: a task is the history of one visit, plus the run's own row while it is there.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from orchestrator_stores.columns import Instant
from orchestrator_stores.db.schema import history, runs
from orchestrator_stores.enums import LIVE
from orchestrator_stores.records import RunRow
from orchestrator_stores.reports.browsing import first_id_at
from orchestrator_stores.runs.rows import WILL_PAUSE, WITH_STATE, read_run

PREFIX = "pipeline:"
BRANCH = "#"
TASK_MARK = ":"  # in the name of a step that is a task
WON = "Won by"  # how the detail begins of the entry that ends a race which has its winners

Order = Sequence[tuple[str, bool]]  # a column's name, and whether it descends

_CANCELS = ("cancelled", "forced")
_IS_LIVE = runs.c.status.in_([status.value for status in LIVE])
_IS_BRANCH = runs.c.flow.contains(BRANCH)


def _live_status(unstarted: sa.ColumnElement[bool]) -> sa.ColumnElement[str]:
    return sa.case(
        (runs.c.status == "paused", "PAUSED"),
        (sa.and_(runs.c.status == "running", WILL_PAUSE), "PAUSING"),
        (runs.c.phase.in_(["join", "join_rest"]), "DELEGATING"),
        (sa.and_(runs.c.status != "running", unstarted), "CREATED"),
        else_="STARTED",
    )


_JOB_STATUS = sa.case(
    {"finished": "COMPLETED", "failed": "FAILED", "cancelled": "CANCELLED"},
    value=runs.c.status,
    else_=_live_status(runs.c.claimed_at.is_(None)),
)


class JobRow(NamedTuple):
    run: RunRow
    status: str
    started_at: datetime | None


class TaskRow(NamedTuple):
    run_id: str
    visit: int
    step: str
    flow: str
    version: int
    status: str
    started_at: datetime | None
    ended_at: datetime | None


def _page(
    connection: sa.Connection, query: sa.Select[Any], order: Sequence[Any], offset: int, limit: int
) -> tuple[Sequence[Any], int]:
    rows = connection.execute(query.order_by(*order).offset(offset).limit(limit)).all()
    if len(rows) < limit and (rows or not offset):
        return rows, offset + len(rows)
    return rows, connection.execute(sa.select(sa.func.count()).select_from(query.subquery())).scalar_one()


def _ordered(columns: Any, order: Order) -> list[Any]:
    """What has no time yet sorts as the latest, on every database."""
    keys = []
    for name, descends in order:
        column = columns[name]
        both = [sa.case((column.is_(None), 1), else_=0), column] if name.endswith("_at") else [column]
        keys += [key.desc() if descends else key for key in both]
    return keys


def _of_pipeline(pipeline_id: str | None, *, branches: bool) -> sa.ColumnElement[bool]:
    if pipeline_id is None:
        return sa.and_(runs.c.flow.startswith(PREFIX), sa.true() if branches else ~_IS_BRANCH)
    flow = PREFIX + pipeline_id
    # Not LIKE, which ignores case on SQLite.
    is_its_branch = sa.func.substr(runs.c.flow, 1, len(flow) + 1) == flow + BRANCH
    return sa.or_(runs.c.flow == flow, is_its_branch) if branches else runs.c.flow == flow


def live_count(connection: sa.Connection, pipeline_id: str) -> int:
    """How many of the pipeline's jobs have not ended."""
    query = sa.select(sa.func.count()).where(_of_pipeline(pipeline_id, branches=False), _IS_LIVE)
    return connection.execute(query).scalar_one()


def job_page(
    connection: sa.Connection,
    order: Order,
    offset: int,
    limit: int,
    *,
    job_id: str | None = None,
    pipeline_id: str | None = None,
    status: str | None = None,
    since: datetime | None = None,
) -> tuple[list[JobRow], int]:
    """A page of jobs, and how many match. `order` names columns of the runs, or "status"."""
    query = sa.select(runs.c.id).where(_of_pipeline(pipeline_id, branches=False))
    if job_id:
        query = query.where(runs.c.id == job_id)
    if since:
        query = query.where(runs.c.id >= first_id_at(since))
    if status:
        query = query.where(_JOB_STATUS.in_([status]))
    keys = _ordered({**dict(runs.c.items()), "status": _JOB_STATUS}, order)
    found, total = _page(connection, query, [*keys, runs.c.id.desc()], offset, limit)
    ids = [row.id for row in found]
    began = sa.select(history.c.started_at).where(history.c.run_id == runs.c.id, history.c.kind == "attempt")
    first = sa.func.coalesce(began.order_by(history.c.id).limit(1).scalar_subquery(), runs.c.claimed_at, type_=Instant)
    rows = connection.execute(sa.select(_JOB_STATUS, first, *WITH_STATE).where(runs.c.id.in_(ids)))
    jobs = {job.run.id: job for job in (JobRow(read_run(row[2:]), row[0], row[1]) for row in rows)}
    return [jobs[run_id] for run_id in ids if run_id in jobs], total


def _with_branches(job_id: str) -> sa.Select[Any]:
    family = sa.select(runs.c.id).where(runs.c.id == job_id).cte("family", recursive=True)
    family = family.union_all(sa.select(runs.c.id).join(family, runs.c.parent_id == family.c.id).where(_IS_BRANCH))
    return sa.select(family.c.id)


def _visits(which: Sequence[sa.ColumnElement[bool]]) -> sa.Subquery:
    """For each visit of these runs: its times, its last entry that tells how it went, its cleanup, win and cancel."""
    tells = sa.or_(history.c.kind == "attempt", history.c.outcome.in_(["skipped", *_CANCELS]))
    hook, done = sa.func.coalesce(history.c.hook, ""), history.c.outcome == "done"
    # An event that cancels nothing is recorded at whatever task the job was at.
    tells = sa.and_(tells, ~sa.and_(hook == "handler", done))
    # A task's `finalize` succeeds after its failure too.
    cleaned_up = sa.and_(hook == "on_exit", done)
    won = sa.and_(cleaned_up, history.c.step.endswith(f"{TASK_MARK}race"), history.c.detail.startswith(WON))
    past = sa.select(
        history.c.run_id,
        history.c.visit,
        history.c.step,
        sa.case((~cleaned_up, history.c.id)).label("entry"),
        sa.case((cleaned_up, history.c.id)).label("cleanup"),
        sa.case((won, history.c.id)).label("win"),
        sa.case((history.c.outcome.in_(_CANCELS), history.c.id)).label("cancel"),
        history.c.started_at,
        history.c.ended_at,
    )
    past = past.join(runs, runs.c.id == history.c.run_id).where(tells, history.c.step.contains(TASK_MARK), *which)
    claimed = sa.case((runs.c.status == "running", runs.c.claimed_at))
    no_entries = [sa.null() for _ in range(4)]
    present = sa.select(runs.c.id, runs.c.visit, runs.c.step, *no_entries, claimed, sa.null())
    both = sa.union_all(past, present.where(_IS_LIVE, runs.c.step.contains(TASK_MARK), *which)).subquery()
    same = [both.c.run_id, both.c.visit, both.c.step]
    return (
        sa.select(
            *same,
            sa.func.max(both.c.entry).label("entry"),
            sa.func.max(both.c.cleanup).label("cleanup"),
            sa.func.max(both.c.win).label("win"),
            sa.func.max(both.c.cancel).label("cancel"),
            sa.func.min(both.c.started_at).label("started_at"),
            sa.func.max(both.c.ended_at).label("ended_at"),
        )
        .group_by(*same)
        .subquery()
    )


def _tasks(which: Sequence[sa.ColumnElement[bool]]) -> sa.Subquery:
    visits, child, outcome = _visits(which), runs.alias("child"), history.c.outcome
    children = [child.c.parent_id == visits.c.run_id, child.c.parent_visit == visits.c.visit]
    # A job that waits only for a race's losers has left its last task.
    here = sa.and_(_IS_LIVE, runs.c.visit == visits.c.visit, runs.c.phase != "join_rest")
    unfinished = sa.exists().where(*children, sa.func.lower(child.c.status) != "finished")
    retried_well = sa.and_(history.c.hook == "on_exit", visits.c.cleanup > visits.c.entry)
    # A cancel that comes during an attempt is written before that attempt's own entry.
    unended = sa.or_(outcome.in_(["spawned", "stay", "waiting", "reattempt", "paused"]), history.c.hook == "on_enter")
    status = sa.case(
        (here, _live_status(visits.c.started_at.is_(None))),
        (sa.or_(outcome.in_(_CANCELS), sa.and_(visits.c.cancel.is_not(None), unended)), "CANCELLED"),
        (sa.and_(history.c.hook == "handler", outcome.in_(["goto", "finished"])), "CANCELLED"),
        (visits.c.win.is_not(None), "COMPLETED"),
        (sa.or_(outcome == "spawned", retried_well), sa.case((unfinished, "FAILED"), else_="COMPLETED")),
        (outcome.in_(["done", "goto", "finished", "skipped"]), "COMPLETED"),
        else_="FAILED",
    )
    joined = sa.select(sa.func.max(child.c.ended_at)).where(*children).scalar_subquery()
    ended_at = sa.case(
        (here, sa.null()),
        (sa.and_(outcome == "spawned", visits.c.cleanup.is_(None)), sa.func.coalesce(joined, visits.c.ended_at)),
        else_=visits.c.ended_at,
    )
    columns = [visits.c.run_id, visits.c.visit, visits.c.step, runs.c.flow, runs.c.version, status.label("status")]
    times = [visits.c.started_at, sa.type_coerce(ended_at, Instant).label("ended_at")]
    sources = visits.join(runs, runs.c.id == visits.c.run_id).outerjoin(history, history.c.id == visits.c.entry)
    return sa.select(*columns, *times).select_from(sources).subquery()


def task_page(
    connection: sa.Connection,
    order: Order,
    offset: int,
    limit: int,
    *,
    job_id: str | None = None,
    pipeline_id: str | None = None,
    status: str | None = None,
    kind: str | None = None,
    since: datetime | None = None,
) -> tuple[list[TaskRow], int]:
    """A page of tasks, with those of a job's branches, and how many match. `order` names fields of `TaskRow`."""
    which = [_of_pipeline(pipeline_id, branches=True)]
    if job_id:
        which.append(runs.c.id.in_(_with_branches(job_id)))
    if since:
        which += [runs.c.root_id >= first_id_at(since), runs.c.id >= first_id_at(since)]
    tasks = _tasks(which)
    query = sa.select(tasks)
    if status:
        query = query.where(tasks.c.status == status)
    if kind:
        query = query.where(tasks.c.step.endswith(TASK_MARK + kind, autoescape=True))
    descends = bool(order and order[0][1])
    keys = _ordered(tasks.c, [*order, ("run_id", descends), ("visit", descends)])
    rows, total = _page(connection, query, keys, offset, limit)
    return [TaskRow(*row) for row in rows], total


def task(connection: sa.Connection, run_id: str, visit: int) -> TaskRow | None:
    tasks = _tasks([runs.c.id == run_id, _of_pipeline(None, branches=True)])
    row = connection.execute(sa.select(tasks).where(tasks.c.visit == visit)).first()
    return TaskRow(*row) if row else None


def entries_of(connection: sa.Connection, tasks: Sequence[TaskRow]) -> Sequence[Any]:
    """The attempts of these tasks, oldest first."""
    shown = [history.c[name] for name in ("run_id", "visit", "hook", "outcome", "attempt", "detail", "error", "output")]
    query = sa.select(*shown).where(
        history.c.run_id.in_({task.run_id for task in tasks}),
        sa.tuple_(history.c.run_id, history.c.visit).in_([(task.run_id, task.visit) for task in tasks]),
        history.c.kind == "attempt",
    )
    return connection.execute(query.order_by(history.c.id)).all()


def first_failure(connection: sa.Connection, run_id: str, visit: int) -> str | None:
    """Why the child that spoilt a spawn did not finish."""
    query = sa.select(runs.c.reason).where(runs.c.parent_id == run_id, runs.c.parent_visit == visit)
    query = query.where(sa.func.lower(runs.c.status).in_(["failed", "cancelled"]))
    return connection.execute(query.order_by(runs.c.status.desc(), runs.c.ended_at).limit(1)).scalar()


def jobs_of(connection: sa.Connection, run_ids: set[str]) -> dict[str, str]:
    """For each run its job: itself, or a branch's nearest ancestor that is no branch."""
    found = {run_id: run_id for run_id in run_ids}
    asked = run_ids
    while asked:
        query = sa.select(runs.c.id, runs.c.parent_id).where(runs.c.id.in_(asked), _IS_BRANCH)
        parents = {row.id: row.parent_id for row in connection.execute(query) if row.parent_id}
        found = {run_id: parents.get(job_id, job_id) for run_id, job_id in found.items()}
        asked = set(parents.values())
    return found


def branches(connection: sa.Connection, parent_id: str, visit: int, flows: Sequence[str], limit: int) -> list[str]:
    """The children of one spawn that have one of these flows."""
    query = sa.select(runs.c.id).where(runs.c.parent_id == parent_id, runs.c.parent_visit == visit)
    return list(connection.execute(query.where(runs.c.flow.in_(flows)).limit(limit)).scalars())
