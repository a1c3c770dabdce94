"""`ctx`: what a step can ask, and the results that it can return."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cached_property
from types import MappingProxyType
from typing import Any, Generic, Literal, overload

from sqlalchemy.orm import Session
from typing_extensions import TypeVar

from orchestrator import validation
from orchestrator.authoring.options import Event, Payload, Signal
from orchestrator.authoring.result_types import result_type_of
from orchestrator.authoring.results import Ending, Received, StepResult, Undoing
from orchestrator.authoring.state import encode_payload
from orchestrator.durations import Duration, seconds
from orchestrator.errors import StepMisuse, nearest
from orchestrator.machine import position
from orchestrator.runtime.current import ActiveStep
from orchestrator.runtime.event_loop import off_loop
from orchestrator.runtime.outages import retry_during_outage
from orchestrator.worker import emitting
from orchestrator.worker.child_results import child_results
from orchestrator.worker.children import spawn_result
from orchestrator_stores.engine_state import End
from orchestrator_stores.enums import HookName
from orchestrator_stores.errors import DatabaseUnavailable
from orchestrator_stores.runs import checkpoints

Result = TypeVar("Result", contravariant=True, default=Any)
Hero = TypeVar("Hero")

_NO_RESULT: Any = object()
_POLL_EVERY = 0.5


class StepContext(Generic[Result]):
    """The second argument of every step and hook. In a `Flow[Receipt]`, `StepContext[Receipt]` types `finish`.

    >>> @step
    ... def charge(self, ctx: StepContext):
    ...     if not payments.charge(self.order_id, key=ctx.idempotency_key):
    ...         return ctx.fail("declined")
    """

    def __init__(self, active: ActiveStep) -> None:
        run = active.run
        self._active, self._engine, self._run = active, active.engine, run
        self._polled: dict[str, float] = {}
        self._cancelled = False
        self.run_id = run.restart.effects_in if run.restart.undoes and run.restart.effects_in else run.id
        self.flow = run.flow
        self.step = run.step
        self.visit = run.visit
        self.attempt = run.attempt
        self.scheduled_for = run.scheduled_for
        self.step_no = run.step_no
        """A cursor of the step's own, saved with each tick. It is 0 when a visit begins."""
        # With `None` in place of `Any`, every step that waits would have to rule out what it cannot meet.
        self.signal: Received | Any = None
        """The signal or event that this tick is for, or None."""

    @property
    def now(self) -> datetime:
        """The database's time in UTC, or the harness's."""
        return self._engine.database.estimate()

    @property
    def idempotency_key(self) -> str:
        """The same across retries, crashes and resumes. Different for each visit, tick, hook and handled message."""
        run, message = self._run, self._active.message
        if run.control.interrupted and message:
            return position.handler_key(run, message.id)
        return position.idempotency_key(
            run, run.visit, run.wait.reminded if self._active.hook == HookName.AFTER else run.tick, self._active.hook
        )

    @property
    def step_key(self) -> str:
        """The `idempotency_key` of this tick's body, so that `on_resume` can ask whether its effect happened."""
        return position.idempotency_key(self._run, self._run.visit, self._run.tick, None)

    @cached_property
    def context(self) -> Mapping[str, Any]:
        """What `start` was given as `context=`. Children inherit it."""
        return MappingProxyType(json.loads(self._run.context or "{}"))

    @property
    def session(self) -> Session:
        """A SQLAlchemy session whose writes commit with the checkpoint, or not at all."""
        return retry_during_outage(lambda: self._active.transaction.session)

    @cached_property
    def hero(self) -> Any:
        """The hero's row, loaded in the step's transaction; or its `(type, id)` pair; or None."""
        run = self._run
        if run.options.hero_model:
            return self._engine.integration.load_hero(run, self._active.transaction)
        return (run.hero_type, run.hero_id) if run.hero_type else None

    def hero_as(self, model: type[Hero]) -> Hero:
        """`hero`, which must be of this class."""
        hero = self.hero
        if not isinstance(hero, model):
            found = "none" if hero is None else f"a {type(hero).__name__}"
            raise StepMisuse(f"{self._where} needs a hero of class {model.__name__}, but the run has {found}.")
        return hero

    @cached_property
    def results(self) -> Any:
        """The results of the latest `spawn`: a list in the order of its children, or a dict if they had names.

        After a race, it holds only the winners.
        """
        if self._run.related.child_group is None:
            raise StepMisuse(f"{self._where} reads ctx.results, but no earlier step has spawned children.")
        return child_results(self._engine, self._run.related.child_group, self._active.secrets)

    @property
    def undoing(self) -> Undoing:
        """In a `compensate` hook: the step being undone."""
        if self._active.hook != HookName.COMPENSATE or not self._run.cleanup.compensations:
            raise StepMisuse(f"{self._where} reads ctx.undoing, which only a compensate hook has.")
        undo = self._run.cleanup.compensations[0]
        return Undoing(undo.step, undo.completed, undo.key, undo.visit or 0)

    @property
    def ending(self) -> Ending | None:
        """How the run is about to end, once that is settled."""
        how = self._run.cleanup.ending or self._run.control.next_move
        return Ending(how.status, how.reason) if isinstance(how, End) else None

    @property
    def cancelled(self) -> bool:
        """True once the run has been cancelled or this attempt taken over. A long step may stop early."""
        if not self._cancelled and self._may_poll("cancelled"):
            with contextlib.suppress(DatabaseUnavailable), self._engine.database.connect() as connection:
                row = checkpoints.read(connection, self._run.id)
                self._cancelled = row is None or row.fence != self._run.fence or isinstance(row.control.request, End)
        return self._cancelled

    def progress(self, done: int, total: int | None = None) -> None:
        """Show how far the step is, as `run.progress`. It is written at once, at most twice a second."""
        for number in (done, total or 0):
            if not isinstance(number, int) or not 0 <= number < 2**63:
                raise StepMisuse(f"{self._where} gave ctx.progress {number!r}; it takes whole numbers from 0.")
        self._active.progress = (done, total)
        database = self._engine.database
        # SQLite has one writer, and the step's own session may be it.
        blocked = self._active.transaction.blocks_run_writes or (database.is_sqlite and self._active.transaction.used)
        if not blocked and self._may_poll("progress"):
            with contextlib.suppress(DatabaseUnavailable):
                off_loop(lambda: checkpoints.report_progress(database, self._run, done, total))

    def record(self, output: Any) -> None:
        """Keep a value in this attempt's history entry, as its `output`."""
        self._active.output = self._engine.bounds.encode(output, f"The output of {self._where}")

    def received(self, source: Signal[Payload] | Event[Payload] | str) -> Payload:
        """The payload of the signal or event in hand, which must be this one."""
        name = source if isinstance(source, str) else source.name
        if self.signal is None or self.signal.name != name:
            found = "no signal or event" if self.signal is None else repr(self.signal.name)
            raise StepMisuse(f"{self._where} reads {name!r}, but it runs for {found}. Check ctx.signal first.")
        payload: Payload = self.signal.payload
        return payload

    def reply(self, value: Any) -> None:
        """Give `flows.ask` its answer to the signal in hand. It is saved with the checkpoint."""
        if self._active.message is None:
            raise StepMisuse(f"{self._where} calls ctx.reply, but it does not run for a signal or an event.")
        self._active.reply = self._engine.bounds.encode(value, f"The reply of {self._where}")

    def emit(self, value: Any) -> None:
        """Append a JSON value to the run's stream at once, for `flows.watch`."""
        emitting.emit(self._active, value)

    def done(self) -> StepResult:
        """Go to the next step, or finish after the last. Returning nothing does the same."""
        return self._make(StepResult("done"))

    def stay(self, after: Duration = 1) -> StepResult:
        """Tick this step again later, in the same visit."""
        return self._make(StepResult("stay", self._seconds(after)))

    def wait(self) -> StepResult:
        """Wait for this step's next signal or event, in the same visit."""
        return self._make(StepResult("wait"))

    def repeat(self, after: Duration = 0) -> StepResult:
        """Run `on_reset`, then visit this step anew. `after` replaces the step's own delay."""
        return self._make(StepResult("repeat", self._seconds(after)))

    def reattempt(self, after: Duration = 0) -> StepResult:
        """Try the same tick again, with the same idempotency key, spending no retry."""
        return self._make(StepResult("reattempt", self._seconds(after)))

    def goto(self, step: Any) -> StepResult:
        """Visit a step, given by name or as `self.step`."""
        name = step if isinstance(step, str) else getattr(step, "name", getattr(step, "__name__", repr(step)))
        spec = self._active.definition.find(name)
        if spec is None or (spec.name == self._active.definition.finalizer and self._run.cleanup.ending is None):
            raise StepMisuse(
                f"{self._where} goes to {name!r}, which is not a step.{nearest(name, self._active.definition.targets)}"
            )
        return self._make(StepResult("goto", step=spec.name))

    def skip(self) -> StepResult:
        """Go to the next step, recording this one as skipped."""
        return self._make(StepResult("skip"))

    def pause(self, reason: object = None) -> StepResult:
        """Stop until someone resumes the run, which runs this step again."""
        return self._make(StepResult("pause", reason=self._reason(reason, "Paused")))

    @overload
    def finish(self: StepContext[None]) -> StepResult: ...
    @overload
    def finish(self, result: Result) -> StepResult: ...
    def finish(self, result: Any = _NO_RESULT) -> StepResult:
        """End the run well. Without a `result`, its result is its final state. A declared result's type must fit."""
        declared, what = result_type_of(self._active.definition.source), f"The result of {self._where}"
        if result is _NO_RESULT:
            if declared and not declared.allows_none:
                raise StepMisuse(f"{self._where} gave ctx.finish no result, but the flow declares {declared.name}.")
            return self._make(StepResult("finish"))
        value = encode_payload(declared.adapter if declared else None, result, self._engine.bounds, what)
        if declared:
            self._active.secrets.add(declared.redacted_in(json.loads(value)))
        return self._make(StepResult("finish", value=value))

    def fail(self, reason: object = None) -> StepResult:
        """End the run as failed, after its compensations."""
        return self._make(StepResult("fail", reason=self._reason(reason, "Failed")))

    def cancel(self, reason: object = None) -> StepResult:
        """End the run as cancelled, after its compensations."""
        return self._make(StepResult("cancel", reason=self._reason(reason, "Cancelled")))

    def spawn(
        self,
        children: Iterable[Any] | Mapping[str, Any],
        limit: int | None = None,
        on_error: Literal["fail", "collect"] = "fail",
        *,
        until: int | None = None,
        undo: bool = False,
    ) -> StepResult:
        """Start flows or Celery signatures as children. The run goes on once all have ended, or `until` have finished.

        With `undo`, those that have finished are compensated if this run is.

        >>> return ctx.spawn([ImportRow(row=row) for row in rows], limit=10)
        >>> return ctx.spawn({"fast": Ocr(provider="a"), "exact": Ocr(provider="b")}, until=1)
        """
        result = spawn_result(self._engine, self._where, children, limit, on_error, until, undo)
        return self._make(result)

    @property
    def _where(self) -> str:
        return self._active.where

    def _make(self, result: StepResult) -> StepResult:
        self._active.secrets.remember()
        self._active.results_made.append(result)
        return result

    def _seconds(self, after: Duration) -> float:
        return seconds(after, f"`after` in {self._where}", StepMisuse)

    def _reason(self, reason: object, default: str) -> str:
        return validation.storable(str(reason or f"{default} by {self._where}."))

    def _may_poll(self, what: str) -> bool:
        now = time.monotonic()
        if now - self._polled.get(what, -_POLL_EVERY) < self._engine.environment.throttle(_POLL_EVERY):
            return False
        self._polled[what] = now
        return True
