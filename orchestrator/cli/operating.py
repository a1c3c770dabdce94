"""`pause`, `resume`, `skip`, `cancel`, `restart` and `wake`: on runs named by id, or on all that match a filter."""

from __future__ import annotations

import getpass
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click
from rich import progress as bars

from orchestrator.cli import views
from orchestrator.cli.application import current_flows
from orchestrator.cli.failures import Exit, Failure
from orchestrator.cli.inspecting import remark_on_no_match
from orchestrator.cli.output import attended, confirm, console, json_option, print_json, remark
from orchestrator.cli.parameters import filter_options, filters_in, per_second
from orchestrator.client import actions, bulk_actions
from orchestrator.client.bulk_actions import BulkReport
from orchestrator.client.reading import Filters
from orchestrator.client.targets import RunTarget
from orchestrator.display.text import counted
from orchestrator.errors import RunNotFound
from orchestrator.facade import Orchestrator
from orchestrator.snapshots import Run

_FINAL = ("skip", "cancel", "restart", "wake")
_PREVIEW = 20


def _find(flows: Orchestrator, ids: Iterable[str]) -> tuple[list[str], dict[str, str]]:
    """The ids that name a run, and why each other one is refused."""
    flows.engine.database.check_schema()
    found, unknown = [], {}
    for run_id in dict.fromkeys(text.strip().lower() for text in ids):
        try:
            found.append(flows.get(run_id).id)
        except RunNotFound as error:
            unknown[run_id] = str(error)
    return found, unknown


def _perform(
    flows: Orchestrator, name: str, options: dict[str, Any], targets: Sequence[RunTarget], rate: float | None
) -> BulkReport:
    """Shows a bar in a terminal; and, if the work is interrupted, how far it came."""
    action, screen = actions.action_named(name, **options), console(stderr=True)
    columns = (bars.TextColumn(name), bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn())
    hidden = len(targets) < 2 or not screen.is_terminal
    with bars.Progress(*columns, console=screen, transient=True, redirect_stdout=False, disable=hidden) as bar:
        task = bar.add_task(name, total=len(targets))
        try:
            return bulk_actions.perform_many(flows.engine, action, targets, rate, lambda *_: bar.advance(task))
        except KeyboardInterrupt:
            bar.stop()
            if done := int(bar.tasks[0].completed):
                remark(f"Stopped after {done:,} of {counted(len(targets), 'run')}.")
            raise


def _report(
    flows: Orchestrator, action: str, report: BulkReport, runs: list[Run], filters: Filters, dry_run: bool
) -> None:
    if runs:
        views.print_runs(runs, flows.engine.database.now())
    for run_id, why in report.refused.items():
        remark(f"Error: {why}" if run_id in why else f"Error: Run {run_id}: {why}")
    matched = counted(len(report.matched), "run")
    if not report.matched:
        if filters:
            remark_on_no_match(flows, filters)
    elif dry_run:
        more = f" The oldest {len(runs)} are shown; --json names them all." if len(runs) < len(report.matched) else ""
        remark(f"Would {action} {matched}.{more}" if filters else f"Would try to {action} {matched}.")
    elif report.done or filters:
        refused = f" {len(report.refused):,} refused." if report.refused else ""
        remark(f"{actions.DONE[action].capitalize()} {counted(len(report.done), 'run')}.{refused}")


def login_name() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None


by_option = click.option(
    "--by", default=login_name, metavar="NAME", help="Who the history names. By default your login."
)


def _command(action: str, summary: str, usual: str, *own: Callable[[Any], Any]) -> click.Command:
    @click.argument("ids", nargs=-1, metavar="[ID]...")
    @filter_options
    @click.option("--dry-run", is_flag=True, help="Show the runs, and change nothing.")
    @click.option("--rate", type=per_second, metavar="N[/s|/m|/h]", help="At most this many runs in that time.")
    @by_option
    @click.option("-y", "--yes", is_flag=True, hidden=action not in _FINAL, help="Do not ask first, in a terminal.")
    @json_option
    def command(
        ids: tuple[str, ...], dry_run: bool, rate: float | None, yes: bool, as_json: bool, **given: Any
    ) -> None:
        options = {name: given.pop(name) for name in given.keys() & {"by", "reason", "force", "to_step"}}
        filters = filters_in(given)
        if ids and filters:
            hint = " To go to a step, use --to-step." if "to_step" in options and "step" in filters else ""
            raise Failure(f"Give ids or filters, not both.{hint}")
        if not ids and not filters:
            raise Failure(f"Name the runs to {action}: give ids, or a filter such as --flow, --step or --error.")
        flows = current_flows()
        # An id names the run as it is when its turn comes. A filter names the runs that match now, and no later ones.
        found, unknown = _find(flows, ids)
        targets = bulk_actions.select(flows.engine, action, filters) if filters else list(map(RunTarget, found))
        if dry_run:
            report = BulkReport([target.run_id for target in targets])
            shown = found or report.matched[:_PREVIEW]
        else:
            if filters and targets and action in _FINAL and not yes and attended():
                confirm(f"{action.capitalize()} {counted(len(targets), 'run')}? This cannot be undone.")
            report = _perform(flows, action, options, targets, rate)
            shown = [report.restarted_as.get(run_id, run_id) for run_id in report.done if ids]
        report.refused.update(unknown)
        runs = [flows.get(run_id) for run_id in shown]
        if as_json:
            outcome = {"dry_run": dry_run, "matched": report.matched, "done": report.done, "refused": report.refused}
            print_json({**outcome, "runs": [run.masked() for run in runs]} if ids else outcome)
        else:
            _report(flows, action, report, runs, filters, dry_run)
            for run_id in report.restarted_as if ids else ():
                old = flows.get(run_id)
                if old.parent_id:
                    remark(f"Run {old.id} is a child, and its parent does not hear of this. Its root is {old.root_id}.")
        if report.refused:
            raise click.exceptions.Exit(Exit.REFUSED)

    for option in own:
        option(command)
    text = (
        f"{summary}\n\nName runs by id, or by filters. Without --status, filters take {usual}. Exits with 1 if any "
        f"run was refused.\n\n\b\nExample:\n  orchestrator -A shop {action} --flow Checkout --since 12h --dry-run"
    )
    return click.command(action, help=text)(command)


_reason = click.option("--reason", help="Why, for the run and its history.")
_force = click.option("--force", is_flag=True, help="End at once, without hooks or compensations.")
_to_step = click.option("--to-step", metavar="NAME", help="Go on at this step.")

pause = _command(
    "pause", "Hold runs, once a running attempt has ended. No due time moves.", "those that are going", _reason
)
resume = _command("resume", "Let paused runs go on, with a fresh retry budget.", "paused runs", _to_step)
skip = _command(
    "skip",
    "Move runs past the step or hook that they are at.",
    "paused runs, and with --step also those that are ready or waiting",
)
cancel = _command("cancel", "End runs and their children, after their compensations.", "live runs", _reason, _force)
restart = _command(
    "restart",
    "Make new runs from ended ones, at their last step and with their last state.",
    "failed runs; never children, nor runs that were restarted before",
    _to_step,
)
wake = _command("wake", "Make due now what a delay, a retry's wait or `ctx.stay` holds back.", "ready runs")
