"""One attempt at a claimed run: calls the user's code that is due, and reports what happened."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import Any

from orchestrator import validation
from orchestrator.authoring import payloads
from orchestrator.authoring.definition import Code, Definition, StepSpec, Timing
from orchestrator.authoring.hidden_values import Secrets
from orchestrator.authoring.options import Event, Limit
from orchestrator.authoring.results import Received, StepResult
from orchestrator.durations import moment
from orchestrator.errors import RetryLater, StateError, StepMisuse, StepTimeout
from orchestrator.machine import inputs, position
from orchestrator.runtime import delivery
from orchestrator.runtime.current import current
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.faults import error_info
from orchestrator.runtime.restarts import Spawn
from orchestrator.worker.context import StepContext
from orchestrator.worker.rollbacks import rolled_back
from orchestrator_stores import limits
from orchestrator_stores.application.isolation import find_conflict
from orchestrator_stores.application.sessions import StepTransaction
from orchestrator_stores.columns import digest
from orchestrator_stores.db.outages import is_outage
from orchestrator_stores.enums import Phase
from orchestrator_stores.messages import events, inbox
from orchestrator_stores.records import InboxMessage, RunRow
from orchestrator_tasks.step_task import SoftTimeLimitExceeded, ends_task

_DECIDING = ("done", "goto", "skip", "pause", "finish", "fail", "cancel", "reattempt")
_CLEANING = ("done", "pause", "reattempt")
_RESULTS = {
    "guard": (*_DECIDING, "stay", "wait", "repeat"),
    "on_enter": _DECIDING,
    "after": _DECIDING,
    "on_exit": _CLEANING,
    "on_reset": _CLEANING,
    "compensate": _CLEANING,
}


class ProcessDeath(BaseException):
    """The harness's stand-in for a killed process. Nothing in the engine catches it."""


class Attempt:
    """After `perform`, `work` is what to save, if anything, and `error` is what Celery should show, if anything."""

    def __init__(
        self,
        engine: Engine,
        run: RunRow,
        definition: Definition,
        spec: StepSpec,
        transaction: StepTransaction,
        began: float,
    ) -> None:
        self.engine, self.run, self.definition, self.spec = engine, run, definition, spec
        self.transaction = transaction
        self.began = began
        self.secrets = Secrets(run, definition.redacted)
        self.ctx = StepContext(engine, run, definition, transaction, self.secrets)
        self.state: Any = None
        self.message: InboxMessage | None = None
        self.work: inputs.AttemptOutput | None = None
        self.error: BaseException | None = None
        self._admitted = False

    def perform(self) -> inputs.AttemptReport:
        if loss := self._after_a_loss():
            return loss
        token = current.set(self.ctx)
        try:
            report = self._load_and_run()
            if isinstance(report, inputs.Returned | inputs.HookDone | inputs.Opened):
                self._save()
            return report
        except BaseException as error:
            if isinstance(error, ProcessDeath | KeyboardInterrupt) or ends_task(error):
                raise
            return self._failure(error)
        finally:
            current.reset(token)

    def _load_and_run(self) -> inputs.AttemptReport:
        self.ctx._hook = "load"
        self.state = self.secrets.state = self.definition.codec.load(self.run.state or "", self.run.version)
        self.ctx._hook = "prepare_session"
        self.engine.retry_during_outage(lambda: self.engine.integration.begin_attempt(self.ctx, self.transaction))
        self.ctx._hook = "load"
        return self._due_code()

    def _afresh(self) -> inputs.AttemptReport:
        self.ctx = StepContext(self.engine, self.run, self.definition, self.transaction, self.secrets)
        current.set(self.ctx)
        return self._load_and_run()

    def _after_a_loss(self) -> inputs.AttemptReport | None:
        run, hook = self.run, position.pending_hook(self.run)
        if run.waived:
            return inputs.NoCodeDue()
        if run.lost == "timeout":
            self.error = self._timeout()
            return inputs.Raised(error_info(self.error), hook, self.spec.retry.covers(self.error), recorded=True)
        if run.lost == "crashed" and self.spec.at_most_once and hook in (None, "on_enter", "after"):
            reason = (
                f"{run.step} was interrupted, and runs at most once. Check whether its effect happened, then resume "
                "the run to run it again, or skip or cancel."
            )
            return inputs.NeedsOperator(
                reason, inputs.ErrorInfo("WorkerLost", "its attempt never reported"), "recovery"
            )
        return None

    def _due_code(self) -> inputs.AttemptReport:
        # By the claim's time, so that whoever finds this attempt lost can tell from the row what it was running.
        run, spec, now = self.run, self.spec, self.run.claimed_at or self.ctx.now
        if expired := position.expired(run, now):
            # Before any hook, whose writes would hold SQLite's one lock.
            self.engine.retry_during_outage(lambda: delivery.collect(self.engine, run))
        if run.phase in position.IN_VISIT and not position.is_ending(run) and (stop := self._reason_to_cancel()):
            return stop
        if position.respawns(run):
            return self._guard() or self._respawn()
        if run.phase is Phase.COMPUTE_DELAY:
            return inputs.DelayComputed(self._time("delay", spec.delay))
        if run.phase in (Phase.EXIT, Phase.RESET) and run.entered_at is None and self._skipped():
            return inputs.NoCodeDue()  # so its lost attempt had not begun the body
        if run.phase in (Phase.EXIT, Phase.RESET, Phase.COMPENSATE):
            return self._hook(position.PHASE_HOOKS[run.phase])
        # A deploy may give a step something to wait for after the run has entered it.
        if run.entered_at is None or (spec.waits and run.awaits is None and run.phase is Phase.TICK):
            return self._entry()
        if position.events_changed(run, spec):
            return inputs.EventsChanged(self._topics(keep=run.awaits or ()))
        if expired:
            return inputs.Expired()
        if run.phase is Phase.ENTER:
            return self._hook("on_enter")
        if position.reminds(run, now):
            return self._hook("after")
        if position.body_not_due(run, now) and not position.signalled(run) and (spec.waits or not run.listening):
            return inputs.NoCodeDue()
        self._open_message()
        return self._guard() or self._body()

    def _reason_to_cancel(self) -> inputs.AttemptReport | None:
        run, definition, engine = self.run, self.definition, self.engine
        if run.hero_model and definition.needs_hero:
            self.ctx._hook = "hero"
            if not engine.retry_during_outage(
                lambda: engine.integration.hero_exists(engine.database, run, self.transaction)
            ):
                reason = f"Its hero, {run.hero_type} {run.hero_id}, has been deleted."
                return inputs.Returned(StepResult("cancel", reason=reason), "hero")
        if definition.cancel_if and (verdict := self._invoke("cancel_if", definition.cancel_if)):
            if self.ctx._made:
                raise StepMisuse(f"{run.flow}.cancel_if must return True, False or a reason, not a result.")
            reason = validation.storable(verdict) if isinstance(verdict, str) else f"{run.flow}.cancel_if was true."
            return inputs.Returned(StepResult("cancel", reason=reason), "cancel_if")
        return None

    def _entry(self) -> inputs.AttemptReport:
        spec = self.spec
        if self.run.entered_at is None and self._skipped():
            return inputs.Returned(StepResult("skip"), "skip_if")
        if held := self._guard():
            return held
        if not spec.opens and self.run.phase is Phase.TICK:
            return self._body()
        deadline = None if spec.deadline is None else self._time("deadline", spec.deadline)
        return inputs.Opened(deadline, self._topics())

    def _skipped(self) -> bool:
        self.ctx._hook = "skip_if"
        return bool(self.spec.skip_if and self._ask(self.spec.skip_if))

    def _topics(self, keep: Collection[str] = ()) -> dict[str, list[str]]:
        """The topics of the step's events. One in `keep` whose key cannot be read now is left out, and so unchanged."""
        hook, self.ctx._hook = self.ctx._hook, "event key"
        topics: dict[str, list[str]] = {}
        for name in dict.fromkeys(event.name for event in self.spec.events):
            try:
                keys = [self._key(event) for event in self.spec.events if event.name == name]
            except Exception as error:
                if name not in keep or isinstance(error, SoftTimeLimitExceeded):
                    raise
            else:
                topics[name] = sorted({events.topic(name, key) for key in keys})
        self.ctx._hook = hook
        return topics

    def _ask(self, function: Callable[[Any], Any]) -> Any:
        answer = function(self.state)
        if inspect.iscoroutine(answer):
            answer.close()
            raise StepMisuse(f"{self.ctx._where} gave a coroutine. It must be a plain function of the flow.")
        return answer

    def _key(self, keyed: Event | Limit) -> str | None:
        if keyed.key is None:
            return None
        key = self._ask(keyed.key)
        if isinstance(keyed, Limit):
            return str(key)
        return validation.key(key, f"The key of {keyed.name!r} in {self.run.flow}.{self.run.step}", StepMisuse)

    def _time(self, what: str, timing: Timing) -> datetime:
        self.ctx._hook, now = what, self.ctx.now
        return moment(timing(self.state, now) if callable(timing) else timing, now, self.ctx._where, StepMisuse)

    def _open_message(self) -> None:
        if not position.has_mail(self.run):
            return

        def read() -> InboxMessage | None:
            with self.engine.database.connect() as connection:
                return inbox.next_held(connection, self.run.id, list(self.run.awaits or ()))

        self.ctx._hook = "signal"
        message = self.message = self.engine.retry_during_outage(read)
        if message is None:
            raise StateError("A signal that was delivered is missing from orchestrator_inbox.")
        adapter = next((wait.adapter for wait in self.spec.waits if wait.name == message.name), None)
        payload = payloads.load(adapter, message.payload, message.payload_info, self.secrets)
        self.ctx.signal = Received(message.name or "", payload)

    def _guard(self) -> inputs.AttemptReport | None:
        guard = self.spec.hooks.get("guard")
        result = self._call("guard", guard.code) if guard else None
        return inputs.Returned(result, "guard", self.message) if result else None

    def _body(self) -> inputs.AttemptReport:
        spec, result = self.spec, None
        if spec.limit and not self._admitted and (instead := self._admit(spec.limit)):
            return instead
        if self.run.lost and "on_resume" in spec.hooks:
            result = self._call("on_resume", spec.hooks["on_resume"].code)
        result = result or self._call(None, spec.body)
        self.ctx._hook = None
        if result is None and spec.branch:
            raise StepMisuse(f"{self.ctx._where} is a branch, so it must return a result such as ctx.finish().")
        result = result or StepResult("done")
        if result.kind != "spawn":
            return inputs.Returned(result, None, self.message)
        spawn = Spawn(self.engine, self.run, self.ctx.now, result.limit)
        spawn.add_new(result.children)
        return inputs.Returned(result, None, self.message, spawn.children, spawn.history)

    def _admit(self, limit: Limit) -> inputs.AttemptReport | None:
        self.ctx._hook = "limit"
        bucket = limits.Bucket(digest(limit.name, self._key(limit)), limit.concurrency, limit.starts, limit.period)
        # The admission writes the run's row. A guard's transaction that forbids that is undone, and run again after.
        if undone := self.transaction.blocks_run_writes:
            self.transaction._release()
        admission = self.engine.retry_during_outage(lambda: limits.admit(self.engine.database, self.run, bucket))
        if admission is None:  # taken over: the checkpoint will be refused too
            return inputs.Throttled(None)
        self.run.ticket = admission.ticket
        delivery.deliver(self.engine, admission.woken, in_worker=True)
        if not admission.started:
            return inputs.Throttled(admission.not_before)
        self._admitted = True
        return self._afresh() if undone else None

    def _respawn(self) -> inputs.AttemptReport:
        """The step that spawned has done its work, so a restart makes only its children again."""
        carried, spec = self.run.carried or {}, self.spec
        deadline = None if spec.deadline is None else self._time("deadline", spec.deadline)
        self.ctx._hook = "restart"
        spawn = Spawn(self.engine, self.run, self.ctx.now, carried["limit"])
        spawn.add_carried()
        result = StepResult("spawn", limit=carried["limit"], on_error=carried["on_error"])
        return inputs.Respawned(inputs.Returned(result, None, None, spawn.children, spawn.history), deadline)

    def _hook(self, kind: str) -> inputs.AttemptReport:
        hooks, run = self.spec.hooks, self.run
        hook = next(iter(self.spec.reminders[run.reminded :]), None) if kind == "after" else hooks.get(kind)
        if hook is None:  # a deploy removed it
            return inputs.HookDone(kind)
        result = self._call(kind, hook.code)
        if result is None or (result.kind == "done" and _RESULTS[kind] is _CLEANING):
            return inputs.HookDone(kind, result.reason if result else None)
        return inputs.Returned(result, kind)

    def _invoke(self, hook: str | None, code: Code) -> Any:
        self.ctx._hook, self.ctx._made = hook, []
        self.engine.retry_during_outage(lambda: self.transaction.prepare(hook))
        value = code(self.state, self.ctx)
        if inspect.isawaitable(value):
            left = self.run.timeout and max(self.run.timeout - (time.monotonic() - self.began), 0)
            value = self.engine.integration.run_async(self.ctx, value, left)
        return value

    def _call(self, hook: str | None, code: Code) -> StepResult | None:
        value: object = self._invoke(hook, code)
        ctx = self.ctx
        if value is not None and not isinstance(value, StepResult):
            raise StepMisuse(
                f"{ctx._where} returned {type(value).__name__}. Return nothing or a result such as ctx.done(), and "
                "keep values in the flow's fields."
            )
        for made in ctx._made:
            if made is not value:
                raise StepMisuse(f"{ctx._where} made ctx.{made.kind}() but did not return it. Add `return`.")
        allowed = _RESULTS.get(hook or "", self.spec.results)
        if value and allowed is not None and value.kind not in allowed:
            raise StepMisuse(f"{ctx._where} cannot return ctx.{value.kind}(); it may return {', '.join(allowed)}.")
        if value and value.kind == "wait" and not (self.spec.waits and self.run.entered_at):
            raise StepMisuse(
                f"{ctx._where} returned ctx.wait(), which needs a step that has been entered and has wait_for."
            )
        return value

    def _save(self) -> None:
        ctx = self.ctx
        if not isinstance(ctx.step_no, int) or abs(ctx.step_no) >= 2**63:
            raise StepMisuse(f"{ctx._where} set ctx.step_no to {ctx.step_no!r}; it must be a whole number.")
        state = self.definition.codec.dump(self.state)
        topics = self._topics(keep=self.spec.awaits or ()) if self.run.subscribed else None
        self.transaction.flush()
        if self._late():
            raise self._timeout()
        self.work = inputs.AttemptOutput(state, ctx.step_no, ctx._progress, ctx._output, topics)

    def _late(self) -> bool:
        run = self.run
        if run.timeout is None or run.claimed_at is None:
            return False
        # The pool's timer starts a moment before ours, and a step may swallow the exception that it raises.
        limit = run.timeout - min(0.02, run.timeout / 50)
        return time.monotonic() - self.began > limit or self.ctx.now - run.claimed_at > timedelta(seconds=limit)

    def _timeout(self) -> StepTimeout:
        return StepTimeout(f"it ran past its timeout of {self.run.timeout or 0:g} s")

    def _failure(self, error: BaseException) -> inputs.AttemptReport:
        hook = self.ctx._hook
        if isinstance(error, SoftTimeLimitExceeded) or self._late():
            cause = error.__cause__ if isinstance(error, StepTimeout) else error
            error = self._timeout().with_traceback(error.__traceback__)
            error.__cause__ = None if isinstance(cause, SoftTimeLimitExceeded) else cause
        elif self.transaction.connection is not None and (
            find_conflict(error) or is_outage(error) or self.transaction.broken
        ):
            self.error = error
            return rolled_back(error, hook)
        self.error, fault = error, error_info(error)
        if isinstance(error, StepMisuse | StateError) or (hook == "load" and not isinstance(error, StepTimeout)):
            cause_text = (
                fault.message if isinstance(error, StepMisuse | StateError) else f"Loading the state raised {fault}."
            )
            return inputs.NeedsOperator(f"{cause_text} Deploy a fix and resume the run, or cancel it.", fault, hook)
        not_before = error.retry_after if isinstance(error, RetryLater) else 0.0
        return inputs.Raised(fault, hook, self.spec.retry.covers(error), not_before=not_before)
