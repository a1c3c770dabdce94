"""What travels through the broker. A message is a hint that a run is due, and never holds state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from uuid import uuid4

STEP_TASK = "orchestrator.step"
PROBE_TASK = "orchestrator.probe"
# How long a step has to clean up after its soft time limit, before the pool kills it.
KILL_GRACE = 5.0


@dataclass(frozen=True, slots=True)
class StepMessage:
    run_id: str
    fence: int
    label: str
    queue: str
    priority: int | None = None
    countdown: float = 0.0
    timeout: float | None = None
    headers: str | None = None  # the application's own, as JSON

    def task_options(self, task_id: str | None = None) -> dict[str, Any]:
        """A fresh task id each time, because workers and Flower remember what became of an old one."""
        kwargs = {"run_id": self.run_id, "fence": self.fence}
        return {
            "task_id": task_id or str(uuid4()),
            "name": STEP_TASK,
            "kwargs": kwargs,
            "kwargsrepr": repr(kwargs),
            "argsrepr": "()",
            "shadow": self.label,
            "root_id": self.run_id,
            "soft_time_limit": self.timeout,
            "time_limit": self.timeout and self.timeout + KILL_GRACE,
            "ignore_result": True,
        }


@dataclass(frozen=True, slots=True)
class Probe:
    """Sent behind the steps of one queue and priority. Once it arrives, those sent before it should have too."""

    queue: str
    priority: int | None
    sent_at: str
