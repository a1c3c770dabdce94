"""An operator's actions on one run or on many. The facade, the command line, the API and the console all use these."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from orchestrator import courier, names, reading, starting
from orchestrator.engine import Engine
from orchestrator.errors import (
    DatabaseUnavailable,
    InvalidInput,
    InvalidTransition,
    OrchestratorError,
    nearest,
)
from orchestrator.machine.decide import decide
from orchestrator.machine.happenings import Cancel, Pause, Resume, Skip
from orchestrator.options import one_of
from orchestrator.reading import Filters, load, not_found, run_id_of, to_filter
from orchestrator.snapshots import Run, snapshot
from orchestrator.targets import RunTarget, target_for
from orchestrator_stores import checkpoints, interventions, pruning, queries
from orchestrator_stores.records import LIVE, RunRow, Status

# Which runs a bulk action takes when the filter names no status.
_STATUSES = {
    "resume": (Status.PAUSED,),
    "pause": (Status.READY, Status.RUNNING, Status.WAITING),
    "skip": (Status.PAUSED,),
    "cancel": LIVE,
    "restart": (Status.FAILED,),
}
ACTIONS = tuple(_STATUSES)
DONE = {"pause": "paused", "resume": "resumed", "skip": "skipped", "cancel": "cancelled", "restart": "restarted"}
_OPTIONS = {"reason": ("pause", "cancel"), "force": ("cancel",), "to_step": ("resume", "restart")}
_PAGE = 500


@dataclass(frozen=True, slots=True)
class Restart:
    by: str | None = None
    step: str | None = None


Action = Pause | Resume | Skip | Cancel | Restart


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


def actor(by: object) -> str | None:
    return None if by is None else names.storable(str(by))[:255] or None


def text(reason: object) -> str | None:
    return names.storable(str(reason)) if reason else None


def action_named(
    name: str, *, by: object = None, reason: object = None, force: bool = False, to_step: str | None = None
) -> Action:
    """The action of this name. Raises `InvalidInput` for an option that it does not take."""
    one_of(name, ACTIONS, "The action", InvalidInput)
    for option, value in {"reason": reason, "force": force, "to_step": to_step}.items():
        if value and name not in _OPTIONS[option]:
            raise InvalidInput(f"{option} goes with {' or '.join(_OPTIONS[option])}, not with {name}.")
    actions: dict[str, Action] = {
        "pause": Pause(actor(by), text(reason)),
        "resume": Resume(actor(by), to_step),
        "skip": Skip(actor(by)),
        "cancel": Cancel(actor(by), text(reason), force),
        "restart": Restart(actor(by), to_step),
    }
    return actions[name]


# Choosing.


def available(engine: Engine, run: RunRow) -> list[str]:
    """The names of the actions that the state machine would accept for this run, be it only by force or at a step."""
    if run.status.ended:
        return ["restart"]
    now, plan = engine.database.estimate(), engine.registry.plan(run)
    trials: dict[str, Pause | Resume | Skip] = {"resume": Resume(), "pause": Pause(), "skip": Skip()}
    if run.request:  # a second request to pause would change nothing
        del trials["pause"]
    accepted = []
    for name, action in trials.items():
        try:
            decide(run, action, now, engine.rules, plan)
        except InvalidTransition:
            continue
        accepted.append(name)
    return [*accepted, "cancel"]


def usual_statuses(action: str, step: str | None = None) -> tuple[Status, ...]:
    """The statuses that a bulk action takes when its filter names none. `step` is the filter's."""
    if action == "skip" and step:
        return (Status.READY, Status.WAITING, Status.PAUSED)
    return _STATUSES[action]


def select(engine: Engine, action: str, given: Filters) -> list[RunTarget]:
    """The targets of an action on all the runs that match a filter, oldest first."""
    which = to_filter(engine, given)
    if not which.where():
        raise InvalidInput(f"Name the runs to {action} with a filter, such as flow, step, error or status.")
    which = replace(which, statuses=which.statuses or usual_statuses(action, which.step))
    newest_first = [target for page in _pages(engine, which) for target in select_among(engine, action, page, which)]
    return newest_first[::-1]


def _pages(engine: Engine, which: queries.Filter) -> Iterator[list[RunRow]]:
    after = None
    while True:
        with engine.database.connect() as connection:
            page = queries.page(connection, which, _PAGE, after, state=False)
        yield page
        if len(page) < _PAGE:
            return
        after = page[-1].id


def select_among(
    engine: Engine, action: str, runs: Sequence[RunRow], which: queries.Filter | None = None
) -> list[RunTarget]:
    """The targets of a bulk action on these runs. `which` is the filter that found them, if one did.

    A restart leaves out runs that were restarted before, so that the same command twice does not do the work twice.
    It takes children only if the filter names their parent, which has otherwise dealt with them.
    """
    ids = [run.id for run in runs]
    with engine.database.connect() as connection:
        last_entries = interventions.last_entry_ids(connection, ids)
        if action == "restart":
            restarted = interventions.restarted(connection, ids)
            runs = [run for run in runs if run.id not in restarted]
            if which is None or which.parent_id is None:
                runs = [run for run in runs if run.parent_id is None]
    return [target_for(action, run, last_entries.get(run.id, 0), which) for run in runs]


# Acting.


def perform(engine: Engine, action: Action, target: RunTarget) -> Run:
    """Act on a run if it is still as the target says. Returns the run afterwards, or the new run of a restart."""
    run = _apply(engine, action, target)
    if isinstance(action, Restart):
        return snapshot(run)
    return reading.snapshots(engine, [load(engine, run.id)])[0]


def _apply(engine: Engine, action: Action, target: RunTarget) -> RunRow:
    run_id = run_id_of(target.run_id)
    if isinstance(action, Restart):
        return _restart(engine, action, target)
    if isinstance(action, Resume) and action.step is not None:
        action = replace(action, step=_step_named(engine, run_id, action.step))
    engine.database.now()
    with engine.database.transaction() as connection:
        run = checkpoints.lock(connection, run_id)
        if run is None:
            raise not_found(run_id)
        target.check(connection, run)
        transition = courier.move(engine, connection, run, action)
    courier.dispatch(engine, transition)
    return transition.run


def _restart(engine: Engine, action: Restart, target: RunTarget) -> RunRow:
    run = load(engine, target.run_id, state=False)
    with engine.database.connect() as connection:
        once = target.last_entry is not None and not interventions.restarted(connection, [run.id])
        target.check(connection, run)
    return starting.restart(engine, run.id, action.step, action.by, once=once)


def _step_named(engine: Engine, run_id: str, step: str) -> str:
    """The present name of a step that the run may go to."""
    run = load(engine, run_id, state=False)
    plan = engine.registry.find(run) or engine.registry.named(run.flow)
    spec = plan.find(step)
    if spec is None or spec.name == plan.finalizer:
        raise InvalidTransition(f"{run.flow} has no step {step!r}.{nearest(step, plan.targets)}")
    return spec.name


def perform_many(
    engine: Engine,
    action: Action,
    targets: Sequence[RunTarget],
    rate: float | None = None,
    progress: Callable[[int, int], Any] | None = None,
) -> BulkReport:
    """Act on each target in turn, at most `rate` a second. A refusal stops none of the others.

    Raises `BulkInterrupted` if the database is lost.
    """
    report = BulkReport([target.run_id for target in targets])
    next_at = time.monotonic()
    for number, target in enumerate(targets):
        if rate:
            # Counted from the last run rather than the first, so that a stall is not made up for in a burst.
            time.sleep(max(next_at - time.monotonic(), 0))
            next_at = time.monotonic() + 1 / rate
        try:
            run = _apply(engine, action, target)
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


def bulk(
    engine: Engine,
    action: str,
    given: Filters,
    *,
    dry_run: bool,
    rate: float | None,
    progress: Callable[[int, int], Any] | None,
    **options: Any,
) -> BulkReport:
    """Choose runs by a filter and act on them at once. `options` are those of `action_named`."""
    chosen = action_named(action, **options)
    if rate is not None and not (isinstance(rate, int | float) and rate > 0):
        raise InvalidInput(f"rate is in runs a second and must be above 0, not {rate!r}.")
    targets = select(engine, action, given)
    if dry_run:
        return BulkReport([target.run_id for target in targets])
    return perform_many(engine, chosen, targets, rate, progress)


def resumption(engine: Engine, run_id: Any, step: str | None, by: object) -> Resume:
    return Resume(actor(by), step)


def act(
    engine: Engine, run_id: Any, action: Any, visit: int | None = None, still: queries.Filter | None = None
) -> None:
    _apply(engine, action, RunTarget(run_id, visit, filter=still))


def prune(engine: Engine, age: float, dry_run: bool) -> int:
    database = engine.database
    before = database.now() - timedelta(seconds=age)
    if dry_run:
        return pruning.count(database, before)
    pruning.prune_events(database, min(before, database.now() - timedelta(seconds=engine.settings.keep_events)))
    return pruning.prune(database, before)
