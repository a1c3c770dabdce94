"""What reads return: immutable pictures of a run and of its history."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from orchestrator import hiding, redaction, zones
from orchestrator.machine import position
from orchestrator_stores.records import Entry, RunRow, Status


class Progress(NamedTuple):
    done: int
    total: int | None


class Children(BaseModel):
    """Counts for the run's latest `spawn`. `failed` includes cancelled children."""

    model_config = ConfigDict(frozen=True)

    total: int
    ended: int
    failed: int
    paused: int


class Run(BaseModel):
    """A run as it was when read. Call `flows.get(run.id)` for a newer picture.

    >>> run = flows.start(Checkout(order_id=1))
    >>> run.status == "ready"
    True
    """

    model_config = ConfigDict(frozen=True)

    id: str
    flow: str
    version: int
    status: Status
    step: str
    visit: int
    step_no: int
    attempt: int
    state: dict[str, Any]
    result: Any
    context: dict[str, Any]
    reason: str | None
    error_type: str | None
    waiting_for: list[str]
    progress: Progress | None
    children: Children | None
    hero: tuple[str, str] | None
    key: str | None
    parent_id: str | None
    root_id: str
    schedule: str | None
    scheduled_for: datetime | None
    queue: str
    priority: int | None
    due_at: datetime | None
    deadline_at: datetime | None
    created_at: datetime
    updated_at: datetime
    ended_at: datetime | None
    redacted: list[str]
    _hidden: tuple[str, ...] = ()

    def masked(self) -> Run:
        """The run as people may see it: without its `redacted` fields' values, or those that it got from other runs."""
        if not (self.redacted or self._hidden):
            return self
        hidden = self._secrets()
        shown = ("state", "result", "context", "reason", "key")
        hero = self.hero and (self.hero[0], redaction.scrub(self.hero[1], hidden))
        return self.model_copy(update={"hero": hero, **self._without(hidden, self, shown)})

    def masked_history(self, entries: Iterable[HistoryEntry]) -> list[HistoryEntry]:
        """Entries of this run, likewise. Workers mask what they write, but not an operator's words."""
        hidden = self._secrets()
        shown = ("detail", "error", "traceback", "output") if self.redacted or hidden else ()
        return [entry.model_copy(update=self._without(hidden, entry, shown)) for entry in entries]

    def _secrets(self) -> list[str]:
        return redaction.spelt_out({*self._hidden, *redaction.values_under(self.redacted, self.state)})

    def _without(self, hidden: Collection[str], model: BaseModel, fields: Iterable[str]) -> dict[str, Any]:
        return {name: redaction.mask(getattr(model, name), self.redacted, hidden) for name in fields}


class HistoryEntry(BaseModel):
    """One line of a run's timeline. `kind` is "attempt", "signal" or "operator".

    `hook` is None for a step's body. The attempt now scheduled or running comes last, and has no `id`.
    """

    model_config = ConfigDict(frozen=True)

    id: int | None
    run_id: str
    kind: str
    step: str
    hook: str | None
    visit: int
    tick: int | None
    attempt: int | None
    outcome: str
    detail: str | None
    error: str | None
    error_type: str | None
    traceback: str | None
    output: Any
    by: str | None
    worker: str | None
    task_id: str | None
    started_at: datetime | None
    ended_at: datetime | None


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
    brood = run.brood
    derived: dict[str, Any] = {
        "state": _state(run),
        "result": result_of(run),
        "context": _mapping(run.context),
        "waiting_for": list(run.awaits or ()),
        "progress": None if run.progress_done is None else Progress(run.progress_done, run.progress_total),
        "children": brood
        and Children(
            total=brood["total"],
            ended=brood["ended"],
            failed=brood.get("failed", 0),
            paused=brood.get("stuck", 0),
        ),
        "hero": (run.hero_type, run.hero_id) if run.hero_type else None,
        "key": run.run_key,
        "redacted": sorted({*redacted, *hiding.marked_in(run)}),
    }
    picture = Run(**{name: derived[name] if name in derived else getattr(run, name) for name in Run.model_fields})
    if run.hidden:
        picture._hidden = tuple(hiding.listed_in(run))
    return picture


def history_entry(entry: Entry) -> HistoryEntry:
    derived: dict[str, Any] = {"output": _parsed(entry.output), "by": entry.actor}
    names = HistoryEntry.model_fields
    return HistoryEntry(**{name: derived[name] if name in derived else getattr(entry, name) for name in names})


def current_entry(run: RunRow) -> HistoryEntry | None:
    if run.status not in (Status.READY, Status.RUNNING):
        return None
    entry = Entry(run.id, "attempt", run.step, run.visit, "scheduled", None, position.pending_hook(run))
    entry.tick, entry.attempt, entry.started_at = run.tick, run.attempt, run.due_at
    if run.status is Status.RUNNING:
        entry.outcome, entry.worker, entry.task_id, entry.started_at = (
            "running",
            run.worker,
            run.task_id,
            run.claimed_at,
        )
    return history_entry(entry)
