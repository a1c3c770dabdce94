"""`flows.worker()`: a worker inside the application's own process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.errors import InvalidInput
from orchestrator.maintenance import recovery, repair
from orchestrator.runtime.engine import Engine
from orchestrator.validation import whole
from orchestrator_stores.errors import ConfigurationError
from orchestrator_tasks.embedded import run_worker
from orchestrator_tasks.messages import Probe


@contextmanager
def in_process_worker(engine: Engine, concurrency: int) -> Iterator[None]:
    whole(concurrency, 1, "concurrency", InvalidInput)
    if engine.has_worker or engine.simulated:
        raise ConfigurationError("This Orchestrator already has a worker or a harness in this process.")
    engine.database.check_schema()
    queues = [engine.private_queue] if engine.private_queue else _queues(engine)
    reachable = engine.reachable

    def wake() -> None:
        engine.sender.send([Probe(queues[0], None, engine.database.estimate().isoformat())])

    engine.has_worker = True
    try:
        with run_worker(engine.app, queues, concurrency, wake):
            engine.reachable = True
            if engine.private_queue:  # whatever was in the last process's memory is gone
                for batch in repair.awaiting_messages(engine):
                    engine.send(recovery.reserve(engine, batch), in_worker=True)
            try:
                yield
            finally:
                engine.reachable = reachable
    finally:
        engine.has_worker = False


def _queues(engine: Engine) -> list[str]:
    queues = [engine.default_queue, *engine.app.amqp.queues]
    for definition in engine.registry.flows.values():
        for spec in definition.steps.values():
            names = [spec.name, *(hook.name for hook in spec.hooks.values())]
            queues += [
                spec.queue or definition.queue or engine.queue_for(f"{definition.name}.{name}") for name in names
            ]
    return list(dict.fromkeys(queues))
