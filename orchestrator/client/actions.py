"""An operator's actions on one run or on many. The facade, the command line, the API and the console all use these."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

from orchestrator import redaction, validation
from orchestrator.authoring.hidden_values import Secrets
from orchestrator.client import patching, reading, starting
from orchestrator.client.reading import Filters, not_found, run_id_of, to_filter
from orchestrator.client.targets import RunTarget, target_for
from orchestrator.client.views import snapshot
from orchestrator.errors import InvalidInput, InvalidTransition, nearest
from orchestrator.machine import inputs, position
from orchestrator.machine.decide import decide
from orchestrator.machine.inbox import action_message
from orchestrator.machine.inputs import Cancel, Pause, Resume, Skip, Wake
from orchestrator.machine.operators import refusal
from orchestrator.runtime import delivery
from orchestrator.runtime.current import outside_steps, step_of
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.transactions import viewing, writing
from orchestrator.snapshots import Run
from orchestrator.validation import one_of
from orchestrator_stores.application.callers import off_the_loop
from orchestrator_stores.enums import LIVE, Status
from orchestrator_stores.errors import DatabaseUnavailable, OrchestratorError
from orchestrator_stores.messages import inbox
from orchestrator_stores.records import RunRow, Transition
from orchestrator_stores.runs import checkpoints, interventions, queries

# Which runs a bulk action takes when the filter names no status.
_STATUSES = {
    "resume": (Status.PAUSED,),
    "pause": (Status.READY, Status.RUNNING, Status.WAITING),
    "skip": (Status.PAUSED,),
    "cancel": LIVE,
    "restart": (Status.FAILED,),
    "wake": (Status.READY,),
}
ACTIONS = tuple(_STATUSES)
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
_PAGE = 500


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


@dataclass(frozen=True)
class BulkReport:
    """`matched` are the runs that were chosen. Unless it was a dry run, each is in `done` or `refused`.

    `restarted_as` gives the new run's id for each run that was restarted.
    """

    matched: list[str]
    done: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    restarted_as: dict[str, str] = field(default_factory=dict)


class BulkInterrupted(DatabaseUnavailable):
    """The database was lost during a bulk action. `report` has the runs that were dealt with until then."""

    def __init__(self, message: str, report: BulkReport | None = None) -> None:
        super().__init__(message)
        self.report = report or BulkReport([])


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


# Choosing.


def available(engine: Engine, run: RunRow) -> list[str]:
    """The names of the actions that the state machine would accept for this run, be it only by force or at a step."""
    if run.status.ended:
        return [] if starting.restart_refusal(engine, run) else ["restart"]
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


def usual_statuses(action: str, step: str | None = None) -> tuple[Status, ...]:
    """The statuses that a bulk action takes when its filter names none. `step` is the filter's."""
    if action == "skip" and step:
        return (Status.READY, Status.WAITING, Status.PAUSED)
    return _STATUSES[action]


def select(engine: Engine, action: str, given: Filters, session: Any = None) -> list[RunTarget]:
    """The targets of an action on all the runs that match a filter, oldest first."""
    which = to_filter(engine, given)
    if not which.where():
        raise InvalidInput(f"Name the runs to {action} with a filter, such as flow, step, error or status.")
    which = replace(which, statuses=which.statuses or usual_statuses(action, which.step))
    newest_first: list[RunTarget] = []
    after = None
    while True:
        with viewing(engine, session) as view:
            page = queries.page(view.connection, which, _PAGE, after, state=False)
        chosen = [run for run in page if action != "wake" or can_wake(run, engine.database.estimate())]
        newest_first += select_among(engine, action, chosen, which, session)
        if len(page) < _PAGE:
            return newest_first[::-1]
        after = page[-1].id


def select_among(
    engine: Engine, action: str, runs: Sequence[RunRow], which: queries.RunFilter | None = None, session: Any = None
) -> list[RunTarget]:
    """The targets of a bulk action on these runs. `which` is the filter that found them, if one did.

    A restart leaves out runs that were restarted before, so that the same command twice does not do the work twice.
    It takes children only if the filter names their parent, which has otherwise dealt with them.
    """
    ids = [run.id for run in runs]
    with viewing(engine, session) as view:
        last_entries = interventions.last_entry_ids(view.connection, ids)
        if action == "restart":
            restarted = interventions.restarted(view.connection, ids)
            runs = [run for run in runs if run.id not in restarted]
            if which is None or which.parent_id is None:
                runs = [run for run in runs if run.parent_id is None]
    return [target_for(action, run, last_entries.get(run.id, 0), which) for run in runs]


# Acting.


def perform(engine: Engine, action: Action, target: RunTarget, session: Any = None) -> Run:
    """Act on a run if it is still as the target says. Returns the run afterwards, or the new run of a restart."""
    run = _apply(engine, action, target, session)
    return snapshot(run) if isinstance(action, Restart) else reading.get(engine, run.id, session)


def _apply(engine: Engine, action: Action, target: RunTarget, session: Any) -> RunRow:
    run_id = run_id_of(target.run_id)
    if isinstance(action, Restart):
        return starting.restart(engine, run_id, action.step, action.by, check=target.check, session=session)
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
    starting.refuse_jump(definition, step)
    spec = definition.find(step)
    if spec is None or spec.name == definition.finalizer:
        raise InvalidTransition(f"{run.flow} has no step {step!r}.{nearest(step, definition.targets)}")
    return spec.name


def perform_many(
    engine: Engine,
    action: Action,
    targets: Sequence[RunTarget],
    rate: float | None = None,
    progress: Callable[[int, int], Any] | None = None,
    session: Any = None,
) -> BulkReport:
    """Act on each target in turn, at most `rate` a second. A refusal stops none of the others.

    Raises `BulkInterrupted` if the database is lost.
    """
    report = BulkReport([target.run_id for target in targets])
    next_at = time.monotonic()
    for number, target in enumerate(targets):
        if rate:
            # Counted from the last run rather than the first, so that a stall is not made up for in a burst.
            off_the_loop(partial(time.sleep, max(next_at - time.monotonic(), 0)))
            next_at = time.monotonic() + 1 / rate
        try:
            run = _apply(engine, action, target, session)
        except DatabaseUnavailable as error:
            how_far = f"Stopped after {number:,} of {len(targets):,} runs. Look at run {target.run_id}, which was next."
            raise BulkInterrupted(f"{str(error).removesuffix('.')}. {how_far}", report) from error
        except OrchestratorError as error:
            report.refused[target.run_id] = str(error)
        except Exception as error:  # a restart runs the flow's own validators and upgrade
            report.refused[target.run_id] = repr(error)
        else:
            report.done.append(target.run_id)
            if isinstance(action, Restart):
                report.restarted_as[target.run_id] = run.id
        if progress:
            progress(number + 1, len(targets))
    return report
