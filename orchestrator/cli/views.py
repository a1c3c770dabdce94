"""How runs and their histories look in a terminal. Every run that is shown passes through here masked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from orchestrator.cli.failures import Exit, Failure
from orchestrator.cli.output import cell, print_fields, print_json, print_section, print_table, remark, status, to_json
from orchestrator.display.narration import place_of
from orchestrator.display.text import ago
from orchestrator.errors import RunCancelled, RunFailed, RunPaused
from orchestrator.facade import Orchestrator
from orchestrator.snapshots import Children, HistoryEntry, Run
from orchestrator_stores.enums import Outcome, Status

_MOST_LINES = 60
_LONGEST_LINE = 2000
_ENDINGS = {
    Status.FAILED: ("has failed", Exit.RUN_FAILED),
    Status.CANCELLED: ("was cancelled", Exit.RUN_CANCELLED),
    Status.PAUSED: ("is paused", Exit.RUN_PAUSED),
}


def print_runs(runs: Iterable[Run], now: datetime) -> None:
    rows = (
        (run.id, _title(run), status(run.status), run.step, ago(run.updated_at, now), run.reason or _due(run, now))
        for run in map(Run.masked, runs)
    )
    print_table(("ID", "FLOW", "STATUS", "STEP", "CHANGED", "REASON"), rows)


def _title(run: Run) -> str:
    return f"{run.flow} (child)" if run.parent_id else run.flow


def _due(run: Run, now: datetime) -> str | None:
    return f"Due {ago(run.due_at, now)}." if run.status is Status.READY and run.due_at and run.due_at > now else None


def print_run(run: Run, now: datetime, handled: Iterable[str] = ()) -> None:
    """`handled` names the signals and events that its flow has handlers for."""

    def when(moment: datetime | None) -> str | None:
        return f"{cell(moment)} ({ago(moment, now)})" if moment else None

    run = run.masked()
    children, progress = run.children, run.progress
    fields = {
        "Run": run.id,
        "Flow": f"{run.flow}, version {run.version}",
        "Status": status(run.status),
        "Reason": run.reason,
        "Step": f"{run.step} (visit {run.visit}, attempt {run.attempt})",
        "Waits for": ", ".join(run.waiting_for),
        "Handles": None if run.status.ended else ", ".join(handled),
        "Progress": progress and " of ".join(f"{number:,}" for number in progress if number is not None),
        "Children": children and _children(children),
        "Hero": run.hero and ":".join(run.hero),
        "Key": run.key,
        "Parent": run.parent_id,
        "Schedule": run.schedule,
        "Queue": run.queue if run.priority is None else f"{run.queue}, priority {run.priority}",
        "Started": when(run.created_at),
        "Due": when(run.due_at),
        "Deadline": when(run.deadline_at),
        "Ended": when(run.ended_at),
    }
    print_fields(fields.items())
    for heading, value in {"Context": run.context, "State": run.state}.items():
        if value:
            print_section(heading, _abridged(to_json(value)))
    if run.status is Status.FINISHED and run.result != run.state:
        print_section("Result", _abridged(to_json(run.result)))


def _children(counts: Children) -> str:
    ended = f"{counts.ended:,} of {counts.total:,} ended"
    return f"{ended}, {counts.failed:,} failed or cancelled, {counts.paused:,} paused"


def _abridged(text: str) -> str:
    lines = text.splitlines()
    shown = [each[:_LONGEST_LINE] for each in lines[:_MOST_LINES]]
    return "\n".join(shown if shown == lines else [*shown, "(Cut short. --json has all of it.)"])


def print_history(entries: Sequence[HistoryEntry]) -> None:
    def row(entry: HistoryEntry) -> Sequence[object]:
        took = (entry.ended_at - entry.started_at).total_seconds() if entry.started_at and entry.ended_at else None
        unnamed = entry.worker and entry.worker not in (entry.error or "")
        worker = f"on {entry.worker}" if unnamed and entry.outcome in ("running", "crashed", "timeout") else None
        told = f"by run {entry.detail}" if entry.outcome == Outcome.UNDONE else entry.error or entry.detail
        detail = filter(None, (told, worker, entry.by and f"(by {entry.by})"))
        return (
            entry.started_at or entry.ended_at,
            place_of(entry),
            entry.attempt,
            status(entry.outcome),
            None if took is None else f"{max(took, 0):.2f}s",
            " ".join(detail),
        )

    print_table(("TIME", "STEP", "TRY", "OUTCOME", "TOOK", "DETAIL"), map(row, entries))


def wait_for_result(flows: Orchestrator, run_id: str, timeout: timedelta | None) -> None:
    with contextlib.suppress(RunFailed, RunCancelled, RunPaused, TimeoutError):
        flows.result(run_id, timeout)
    run = flows.get(run_id)
    if run.status in (Status.FAILED, Status.CANCELLED):
        for entry in flows.history(run.id):
            if entry.outcome == Outcome.RESTARTED:
                remark(f"It has been restarted as run {entry.detail}.")
    print_result(run)


def print_result(run: Run) -> None:
    fail_unless_finished(run)
    print_json(run.masked().result)


def fail_unless_finished(run: Run) -> None:
    """The exit code says where the run stands."""
    run = run.masked()
    if run.status is not Status.FINISHED:
        words, code = _ENDINGS.get(run.status, (f"is still {run.status}", Exit.NOT_ENDED))
        raise Failure(f"Run {run.id} {words} at {run.step}. {run.reason or ''}", code)
