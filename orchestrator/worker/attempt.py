"""One attempt at a claimed run: calls the user's code that is due, and reports what happened."""

from __future__ import annotations

import inspect
import json
import time
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import Any, assert_never

from orchestrator import validation
from orchestrator.authoring import payloads
from orchestrator.authoring.definition import Definition, StepSpec, Timing
from orchestrator.authoring.hidden_values import Secrets
from orchestrator.authoring.options import Event, Limit
from orchestrator.authoring.result_types import result_type_of
from orchestrator.authoring.results import Received, StepResult
from orchestrator.durations import moment
from orchestrator.errors import Rejected, RetryLater, StateError, StepMisuse, StepTimeout
from orchestrator.machine import inputs, position
from orchestrator.machine.next_action import Code
from orchestrator.runtime import delivery
from orchestrator.runtime.current import ActiveStep, current
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.faults import error_info
from orchestrator.runtime.outages import retry_during_outage
from orchestrator.runtime.topics import of_handlers
from orchestrator.worker.bookkeeping import MISSING_MESSAGE, timeout_of
from orchestrator.worker.context import StepContext
from orchestrator.worker.rollbacks import rolled_back
from orchestrator.worker.spawn import RestartBlocked, Spawn, independent, spawn_like
from orchestrator_stores import limits
from orchestrator_stores.application.isolation import find_conflict
from orchestrator_stores.application.sessions import StepTransaction
from orchestrator_stores.columns import digest
from orchestrator_stores.db.outages import is_outage
from orchestrator_stores.enums import HookName, Phase
from orchestrator_stores.messages import events, inbox
from orchestrator_stores.records import RunRow
from orchestrator_tasks.step_task import SoftTimeLimitExceeded, ends_task

_DECIDING = ("done", "goto", "skip", "pause", "finish", "fail", "cancel", "reattempt")
_CLEANING = ("done", "pause", "reattempt")
_RESULTS: dict[HookName | None, tuple[str, ...]] = {
    HookName.GUARD: (*_DECIDING, "stay", "wait", "repeat"),
    HookName.ON_ENTER: _DECIDING,
    HookName.AFTER: _DECIDING,
    HookName.ON_EXIT: _CLEANING,
    HookName.ON_RESET: _CLEANING,
    HookName.COMPENSATE: _CLEANING,
}


class ProcessDeath(BaseException):
    """The harness's stand-in for a killed process. Nothing in the engine catches it."""


class Attempt:
    """After `perform`, `output` is what to save, if anything, and `error` is what Celery should show, if anything."""

    def __init__(
        self,
        engine: Engine,
        run: RunRow,
        definition: Definition,
        spec: StepSpec,
        action: Code,
        transaction: StepTransaction,
        began: float,
    ) -> None:
        self.engine, self.run, self.definition, self.spec = engine, run, definition, spec
        self.action, self.transaction = action, transaction
        self.began = began
        self.secrets = Secrets(run, definition.redacted)
        self.active = ActiveStep(engine, run, definition, transaction, self.secrets, timeout=run.timeout)
        self.ctx = StepContext(self.active)
        self.work = definition.handler_of(run) or spec
        self.state: Any = None
        self.output: inputs.AttemptOutput | None = None
        self.error: BaseException | None = None
        self._admitted = False

    def perform(self) -> inputs.AttemptReport:
        token = current.set(self.active)
        try:
            report = self._load_and_run()
            self._refuse_missing_result(report)
            if isinstance(report, inputs.Returned | inputs.HookDone | inputs.Opened | inputs.Prepared):
                self._save()
            return report
        except BaseException as error:
            if isinstance(error, ProcessDeath | KeyboardInterrupt) or ends_task(error):
                raise
            return self._failure(error)
        finally:
            current.reset(token)

    def _load_and_run(self) -> inputs.AttemptReport:
        self.active.hook = HookName.LOAD
        self.state = self.secrets.state = self.definition.codec.load(self.run.state or "", self.run.version)
        self.active.hook = HookName.PREPARE_SESSION
        retry_during_outage(lambda: self.engine.integration.begin_attempt(self.ctx, self.transaction))
        self.active.hook = HookName.LOAD
        return self._due_code()

    def _afresh(self) -> inputs.AttemptReport:
        self.active.progress = self.active.output = self.active.reply = None
        self.ctx = StepContext(self.active)
        return self._load_and_run()

    def _due_code(self) -> inputs.AttemptReport:
        run, spec = self.run, self.spec
        if run.phase is not Phase.HANDLE and position.expired(run, run.claimed_at or self.ctx.now):
            # Before any hook, whose writes would hold SQLite's one lock.
            retry_during_outage(lambda: delivery.collect(self.engine, run))
        phase = run.control.interrupted.phase if run.control.interrupted else run.phase
        if phase in position.IN_VISIT and not position.is_ending(run):
            stop = self._reason_to_cancel()
            if stop:
                return stop
        match self.action:
            case Code.PREPARE:
                return inputs.Prepared()
            case Code.RUN_HANDLER:
                self._open_message(self.work)
                result = self._call(HookName.HANDLER, self.work.body) or StepResult("done")
                return inputs.Returned(result, HookName.HANDLER, self.active.message)
            case Code.RESPAWN:
                return self._guard() or self._respawn()
            case Code.COMPUTE_DELAY:
                return inputs.DelayComputed(self._time(HookName.DELAY, spec.delay))
            case Code.RUN_HOOK:
                if run.entered_at is None and run.attempts.maybe_entered and self._skipped():
                    return inputs.NoCodeDue()  # so its lost attempt had not begun the body
                return self._hook(position.PHASE_HOOKS[run.phase])
            case Code.ENTER_STEP:
                return self._entry()
            case Code.RESUBSCRIBE:
                return inputs.EventsChanged(self._topics(keep=run.wait.awaits))
            case Code.EXPIRE_DEADLINE:
                return inputs.Expired()
            case Code.RUN_REMINDER:
                return self._hook(HookName.AFTER)
            case Code.KEEP_WAITING:
                return inputs.NoCodeDue()
            case Code.RUN_BODY:
                if position.has_unread(run):
                    self._open_message(spec)
                return self._guard() or self._body()
            case _:
                assert_never(self.action)

    def _reason_to_cancel(self) -> inputs.AttemptReport | None:
        run, definition, engine = self.run, self.definition, self.engine
        if run.options.hero_model and definition.needs_hero:
            self.active.hook = HookName.HERO
            if not retry_during_outage(lambda: engine.integration.hero_exists(engine.database, run, self.transaction)):
                reason = f"Its hero, {run.hero_type} {run.hero_id}, has been deleted."
                return inputs.Returned(StepResult("cancel", reason=reason), HookName.HERO)
        if definition.cancel_if and (verdict := self._invoke(HookName.CANCEL_IF, definition.cancel_if)):
            if self.active.results_made:
                raise StepMisuse(f"{run.flow}.cancel_if must return True, False or a reason, not a result.")
            reason = validation.storable(verdict) if isinstance(verdict, str) else f"{run.flow}.cancel_if was true."
            return inputs.Returned(StepResult("cancel", reason=reason), HookName.CANCEL_IF)
        return None

    def _entry(self) -> inputs.AttemptReport:
        spec = self.spec
        if self.run.entered_at is None and self._skipped():
            return inputs.Returned(StepResult("skip"), HookName.SKIP_IF)
        if held := self._guard():
            return held
        if not spec.opens and self.run.phase is Phase.TICK:
            return self._body()
        deadline = None if spec.deadline is None else self._time(HookName.DEADLINE, spec.deadline)
        return inputs.Opened(deadline, self._topics())

    def _skipped(self) -> bool:
        self.active.hook = HookName.SKIP_IF
        return bool(self.spec.skip_if and self._ask(self.spec.skip_if))

    def _topics(self, keep: Collection[str] = ()) -> dict[str, list[str]]:
        """The topics of the step's events. One in `keep` whose key cannot be read now is left out, and so unchanged."""
        hook, self.active.hook = self.active.hook, HookName.EVENT_KEY
        topics: dict[str, list[str]] = {}
        for name in dict.fromkeys(event.name for event in self.spec.events):
            try:
                keys = [self._key(event) for event in self.spec.events if event.name == name]
            except Exception as error:
                if name not in keep or isinstance(error, SoftTimeLimitExceeded):
                    raise
            else:
                topics[name] = sorted({events.topic(name, key) for key in keys})
        self.active.hook = hook
        return topics

    def _ask(self, function: Callable[[Any], Any]) -> Any:
        answer = function(self.state)
        if inspect.iscoroutine(answer):
            answer.close()
            raise StepMisuse(f"{self.active.where} gave a coroutine. It must be a plain function of the flow.")
        return answer

    def _key(self, keyed: Event | Limit) -> str | None:
        if keyed.key is None:
            return None
        key = self._ask(keyed.key)
        if isinstance(keyed, Limit):
            return str(key)
        return validation.key(key, f"The key of {keyed.name!r} in {self.run.flow}.{self.run.step}", StepMisuse)

    def _time(self, what: HookName, timing: Timing) -> datetime:
        self.active.hook, now = what, self.ctx.now
        return moment(timing(self.state, now) if callable(timing) else timing, now, self.active.where, StepMisuse)

    def _open_message(self, taker: StepSpec) -> None:
        interrupted = self.run.control.interrupted
        names = [interrupted.name or ""] if interrupted else list(self.run.wait.awaits)

        self.active.hook = HookName.SIGNAL
        message = retry_during_outage(lambda: inbox.next_held(self.engine.database, self.run.id, names))
        self.active.message = message
        if message is None:
            raise StateError(MISSING_MESSAGE)
        if message.name in self.secrets.names:
            self.secrets.add(json.loads(message.payload or "null"))
        adapter = next((wait.adapter for wait in taker.waits if wait.name == message.name), None)
        payload = payloads.load(adapter, message.payload, message.payload_info, self.secrets)
        self.ctx.signal = Received(message.name or "", payload)

    def _guard(self) -> inputs.AttemptReport | None:
        guard = self.spec.hooks.get(HookName.GUARD)
        result = self._call(HookName.GUARD, guard.code) if guard else None
        return inputs.Returned(result, HookName.GUARD, self.active.message) if result else None

    def _body(self) -> inputs.AttemptReport:
        spec, result = self.spec, None
        if spec.limit and not self._admitted and (instead := self._admit(spec.limit)):
            return instead
        if self.run.attempts.lost and HookName.ON_RESUME in spec.hooks:
            result = self._call(HookName.ON_RESUME, spec.hooks[HookName.ON_RESUME].code)
        result = result or self._call(None, spec.body)
        self.active.hook = None
        if result is None and spec.branch:
            raise StepMisuse(f"{self.active.where} is a branch, so it must return a result such as ctx.finish().")
        result = result or StepResult("done")
        if result.kind != "spawn":
            self.error = result.error
            started = [independent(self.engine, self.run, new, self.ctx.now) for new in result.starts]
            error = None if result.error is None else error_info(result.error)
            return inputs.Returned(result, None, self.active.message, started=started, error=error)
        spawn = Spawn(self.engine, self.run, self.ctx.now, result)
        if result.continues_children and self.run.related.child_group:
            spawn.add_carried(self.run.related.child_group)
        spawn.add_new()
        return inputs.Returned(result, None, self.active.message, spawn.children, spawn.history)

    def _admit(self, limit: Limit) -> inputs.AttemptReport | None:
        self.active.hook = HookName.LIMIT
        bucket = limits.Bucket(digest(limit.name, self._key(limit)), limit.concurrency, limit.starts, limit.period)
        # The admission writes the run's row. A guard's transaction that forbids that is undone, and run again after.
        if undone := self.transaction.blocks_run_writes:
            self.transaction._release()
        admission = retry_during_outage(lambda: limits.admit(self.engine.database, self.run, bucket))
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
        carried, spec = self.run.restart.carried, self.spec
        assert carried is not None
        deadline = None if spec.deadline is None else self._time(HookName.DEADLINE, spec.deadline)
        self.active.hook = HookName.RESTART
        result = spawn_like(carried.group)
        spawn = Spawn(self.engine, self.run, self.ctx.now, result)
        spawn.add_carried(carried.group)
        return inputs.Respawned(inputs.Returned(result, None, None, spawn.children, spawn.history), deadline)

    def _hook(self, kind: HookName) -> inputs.AttemptReport:
        hooks, run = self.spec.hooks, self.run
        hook = next(iter(self.spec.reminders[run.wait.reminded :]), None) if kind == HookName.AFTER else hooks.get(kind)
        if hook is None:  # a deploy removed it
            return inputs.HookDone(kind)
        result = self._call(kind, hook.code)
        if result is None or (result.kind == "done" and _RESULTS[kind] is _CLEANING):
            return inputs.HookDone(kind, result.reason if result else None)
        return inputs.Returned(result, kind)

    def _invoke(self, hook: HookName | None, code: Callable[[Any, Any], Any]) -> Any:
        self.active.hook, self.active.results_made = hook, []
        retry_during_outage(lambda: self.transaction.prepare(hook))
        value = code(self.state, self.ctx)
        if inspect.isawaitable(value):
            left = self.run.timeout and max(self.run.timeout - (time.monotonic() - self.began), 0)
            value = self.engine.integration.run_async(self.ctx, value, left)
        return value

    def _call(self, hook: HookName | None, code: Callable[[Any, Any], Any]) -> StepResult | None:
        value: object = self._invoke(hook, code)
        where = self.active.where
        if value is not None and not isinstance(value, StepResult):
            raise StepMisuse(
                f"{where} returned {type(value).__name__}. Return nothing or a result such as ctx.done(), and "
                "keep values in the flow's fields."
            )
        for made in self.active.results_made:
            if made is not value:
                raise StepMisuse(f"{where} made ctx.{made.kind}() but did not return it. Add `return`.")
        allowed = _RESULTS.get(hook, self.work.results)
        if value and allowed is not None and value.kind not in allowed:
            raise StepMisuse(f"{where} cannot return ctx.{value.kind}(); it may return {', '.join(allowed)}.")
        if value and value.kind == "wait" and not (self.spec.waits and self.run.entered_at):
            raise StepMisuse(f"{where} returned ctx.wait(), which needs a step that has been entered and has wait_for.")
        return value

    def _refuse_missing_result(self, report: inputs.AttemptReport) -> None:
        """Going on from the last step finishes the run with no value, which its declared result may not allow."""
        declared, spec = result_type_of(self.definition.source), self.spec
        if declared is None or declared.allows_none or spec.next is not None or spec.name == self.definition.finalizer:
            return
        if not isinstance(report, inputs.Returned) or report.hook is HookName.HANDLER:
            return
        if report.result.kind in ("done", "skip", "spawn"):
            raise StepMisuse(
                f"{self.active.where} would finish the run with no result, but the flow declares {declared.name}. "
                "End it with ctx.finish(...)."
            )

    def _save(self) -> None:
        ctx = self.ctx
        if not isinstance(ctx.step_no, int) or abs(ctx.step_no) >= 2**63:
            raise StepMisuse(f"{self.active.where} set ctx.step_no to {ctx.step_no!r}; it must be a whole number.")
        state = self.definition.codec.dump(self.state)
        topics = self._topics(keep=self.spec.awaits) if self.run.wait.subscribed else None
        handler_topics = None
        if (self.definition.handler_events or self.run.wait.handler_topics) and position.handlers_listen(self.run):
            handler_topics = of_handlers(self.definition, self.state, StepMisuse)
        self.transaction.flush()
        if self._late():
            raise timeout_of(self.run)
        active = self.active
        self.output = inputs.AttemptOutput(
            state,
            ctx.step_no,
            active.progress,
            active.output,
            topics,
            handler_topics=handler_topics,
            reply=active.reply,
        )

    def _late(self) -> bool:
        run, timeout = self.run, self.active.timeout
        if timeout is None or run.claimed_at is None:
            return False
        # The pool's timer starts a moment before ours, and a step may swallow the exception that it raises.
        limit = timeout - min(0.02, timeout / 50)
        return time.monotonic() - self.began > limit or self.ctx.now - run.claimed_at > timedelta(seconds=limit)

    def _failure(self, error: BaseException) -> inputs.AttemptReport:
        hook = self.active.hook
        if isinstance(error, SoftTimeLimitExceeded) or self._late():
            cause = error.__cause__ if isinstance(error, StepTimeout) else error
            error = timeout_of(self.run).with_traceback(error.__traceback__)
            error.__cause__ = None if isinstance(cause, SoftTimeLimitExceeded) else cause
        elif self.transaction.connection is not None and (
            find_conflict(error) or is_outage(error) or self.transaction.broken
        ):
            self.error = error
            return rolled_back(error, hook)
        if isinstance(error, Rejected) and self.active.message:
            return inputs.Refused(self.active.message, error_info(error).message, hook)
        self.error, info = error, error_info(error)
        if isinstance(error, RestartBlocked):
            return inputs.NeedsOperator(info.message, info, hook)
        if isinstance(error, StepMisuse | StateError) or (hook == HookName.LOAD and not isinstance(error, StepTimeout)):
            cause_text = (
                info.message if isinstance(error, StepMisuse | StateError) else f"Loading the state raised {info}."
            )
            return inputs.NeedsOperator(f"{cause_text} Deploy a fix and resume the run, or cancel it.", info, hook)
        not_before = error.retry_after if isinstance(error, RetryLater) else 0.0
        return inputs.Raised(info, hook, self.work.retry.covers(error), not_before=not_before)
