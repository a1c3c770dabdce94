"""Wakes the runs whose step or handlers a deploy has given other events, so that they subscribe anew."""

from __future__ import annotations

from orchestrator.authoring.definition import Definition
from orchestrator.machine import position
from orchestrator.machine.inputs import Recheck
from orchestrator.runtime import delivery
from orchestrator.runtime.engine import Engine
from orchestrator_stores.messages import events
from orchestrator_stores.runs import checkpoints

_BATCH = 200


def wake_outdated(engine: Engine) -> int:
    """Wake a batch of them at each step, and return how many."""
    woken = 0
    for definition in list(engine.registry.flows.values()):
        if definition.handler_digest:
            woken += _wake_for_handlers(engine, definition, definition.handler_digest)
        for spec in definition.steps.values():
            if spec.wait_digest is None:
                continue
            with engine.database.connect() as connection:
                steps = [spec.name, *spec.was]
                found = events.waiting_otherwise(
                    connection, definition.name, definition.version, steps, spec.wait_digest, _BATCH
                )
            for run_id in found:
                woken += _wake(engine, run_id, Recheck())
    return woken


def _wake_for_handlers(engine: Engine, definition: Definition, digest: str) -> int:
    """It reads on past the runs that cannot be woken, such as those that have not begun."""
    woken, after = 0, ""
    while woken < _BATCH:
        with engine.database.connect() as connection:
            ids = events.handling_otherwise(connection, definition.name, definition.version, digest, after, _BATCH)
            found = checkpoints.read_many(connection, ids) if ids else []
        woken += sum(
            _wake(engine, run.id, Recheck(handlers=True)) for run in found if position.handler_is_due(run, definition)
        )
        if len(ids) < _BATCH:
            break
        after = ids[-1]
    return woken


def _wake(engine: Engine, run_id: str, why: Recheck) -> bool:
    with engine.database.transaction() as connection:
        run = checkpoints.lock(connection, run_id, wait=False)
        if run is None:
            return False
        transition = delivery.move(engine, connection, run, why)
    delivery.dispatch(engine, transition, in_worker=True)
    return transition.run.fence != run.fence
