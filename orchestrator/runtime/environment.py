"""What differs between production and the test harness. No other code asks which of the two it runs in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from orchestrator.runtime.integration import Integration
from orchestrator.runtime.polling import Waiter
from orchestrator.runtime.windows import Windows
from orchestrator_stores.workers import WorkerRow
from orchestrator_tasks.messages import Probe, StepMessage

T = TypeVar("T")


class MessageSender(Protocol):
    def send(self, messages: Sequence[StepMessage | Probe]) -> int:
        """Returns how many were sent before the first failure."""

    def send_promptly(self, messages: Sequence[StepMessage]) -> None:
        """Like `send`, but holds the caller up only briefly if the broker is away."""

    def send_events(self, events: list[dict[str, Any]]) -> None:
        """Send task events to monitors such as Flower, or drop them."""


class Environment(Protocol):
    sender: MessageSender
    windows: Windows
    reaches_workers: bool  # whether a message that is sent from this process can reach a worker
    timeout_advice: str  # what to tell a caller whose wait for a run has timed out

    def hands_off(self, express: bool | None) -> bool:
        """Whether a worker goes on to a flow's next attempt itself. `express` is what the flow says, if anything."""

    def is_eager(self) -> bool:
        """True if the application runs its tasks where they are called, and so may have no worker for a run."""

    def patience(self, timeout: float) -> float:
        """How many seconds a caller that gave this timeout waits for a run."""

    def subscribed(self, waiter: Waiter) -> AbstractContextManager[None]:
        """Wake the waiter whenever its run may have changed, for the length of the block."""

    async def read_for_waiter(self, integration: Integration, read: Callable[[], T]) -> T:
        """Make a blocking read for a caller that waits on an event loop."""

    def run_until(self, done: Callable[[], bool]) -> None:
        """Where no worker does so, run due messages until `done()` or until none is due."""

    def wait_for_leases(self) -> None:
        """Return once every living worker has had time to renew its lease."""

    def missing_worker(self, queue: str, live: Sequence[WorkerRow]) -> str | None:
        """Why no worker can take a run from this queue, if none can."""

    def throttle(self, interval: float) -> float:
        """The seconds to leave between two queries that production makes once in `interval`."""

    def submit(self, function: Callable[[], None]) -> None:
        """Call a function of the application's that may hang."""

    def before_checkpoint(self) -> None:
        """Called between a step's code and its checkpoint."""
