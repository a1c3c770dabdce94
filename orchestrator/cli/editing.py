"""The commands that change what is stored of a run: `patch` and `erase`."""

from __future__ import annotations

from functools import partial

import click

from orchestrator.cli.application import pass_flows
from orchestrator.cli.failures import Exit, Failure
from orchestrator.cli.operating import by_option
from orchestrator.cli.output import attended, confirm, json_option, print_json, remark
from orchestrator.cli.parameters import hero_pair
from orchestrator.cli.sending import values_argument
from orchestrator.cli.values import Values
from orchestrator.client import patching, reading
from orchestrator.display.text import counted
from orchestrator.errors import InvalidTransition
from orchestrator.facade import Orchestrator


@click.command()
@click.argument("run_id", metavar="ID")
@values_argument
@by_option
@json_option
@pass_flows
def patch(flows: Orchestrator, run_id: str, values: tuple[str, ...], by: str | None, as_json: bool) -> None:
    """Change fields of a run that is not running, and print their new values. The flow validates them.

    \b
    Example:
      orchestrator -A shop patch ID email=new@example.com
    """
    given, run = Values(values), flows.get(run_id)
    if patching.has_fields(flows.engine, reading.load(flows.engine, run.id, state=False)):
        changes = given.as_fields(flows.engine.registry.named(run.flow), run.state)
    else:
        changes = given.as_state()
    if not changes:
        raise Failure("Name the fields to change, as in email=new@example.com.")
    patched = flows.patch(run.id, changes, by=by).masked()
    print_json(patched if as_json else {name: patched.state.get(name) for name in changes})
    if not as_json:
        remark(f"Patched run {run.id}. It is {patched.status} at {patched.step}.")


@click.command()
@click.argument("run_id", metavar="[ID]", required=False)
@click.option("--hero", type=hero_pair, metavar="TYPE:ID", help="Runs of this hero, as `show` prints it.")
@click.option("--key", help="Runs started with this key, of any flow.")
@click.option("--force", is_flag=True, help="Erase live runs too, without their hooks or compensations.")
@click.option("--dry-run", is_flag=True, help="Count them, and delete nothing.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first. Only a terminal is asked.")
@json_option
@pass_flows
def erase(
    flows: Orchestrator,
    run_id: str | None,
    hero: tuple[str, str] | None,
    key: str | None,
    force: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete runs with their children, restarts, history, signals, streams and keyed events.

    \b
    Example:
      orchestrator -A shop erase --hero Customer:7 --dry-run
    """
    if (run_id is None) == (hero is None and key is None):
        raise Failure("Name the runs to erase either by an id, or by --hero or --key.")
    if run_id is not None:
        flows.get(run_id)  # a mistyped id must not pass for an erasure
    call = partial(flows.erase, run_id, hero=hero, key=key, force=force)
    try:
        number = call(dry_run=True)
        if number and not dry_run:
            if attended() and not yes:
                confirm(f"Erase {counted(number, 'run')}? This cannot be undone.")
            number = call()
    except InvalidTransition as error:
        raise Failure(str(error).replace("pass force=True", "add --force"), Exit.REFUSED) from None
    if as_json:
        print_json({"dry_run": dry_run, "runs": number})
    elif number:
        remark(f"{'Would erase' if dry_run else 'Erased'} {counted(number, 'run')}.")
    else:
        remark("No run matches, so nothing was erased.")
