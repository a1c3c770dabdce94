"""Makes the runs that go on from ended ones: a restarted run, and the children of the spawn that it ended at."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from orchestrator import names
from orchestrator.definition import Definition, Seed
from orchestrator.engine import Engine
from orchestrator.errors import StepMisuse
from orchestrator.seeding import family_of, new_run
from orchestrator_stores import lineage
from orchestrator_stores.records import INHERITED, Entry, Phase, RunRow, Status
from orchestrator_stores.rows import copy_run

_KEPT = (*INHERITED, "hero_type", "hero_id", "hero_model", "run_key", "schedule", "scheduled_for")


def seed_of(old: RunRow, plan: Definition, state: str) -> Seed:
    home = old.home or {}
    queue, timeout, label = home.get("queue"), home.get("timeout"), home.get("label")
    return Seed(plan, state, queue, old.priority, timeout, label, redacted=home.get("redacted", ()))


def fields_after(old: RunRow, plan: Definition, step: str | None, attempted: bool) -> dict[str, Any]:
    """The fields of a run that goes on from `old`: at `step`, or else in the visit that it ended at.

    `attempted` is whether that visit's body or `on_enter` was attempted, so that it has served its delay.
    """
    fields: dict[str, Any] = {name: getattr(old, name) for name in _KEPT}
    earlier = old.earlier or {"ids": [], "since": old.created_at.timestamp()}
    interrupted = old.interrupted or {}
    lost = step is None and (interrupted.get("lost") or earlier.get("lost_visit") == old.visit)
    earlier = {**earlier, "ids": [*earlier["ids"], old.id], "lost_visit": old.visit if lost else None}
    fields |= {"step": step or old.step, "earlier": earlier}
    group = interrupted.get("brood", old.brood)
    carried = old.carried
    if step is None and "then" in interrupted:
        # The step was complete, and only a cancel kept the run from going on.
        fields |= {"phase": Phase.LEAVE, "then": interrupted["then"], "result": interrupted["result"]}
    elif group and (group["parent"], group["visit"]) == (old.id, old.visit):
        carried = {name: group[name] for name in ("parent", "visit", "total", "limit", "on_error")} | {"step": old.step}
        group = group.get("before")
    if group:
        fields["brood"] = {**group, "ended": group["total"], "stuck": 0}
    if step is None:
        origin = old.origin if old.origin and old.origin[1] == old.visit else [old.id, old.visit]
        fields |= {"origin": origin, "visit": old.visit, "tick": old.tick, "step_no": old.step_no, "carried": carried}
        if attempted:
            fields.setdefault("phase", Phase.TICK)
    elif carried and not _is_settled(old, plan, carried["step"]):
        fields["carried"] = {**carried, "anew": True}
    return fields


def _is_settled(old: RunRow, plan: Definition, step: str) -> bool:
    """True if the spawn at this step ended well or has been undone, so that naming a step asks for new children."""
    status = (old.interrupted or {}).get("status", old.status)  # from before its finalizer
    return bool(status == Status.FINISHED) or (old.compensated and step in plan.compensable)


def notes(old: RunRow, new: RunRow, by: str | None) -> list[Entry]:
    """The history entries that link the two."""
    entries = [Entry(new.id, "operator", new.step, new.visit, "continues", new.created_at, detail=old.id, actor=by)]
    if not new.status.ended:
        entries.append(
            Entry(old.id, "operator", old.step, old.visit, "restarted", new.created_at, detail=new.id, actor=by)
        )
    return entries


class Spawn:
    """The rows of one spawn's children, and the history that links those of them that go on from earlier ones."""

    def __init__(self, engine: Engine, parent: RunRow, now: datetime, limit: int | None) -> None:
        self._engine, self._parent, self._now = engine, parent, now
        self._free = limit
        self._attempted: set[tuple[str, int]] = set()
        self.children: list[RunRow] = []
        self.history: list[Entry] = []

    def add_new(self, seeds: Sequence[Seed]) -> None:
        """A child that the run's carried spawn had too goes on from there, so that a finished one is not run again."""
        earlier: dict[str | None, deque[RunRow]] = defaultdict(deque)
        if self._parent.carried and self._parent.carried["step"] == self._parent.step:
            for digest, child in self._read_carried():
                earlier[digest].append(child)
        for seed in seeds:
            if same := earlier.get(seed.digest):
                self._add_continued(same.popleft(), seed.digest)
                continue
            plan = seed.definition
            priority = self._parent.priority if seed.priority is None else seed.priority
            first_state = {"state": seed.state, "version": plan.version} if plan.compensable else None
            fields = self._place() | {"priority": priority, "seed_digest": seed.digest, "first_state": first_state}
            self.children.append(new_run(self._engine, seed, self._now, **fields))

    def add_carried(self) -> None:
        """All the children of the spawn that the run was restarted at."""
        carried, found = self._parent.carried or {}, self._read_carried()
        if len(found) != carried["total"]:
            raise StepMisuse(f"The children of run {carried['parent']} have been pruned. Resume this run at a step.")
        for digest, child in found:
            self._add_continued(child, digest)

    def _read_carried(self) -> list[tuple[str | None, RunRow]]:
        """Each child's seed digest, and the child or the latest run that goes on from it."""
        carried = self._parent.carried or {}

        def read() -> list[tuple[str | None, RunRow]]:
            with self._engine.database.connect() as connection:
                children = lineage.children(connection, carried["parent"], carried["visit"])
                latest = lineage.latest(connection, children)
                unfinished = [run for run in latest if run.status is not Status.FINISHED]
                self._attempted = lineage.attempted(connection, unfinished)
            return [(child.seed_digest, run) for child, run in zip(children, latest, strict=True)]

        return self._engine.patiently(read)

    def _place(self, *, takes_slot: bool = True) -> dict[str, Any]:
        held = False
        if takes_slot and self._free is not None:
            held, self._free = self._free <= 0, self._free - 1
        return family_of(self._parent) | {"child_no": len(self.children), "held": held}

    def _add_continued(self, old: RunRow, digest: str | None) -> None:
        if not old.status.ended:
            raise StepMisuse(f"Run {old.id}, a child from before the restart, is still {old.status}. Let it end.")
        child = self._copy(old) if old.status is Status.FINISHED else self._continue(old)
        child.seed_digest, child.first_state = digest, old.first_state
        self.children.append(child)
        self.history += notes(old, child, None)

    def _copy(self, old: RunRow) -> RunRow:
        child = copy_run(old)
        place = self._place(takes_slot=False)
        for name in ("parent_id", "parent_visit", "root_id", "child_no"):
            setattr(child, name, place[name])
        child.id = names.new_run_id()
        child.created_at = child.updated_at = child.ended_at = self._now
        return child

    def _continue(self, old: RunRow) -> RunRow:
        plan = self._engine.patiently(lambda: self._engine.registry.find(old))
        if plan is None:
            raise StepMisuse(f"This worker does not have the flow {old.flow!r} of child {old.id}.")
        first = old.first_state or {"state": old.state, "version": old.version}
        # What a compensated child did has been undone, so it begins anew, with new keys.
        step = plan.first if old.compensated else None
        fields = fields_after(old, plan, step, (old.id, old.visit) in self._attempted)
        place = self._place()
        fields |= {name: value for name, value in place.items() if name not in INHERITED}
        state, version = (first["state"], first["version"]) if old.compensated else (old.state, old.version)
        return new_run(self._engine, seed_of(old, plan, state or ""), self._now, version=version, **fields)
