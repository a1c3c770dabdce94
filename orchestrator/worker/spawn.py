"""Makes the rows of a spawn's children: new ones, or ones that go on from the children of a run before a restart."""

from __future__ import annotations

from collections import defaultdict, deque
from datetime import datetime
from itertools import pairwise
from typing import Any

import sqlalchemy as sa

from orchestrator import validation
from orchestrator.authoring.definition import NewRun
from orchestrator.authoring.results import StepResult
from orchestrator.errors import StepMisuse
from orchestrator.machine import position
from orchestrator.runtime import restarts
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.new_runs import new_run
from orchestrator.runtime.outages import retry_during_outage
from orchestrator.worker.children import TASK_FLOW
from orchestrator_stores.engine_state import Branch, ChildGroup, ControlState, RestartState, SavedState
from orchestrator_stores.enums import Status
from orchestrator_stores.records import INHERITED, Entry, RunRow
from orchestrator_stores.runs import lineage


class RestartBlocked(StepMisuse):
    """A child from before a restart cannot be taken over. The message has the remedy."""


def independent(engine: Engine, starter: RunRow, new: NewRun, now: datetime) -> RunRow:
    """A run that inherits what a child does, but for which its starter does not wait."""
    inherited = {name: getattr(starter, name) for name in INHERITED}
    return new_run(engine, new, now, root_id=starter.root_id, **inherited)


def _still_counts(child: RunRow) -> bool:
    """True for a child that has finished and has not been undone."""
    return child.status is Status.FINISHED and not child.cleanup.compensated


def spawn_like(group: ChildGroup) -> StepResult:
    """The options that this group was spawned with."""
    names = () if group.named else None
    return StepResult(
        "spawn", limit=group.limit, on_error=group.on_error, names=names, until=group.until, undo=bool(group.undo)
    )


class Spawn:
    """`children` are the rows. `history` links each of them that goes on from an earlier child to that one."""

    def __init__(self, engine: Engine, parent: RunRow, now: datetime, result: StepResult) -> None:
        self._engine, self._parent, self._now, self._result = engine, parent, now, result
        self._free = result.limit
        self._attempted: set[tuple[str, int]] = set()
        self.children: list[RunRow] = []
        self.history: list[Entry] = []

    def add_new(self) -> None:
        """A child that the run's carried spawn had too goes on from there, so that a finished one is not run again."""
        parent, carried = self._parent, self._parent.restart.carried
        earlier: dict[str | None, deque[RunRow]] = defaultdict(deque)
        if carried and carried.step == parent.step:
            for first, latest in self._read(carried.group):
                earlier[first.restart.work_digest].append(latest)
        inherited = {name: getattr(parent, name) for name in INHERITED}
        names = self._result.names
        for number, new in enumerate(self._result.children):
            branch = self._branch(names[number] if names else None)
            if same := earlier.get(new.digest):
                self._add_continued(same.popleft(), new.digest, branch)
                continue
            restart = RestartState(work_digest=new.digest)
            if new.definition.compensable or (branch and new.definition.name != TASK_FLOW):
                restart.first_state = SavedState(state=new.state, version=new.definition.version)
            priority = parent.priority if new.priority is None else new.priority
            fields: dict[str, Any] = {
                "priority": priority,
                "restart": restart,
                "branch": branch,
                "control": ControlState(held=self._is_held()),
                **inherited,
                **self._place(),
            }
            self.children.append(new_run(self._engine, new, self._now, batch=parent.id, **fields))

    def add_carried(self, group: ChildGroup) -> None:
        """All the children of the spawn that the run was restarted at."""
        found = self._read(group)
        if len(found) != group.total:
            raise RestartBlocked(f"The children of run {group.parent} have been pruned. Resume this run at a step.")
        winners = [found[number][1] for number in group.winners or ()]
        if position.is_won(group) and all(map(_still_counts, winners)):
            self._free = 0  # the losers are cancelled again before they can begin
        for first, latest in found:
            name = first.options.branch.name if first.options.branch else None
            self._add_continued(latest, first.restart.work_digest, self._branch(name))

    def _branch(self, name: str | None) -> Branch | None:
        result = self._result
        if name is None and result.until is None and not result.undo:
            return None
        undo_step = self._parent.step if result.undo else None
        return Branch(name=name, races=result.until is not None, undo_step=undo_step, limit=result.limit)

    def _read(self, group: ChildGroup) -> list[tuple[RunRow, RunRow]]:
        """Each child, with itself or the latest run that goes on from it."""

        def read() -> list[tuple[RunRow, RunRow]]:
            with self._engine.database.connect() as connection:
                undone = lineage.about_to_be_undone(connection, group.parent, group.visit)  # before their rows
                children = lineage.children(connection, group.parent, group.visit)
                for child in children:
                    child.cleanup.compensated |= child.id in undone
                latest = lineage.latest(connection, children)
                undoes = self._result.undo or self._result.until or group.undo or group.until
                if undoes and any(map(position.can_be_undone, latest)):
                    self._require_first_restart(connection, group.parent)
                unfinished = [run for run in latest if run.status is not Status.FINISHED]
                self._attempted = lineage.attempted(connection, unfinished)
            return list(zip(children, latest, strict=True))

        return retry_during_outage(read)

    def _require_first_restart(self, connection: sa.Connection, spawner_id: str) -> None:
        """Two runs that shared a finished child could both undo it, or count on it after the other had undone it."""
        earlier = self._parent.restart.earlier
        line = [*(earlier.ids if earlier else ()), self._parent.id]
        if spawner_id not in line:
            return
        for old, new in pairwise(line[line.index(spawner_id) :]):
            ids = lineage.restarts_of(connection, old)
            if ids and ids[0] != new:
                raise RestartBlocked(
                    f"Run {old} was first restarted as run {ids[0]}, which may undo its children. "
                    "Cancel this run, and go on from that one."
                )

    def _place(self) -> dict[str, Any]:
        parent, number = self._parent, len(self.children)
        return {"parent_id": parent.id, "parent_visit": parent.visit, "root_id": parent.root_id, "child_no": number}

    def _is_held(self) -> bool:
        """Whether the next child is over the spawn's limit. If it is not, it takes a slot."""
        if self._free is None:
            return False
        self._free -= 1
        return self._free < 0

    def _add_continued(self, old: RunRow, digest: str | None, branch: Branch | None) -> None:
        if not old.status.ended:
            raise RestartBlocked(
                f"Run {old.id}, a child from before the restart, is still {old.status}. "
                "Let it end, then resume this run."
            )
        child = self._copy(old) if _still_counts(old) else self._continue(old)
        child.options.branch = branch
        child.restart.work_digest, child.restart.first_state = digest, old.restart.first_state
        self.children.append(child)
        self.history += restarts.notes(old, child, None)

    def _copy(self, old: RunRow) -> RunRow:
        child = old.copy()
        for name, value in self._place().items():
            setattr(child, name, value)
        child.id, child.restart.effects_in = validation.new_run_id(), old.restart.effects_in or old.id
        child.created_at = child.updated_at = child.ended_at = self._now
        return child

    def _continue(self, old: RunRow) -> RunRow:
        definition = retry_during_outage(lambda: self._engine.registry.find(old))
        if definition is None:
            raise RestartBlocked(
                f"This worker does not have the flow {old.flow!r} of child {old.id}. Deploy it, then resume this run."
            )
        step, saved = None, SavedState(state=old.state or "", version=old.version)
        if old.cleanup.compensated:  # what it did has been undone, so it begins anew, with new keys
            step, saved = definition.first, old.restart.first_state or saved
        fields = restarts.fields_after(old, definition, step, (old.id, old.visit) in self._attempted) | self._place()
        fields["control"].held = self._is_held()
        new = restarts.like(old, definition, saved.state)
        return new_run(self._engine, new, self._now, batch=self._parent.id, version=saved.version, **fields)
