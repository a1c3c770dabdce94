"""`watch`: a run's stream, one line for each update."""

from __future__ import annotations

from datetime import timedelta

import click

from orchestrator.cli import views
from orchestrator.cli.application import pass_flows
from orchestrator.cli.failures import Exit, Failure
from orchestrator.cli.output import remark, to_json
from orchestrator.cli.parameters import timeout_option
from orchestrator.display.text import counted, line
from orchestrator.facade import Orchestrator
from orchestrator.snapshots import RunUpdate


@click.command()
@click.argument("run_id", metavar="ID")
@click.option("--after", metavar="CURSOR", help="Go on after the update with this cursor.")
@timeout_option
@click.option("--json", "as_json", is_flag=True, help="Print each update as one line of JSON.")
@pass_flows
def watch(flows: Orchestrator, run_id: str, after: str | None, timeout: timedelta | None, as_json: bool) -> None:
    """Print what a run emits, and its steps, retries and pauses, from its beginning to its end.

    Exits with 4 if the run failed, 5 if it was cancelled and 7 if it outlasts --timeout. Ctrl-C leaves the run going.
    """
    try:
        for update in flows.watch(run_id, after, timeout):
            click.echo(to_json(update._asdict(), indent=None) if as_json else _text(update))
            after = update.cursor
    except TimeoutError as error:
        raise Failure(f"{error} {_how_to_go_on(after)}", Exit.NOT_ENDED) from None
    except KeyboardInterrupt:
        remark(f"Stopped watching. The run is not affected. {_how_to_go_on(after)}")
        raise click.exceptions.Exit(Exit.INTERRUPTED) from None
    views.fail_unless_finished(flows.get(run_id))


def _how_to_go_on(cursor: str | None) -> str:
    return f"To go on from here, add --after {cursor}" if cursor else ""


def _text(update: RunUpdate) -> str:
    value = update.value
    if update.kind == "emit":  # as JSON, which keeps its spaces and puts it on one line
        detail = to_json(value, indent=None)
    elif update.kind == "step":
        detail = f"visit {value['visit']}"
    elif update.kind == "retry":
        detail = value["outcome"]
        if value["void"]:
            detail += f", which voids the last {counted(value['void'], 'item')}"
    else:
        detail = line(": ".join(filter(None, (value.get("status"), value["reason"]))))
    return f"{update.kind:6}  {line(update.step)}  {detail}".rstrip()
