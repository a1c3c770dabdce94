"""The commands that look after the database: `repair`, `prune`, `dump` and `migrate`."""

from __future__ import annotations

from datetime import timedelta

import click

from orchestrator.cli.application import current_flows, pass_flows
from orchestrator.cli.failures import Exit, Failure
from orchestrator.cli.output import attended, cell, confirm, json_option, print_json, print_table, remark
from orchestrator.cli.parameters import duration
from orchestrator.client import admin
from orchestrator.display.text import counted
from orchestrator.facade import Orchestrator
from orchestrator.maintenance.repair import LISTED_RUNS, RepairReport


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
@click.option("--all", "every_run", is_flag=True, help="List every run, in place of one line for each cause.")
@json_option
@pass_flows
def repair(flows: Orchestrator, dry_run: bool, every_run: bool, as_json: bool) -> None:
    """Send due runs again and recover lost attempts, now. Workers do the same by themselves, a little later.

    It is harmless to runs that are doing well. Exits with 1 if a run needs something that only you can do.
    """
    report = flows.repair(dry_run, limit=None if every_run else LISTED_RUNS)
    if as_json:
        print_json(report)
    elif report.causes:
        _print_findings(report, every_run)
        needs = f" {counted(report.unfixable_runs, 'run')} cannot go on without you." if report.unfixable_runs else ""
        remark(f"{'Would repair' if dry_run else 'Repaired'} {counted(report.repaired_runs, 'run')}.{needs}")
    else:
        remark("Nothing needs repair.")
    if report.unfixable_runs:
        raise click.exceptions.Exit(Exit.REFUSED)


def _print_findings(report: RepairReport, every_run: bool) -> None:
    if every_run:
        findings = [*report.repaired, *report.unfixable]
        rows = ((each.run_id, each.flow, each.step, each.action, each.why) for each in findings)
        print_table(("RUN", "FLOW", "STEP", "ACTION", "WHY"), rows)
    else:
        causes = (
            (f"{each.runs:,}", each.flow, each.step, each.action, each.run_id, each.why) for each in report.causes
        )
        print_table(("RUNS", "FLOW", "STEP", "ACTION", "EXAMPLE", "WHY"), causes)


@click.command()
@click.option("--older-than", type=duration, required=True, metavar="DURATION", help="As in 30d.")
@click.option("--dry-run", is_flag=True, help="Count them, and delete nothing.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first. Only a terminal is asked.")
@json_option
@pass_flows
def prune(flows: Orchestrator, older_than: timedelta, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Delete runs that ended at least this long ago, with their history. Live runs and their children stay."""
    which = f"that ended before {cell(flows.engine.database.now() - older_than)}"
    old = flows.prune(older_than, dry_run=True) if attended() and not (dry_run or yes) else 0
    if old:
        confirm(f"Delete {counted(old, 'run')} {which}?")
    number = flows.prune(older_than, dry_run=dry_run)
    if as_json:
        print_json({"dry_run": dry_run, "runs": number})
    else:
        remark(f"{'Would delete' if dry_run else 'Deleted'} {counted(number, 'run')} {which}.")


@click.command()
@click.option("-n", "--limit", type=click.IntRange(0, 10**9), default=1000, show_default=True, help="The most runs.")
@click.option("--json", is_flag=True, expose_value=False, help="It is JSON with or without this.")
@pass_flows
def dump(flows: Orchestrator, limit: int) -> None:
    """Print definitions, schedules, workers, counts and the newest live runs as JSON. It holds no run's state."""
    print_json(flows.dump(limit))


@click.command()
@click.option("--sql", is_flag=True, help="Print the statements that create the tables, without connecting.")
@click.option("--from", "since", metavar="REVISION", help="With --sql, print the upgrade from this schema revision.")
def migrate(sql: bool, since: str | None) -> None:
    """Create or upgrade the tables. Safe to repeat, and from several processes at once."""
    if since is not None and not sql:
        raise Failure("--from goes with --sql. Without both, the revision is read from the database.")
    flows = current_flows(create=not sql)
    if sql:
        click.echo(admin.ddl(flows.engine, since), nl=False)
        return
    flows.migrate()
    remark(f"The database at {flows.engine.database} is up to date.")
