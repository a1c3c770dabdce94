"""`flows.worker()`: a worker inside the application's own process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.errors import InvalidInput
from orchestrator.maintenance import recovery, repair
from orchestrator.runtime import publishing
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.live import Live
from orchestrator.validation import whole
from orchestrator_tasks.embedded import run_worker
from orchestrator_tasks.messages import Probe


class _WithWorker(Live):
    def is_eager(self) -> bool:
        return False


@contextmanager
def in_process_worker(engine: Engine, concurrency: int) -> Iterator[None]:
    whole(concurrency, 1, "concurrency", InvalidInput)
    environment = _WithWorker(engine)
    environment.sender, reached_workers = engine.environment.sender, environment.reaches_workers
    queues = [engine.private_queue] if engine.private_queue else _queues(engine)

    def wake() -> None:
        environment.sender.send([Probe(queues[0], None, engine.database.estimate().isoformat())])

    with engine.use(environment):
        engine.database.check_schema()
        with run_worker(engine.app, queues, concurrency, wake):
            environment.reaches_workers = True
            if engine.private_queue:  # whatever was in the last process's memory is gone
                for batch in repair.awaiting_messages(engine):
                    sent = [run for run in batch if run.resend_at]
                    publishing.send(engine, recovery.reserve(engine, sent), in_worker=True)
                while recovery.send_timers(engine):
                    pass
            try:
                yield
            finally:
                environment.reaches_workers = reached_workers


def _queues(engine: Engine) -> list[str]:
    queues = [engine.default_queue, *engine.app.amqp.queues]
    for definition in engine.registry.flows.values():
        for spec in definition.listeners:
            names = [spec.name, *(hook.name for hook in spec.hooks.values())]
            queues += [
                spec.queue or definition.queue or engine.queue_for(f"{definition.name}.{name}") for name in names
            ]
    return list(dict.fromkeys(queues))
