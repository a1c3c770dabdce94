"""A transition in the making, and the moves that every happening is built from.

A visit goes: arrive, open, on_enter, ticks, leave, on_exit, follow. An ending goes: conclude, undo, finalize, end.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from orchestrator.definition import Definition, StepSpec
from orchestrator.machine import position
from orchestrator.options import Signal
from orchestrator.settings import Settings
from orchestrator_stores.records import Entry, Letter, Phase, Post, RunRow, Status, Transition
from orchestrator_stores.rows import copy_run

Move = dict[str, Any]
NEXT: Move = {"to": "next"}


def ending(status: Status, reason: str | None = None, error_type: str | None = None) -> Move:
    return {"to": "end", "status": status.value, "reason": reason, "error_type": error_type}


@dataclass(frozen=True, slots=True)
class Rules:
    """What a decision depends on besides the run. `horizon` is None where no message can reach a worker."""

    settings: Settings
    queue_for: Callable[[str], str]  # the application's route for a step's label
    horizon: float | None


class Draft:
    """`plan` is None in a process without the run's code. It then leaves what needs code to a worker."""

    def __init__(self, run: RunRow, now: datetime, rules: Rules, plan: Definition | None) -> None:
        self.run = copy_run(run)
        self.out = Transition(run, self.run)
        self.now = now
        self.rules = rules
        self.plan = plan
        self.moved = False  # any message or attempt under the old fence is void
        self.arrival: datetime | None = None  # what the next step's delay function gave
        self.cancelling: Move | None = None  # a cancel that came during the attempt
        self.keeps_ticket = False
        self.wants_events = False  # more keyed events may be owed to the visit
        self.returns_events = False  # the run leaves copies of events unused

    @property
    def spec(self) -> StepSpec | None:
        return self.plan.find(self.run.step) if self.plan else None

    def later(self, seconds: float) -> datetime:
        return self.now + timedelta(seconds=seconds)

    def record(self, kind: str, outcome: str, **details: Any) -> None:
        self.out.history.append(Entry(self.run.id, kind, self.run.step, self.run.visit, outcome, self.now, **details))

    def post(self, run_id: str, kind: Post, **payload: Any) -> None:
        self.out.letters.append(Letter(run_id, kind, payload=json.dumps(payload)))

    def notify(self, what: str) -> None:
        self.out.notices.append((what, self.run.step))

    # Statuses.

    def ready(self, at: datetime | None = None, reason: str | None = None) -> None:
        self._become(Status.READY, max(at or self.now, self.now), reason)

    def wait(self, until: datetime | None, reason: str) -> None:
        if (self.run.status, self.run.due_at) == (Status.WAITING, until):
            self.run.reason = reason
        else:
            self._become(Status.WAITING, until, reason)

    def pause(self, reason: str, *, after_attempt: bool = False) -> None:
        source = "attempt" if after_attempt else self.run.status.value
        self._become(Status.PAUSED, None if after_attempt else self.run.due_at, reason)
        self.run.paused_from = source
        self.keeps_ticket = False

    def pause_on_request(self, reason: str) -> None:
        """An operator's pause. The run no longer counts under the error of a retry that it was waiting for."""
        self.pause(reason)
        self.run.error_type = None

    def _become(self, status: Status, due_at: datetime | None, reason: str | None) -> None:
        run = self.run
        run.status, run.due_at, run.reason, run.paused_from = status, due_at, reason, None
        self.moved = True

    def wake(self) -> None:
        run = self.run
        if run.status is Status.WAITING:
            self.ready()
        elif run.status is Status.RUNNING:
            run.nudged = True
        elif run.paused_from == Status.WAITING:
            run.paused_from, run.due_at = Status.READY.value, self.now

    def begin(self, phase: Phase) -> None:
        """Turn to a new piece of work, with its own attempts and budgets."""
        run = self.run
        run.phase, run.attempt, run.failures, run.crashes = phase, 1, 0, 0
        run.lost = run.error_type = None
        run.waived = self.keeps_ticket = False
        # A restart at a visit whose last attempt has no known outcome goes on as after a crash.
        if run.earlier and run.earlier.get("lost_visit") == run.visit and phase in (Phase.ENTER, Phase.TICK):
            run.lost = "crashed"
            if phase is Phase.TICK:
                run.earlier = {**run.earlier, "lost_visit": None}

    # Into a visit.

    def go(self, step: str, after: float | None = None) -> None:
        self._new_visit(step)
        if after is None:
            self.arrive(self.now)
        else:
            self.arrived(self.later(after))

    def _new_visit(self, step: str) -> None:
        run = self.run
        run.step, run.visit, run.tick, run.step_no, run.then = step, run.visit + 1, 0, 0, None
        self.forget_entry()

    def arrive(self, since: datetime) -> None:
        spec = self.spec
        if spec and not callable(spec.delay):
            self.arrived(since + timedelta(seconds=spec.delay))
        elif spec and self.arrival:
            self.arrived(self.arrival)
        else:
            self.begin(Phase.ARRIVE)
            self.ready(since)

    def set_off(self) -> None:
        """Begin a run that first had to wait its turn, keeping the delay that it was started with."""
        since, self.run.tick_at = position.at(self.run.tick_at), None
        if self.run.phase is Phase.LEAVE:  # restarted after a step that was complete
            self.ready()
        else:
            self.arrive(max(since or self.now, self.now))

    def arrived(self, due_at: datetime) -> None:
        spec = self.spec
        self.begin(Phase.TICK if spec and not spec.opens else Phase.OPEN)
        self.ready(due_at)
        if spec and due_at <= self.now:
            self.run.awaits = spec.awaits

    def enter(self) -> None:
        if self.run.entered_at is None:
            self.run.entered_at = self.now
            self.notify("step_entered")

    def forget_entry(self) -> None:
        self.run.entered_at, self.run.maybe_entered = None, False

    # Within a visit.

    def take_new_signals(self) -> None:
        """A deploy may give a step another signal while runs wait in it. No name is dropped: this code may be older."""
        run = self.run
        if run.awaits and (spec := self.spec) and spec.awaits != run.awaits:
            run.awaits = {wait.name: wait.queue for wait in spec.waits if isinstance(wait, Signal)} | run.awaits

    def subscribe(self, topics: Mapping[str, list[str]]) -> None:
        """Wait for these events under these topics from now on. No name is dropped: this code may be older."""
        run, old = self.run, self.run.topics or {}
        changed = {name: new for name, new in topics.items() if new != old.get(name)}
        run.wait_digest = self.spec.wait_digest if self.spec else None
        if not changed:
            return
        self._discard([name for name in changed if name in old])
        run.subscribed, run.topics = True, old | changed
        run.awaits = (run.awaits or {}) | dict.fromkeys(changed, False)
        self.out.subscribe |= changed
        self.wants_events = True

    def carry_on(self) -> None:
        """Rest until the next thing that the visit needs: a letter, a tick, its children, a reminder, its deadline."""
        run = self.run
        alarm = min(filter(None, (run.deadline_at, position.at(run.remind_at))), default=None)
        if position.spawned_here(run):
            run.phase = Phase.JOIN
            self._join(alarm)
        elif position.signalled(run) or (run.listening and position.events_changed(run, self.spec)):
            self.ready()
        elif run.listening:
            self.wait(alarm, f"Waiting for {' or '.join(map(repr, run.awaits or ()))}.")
        else:
            tick_at = position.at(run.tick_at) or self.now
            self.ready(min(tick_at, alarm or tick_at))

    def again(self, after: float, reason: str | None = None) -> None:
        """Another attempt at the same work, unless the deadline comes first."""
        run, at = self.run, self.later(after)
        run.attempt += 1
        self.ready(at if position.answered(run) else min(at, run.deadline_at or at), reason)

    def _join(self, alarm: datetime | None) -> None:
        run = self.run
        brood = run.brood or {}
        if run.then is None and brood.get("failure") and brood["on_error"] == "fail":
            self.leave(ending(Status.FAILED, brood["failure"], "ChildFailed"))
            return
        if not position.live_children(run):
            self.leave(run.then or NEXT)
            return
        if run.then is None:
            self._release(brood)
        reason = f"Waiting for {position.live_children(run)} of {brood['total']} children."
        if brood.get("stuck"):
            named = f"Child {brood['stuck_ids'][0]}" if brood["stuck_ids"] else "A child"
            reason += (
                f" {named} is paused, or waits for a paused child ({brood['stuck']} in all): resume, skip or "
                f"cancel it. `orchestrator list --parent {run.id}` shows them."
            )
        self.wait(alarm, reason)

    def _release(self, brood: dict[str, Any]) -> None:
        """Let held children begin. Those in `ahead` ended before their turn, so they neither free nor take a slot."""
        released, ahead = brood["released"], set(brood.get("ahead", ()))
        going = released - (brood["ended"] - len(ahead))
        while released < brood["total"] and going < brood["limit"]:
            going += released not in ahead
            ahead.discard(released)
            released += 1
        if released > brood["released"]:
            self.out.release = range(brood["released"], released)
            self.run.brood = {**brood, "released": released, "ahead": sorted(ahead)}

    # Out of a visit.

    def leave(self, move: Move) -> None:
        """End the visit's waits, then its children, then run its last hook. Calling it again changes where to."""
        run, first = self.run, self.run.then is None
        self.stop_waiting()
        if move.get("status") == Status.CANCELLED:
            self.set_aside(exited=False)
        run.then, run.held = move, False
        if position.live_children(run):
            if first:
                self.out.cancel_children = json.dumps({"reason": f"Its parent {run.id} no longer waits for it."})
            self.begin(Phase.JOIN)
            self._join(None)
            return
        hook = "on_reset" if move["to"] == "repeat" else "on_exit"
        spec = self.spec
        if self.plan is None and (run.cleanup or move["to"] != "end"):
            self.begin(Phase.LEAVE)
            self.ready()
        elif spec and position.owes_exit(run) and hook in spec.hooks:
            self.begin(Phase.RESET if hook == "on_reset" else Phase.EXIT)
            self.ready()
        else:
            self.follow()

    def set_aside(self, *, exited: bool) -> None:
        """A cancel overrides where a completed step was leading. A restart goes on there, and does not repeat it."""
        run = self.run
        # The on_exit of a step that spawned may read the results. A restart makes that spawn again, and so runs it.
        if run.then and not position.doomed(run) and (exited or not position.spawned_here(run)):
            run.interrupted = {"then": run.then, "result": run.result}
        elif run.then is None and run.phase in (Phase.ENTER, Phase.TICK) and not position.doomed(run):
            # Without the code, the step may be one that must not run again after an error.
            once = self.spec is None or self.spec.at_most_once
            if run.lost or (once and run.failures):
                run.interrupted = {"lost": True}

    def stop_waiting(self) -> None:
        run = self.run
        spent = run.spent or []
        # A step that was skipped never waited, so a signal that came early stays for a later one.
        if run.entered_at and (over := [name for name, mailbox in (run.awaits or {}).items() if not mailbox]):
            spent = run.spent = sorted({*spent, *over})
        self._discard(spent)
        if run.subscribed:
            # A cancel can end a visit in the very transition that opens it.
            self.out.unsubscribe, self.out.subscribe = True, {}
        run.awaits = run.deadline_at = run.tick_at = run.remind_at = run.topics = run.wait_digest = None
        run.listening = run.subscribed = False
        run.reminded = 0

    def _discard(self, names: list[str]) -> None:
        mail = dict(self.run.mail or {})
        for name in names:
            if count := mail.pop(name, 0):
                self.out.discard.append(name)
                self.returns_events |= self.run.subscribed
                outcome = "kept" if self._hears_again(name) else "unused"
                self.record("signal", outcome, detail=name if count == 1 else f"{name} ({count} times)")
        self.run.mail = mail or None

    def _hears_again(self, name: str) -> bool:
        """True for an event with a key, which the run gets again at its next wait for it."""
        if self.spec is None:
            return name in (self.run.topics or ())
        return any(wait.name == name and wait.key for wait in self.spec.events)

    def follow(self) -> None:
        run, spec = self.run, self.spec
        move = run.then or NEXT
        if self.cancelling and not position.doomed(run):
            self.set_aside(exited=True)
            move = self.cancelling
        if run.entered_at:
            self.notify("step_left")
        if move["to"] == "goto":
            self.go(move["step"])
        elif move["to"] == "repeat":
            self.go(run.step, move["after"])
        elif move["to"] == "next" and spec and spec.next:
            self.go(spec.next)
        else:
            self._conclude(ending(Status.FINISHED) if move["to"] == "next" else move)

    # The ending.

    def _conclude(self, how: Move) -> None:
        run = self.run
        run.then = None
        self.forget_entry()
        if run.ending is not None:
            # The finalizer is over. Its own failure counts only against a run that had not failed already.
            if run.ending["status"] == Status.FINISHED:
                run.ending = {**run.ending, **how}
            self.end()
            return
        self.mark_ending(how)
        if how["status"] != Status.FINISHED and (run.compensable or (self.plan and self.plan.compensable)):
            self.begin(Phase.UNWIND)
            self.ready()
        else:
            self.undo_next()

    def mark_ending(self, how: Move) -> None:
        run = self.run
        if run.ending is None and self.plan and self.plan.finalizer:  # whose own spawns would replace the children
            run.interrupted = {**(run.interrupted or {}), "brood": run.brood, "status": how["status"]}
        run.ending = {"place": [run.step, run.visit, run.tick, run.step_no], **(run.ending or {}), **how}

    def undo_next(self) -> None:
        """The next compensation, else the finalizer, else the end."""
        run = self.run
        if run.undo:
            self._new_visit(run.undo[0]["step"])
            self.begin(Phase.UNDO)
            self.ready()
        elif self.plan is None and run.cleanup:
            self.begin(Phase.UNDO)
            self.ready()
        elif self.plan and self.plan.finalizer:
            self.go(self.plan.finalizer)
        else:
            self.end()

    def end(self) -> None:
        run = self.run
        how = run.ending or {}
        self.stop_waiting()
        self._become(Status(how["status"]), None, how["reason"])
        run.step, run.visit, run.tick, run.step_no = how["place"]
        run.error_type, run.ended_at = how["error_type"], self.now
        self._discard(list(run.mail or ()))
        run.ending = run.then = run.undo = run.request = run.unique_key = run.wanted_key = None
        self.keeps_ticket = False
        if run.status is not Status.FINISHED:
            run.result = None
        for successor in run.successors or ():
            self.post(successor, Post.TURN)
        self.notify("run_ended")

    # The last touches.

    def finish(self) -> Transition:
        run, before = self.run, self.out.before
        run.revision += 1
        run.updated_at = self.now
        if run.status is Status.PAUSED and before.status is not Status.PAUSED:
            self.notify("run_paused")
        if self.moved:
            run.fence += 1
            self._route()
            address(run, self.now, self.rules)
            if run.ticket and not self.keeps_ticket:
                self.post(run.id, Post.VACATE, ticket=run.ticket)
                run.ticket = None
        if self.returns_events or (self.wants_events and run.subscribed):
            self.post(run.id, Post.SUBSCRIBED)
        if run.parent_id:
            change = position.stuck(run) - position.stuck(before)
            if run.status.ended and not before.status.ended:
                failure = f"Child {run.child_no} ({run.label or run.flow}, run {run.id}) {run.status}: {run.reason}"
                failed = None if run.status is Status.FINISHED else failure
                self.post(run.parent_id, Post.CHILD, id=run.id, no=run.child_no, stuck=change, ended=1, failure=failed)
            elif change:
                self.post(run.parent_id, Post.CHILD, id=run.id, stuck=change, ended=0, failure=None)
        return self.out

    def _route(self) -> None:
        """Store what a process without the code needs to send the next message, or to cancel."""
        run, plan, spec = self.run, self.plan, self.spec
        if plan is None or spec is None or run.status.ended:
            return
        home = run.home or {}
        hook = spec.hooks.get(position.PHASE_HOOKS.get(run.phase, ""))
        run.step = spec.name
        run.timeout = spec.timeout or home.get("timeout")  # else the worker's own, which its claim sets
        run.label = home.get("label") or spec.label or f"{plan.name}.{hook.name if hook else spec.name}"
        run.queue = spec.queue or home.get("queue") or plan.queue or self.rules.queue_for(run.label)
        run.cleanup = bool(plan.finalizer or plan.compensable or run.compensable or "on_exit" in spec.hooks)
        if "compensate" in spec.hooks and spec.name not in (run.compensable or ()):
            run.compensable = [*(run.compensable or ()), spec.name]


def address(run: RunRow, now: datetime, rules: Rules) -> None:
    """Within the horizon a message follows the commit, and `resend_at` is when to doubt it. Beyond, `send_at` waits."""
    run.send_at = run.resend_at = None
    run.sends = 0
    if run.due_at is None or run.status not in (Status.READY, Status.WAITING):
        return
    if rules.horizon is not None and (run.due_at - now).total_seconds() <= rules.horizon:
        run.resend_at, run.sends = doubt_at(run, now, rules.settings), 1
    else:
        run.send_at = run.due_at


def doubt_at(run: RunRow, now: datetime, settings: Settings) -> datetime:
    """When a message sent now may be taken for lost. The first few are each given twice as long."""
    patience = settings.resend_after * 2 ** min(run.sends, 2)
    return max(run.due_at or now, now) + timedelta(seconds=patience)
