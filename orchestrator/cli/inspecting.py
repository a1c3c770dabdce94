"""The commands that read: `list`, `show`, `history`, `result` and `graph`."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import click

from orchestrator.authoring.definition import CANVAS, Definition
from orchestrator.cli import views
from orchestrator.cli.application import pass_flows
from orchestrator.cli.failures import Failure
from orchestrator.cli.output import json_option, print_json, print_section, print_table, remark, status
from orchestrator.cli.parameters import filter_options, filters_in, timeout_option
from orchestrator.client import reading
from orchestrator.client.reading import Filters
from orchestrator.display.graph import graph_of, mermaid
from orchestrator.display.narration import place_of
from orchestrator.errors import ConfigurationError, DatabaseUnavailable, InvalidInput, SchemaError, UnknownFlow, nearest
from orchestrator.facade import Orchestrator
from orchestrator.snapshots import HistoryEntry

_LATEST = 20


@click.command("list")
@filter_options
@click.option("--group-by", metavar="A,B", help="Count runs by flow, status, step, error or queue.")
@click.option("-n", "--limit", type=click.IntRange(1, 10**9), default=50, show_default=True, help="The most runs.")
@click.option("--after", metavar="ID", help="Go on after this run, the last of the page before.")
@click.option("-q", "--quiet", is_flag=True, help="Print only ids.")
@json_option
@pass_flows
def list_runs(
    flows: Orchestrator, group_by: str | None, limit: int, after: str | None, quiet: bool, as_json: bool, **options: Any
) -> None:
    """List runs, newest first, or count them.

    \b
    Examples:
      orchestrator -A shop list --flow Checkout --status live
      orchestrator -A shop list --status paused --since 12h --group-by step,error
    """
    filters = filters_in(options)
    if group_by is not None:
        if after or quiet:
            raise Failure("--group-by counts runs, so it takes neither --after nor --quiet.")
        _print_groups(flows, [name.strip() for name in group_by.split(",")], filters, as_json)
        return
    found = flows.runs(limit=limit + 1, after=after, **filters)
    page = found[:limit]
    if as_json:
        print_json([run.masked() for run in page])
    elif not page:
        remark_on_no_match(flows, filters)
    elif quiet:
        click.echo("\n".join(run.id for run in page))
    else:
        views.print_runs(page, flows.engine.database.now())
    if len(found) > limit:
        remark(f"There are more. Raise --limit, or add --after {page[-1].id}")


def _print_groups(flows: Orchestrator, names: list[str], filters: Filters, as_json: bool) -> None:
    groups, names = flows.count(names, **filters), list(dict.fromkeys(names))
    if as_json:
        print_json(groups)
    elif groups:
        rows = ([group["count"], *(_group(name, group[name]) for name in names)] for group in groups)
        print_table(["RUNS", *map(str.upper, names)], rows)
    else:
        remark_on_no_match(flows, filters)


def _group(name: str, value: str | None) -> object:
    return status(value) if name == "status" and value else value or "-"


def remark_on_no_match(flows: Orchestrator, filters: Filters) -> None:
    definitions = {definition.name: definition for definition in flows.engine.registry.known()}
    known = {
        "flow": list(definitions),
        "step": [step for definition in definitions.values() for step in definition.steps],
    }
    hints = (nearest(name, names) for kind, names in known.items() if (name := filters.get(kind)) and name not in names)
    remark(f"No run matches.{''.join(hints)}" if filters else "There are no runs.")


@click.command()
@click.argument("run_id", metavar="ID")
@json_option
@pass_flows
def show(flows: Orchestrator, run_id: str, as_json: bool) -> None:
    """Show a run, its state, the end of its history and the traceback of the error that holds it up."""
    run = flows.get(run_id)
    entries = run.masked_history(flows.history(run.id))
    if as_json:
        print_json({**dict(run.masked()), "history": entries})
        return
    definition = flows.engine.registry.find_or_described(reading.load(flows.engine, run.id, state=False))
    views.print_run(run, flows.engine.database.now(), definition.handlers if definition else ())
    if entries:
        cut = f" (the last {_LATEST} of {len(entries):,}; `history` has them all)" if len(entries) > _LATEST else ""
        print_section(f"History{cut}")
        views.print_history(entries[-_LATEST:])
    failure = run.masked().state.get("failure") if run.flow.startswith(CANVAS) else None
    if failure and failure.get("traceback"):  # the failed task may be a member, whose error this history lacks
        print_section("Error", failure["traceback"])
    elif run.error_type:
        _print_tracebacks([entry for entry in entries if entry.error_type == run.error_type][-1:])


@click.command()
@click.argument("run_id", metavar="ID")
@click.option("--tracebacks", is_flag=True, help="Print the traceback of each error too.")
@json_option
@pass_flows
def history(flows: Orchestrator, run_id: str, tracebacks: bool, as_json: bool) -> None:
    """Show a run's attempts, signals and operator actions, oldest first."""
    entries = flows.get(run_id).masked_history(flows.history(run_id))
    if as_json:
        print_json(entries)
        return
    views.print_history(entries)
    if tracebacks:
        _print_tracebacks(entries)


def _print_tracebacks(entries: list[HistoryEntry]) -> None:
    for entry in entries:
        if entry.traceback:
            print_section(f"Error in {place_of(entry)}, attempt {entry.attempt}", entry.traceback)


@click.command()
@click.argument("run_id", metavar="ID")
@timeout_option
@click.option("--json", is_flag=True, expose_value=False, help="The result is JSON with or without this.")
@pass_flows
def result(flows: Orchestrator, run_id: str, timeout: timedelta | None) -> None:
    """Wait for a run and print its result as JSON.

    Exits with 4 if the run failed, 5 if it was cancelled, 6 if it is paused and 7 if it outlasts --timeout.
    """
    views.wait_for_result(flows, run_id, timeout)


@click.command()
@click.argument("flow")
@pass_flows
def graph(flows: Orchestrator, flow: str) -> None:
    """Print the steps of FLOW as a Mermaid flowchart. FLOW is a flow's name or a saved pipeline's id.

    With -A, a flow needs no database. Its jumps are read from its source, so one to a computed name is not drawn.
    """
    click.echo(mermaid(graph_of(_definition(flows, flow))))


def _definition(flows: Orchestrator, name: str) -> Definition:
    if name.startswith("pipeline:"):
        return flows.pipelines.definition(name.removeprefix("pipeline:"))
    try:
        return flows.engine.registry.named(name)
    except (ConfigurationError, DatabaseUnavailable, SchemaError) as error:
        hint = nearest(name, flows.engine.registry.flows)
        raise UnknownFlow(
            f"No flow named {name!r} is registered here.{hint} Pipelines could not be looked up: {error}"
        ) from None
    except UnknownFlow as no_flow:
        try:
            return flows.pipelines.definition(name)
        except (UnknownFlow, InvalidInput):
            raise UnknownFlow(f"{no_flow} No pipeline has that id either.") from None
        except (ConfigurationError, DatabaseUnavailable, SchemaError) as error:
            raise UnknownFlow(f"{no_flow} Pipelines could not be looked up: {error}") from None
