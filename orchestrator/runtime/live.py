"""The environment of production: a broker, real time and threads."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence

from orchestrator.runtime import stalls
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.environment import MessageSender
from orchestrator.runtime.windows import Windows
from orchestrator_stores.records import RunRow
from orchestrator_stores.workers import WorkerRow
from orchestrator_tasks.publisher import Publisher


class Live:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.sender: MessageSender = Publisher(engine.app, engine.observers.publish_failed, engine.private_queue)
        self.windows = Windows(smallest=16)
        self.reaches_workers = engine.private_queue is None

    def hands_off(self, express: bool | None) -> bool:
        return self._engine.settings.express if express is None else express

    def is_eager(self) -> bool:
        return bool(self._engine.app.conf.task_always_eager)

    def wait_for_run(self, run: RunRow, woken: threading.Event, waited: float, left: float) -> None:
        if run.parent_id is None and self._engine.database.notifications.listen():
            woken.wait(min(0.1 + waited / 5, 1.0, left))
        else:
            woken.wait(min(0.005 + waited / 20, 0.25, left))

    def wait_for_leases(self) -> None:
        time.sleep(2 * self._engine.settings.heartbeat + 1)

    def missing_worker(self, queue: str, live: Sequence[WorkerRow]) -> str | None:
        return stalls.unserved(self._engine, queue, live)

    def throttle(self, interval: float) -> float:
        return interval

    def submit(self, function: Callable[[], None]) -> None:
        threading.Thread(target=function, name="orchestrator-schedule", daemon=True).start()

    def before_checkpoint(self) -> None:
        pass
