"""The moves that every decision is built from.

A visit goes: arrive, open, on_enter, ticks, leave, on_exit, the next move. An ending goes: compensate, finalize, end.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from orchestrator.authoring.options import Signal
from orchestrator.machine import children, interruptions, position
from orchestrator.machine.base_builder import BaseBuilder
from orchestrator.machine.payloads import CancelRequest
from orchestrator_stores.engine_state import (
    NEXT,
    BeforeFinalizer,
    ChildGroup,
    CompletedStep,
    End,
    Goto,
    Move,
    Next,
    PlannedEnd,
    Position,
    Repeat,
)
from orchestrator_stores.enums import HookName, InboxKind, LossKind, Outcome, Phase, Status

FINISH = End(status=Status.FINISHED)
HELD_REASON = "Waiting for its turn under its parent's limit."


def earliest(*times: datetime | None) -> datetime | None:
    return min(filter(None, times), default=None)


class TransitionBuilder(BaseBuilder):
    """Each method is one move, and calls the next where that needs no worker."""

    def begin(self, phase: Phase) -> None:
        """Turn to a new piece of work, with its own attempts and budgets."""
        run = self.run
        run.phase, run.attempt, run.attempts.failures, run.attempts.crashes = phase, 1, 0, 0
        run.attempts.lost = run.error_type = None
        run.wait.reminder_skipped = self.keeps_ticket = False
        # A restart at a visit whose last attempt has no known outcome goes on as after a crash.
        if run.restart.lost_visit == run.visit and phase in (Phase.ENTER, Phase.TICK):
            run.attempts.lost = LossKind.CRASHED
            if phase is Phase.TICK:
                run.restart.lost_visit = None

    def begin_now(self, phase: Phase) -> None:
        self.begin(phase)
        self.ready()

    # Into a visit.

    def go(self, step: str, after: float | None = None) -> None:
        self._new_visit(step)
        if after is None:
            self.arrive(self.now)
        else:
            self.arrived(self.later(after))

    def _new_visit(self, step: str) -> None:
        run = self.run
        run.step, run.visit, run.tick, run.step_no, run.control.next_move = step, run.visit + 1, 0, 0, None
        self.forget_entry()

    def arrive(self, since: datetime) -> None:
        spec = self.spec
        if spec and self.arrival:
            self.arrived(self.arrival)
        elif spec and not callable(spec.delay):
            self.arrived(self.later(spec.delay, since))
        else:
            self.begin(Phase.COMPUTE_DELAY)
            self.ready(since)

    def take_start_time(self) -> datetime:
        """When a run that first had to wait its turn may begin, by the delay that it was started with."""
        since, self.run.wait.tick_at = self.run.wait.tick_at, None
        return max(since or self.now, self.now)

    def start_after_hold(self) -> None:
        if self.run.control.unprepared:
            self.begin_now(Phase.PREPARE)
            return
        since = self.take_start_time()
        if self.run.phase is Phase.LEAVE:  # restarted after a step that was complete
            self.ready()
        else:
            self.arrive(since)

    def arrived(self, due_at: datetime) -> None:
        spec = self.spec
        self.begin(Phase.TICK if spec and not spec.opens else Phase.OPEN_WAIT)
        self.ready(due_at)
        if spec and due_at <= self.now:
            self.run.wait.awaits = spec.awaits

    def enter(self) -> None:
        if self.run.entered_at is None:
            self.run.entered_at = self.now
            self.notify("step_entered")

    def forget_entry(self) -> None:
        self.run.entered_at, self.run.attempts.maybe_entered = None, False

    # Within a visit.

    def take_new_signals(self) -> None:
        """A deploy may give a step another signal while runs wait in it. No name is dropped: this code may be older."""
        wait, spec = self.run.wait, self.spec
        if wait.awaits and spec and spec.awaits != wait.awaits:
            wait.awaits = {each.name: each.queue for each in spec.waits if isinstance(each, Signal)} | wait.awaits

    def subscribe(self, topics: Mapping[str, list[str]]) -> None:
        """Wait for these events under these topics from now on. No name is dropped: this code may be older."""
        wait = self.run.wait
        changed = {name: new for name, new in topics.items() if new != wait.topics.get(name)}
        self.run.wait_digest = self.step.wait_digest
        if not changed:
            return
        self._discard([name for name in changed if name in wait.topics])
        wait.subscribed, wait.topics = True, wait.topics | changed
        wait.awaits = wait.awaits | dict.fromkeys(changed, False)
        self.out.subscribe |= changed
        self.wants_events = True

    def plan_reminder(self) -> None:
        run = self.run
        left = self.step.reminders[run.wait.reminded :]
        run.wait.remind_at = run.entered_at + timedelta(seconds=left[0].after) if left and run.entered_at else None

    def schedule_next(self) -> None:
        """Wait for the next thing that the visit needs: a signal, a tick, its children, a reminder or its deadline."""
        run, wait = self.run, self.run.wait
        alarm = earliest(run.deadline_at, wait.remind_at)
        if run.phase is Phase.JOIN_REST:
            self.compensate_next()
        elif run.related.child_group and position.spawned_here(run):
            run.phase = Phase.JOIN
            self._join(run.related.child_group, alarm)
        elif position.signalled(run) or (wait.listening and position.events_changed(run, self.spec)):
            self.ready()
        elif wait.listening:
            self.wait(alarm, f"Waiting for {' or '.join(map(repr, wait.awaits))}.")
        else:
            self.ready(earliest(wait.tick_at or self.now, alarm))

    def again(self, after: float, reason: str | None = None) -> None:
        """Another attempt at the same work, unless the deadline comes first."""
        run = self.run
        deadline = None if position.wait_satisfied(run) or run.phase is Phase.HANDLE else run.deadline_at
        run.attempt += 1
        self.ready(earliest(self.later(after), deadline), reason)

    def _join(self, group: ChildGroup, alarm: datetime | None) -> None:
        run, move = self.run, self.run.control.next_move
        failure = children.failure_of(group)
        if move is None and failure:
            self.leave(End(status=Status.FAILED, reason=failure, error_type="ChildFailed"))
            return
        if not position.live_children(run):
            self.leave(move or NEXT)
            return
        if move is None and group.released < group.total:
            run.related.child_group = children.released(group)
            self.out.release = range(group.released, run.related.child_group.released) or self.out.release
        self.wait(alarm, children.waiting_reason(group, leaving=move is not None))

    def after_hook(self, hook: HookName) -> None:
        """Go on after a hook that was done, skipped or given up."""
        if hook is HookName.COMPENSATE:
            self.run.cleanup.compensations = self.run.cleanup.compensations[1:]
            self.compensate_next()
        elif hook in (HookName.ON_EXIT, HookName.ON_RESET):
            self.apply_next_move()
        else:
            if hook is HookName.AFTER:
                self.run.wait.reminded += 1
                self.plan_reminder()
            self.begin(Phase.TICK)
            self.keeps_ticket = True  # a reminder costs no place in a limit's line
            self.schedule_next()

    # Out of a visit.

    def leave(self, move: Move) -> None:
        """End the visit's waits, then its children, then run its last hook. Calling it again changes where to."""
        run, group, first = self.run, self.run.related.child_group, self.run.control.next_move is None
        interrupted = interruptions.restore(run)
        if interrupted and isinstance(move, End):
            self.close_handlers()
        self.stop_waiting()
        if isinstance(move, End) and (
            move.status is Status.CANCELLED or (interrupted and move.status is Status.FAILED)
        ):
            self.set_aside(exited=False)
        run.control.next_move, run.control.held = move, False
        if group and position.live_children(run):
            if first:
                self.out.cancel_children = CancelRequest(reason=f"Its parent {run.id} no longer waits for it.").text()
            self.begin(Phase.JOIN)
            self._join(group, None)
            return
        phase, spec = Phase.RESET if isinstance(move, Repeat) else Phase.EXIT, self.spec
        if self.definition is None and (run.cleanup.needs_code or not isinstance(move, End)):
            self.begin_now(Phase.LEAVE)
        elif spec and position.owes_exit(run) and position.PHASE_HOOKS[phase] in spec.hooks:
            self.begin_now(phase)
        else:
            self.apply_next_move()

    def set_aside(self, *, exited: bool) -> None:
        """Note where a completed step was leading, as a cancel or a handler overrides that, for a restart."""
        run, move = self.run, self.run.control.next_move
        # The on_exit of a step that spawned may read the results. A restart makes that spawn again, and so runs it.
        if move and not position.is_ending(run) and (exited or not position.spawned_here(run)):
            run.restart.completed_step = CompletedStep(move=move, result=run.result)
        elif move is None and run.phase in (Phase.ENTER, Phase.TICK) and not position.is_ending(run):
            # Without the code, the step may be one that must not run again after an error.
            once = self.spec is None or self.spec.at_most_once
            if run.attempts.lost or (once and run.attempts.failures):
                run.restart.lost_visit = run.visit

    def stop_waiting(self) -> None:
        run, wait = self.run, self.run.wait
        # A step that was skipped never waited, so a signal that came early stays for a later one.
        if run.entered_at and wait.awaits:
            over = [name for name, mailbox in wait.awaits.items() if not mailbox]
            wait.closed_signals = tuple(sorted({*wait.closed_signals, *over}))
        self._discard(wait.closed_signals)
        if wait.subscribed:
            # A cancel can end a visit in the very transition that opens it.
            self.out.unsubscribe = True
            self.out.subscribe = {name: new for name, new in self.out.subscribe.items() if name in wait.handled}
        run.deadline_at = run.wait_digest = wait.tick_at = wait.remind_at = None
        wait.awaits, wait.topics, wait.reminded = {}, {}, 0
        wait.listening = wait.subscribed = False

    def close_handlers(self) -> None:
        """No handler runs from now on, and the messages that wait for one go unused."""
        wait = self.run.wait
        self._discard(wait.handled)
        if wait.handler_topics:
            self.out.unsubscribe_handlers = True
            self.out.subscribe = {name: new for name, new in self.out.subscribe.items() if name not in wait.handled}
        wait.handlers_closed, wait.handler_topics = bool(wait.handled), {}

    def _discard(self, names: Iterable[str]) -> None:
        wait = self.run.wait
        for name in names:
            if count := wait.unread.get(name):
                wait.unread = {other: left for other, left in wait.unread.items() if other != name}
                self.out.discard.append(name)
                self.out.answers = True
                self.returns_events |= wait.subscribed or name in wait.handler_topics
                outcome = Outcome.KEPT if self._hears_again(name) else Outcome.UNUSED
                self.record("signal", outcome, detail=name if count == 1 else f"{name} ({count} times)")

    def _hears_again(self, name: str) -> bool:
        """True for an event with a key, which the run gets again at its next wait for it."""
        if self.spec is None:
            return name in self.run.wait.topics
        return any(event.name == name and event.key for event in self.spec.events)

    def apply_next_move(self) -> None:
        run, spec = self.run, self.spec
        move = run.control.next_move or NEXT
        if self.cancelling and not position.is_ending(run):
            self.set_aside(exited=True)
            move = self.cancelling
        if run.entered_at:
            self.notify("step_left")
        ends = isinstance(move, End) or (isinstance(move, Next) and not (spec and spec.next))
        if ends and position.handlers_listen(run) and (self.has_news or position.for_handlers(run)):
            # What has been accepted for a handler is handled before the run ends.
            run.control.next_move = move
            self.forget_entry()
            self.begin_now(Phase.LEAVE)
            return
        match move:
            case Goto():
                self.go(move.step)
            case Repeat():
                self.go(run.step, move.after)
            case Next() if spec and spec.next:
                self.go(spec.next)
            case Next():
                self._conclude(FINISH)
            case End():
                self._conclude(move)

    # The ending.

    def _conclude(self, how: End) -> None:
        cleanup, definition = self.run.cleanup, self.definition
        self.run.control.next_move = None
        self.forget_entry()
        if cleanup.ending is not None:
            # The finalizer is over. Its own failure counts only against a run that had not failed already.
            if cleanup.ending.status is Status.FINISHED:
                self.plan_end(how)
            if self.run.related.background:
                cleanup.finalized = True
                self.compensate_next()
            else:
                self.end()
            return
        self.plan_end(how)
        has_effects = cleanup.compensable or cleanup.undoes_children or (definition and definition.compensable)
        if how.status is not Status.FINISHED and has_effects:
            self.begin_now(Phase.PLAN_COMPENSATION)
        else:
            self.compensate_next()

    def plan_end(self, how: End) -> None:
        run, planned = self.run, self.run.cleanup.ending
        if run.wait.handled:
            self.close_handlers()
        if planned is None and self.definition and self.definition.finalizer:
            run.restart.before_finalizer = BeforeFinalizer(status=how.status, child_group=run.related.child_group)
        place = planned.place if planned else Position(run.step, run.visit, run.tick, run.step_no)
        run.cleanup.ending = PlannedEnd(status=how.status, reason=how.reason, error_type=how.error_type, place=place)

    def compensate_next(self) -> None:
        """Once no child is left, begin the next compensation, else the finalizer, else end the run."""
        run, cleanup = self.run, self.run.cleanup
        if run.related.background:
            self.begin(Phase.JOIN_REST)
            self.wait(None, children.waiting_reason(run.related.background))
        elif run.phase is Phase.JOIN_REST and self.definition is None and cleanup.needs_code:
            self.ready()
        elif cleanup.compensations:
            self._new_visit(cleanup.compensations[0].step)
            self.begin_now(Phase.COMPENSATE)
        elif cleanup.unplanned_before:
            self.begin_now(Phase.PLAN_COMPENSATION)
        elif self.definition is None and cleanup.needs_code:
            self.begin_now(Phase.COMPENSATE)
        elif self.definition and self.definition.finalizer and not (cleanup.finalized or run.restart.undoes):
            self.go(self.definition.finalizer)
        else:
            self.end()

    def end(self) -> None:
        run, how = self.run, self.run.cleanup.ending
        assert how is not None
        self.stop_waiting()
        self._become(how.status, None, how.reason)
        run.step, run.visit, run.tick, run.step_no = how.place
        run.error_type, run.ended_at = how.error_type, self.now
        self._discard(run.wait.unread)
        run.cleanup.ending = run.control.next_move = run.control.request = run.unique_key = run.wanted_key = None
        run.cleanup.compensations, self.keeps_ticket = (), False
        if run.status is not Status.FINISHED:
            run.result = None
        for successor in run.related.successors:
            self.post(successor, InboxKind.RESOURCE_FREE)
        if run.options.reports_end:
            self.post(run.id, InboxKind.REPORT_END)
        self.notify("run_ended")
