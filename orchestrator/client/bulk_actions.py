"""Chooses many runs for one action, and acts on each in turn."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from orchestrator.client.actions import STATUSES, Action, Restart, apply, can_wake
from orchestrator.client.reading import Filters, to_filter
from orchestrator.client.targets import RunTarget, target_for
from orchestrator.errors import InvalidInput
from orchestrator.runtime.engine import Engine
from orchestrator.runtime.transactions import viewing
from orchestrator_stores.application.callers import off_the_loop
from orchestrator_stores.enums import Status
from orchestrator_stores.errors import DatabaseUnavailable, OrchestratorError
from orchestrator_stores.records import RunRow
from orchestrator_stores.runs import interventions, queries

_PAGE = 500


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


def usual_statuses(action: str, step: str | None = None) -> tuple[Status, ...]:
    """The statuses that a bulk action takes when its filter names none. `step` is the filter's."""
    if action == "skip" and step:
        return (Status.READY, Status.WAITING, Status.PAUSED)
    return STATUSES[action]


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
            run = apply(engine, action, target, session)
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
