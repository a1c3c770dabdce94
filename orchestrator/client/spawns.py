"""The children of one spawn, masked, with their names and how they fared in a race."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from orchestrator import redaction
from orchestrator.authoring.hidden_values import Secrets
from orchestrator.client import browsing
from orchestrator.machine import position
from orchestrator.runtime.engine import Engine
from orchestrator.snapshots import Run
from orchestrator_stores.engine_state import ChildGroup
from orchestrator_stores.enums import Status
from orchestrator_stores.records import NO_VISIT, RunRow
from orchestrator_stores.reports import browsing as store


class Child(NamedTuple):
    """`name` is its branch, or else its number. `marks` are among "won", "lost" and "undone"."""

    run: Run
    name: str
    marks: list[str]


class Spawn(NamedTuple):
    """A page of the children of the spawn at `visit`, or for visit 0 of the runs that undo children.

    `counts` are by status. `until` is how many winners its race needs, and `latest` is the parent's latest spawn.
    """

    visit: int
    counts: dict[str, int]
    children: list[Child]
    until: int | None
    latest: int | None
    undo_runs: int


def read(
    engine: Engine, parent: browsing.RunDetail, visit: int | None, status: str | None, start: int, limit: int
) -> Spawn | None:
    """Without a `visit`, the latest spawn, if there is one."""
    row, group = parent.row, parent.row.related.child_group
    if visit is None and group is None:
        return None
    latest = group.visit if group and group.parent == row.id else None
    with engine.database.connect() as connection:
        undo_runs = sum(store.child_counts(connection, row.id, NO_VISIT).values())
    if visit is None:
        if latest is None and not undo_runs:
            return None
        visit = latest or NO_VISIT
    counts, page = browsing.children_with_rows(engine, row.id, visit, status, start, limit)
    # A run keeps the groups of only its last two spawns.
    kept = (group, group.before) if group else ()
    spawn = next((each for each in kept if each and (each.parent, each.visit) == (row.id, visit)), None)
    hidden = Secrets(row, parent.run.redacted).texts()
    children = [Child(run, _name(child, hidden), _marks(child, spawn)) for child, run in page]
    return Spawn(visit, counts, children, spawn.until if spawn else None, latest, undo_runs)


def _name(child: RunRow, hidden: Collection[str]) -> str:
    """A branch's name may have been made from a redacted value."""
    branch = child.options.branch
    if branch is None or branch.name is None:
        return f"#{child.child_no}"
    return redaction.scrub(branch.name, hidden)


def _marks(child: RunRow, spawn: ChildGroup | None) -> list[str]:
    marks = []
    if spawn and child.child_no in (spawn.winners or ()):
        marks.append("won")
    elif spawn and position.is_won(spawn):
        marks.append("lost")
    if child.status is Status.FINISHED and child.cleanup.compensated:
        marks.append("undone")
    return marks
