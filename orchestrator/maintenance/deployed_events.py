"""Wakes the runs that began to wait before a deploy changed their step's events, so that they subscribe anew."""

from __future__ import annotations

from orchestrator.machine.inputs import Wake
from orchestrator.runtime import delivery
from orchestrator.runtime.engine import Engine
from orchestrator_stores.messages import events
from orchestrator_stores.runs import checkpoints

_BATCH = 200


def wake_outdated(engine: Engine) -> int:
    """Wake a batch of them at each step, and return how many."""
    woken = 0
    for definition in list(engine.registry.flows.values()):
        for spec in definition.steps.values():
            if spec.wait_digest is None:
                continue
            with engine.database.connect() as connection:
                steps = [spec.name, *spec.was]
                found = events.waiting_otherwise(
                    connection, definition.name, definition.version, steps, spec.wait_digest, _BATCH
                )
            for run_id in found:
                woken += _wake(engine, run_id)
    return woken


def _wake(engine: Engine, run_id: str) -> bool:
    with engine.database.transaction() as connection:
        run = checkpoints.lock(connection, run_id, wait=False)
        if run is None:
            return False
        transition = delivery.move(engine, connection, run, Wake())
    delivery.dispatch(engine, transition, in_worker=True)
    return transition.run.fence != run.fence
