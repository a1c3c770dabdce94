"""Makes what reads return from the rows that are stored."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

from orchestrator import redaction
from orchestrator.authoring import hidden_values, zones
from orchestrator.authoring.definition import CANVAS
from orchestrator.machine.next_action import pending_hook
from orchestrator.snapshots import Children, HistoryEntry, Progress, Run
from orchestrator_stores.enums import Status
from orchestrator_stores.records import Entry, RunRow


def _parsed(text: str | None) -> Any:
    """Damaged JSON reads as nothing, so that one bad row cannot stop a listing."""
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        return None


def _mapping(text: str | None) -> dict[str, Any]:
    value = _parsed(text)
    return value if isinstance(value, dict) else {}


def _state(run: RunRow) -> dict[str, Any]:
    state = _mapping(run.state)
    state.pop(zones.STATE_KEY, None)
    if run.flow.startswith(CANVAS):  # a signature's headers may hold a token, and Flower shows none either
        state = redaction.mask(state, ("headers",), ())
    return state


def result_of(run: RunRow) -> Any:
    """What a finished run gave `ctx.finish`, or else its final state."""
    if run.status is not Status.FINISHED:
        return None
    if run.result is None and run.state is not None:
        return _state(run)
    return _parsed(run.result)


def snapshot(run: RunRow, redacted: Collection[str] = ()) -> Run:
    """`redacted` adds the fields that the code has marked since the run began."""
    group = run.related.child_group
    derived: dict[str, Any] = {
        "state": _state(run),
        "result": result_of(run),
        "context": _mapping(run.context),
        "waiting_for": list(run.wait.awaits),
        "progress": None if run.progress_done is None else Progress(run.progress_done, run.progress_total),
        "children": group and Children(total=group.total, ended=group.ended, failed=group.failed, paused=group.stuck),
        "hero": (run.hero_type, run.hero_id) if run.hero_type else None,
        "key": run.run_key,
        "redacted": sorted({*redacted, *hidden_values.marked_in(run)}),
    }
    picture = Run(**{name: derived[name] if name in derived else getattr(run, name) for name in Run.model_fields})
    if run.hidden:
        picture._hidden = tuple(hidden_values.listed_in(run))
    return picture


def history_entry(entry: Entry) -> HistoryEntry:
    derived: dict[str, Any] = {"output": _parsed(entry.output), "by": entry.actor}
    names = HistoryEntry.model_fields
    return HistoryEntry(**{name: derived[name] if name in derived else getattr(entry, name) for name in names})


def with_current_entry(run: RunRow, entries: list[HistoryEntry]) -> list[HistoryEntry]:
    """The entries, which were read after the run, and then the attempt that is scheduled or running."""
    # The attempt may have ended between the two reads.
    over = any(entry.kind == "attempt" and (entry.ended_at or run.updated_at) > run.updated_at for entry in entries)
    if over or run.status not in (Status.READY, Status.RUNNING):
        return entries
    entry = Entry(run.id, "attempt", run.step, run.visit, "scheduled", None, pending_hook(run))
    entry.tick, entry.attempt, entry.started_at = run.tick, run.attempt, run.due_at
    if run.status is Status.RUNNING:
        entry.outcome, entry.started_at = "running", run.claimed_at
        entry.worker, entry.task_id = run.worker, run.celery_task_id
    return [*entries, history_entry(entry)]
