"""The environment of the harness, in which nothing happens unless the test makes it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from orchestrator.runtime.environment import MessageSender
from orchestrator.runtime.windows import Windows
from orchestrator.worker.attempt import ProcessDeath
from orchestrator_stores.records import RunRow
from orchestrator_stores.workers import WorkerRow


class Manual:
    """With `crashes_next_step` set, the next step dies before its checkpoint."""

    def __init__(self, sender: MessageSender) -> None:
        self.sender = sender
        self.windows = Windows(smallest=10**8)
        self.reaches_workers = True
        self.crashes_next_step = False

    def hands_off(self, express: bool | None) -> bool:
        """Only a flow that asks for it, so that a test can stop between any two attempts."""
        return bool(express)

    def is_eager(self) -> bool:
        return False

    def wait_for_run(self, run: RunRow, woken: threading.Event, waited: float, left: float) -> None:
        raise TimeoutError(
            f"Run {run.id} is {run.status}, and only the harness moves it. Call drain or speedrun first."
        )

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
