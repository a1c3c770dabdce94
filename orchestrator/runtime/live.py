"""The environment of production: a broker, real time and threads."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from orchestrator.runtime import stalls
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.environment import MessageSender
from orchestrator.runtime.integration import Integration
from orchestrator.runtime.polling import Poller, Waiter
from orchestrator.runtime.windows import Windows
from orchestrator_stores.db.notifications import Notifications
from orchestrator_stores.workers import WorkerRow
from orchestrator_tasks.publisher import Publisher

T = TypeVar("T")


class Live:
    timeout_advice = ""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.sender: MessageSender = Publisher(engine.app, engine.observers.publish_failed, engine.private_queue)
        self.windows = Windows(smallest=16)
        self.reaches_workers = engine.private_queue is None
        self._pollers: dict[Notifications, Poller] = {}

    def hands_off(self, express: bool | None) -> bool:
        return self._engine.settings.express if express is None else express

    def is_eager(self) -> bool:
        return bool(self._engine.app.conf.task_always_eager)

    def patience(self, timeout: float) -> float:
        return timeout

    def subscribed(self, waiter: Waiter) -> AbstractContextManager[None]:
        return self._poller().subscribed(waiter)

    async def read_for_waiter(self, integration: Integration, read: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._poller().submit(read))

    def _poller(self) -> Poller:
        database = self._engine.database
        # A forked process has notifications of its own, and none of its parent's threads.
        poller = self._pollers.get(database.notifications)
        return poller or self._pollers.setdefault(database.notifications, Poller(database))

    def run_until(self, done: Callable[[], bool]) -> None:
        pass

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
