"""The environment of the harness, in which nothing happens unless the test makes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from orchestrator.runtime.environment import MessageSender
from orchestrator.runtime.integration import Integration
from orchestrator.runtime.polling import Waiter
from orchestrator.runtime.windows import Windows
from orchestrator.worker.attempt import ProcessDeath
from orchestrator_stores.workers import WorkerRow

T = TypeVar("T")


class Manual:
    """With `crashes_next_step` set, the next step dies before its checkpoint."""

    timeout_advice = "In a test, only the harness moves it. Call drain or speedrun first."

    def __init__(self, sender: MessageSender, drain: Callable[[Callable[[], bool]], None] | None = None) -> None:
        self._drain = drain
        self.sender = sender
        self.windows = Windows(smallest=10**8)
        self.reaches_workers = True
        self.crashes_next_step = False

    def hands_off(self, express: bool | None) -> bool:
        """Only a flow that asks for it, so that a test can stop between any two attempts."""
        return bool(express)

    def is_eager(self) -> bool:
        return False

    def patience(self, timeout: float) -> float:
        return 0.0

    def subscribed(self, waiter: Waiter) -> AbstractContextManager[None]:
        return nullcontext()

    async def read_for_waiter(self, integration: Integration, read: Callable[[], T]) -> T:
        """Where the test's other calls are made, since under Django only that connection sees its rows."""
        return await integration.call_async(lambda _: read(), None)

    def run_until(self, done: Callable[[], bool]) -> None:
        if self._drain:
            self._drain(done)

    def wait_for_leases(self) -> None:
        pass

    def missing_worker(self, queue: str, live: Sequence[WorkerRow]) -> str | None:
        return None

    def throttle(self, interval: float) -> float:
        return 0.0

    def submit(self, function: Callable[[], None]) -> None:
        function()

    def before_checkpoint(self) -> None:
        if self.crashes_next_step:
            self.crashes_next_step = False
            raise ProcessDeath
