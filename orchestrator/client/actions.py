"""An operator's actions on one run. The facade, the command line, the API and the console all use these."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from orchestrator import redaction, validation
from orchestrator.authoring.hidden_values import Secrets
from orchestrator.client import patching, reading, restarting
from orchestrator.client.reading import not_found, run_id_of
from orchestrator.client.targets import RunTarget
from orchestrator.client.views import snapshot
from orchestrator.errors import InvalidInput, InvalidTransition, nearest
from orchestrator.machine import inputs, position
from orchestrator.machine.decide import decide
from orchestrator.machine.inbox import action_message
from orchestrator.machine.inputs import Cancel, Pause, Resume, Skip, Wake
from orchestrator.machine.refusals import refusal
from orchestrator.runtime import delivery
from orchestrator.runtime.current import outside_steps, step_of
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.transactions import writing
from orchestrator.snapshots import Run
from orchestrator.validation import one_of
from orchestrator_stores.enums import LIVE, Status
from orchestrator_stores.messages import inbox
from orchestrator_stores.records import RunRow, Transition
from orchestrator_stores.runs import checkpoints

# Which runs a bulk action takes when the filter names no status.
STATUSES = {
    "resume": (Status.PAUSED,),
    "pause": (Status.READY, Status.RUNNING, Status.WAITING),
    "skip": (Status.PAUSED,),
    "cancel": LIVE,
    "restart": (Status.FAILED,),
    "wake": (Status.READY,),
}
ACTIONS = tuple(STATUSES)
DONE = {
    "pause": "paused",
    "resume": "resumed",
    "skip": "skipped",
    "cancel": "cancelled",
    "restart": "restarted",
    "wake": "woken",
    "patch": "patched",
}
_OPTIONS = {"reason": ("pause", "cancel"), "force": ("cancel",), "to_step": ("resume", "restart")}


@dataclass(frozen=True, slots=True)
class Restart:
    by: str | None = None
    step: str | None = None


@dataclass(frozen=True, slots=True)
class Patch:
    """It is made on one run at a time, so it is not among `ACTIONS`."""

    by: str | None
    changes: Mapping[str, Any]

    @classmethod
    def of(cls, changes: Any, by: object = None) -> Patch:
        if not (isinstance(changes, Mapping) and changes and all(isinstance(name, str) for name in changes)):
            raise InvalidInput('A patch is a dict of at least one field and its new value, as in {"email": "..."}.')
        return cls(validation.actor(by), changes)


Action = Pause | Resume | Skip | Cancel | Wake | Restart | Patch


def action_named(
    name: str, *, by: object = None, reason: object = None, force: bool = False, to_step: str | None = None
) -> Action:
    """The action of this name. Raises `InvalidInput` for an option that it does not take."""
    one_of(name, ACTIONS, "The action", InvalidInput)
    for option, value in {"reason": reason, "force": force, "to_step": to_step}.items():
        if value and name not in _OPTIONS[option]:
            raise InvalidInput(f"{option} goes with {' or '.join(_OPTIONS[option])}, not with {name}.")
    actor, why = validation.actor(by), validation.storable(str(reason)) if reason else None
    actions: dict[str, Action] = {
        "pause": Pause(actor, why),
        "resume": Resume(actor, to_step),
        "skip": Skip(actor),
        "cancel": Cancel(actor, why, force),
        "restart": Restart(actor, to_step),
        "wake": Wake(actor),
    }
    return actions[name]


def available(engine: Engine, run: RunRow) -> list[str]:
    """The names of the actions that the state machine would accept for this run, be it only by force or at a step."""
    if run.status.ended:
        return [] if restarting.restart_refusal(engine, run) else ["restart"]
    definition = engine.registry.find_exact(run)
    spec = definition.find(run.step) if definition else None
    trials: dict[str, Pause | Resume | Skip] = {"resume": Resume(), "pause": Pause(), "skip": Skip()}
    if run.control.request:  # a second request to pause would change nothing
        del trials["pause"]
    return [*(name for name, action in trials.items() if not refusal(run, action, spec)), "cancel"]


def can_wake(run: RunRow, now: datetime) -> bool:
    """True if a wake would bring the run's next attempt forward."""
    saved = run.control.interrupted
    times = (run.due_at, saved.due_at if saved else None)
    return any(due is not None and due > now for due in times) and not refusal(run, Wake(), None)


def can_patch(engine: Engine, run: RunRow) -> bool:
    trial = inputs.Patch(None, {}, position.state_digest(run), "", run.version, None)
    return patching.has_fields(engine, run) and not refusal(run, trial, None)


def perform(engine: Engine, action: Action, target: RunTarget, session: Any = None) -> Run:
    """Act on a run if it is still as the target says. Returns the run afterwards, or the new run of a restart."""
    run = apply(engine, action, target, session)
    return snapshot(run) if isinstance(action, Restart) else reading.get(engine, run.id, session)


def apply(engine: Engine, action: Action, target: RunTarget, session: Any) -> RunRow:
    run_id = run_id_of(target.run_id)
    if isinstance(action, Restart):
        return restarting.restart(engine, run_id, action.step, action.by, check=target.check, session=session)
    step = step_of(engine)
    # A step's action on its own run waits for the attempt's end as it is, and the step can see it in `ctx.cancelled`.
    own = step is not None and step.run.id == run_id and not step.transaction.used
    with outside_steps() if own else nullcontext(), writing(engine, session) as unit:
        now = engine.database.now()
        # A caller's transaction locks no run that others can see, so it leaves the action in the run's inbox.
        defers = unit.joined and unit.is_committed(run_id)
        run = reading.as_left(engine, unit, run_id) if defers else checkpoints.lock(unit.connection, run_id)
        if run is None:
            raise not_found(run_id)
        if isinstance(action, Resume) and action.step is not None:
            action = replace(action, step=_step_named(engine, run, action.step))
        if isinstance(action, Cancel) and action.reason and run.parent_id:
            # Its parent's reason will quote this one, and does not know which values the child hides.
            with_state = checkpoints.read(unit.connection, run_id, state=True) or run
            action = replace(action, reason=redaction.scrub(action.reason, Secrets(with_state).texts()))
        target.check(unit.connection, run)
        if isinstance(action, Patch):
            run = run if defers else checkpoints.read(unit.connection, run_id, state=True) or run
            happened: inputs.Action = patching.patch_for(engine, run, action.changes, action.by)
        else:
            happened = action
        if defers:
            decide(
                run, happened, now, engine.rules, engine.registry.find_exact(run)
            )  # to refuse now what makes no sense
            inbox.post(unit.connection, [action_message(run, happened)], now)
            unit.after_commit(lambda: delivery.deliver(engine, [run_id]))
            return run
        transition = delivery.move(engine, unit.connection, run, happened)
        unit.after_commit(lambda: _dispatch(engine, transition, unit.joined))
    return transition.run


def _dispatch(engine: Engine, transition: Transition, joined: bool) -> None:
    if joined:  # a savepoint may have undone it
        with engine.database.connect() as connection:
            run = checkpoints.read(connection, transition.run.id)
        if run is None or run.fence < transition.run.fence:
            return
    delivery.dispatch(engine, transition)


def _step_named(engine: Engine, run: RunRow, step: str) -> str:
    """The present name of a step that the run may go to."""
    definition = engine.registry.find(run) or engine.registry.named(run.flow)
    restarting.refuse_jump(definition, step)
    spec = definition.find(step)
    if spec is None or spec.name == definition.finalizer:
        raise InvalidTransition(f"{run.flow} has no step {step!r}.{nearest(step, definition.targets)}")
    return spec.name
