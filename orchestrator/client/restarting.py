"""Starts a new run from an ended one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from orchestrator import validation
from orchestrator.authoring.definition import Definition
from orchestrator.client.inserting import ended_by_caller, insert_for_token
from orchestrator.client.reading import not_found
from orchestrator.errors import InvalidTransition, nearest
from orchestrator.runtime import restarts
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.transactions import viewing, writing
from orchestrator_stores.columns import digest
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import checkpoints, debounces, lineage, starts


def restart_refusal(engine: Engine, run: RunRow) -> str | None:
    """Why the run cannot be restarted at any step, if it cannot."""
    if not run.status.ended:
        return f"Cannot restart run {run.id}: it is {run.status}. Resume it, or cancel it first."
    if run.restart.undoes:
        return f"Run {run.id} only undoes run {run.restart.effects_in}. Restart that one, or its parent."
    definition = engine.registry.find(run)
    return definition.why_not_start() if definition and definition.why_not_start else None


def refuse_jump(definition: Definition, step: str | None) -> None:
    if step is not None and not definition.takes_jumps:
        raise InvalidTransition("A canvas goes on only from where it stopped. Name no step.")


def restart(
    engine: Engine,
    run_id: str,
    step: str | None,
    by: str | None,
    *,
    check: Callable[[sa.Connection, RunRow], None] | None = None,
    session: Any = None,
) -> RunRow:
    """`check` may refuse the restart, once no other can be under way."""
    with viewing(engine, session) as view:
        old = view.latest(lambda connection: checkpoints.read(connection, run_id, state=True))
        if old is None:
            raise not_found(run_id)
        if old.options.debounce:
            if latest := view.latest(lambda connection: debounces.of_run(connection, run_id)):
                latest.give_to(old)
            elif view.latest(lambda connection: checkpoints.read(connection, run_id)) is None:  # deleted meanwhile
                raise not_found(run_id)
        if not old.status.ended and ended_by_caller(engine, view, [old]):
            raise InvalidTransition(
                f"Run {old.id} may move on until this transaction ends. Restart it after the commit."
            )
    if reason := restart_refusal(engine, old):
        raise InvalidTransition(reason)
    if old.cleanup.compensated and step is None:
        raise InvalidTransition(f"Run {old.id} was compensated, so its steps are undone. Name the step to restart at.")
    definition = engine.registry.find(old) or engine.registry.named(old.flow)
    refuse_jump(definition, step)
    spec = definition.find(step or old.step)
    if spec is None or spec.name == definition.finalizer:
        name = step or old.step
        raise InvalidTransition(
            f"{old.flow} has no step {name!r}.{nearest(name, definition.targets)} Name the step to restart at."
        )
    if not definition.can_load(old.version):
        raise InvalidTransition(
            f"Run {old.id} was saved by version {old.version}, which version {definition.version} cannot load."
        )
    state = definition.codec.dump(definition.codec.load(old.state or "", old.version))
    with writing(engine, session) as unit:
        # The lock keeps a second restart, and pruning, waiting. A caller's transaction may lock no run.
        if not unit.joined and checkpoints.lock(unit.connection, old.id) is None:
            raise not_found(old.id)
        token = digest("restart", old.id, str(len(lineage.restarts_of(unit.connection, old.id))), None)
        if check:
            check(unit.connection, old)
        attempted = bool(unit.latest(lambda connection: lineage.attempted(connection, [old])))
        fields = restarts.fields_after(old, definition, step and spec.name, attempted)
        # Of two restarts that cannot see each other, as in callers' transactions, the token lets one through.
        fields["id"] = validation.new_run_id()
        if not starts.add(unit.connection, token, fields["id"]):
            raise InvalidTransition(f"Run {old.id} has been restarted by someone in the meantime. Look at it again.")
        policy = "reject" if old.options.exclusive else "allow"
        run = insert_for_token(engine, unit, restarts.like(old, definition, state), fields, policy, token)
        checkpoints.record(unit.connection, restarts.notes(old, run, by))
    return run
