"""Chooses a bounded number of runs for a bulk action, to be shown in a confirmation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.client import actions, browsing
from orchestrator.client.targets import RunTarget
from orchestrator.machine.inputs import Cancel
from orchestrator.machine.operators import refusal
from orchestrator.runtime.engine import Engine
from orchestrator_stores.enums import Status
from orchestrator_stores.records import RunRow
from orchestrator_stores.reports import browsing as store
from orchestrator_stores.runs.queries import RunFilter

_SEARCHES = 20


class Chosen(NamedTuple):
    run: RunRow
    target: RunTarget


def can_cancel_gently(run: RunRow) -> bool:
    """True if a cancel without force would be accepted."""
    return refusal(run, Cancel(), None) is None


def _fits(engine: Engine, action: str, run: RunRow) -> bool:
    if action == "restart":  # the confirmation names those that will be refused
        return run.status.ended
    return can_cancel_gently(run) if action == "cancel" else action in actions.available(engine, run)


def among(
    engine: Engine, action: str, rows: Sequence[RunRow], statuses: Sequence[str], which: RunFilter | None
) -> list[Chosen]:
    """Those of the rows that have one of the statuses, and that the action fits."""
    fitting = {run.id: run for run in rows if run.status in statuses and _fits(engine, action, run)}
    targets = actions.select_among(engine, action, list(fitting.values()), which)
    return [Chosen(fitting[target.run_id], target) for target in targets]


def children(
    engine: Engine, action: str, parent_id: str, visit: int, statuses: Sequence[Status], most: int
) -> tuple[list[Chosen], bool]:
    """At most `most` children of one spawn, and whether there may be more."""
    with engine.database.connect() as connection:
        pages = [store.children(connection, parent_id, visit, status.value, 0, most + 1) for status in statuses]
    rows = [row for page in pages for row in page]
    return among(engine, action, rows[:most], statuses, RunFilter(statuses=statuses)), len(rows) > most


def matching(engine: Engine, action: str, which: RunFilter, most: int) -> tuple[list[Chosen], bool]:
    """At most `most` runs, and whether there may be more."""
    if not which.statuses:
        return [], False
    chosen: list[Chosen] = []
    for _ in range(_SEARCHES):
        found = browsing.search(engine, which, most)
        chosen += among(engine, action, browsing.rows(engine, found.ids), which.statuses, which)
        if found.resume is None or len(chosen) >= most:
            break
        which = replace(which, high=found.resume)
    if which.cause:  # no filter can check that a run is still stuck, but one that has moved has a new fence
        chosen = [Chosen(run, replace(target, fence=run.fence)) for run, target in chosen]
    return chosen[:most], len(chosen) > most or found.resume is not None
