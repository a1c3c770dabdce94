"""`repair`: does now, and without waiting for evidence, what the sweepers would do in time; and says why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

from pydantic import BaseModel

from orchestrator.errors import InvalidInput
from orchestrator.machine import position
from orchestrator.maintenance import recovery
from orchestrator.runtime import delivery, publishing, stalls
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.publishing import message_for
from orchestrator.validation import whole
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.messages import events, inbox
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import backlog, checkpoints, due

# How many single runs the command line and the HTTP API list, unless they are asked for all.
LISTED_RUNS = 100


class Finding(BaseModel, frozen=True):
    """One run, what was or would be done to it ("resend", "recover", "deliver" or "none"), and why."""

    run_id: str
    flow: str
    step: str
    action: str
    why: str


class Cause(Finding, frozen=True):
    """How many `runs` at one step got the same action for the same cause. `run_id` and `why` are the first one's."""

    runs: int


class RepairReport(BaseModel, frozen=True):
    """`repaired` is what was done, or would be in a dry run. `unfixable` needs a person, and says what to do.

    Those two lists end at the limit that was asked for. `causes` and the two numbers always cover every run.
    """

    dry_run: bool
    repaired_runs: int
    unfixable_runs: int
    causes: list[Cause]
    repaired: list[Finding]
    unfixable: list[Finding]


class _Tally:
    """Counts findings by cause, and keeps the first `limit` of them."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._first: dict[tuple[str, ...], Finding] = {}
        self._counts: Counter[tuple[str, ...]] = Counter()
        self.findings: list[Finding] = []
        self.run_ids: set[str] = set()

    def add(self, run: RunRow, action: str, why: str, cause: str | None = None) -> None:
        """`cause` names the group when `why` holds something of this run alone, such as a time."""
        finding = Finding(run_id=run.id, flow=run.flow, step=run.step, action=action, why=why)
        group = (run.flow, run.step, action, cause or why)
        self._first.setdefault(group, finding)
        self._counts[group] += 1
        self.run_ids.add(run.id)
        if self._limit is None or len(self.findings) < self._limit:
            self.findings.append(finding)

    def causes(self) -> list[Cause]:
        """The largest first."""
        return [Cause(**dict(self._first[group]), runs=count) for group, count in self._counts.most_common()]


class _Repair(NamedTuple):
    dry_run: bool
    repaired: _Tally
    unfixable: _Tally


def repair(engine: Engine, dry_run: bool, limit: int | None = None) -> RepairReport:
    if limit is not None:
        whole(limit, 0, "limit", InvalidInput)
    report = _Repair(dry_run, _Tally(limit), _Tally(limit))
    _resend(engine, report)
    _deliver(engine, report)
    _recover(engine, report)
    for run in due.paused(engine.database, recovery.BATCH):
        if position.is_paused_for_code(run):
            report.unfixable.add(run, "none", run.reason or "")
        elif run.parent_id:
            why = f"It is a paused child, so its parent {run.parent_id} waits. {run.reason}"
            report.unfixable.add(run, "none", why, cause=f"paused child {run.error_type}")
    return RepairReport(
        dry_run=dry_run,
        repaired_runs=len(report.repaired.run_ids),
        unfixable_runs=len(report.unfixable.run_ids),
        causes=[*report.repaired.causes(), *report.unfixable.causes()],
        repaired=report.repaired.findings,
        unfixable=report.unfixable.findings,
    )


def awaiting_messages(engine: Engine) -> Iterator[list[RunRow]]:
    """Batches of the runs that are due within the horizon, whether or not a message has been sent for them."""
    until = engine.database.now() + timedelta(seconds=engine.settings.horizon)
    return due.within(engine.database, until, recovery.BATCH)


def _resend(engine: Engine, report: _Repair) -> None:
    live = stalls.live_workers(engine)
    for batch in awaiting_messages(engine):
        for run in batch:
            if why := engine.environment.missing_worker(run.queue, live):
                report.unfixable.add(run, "none", why)
            elif run.attempts.code_missing_since:
                report.unfixable.add(run, "none", run.reason or "")
        if not engine.environment.reaches_workers:  # another process's embedded worker: its sweeper reads the database
            continue
        batch = [run for run in batch if run.resend_at or not run.backlog]  # the rest wait their turn
        if not report.dry_run:
            # Only timers are marked as sent. Marking the others would make the sweepers wait longer for them.
            batch = [run for run in batch if run.resend_at] + recovery.reserve(engine, [r for r in batch if r.send_at])
        for run in batch:
            now = engine.database.now()
            # One at a time, since the broker may refuse one run's queue and take the rest.
            if report.dry_run or engine.environment.sender.send([message_for(run, now)]):
                late = (now - (run.due_at or now)).total_seconds()
                when = f"It has been due for {late:.0f} s" if late >= 0 else f"It is due in {-late:.0f} s"
                why = "and its message may be lost" if run.sends else "and no message had been sent"
                report.repaired.add(run, "resend", f"{when}, {why}.", cause=why)
            else:
                failed = "The broker did not take its message. Workers will send it once they are connected."
                report.unfixable.add(run, "none", failed)
    if not report.dry_run:
        for run in backlog.windows(engine.database, engine.database.now()):
            publishing.refill(engine, run, in_worker=True)


def _deliver(engine: Engine, report: _Repair) -> None:
    now = engine.database.now()
    with engine.database.connect() as connection:
        unrouted = events.unrouted(connection, now)
    if not report.dry_run:
        for event_id in unrouted:
            events.route(engine.database, event_id)
    with engine.database.connect() as connection:
        messages = Counter([*inbox.all_recipients(connection), *due.subscribers_of_new_events(connection)])
    run_ids = sorted(messages)
    for start in range(0, len(run_ids), recovery.BATCH):
        with engine.database.connect() as connection:
            batch = checkpoints.read_many(connection, run_ids[start : start + recovery.BATCH])
        for run in batch:
            why = f"{messages[run.id]} signal(s), event(s) or notice(s) for it were committed and not yet delivered."
            report.repaired.add(run, "deliver", why, cause="undelivered")
            if not report.dry_run:
                delivery.deliver(engine, [run.id], in_worker=True, wait=False)


def _recover(engine: Engine, report: _Repair) -> None:
    attempts = recovery.attempts(engine)
    if any(lost for _, lost in attempts):
        # The database may only just be back, and then a healthy worker is about to renew its lease.
        engine.environment.wait_for_leases()
        attempts = recovery.attempts(engine)
    live = stalls.live_workers(engine)
    for run, lost in attempts:
        if lost is None:
            left = stalls.long_step(engine, run, engine.database.now())
        else:
            try:
                if not (report.dry_run or recovery.take_over(engine, run, lost)):
                    continue
            except DatabaseUnavailable:
                raise
            except Exception as error:
                left = f"Its attempt is lost, and recovering it raised {type(error).__name__}. Cancel it with force."
            else:
                report.repaired.add(run, "recover", f"Its attempt is lost: {lost.why}.")
                left = engine.environment.missing_worker(run.queue, live)
        if left:
            report.unfixable.add(run, "none", left)
