"""What the engine calls at each step of a pipeline.

A handler's task does all of its work in one attempt. A task that waits or spawns is one visit in two parts: `pre` as it
begins, and `post` and `finalize` as it ends.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any
from uuid import UUID, uuid5

from orchestrator import redaction, validation
from orchestrator.authoring.definition import Code
from orchestrator.authoring.results import StepResult
from orchestrator.errors import StepTimeout
from orchestrator.machine import position
from orchestrator.pipelines import credentials, effects, secrets
from orchestrator.pipelines.errors import Diverted
from orchestrator.pipelines.execution import joblog, spawning
from orchestrator.pipelines.execution.attempt import Attempt
from orchestrator.pipelines.execution.compiled import Compiled
from orchestrator.pipelines.execution.job import Job
from orchestrator.pipelines.execution.printing import with_printed_text
from orchestrator.pipelines.expressions.evaluation import Scope
from orchestrator.pipelines.language.layout import END, OUTPUTS, UNWIND, StepLayout, TaskSequence
from orchestrator.pipelines.language.model import Cancellable, Each, HandlerTask, Race, Sleep, StepTask, Switch
from orchestrator.pipelines.values import as_text
from orchestrator.runtime.current import active_step
from orchestrator.worker.context import StepContext
from orchestrator_stores.engine_state import End, Next
from orchestrator_stores.enums import LossKind, Status
from orchestrator_stores.reports.jobs import WON

_OBEYED = ("fail", "cancel", "pause", "stay", "reattempt")
_NOTHING: Any = object()  # the result of a switch without a match, or of a task that was skipped
_LABEL_LENGTH = 500
_INTERRUPTED = (
    "{} was interrupted, and its request may have been carried out. Check that, then resume the job to send it again, "
    "or skip or cancel. If it is safe to send twice, give the request 'idempotent: true'."
)


class HookContext:
    """The step's `ctx`, with an idempotency key that no other handler of the step has."""

    def __init__(self, ctx: StepContext, hook: str) -> None:
        self._ctx = ctx
        self.idempotency_key = str(uuid5(UUID(ctx.idempotency_key), hook))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


class Step:
    """Each public method but `as_code` is the body, a hook or the event's handler of some kind of step."""

    def __init__(self, compiled: Compiled, sequence: TaskSequence, layout: StepLayout) -> None:
        self._compiled, self._sequence, self._layout = compiled, sequence, layout

    def as_code(self, method: Code) -> Code:
        """What the engine calls for a method. After a crash it pauses, if the step has a request that is sent once."""

        def run(job: Job, ctx: StepContext) -> StepResult | None:
            if active_step().run.attempts.lost is LossKind.CRASHED and self._sends_once():
                return ctx.pause(_INTERRUPTED.format(self._layout.name))
            # A restart goes on with the children that it finds, so a job that is ending keeps what they listen for.
            if job.cancellable != self._layout.name and not active_step().run.cleanup.ending:
                job.cancellable, job.event_key = "", None
            return with_printed_text(method, job, ctx)

        return run

    def handle(self, job: Job, ctx: StepContext) -> StepResult:
        task = self._task
        assert isinstance(task, HandlerTask)
        attempt, label = self._begin(job, ctx)
        try:
            result = attempt.run(task)
        except Diverted as diverted:
            if diverted.result.kind not in _OBEYED:
                raise
            return diverted.result
        return self._complete(job, ctx, result, label)

    def choose(self, job: Job, ctx: StepContext) -> StepResult:
        task, layout = self._task, self._layout
        assert isinstance(task, Switch)
        attempt, label = self._begin(job, ctx)
        with attempt.finalizing_failures(task):
            attempt.hooks(task, "pre")
            index = task.choose(attempt.scope)
            if task.finalize and any(layout.choices):
                job.passed = layout.name
            first = None if index is None else layout.choices[index]
            if first:
                return _labelled(ctx.goto(first.name), label)
            result = _NOTHING if index is None else attempt.scope.render(task.branches[index].value)
        if not (layout.next and layout.next.closes is layout):
            _conclude(attempt, task, result)
        return self._complete(job, ctx, result, label)

    def close(self, job: Job, ctx: StepContext) -> StepResult:
        """The end of a switch, whose result is that of the last task that it ran."""
        result = job.carried.pop(self._layout.name, _NOTHING)
        _conclude(self._attempt(job, ctx), self._task, result)
        if self._task.finalize:
            job.passed = self._layout.name
        return self._complete(job, ctx, result, None)

    def sleep(self, job: Job, ctx: StepContext) -> StepResult:
        """`step_no` is when to wake, in milliseconds, and is negative if the timeout comes first."""
        task = self._task
        assert isinstance(task, Sleep)
        if not ctx.step_no:
            attempt, label = self._begin(job, ctx)
            attempt.hooks(task, "pre")
            length = task.length(attempt.scope)
            # Not a deadline, which a long queue could let pass after a sleep that was short enough.
            allowed = min(length, task.timeout or length)
            ctx.step_no = int((ctx.now + allowed).timestamp() * 1000) * (1 if allowed == length else -1)
            return _labelled(ctx.stay(allowed), label)
        left = abs(ctx.step_no) / 1000 - ctx.now.timestamp()
        if left > 0:  # a restarted job ticks at once
            return ctx.stay(left)
        if ctx.step_no < 0:
            raise StepTimeout("it would sleep for longer than its timeout")
        return self._wake(job, ctx, None, None)

    def enter(self, job: Job, ctx: StepContext) -> None:
        self._attempt(job, ctx).hooks(self._task, "pre")

    def receive(self, job: Job, ctx: StepContext) -> StepResult:
        assert ctx.signal is not None
        return self._wake(job, ctx, ctx.signal.payload, self._label(self._attempt(job, ctx).scope))

    def spawn(self, job: Job, ctx: StepContext) -> StepResult:
        task = self._task
        if isinstance(task, Cancellable):  # `listen` has begun it
            attempt = self._attempt(job, ctx)
            label = self._label(attempt.scope)
        else:
            attempt, label = self._begin(job, ctx)
            attempt.hooks(task, "pre")
        children = spawning.children(self._compiled, self._layout, job, attempt.scope)
        limit = task.limit if isinstance(task, Each) else None
        until = (task.winners or 1) if isinstance(task, Race) else None
        return _labelled(ctx.spawn(children, limit, until=until), label)

    def listen(self, job: Job, ctx: StepContext) -> None:
        """On entering a `cancellable` task."""
        task = self._task
        assert isinstance(task, Cancellable)
        attempt, _ = self._begin(job, ctx)
        attempt.hooks(task, "pre")
        job.cancellable, job.event_key = self._layout.name, task.event_key(attempt.scope)

    def interrupt(self, job: Job, ctx: StepContext) -> StepResult:
        """The event of a `cancellable` task has come while it was under way."""
        task, following = self._task, self._layout.next
        assert isinstance(task, Cancellable)
        assert ctx.signal is not None
        result = {"cancelled": True, "result": None, "payload": ctx.signal.payload}
        self._attempt(job, ctx).store(task, result)
        if task.then == "cancel":
            return ctx.cancel(self.cancel_reason)
        job.cancellable, job.event_key = "", None
        self._hand_on(job, ctx, result)
        return ctx.goto(following.name) if following else ctx.finish({})

    @property
    def cancel_reason(self) -> str:
        assert isinstance(self._task, Cancellable)
        return f"The event {self._task.event!r} cancelled the task {self._layout.name}."

    def join(self, job: Job, ctx: StepContext) -> StepResult | None:
        """On leaving a task that spawned, for whatever reason."""
        run, task, attempt = active_step().run, self._task, self._attempt(job, ctx)
        group, move = run.related.child_group, run.control.next_move
        if not isinstance(move, End):
            job.event_key = None
        succeeded = group and position.spawned_here(run) and (position.is_won(group) or not group.failed)
        if not (group and succeeded and isinstance(move, Next)):
            attempt.hooks(task, "finalize")
            return None
        with attempt.finalizing_failures(task):
            result = spawning.gather(task, ctx, attempt)
        _conclude(attempt, task, result)
        self._hand_on(job, ctx, result)
        if not group.winners:
            return None
        winners = " and ".join(f"branch {number + 1}" for number in sorted(group.winners))
        return StepResult("done", reason=validation.storable(f"{WON} {winners}."))

    def leave(self, job: Job, ctx: StepContext) -> None:
        """On leaving a task that waited, for whatever reason."""
        self._attempt(job, ctx).hooks(self._task, "finalize")

    def unless_done(self, job: Job, ctx: StepContext) -> StepResult | None:
        """A job that fails in its `finalize` is restarted at its last task, which has done its work."""
        return StepResult("skip") if job.last_visit == _visit_key() else None

    def unwind(self, job: Job, ctx: StepContext) -> None:
        """After a failure or a cancel: `finalize` of the switches that the run was in, innermost first."""
        ending = active_step().run.cleanup.ending
        if not ending or ending.status == Status.FINISHED:
            return
        stopped = self._sequence.steps[ending.place.step]
        # A cancel that comes during an attempt stops the run at that step, with the step's work done.
        done, switch = job.passed == stopped.name, stopped.within
        if done and not stopped.closes:
            switch = stopped
        elif stopped.closes and not done and ending.status == Status.CANCELLED:  # one that failed has run its own
            switch = stopped.closes
        self._finalize_outwards(job, ctx, switch)

    def end(self, job: Job, ctx: StepContext) -> StepResult:
        return ctx.finish(job.carried.pop(END, None))

    def outputs(self, job: Job, ctx: StepContext) -> StepResult:
        if not self._has_outputs():
            return ctx.finish({})
        return ctx.finish(self._compiled.pipeline.result(self._attempt(job, ctx).scope))

    @property
    def _task(self) -> StepTask:
        task = (self._layout.closes or self._layout).task
        assert task is not None
        return task

    def _sends_once(self) -> bool:
        task = (self._layout.closes or self._layout).task
        calls = task.calls if task else []
        if self._layout.name == UNWIND:
            calls = [hook for each in self._sequence.all_tasks if isinstance(each, Switch) for hook in each.finalize]
        requests = [call.params for call in calls if call.type == "http/request"]
        return not all(effects.may_repeat(each.get("method", "GET"), each.get("idempotent")) for each in requests)

    def _attempt(self, job: Job, ctx: StepContext, prefix: str = "") -> Attempt:
        began, timeout = time.monotonic(), active_step().run.timeout

        def wait(awaitable: Awaitable[Any]) -> Any:
            left = timeout and max(timeout - (time.monotonic() - began), 0)
            return active_step().engine.integration.run_async(ctx, awaitable, left)

        catalog = self._compiled.catalog

        def find_secret(name: str) -> str:
            value = secrets.require(catalog.handlers.find_secret, name)
            active_step().secrets.add(secrets.forms(value))
            return value

        if self._compiled.credentials:
            active_step().secrets.add(self._compiled.credentials)
        scope = Scope(job.names, ctx.now, catalog.limits, find_secret)
        return Attempt(catalog.handlers, scope, lambda hook: HookContext(ctx, prefix + hook) if hook else ctx, wait)

    def _begin(self, job: Job, ctx: StepContext) -> tuple[Attempt, str | None]:
        joblog.task_started(active_step().run)
        attempt = self._attempt(job, ctx)
        return attempt, self._label(attempt.scope)

    def _label(self, scope: Scope) -> str | None:
        """On one line, since the lines after it in the history's `detail` are what the task printed."""
        if not self._task.label:
            return None
        text = redaction.scrub(as_text(scope.render(self._task.label)), active_step().secrets.texts())
        return " ".join(credentials.in_label(validation.storable(text, _LABEL_LENGTH)).splitlines())

    def _wake(self, job: Job, ctx: StepContext, result: Any, label: str | None) -> StepResult:
        attempt = self._attempt(job, ctx)
        attempt.store(self._task, result)
        attempt.hooks(self._task, "post")
        return self._complete(job, ctx, result, label)

    def _finalize_outwards(self, job: Job, ctx: StepContext, switch: StepLayout | None) -> None:
        if switch and switch.task:
            try:
                self._attempt(job, ctx, f"{switch.number}/").hooks(switch.task, "finalize")
            finally:
                self._finalize_outwards(job, ctx, switch.within)

    def _has_outputs(self) -> bool:
        ending = active_step().run.cleanup.ending
        return bool(self._compiled.pipeline.outputs) and (not ending or ending.status == Status.FINISHED)

    def _hand_on(self, job: Job, ctx: StepContext, result: Any) -> None:
        if result is not _NOTHING and result is not None:
            ctx.record(result)
        following = self._layout.next
        if following and following.takes_result and result is not _NOTHING:
            job.carried[following.name] = result
        if following is None:
            job.last_visit = _visit_key()

    def _complete(self, job: Job, ctx: StepContext, result: Any, label: str | None) -> StepResult:
        """Go on. A sequence's last step is passed over when it has nothing to evaluate, which saves a message."""
        self._hand_on(job, ctx, result)
        following = self._layout.next and self._layout.next.name
        if following == END:
            return _labelled(self.end(job, ctx), label)
        if following == OUTPUTS and not self._has_outputs():
            return _labelled(ctx.finish({}), label)
        return StepResult("done", reason=label)


def _visit_key() -> str:
    """A restart keeps it, unless the operator names a step."""
    return position.idempotency_key(active_step().run, active_step().run.visit, 0, None)


def _conclude(attempt: Attempt, task: StepTask, result: Any) -> None:
    with attempt.finalizing_failures(task):
        if result is not _NOTHING:
            attempt.store(task, result)
        attempt.hooks(task, "post")
    attempt.hooks(task, "finalize")


def _labelled(result: StepResult, label: str | None) -> StepResult:
    """The history keeps a result's reason as its entry's `detail`."""
    active_step().results_made.remove(result)
    return replace(result, reason=label)
