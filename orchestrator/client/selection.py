"""Chooses the runs for a bulk action, an erasure or a patch, to be shown in a confirmation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.authoring.definition import Definition
from orchestrator.authoring.hidden_values import Secrets
from orchestrator.client import actions, browsing, bulk_actions, erasing, reading
from orchestrator.client.targets import RunTarget
from orchestrator.errors import InvalidInput, InvalidTransition
from orchestrator.machine.inputs import Cancel
from orchestrator.machine.refusals import refusal
from orchestrator.runtime.engine import Engine
from orchestrator.snapshots import Run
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
    if action == "wake":
        return actions.can_wake(run, engine.database.estimate())
    return can_cancel_gently(run) if action == "cancel" else action in actions.available(engine, run)


def among(
    engine: Engine, action: str, rows: Sequence[RunRow], statuses: Sequence[str], which: RunFilter | None
) -> list[Chosen]:
    """Those of the rows that have one of the statuses, and that the action fits."""
    fitting = {run.id: run for run in rows if run.status in statuses and _fits(engine, action, run)}
    targets = bulk_actions.select_among(engine, action, list(fitting.values()), which)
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


class Erasable(NamedTuple):
    """How many runs go with one. `needs_force` if one of them, or its parent, is live."""

    runs: int
    needs_force: bool


def erasable(engine: Engine, run_id: str) -> Erasable:
    """Raises `InvalidTransition` for a run that cannot be erased even by force."""
    try:
        return Erasable(erasing.erase(engine, run_id, None, None, True, False, None), False)
    except InvalidTransition:
        return Erasable(erasing.erase(engine, run_id, None, None, True, True, None), True)


def still_as_seen(engine: Engine, target: RunTarget) -> RunRow:
    """The run with its state. Raises `InvalidTransition` if it is no longer as the target says. It takes no lock."""
    run = reading.load(engine, target.run_id)
    with engine.database.connect() as connection:
        target.check(connection, run)
    return run


class Patchable(NamedTuple):
    """A run that is not masked, the values to hide, and a target that holds only while its state is the same."""

    row: RunRow
    run: Run
    definition: Definition
    hidden: list[str]
    target: RunTarget


def patchable(engine: Engine, run_id: str, seen: RunTarget | None = None) -> Patchable:
    """Raises `InvalidTransition` if the run takes no patch, or is no longer as it was `seen`."""
    if seen is None:
        last_entry = browsing.last_entry(engine, run_id)
        row = reading.load(engine, run_id)
        # Only an attempt or an operator changes a state. The fence tells of the one, and the history of the other.
        seen = RunTarget(run_id, fence=row.fence, last_entry=last_entry)
    elif seen.fence is None or seen.last_entry is None:
        raise InvalidInput("The form does not say which state you saw. Load the page again.")
    else:
        row = still_as_seen(engine, seen)
    if not actions.can_patch(engine, row):
        raise InvalidTransition(
            f"Run {row.id} cannot be patched. That takes a run of a flow with fields, which is neither running, "
            f"debounced nor finished. This one is {row.status}."
        )
    definition = engine.registry.find_or_described(row) or engine.registry.named(row.flow)
    hidden = list(Secrets(row, definition.redacted).texts())
    return Patchable(row, reading.snapshots(engine, [row])[0], definition, hidden, seen)
