"""One attempt of a task: pre, handler, store the output, post, finalize."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from orchestrator.errors import NonRetryable, StepTimeout
from orchestrator.pipelines.errors import Diverted, TaskRefused
from orchestrator.pipelines.expressions.evaluation import Scope
from orchestrator.pipelines.handlers.registry import Handlers
from orchestrator.pipelines.language.model import BaseTask, HandlerTask, InlineTask, StepTask
from orchestrator.runtime.coroutines import run_to_end
from orchestrator_tasks.step_task import SoftTimeLimitExceeded


@dataclass(frozen=True)
class Attempt:
    """Runs handlers, and stores their outputs in `scope.variables`.

    `context` gives a handler's `ctx` from its name: "" for the task itself, or one such as "pre.0". Each
    handler needs an idempotency key of its own. `wait` runs what an `async def` handler returns.

    >>> Attempt(handlers, Scope({"name": "Ada"})).run(pipeline.tasks[0])
    'ADA'
    """

    handlers: Handlers
    scope: Scope
    context: Callable[[str], object] = lambda hook: None
    wait: Callable[[Awaitable[Any]], Any] = run_to_end

    def run(self, task: HandlerTask) -> Any:
        """Carry out the task with its hooks, and give its result."""
        with self.finalizing_failures(task):
            self.hooks(task, "pre")
            result = self._call(task, "")
            self.store(task, result)
            self.hooks(task, "post")
        self.hooks(task, "finalize")
        return result

    @contextmanager
    def finalizing_failures(self, task: StepTask) -> Iterator[None]:
        """Run the task's `finalize` if the block raises."""
        try:
            yield
        except Exception as failure:
            try:
                self.hooks(task, "finalize")
            except Exception as later:
                # Often it fails only for want of the task's output. The first error decides about a retry.
                failure.add_note(f"The task's finalize then failed too: {type(later).__name__}: {later}")
            raise

    def hooks(self, task: StepTask, stage: Literal["pre", "post", "finalize"]) -> None:
        """Run one list of a task's hooks, in order."""
        for index, hook in enumerate(getattr(task, stage)):
            try:
                self.store(hook, self._call(hook, f"{stage}.{index}"))
            except Diverted as misplaced:
                raise TaskRefused(str(misplaced)) from None

    def store(self, task: BaseTask, result: Any) -> None:
        """Keep a result under the task's `output`, if it has one."""
        if task.output:
            self.scope.variables[task.output] = result

    def _call(self, task: HandlerTask | InlineTask, hook: str) -> Any:
        """A failure is not retried if the attempt has made a request that must not be sent twice."""
        try:
            return self.handlers.require(task.type).call(task.params, self.scope, self.context(hook), self.wait)
        except Exception as failure:
            sent = self.scope.effects.unrepeatable
            if not sent or isinstance(failure, NonRetryable | StepTimeout | SoftTimeLimitExceeded):
                raise
            raise TaskRefused(
                f"{type(failure).__name__}: {str(failure).rstrip('.')}. The task is not retried, since that would send "
                f"{sent} again. If that is safe, give the request 'idempotent: true'."
            ) from failure
