"""The commands that put something in: `start`, `signal`, `ask` and `publish`."""

from __future__ import annotations

import pkgutil
from datetime import datetime, timedelta
from typing import Any

import click

from orchestrator.cli import views
from orchestrator.cli.application import importing, pass_flows
from orchestrator.cli.failures import Exit, Failure
from orchestrator.cli.operating import login_name
from orchestrator.cli.output import json_option, print_json, remark
from orchestrator.cli.parameters import duration, duration_or_time, hero_pair, seconds_or_duration, timeout_option
from orchestrator.cli.values import Values
from orchestrator.client import asking, browsing, reading
from orchestrator.client.starting import POLICIES
from orchestrator.errors import DuplicateRun, Rejected, UnknownFlow, nearest
from orchestrator.facade import Orchestrator
from orchestrator.runtime import stalls
from orchestrator.snapshots import Run

values_argument = click.argument("values", nargs=-1, metavar="[NAME=VALUE | JSON | @FILE | -]...")
_dedupe_option = click.option("--dedupe", metavar="TOKEN", help="Send nothing if this token has been sent before.")


@click.command()
@click.argument("name", metavar="FLOW")
@values_argument
@click.option("--key", help="Allow one live run of this flow with this key.")
@click.option(
    "--hero",
    type=hero_pair,
    metavar="TYPE:ID",
    help="The same for a hero. Name a model by its import path, as in shop.models.Order:42.",
)
@click.option("--on-duplicate", type=click.Choice(POLICIES), default="reject", show_default=True)
@click.option("--dedupe", metavar="TOKEN", help="Start nothing if this token has started a run before: print that run.")
@click.option("--context", multiple=True, metavar="NAME=VALUE", help="An entry of ctx.context. Repeat it for more.")
@click.option("--delay", type=duration_or_time, metavar="WHEN", help="Begin after a duration (15m), or at a time.")
@click.option(
    "--debounce",
    type=duration,
    metavar="DURATION",
    help="Starts with this key or hero make one run, which begins once they have stopped for this long.",
)
@click.option("--max-wait", type=duration, metavar="DURATION", help="With --debounce, begin at the latest after this.")
@click.option("--queue", help="The Celery queue for steps that name none.")
@click.option("--priority", type=click.IntRange(0, 255), help="The Celery priority of its messages.")
@click.option("--fair-key", help="Runs that wait on one queue take turns by this key, such as a tenant.")
@click.option("--wait", is_flag=True, help="Wait for the run, and print its result as `result` does.")
@timeout_option
@json_option
@pass_flows
def start(
    flows: Orchestrator,
    name: str,
    values: tuple[str, ...],
    hero: tuple[str, str] | None,
    context: tuple[str, ...],
    delay: timedelta | datetime | None,
    wait: bool,
    timeout: timedelta | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Start a run of a registered flow or a saved pipeline, and print its id.

    \b
    Example:
      orchestrator -A shop start Checkout order_id=42 --key order-42 --wait
    """
    if timeout is not None and not wait:
        raise Failure("--timeout goes with --wait. A step's own timeout is set in its @step.")
    if options["max_wait"] is not None and options["debounce"] is None:
        raise Failure("--max-wait goes with --debounce. To limit --wait, use --timeout.")
    options |= {"hero": hero and _hero(*hero), "context": Values(context).as_inputs() or None, "delay": delay}
    try:
        run = _start(flows, name, Values(values), options)
    except DuplicateRun as error:
        rival = f": {error.run.id}"
        remedy = "Add --on-duplicate ignore, replace or allow if that is expected."
        raise Failure(f"{name} already has a live run for this hero or key{rival}. {remedy}", Exit.REFUSED) from None
    if wait:
        remark(f"Waiting for run {run.id}")
    elif as_json:
        print_json(flows.get(run.id).masked())
    else:
        click.echo(run.id)
    if why := stalls.unserved(flows.engine, run.queue, stalls.live_workers(flows.engine)):
        remark(f"The run is saved. {why}")
    if wait:
        views.wait_for_result(flows, run.id, timeout)


def _start(flows: Orchestrator, name: str, values: Values, options: dict[str, Any]) -> Run:
    if definition := flows.engine.registry.get(name):
        return flows.start(name, state=values.as_fields(definition), **options)
    known = [definition.name for definition in flows.engine.registry.known()]
    saved, pipeline = browsing.pipeline_ids(flows.engine), name.removeprefix("pipeline:")
    if pipeline in saved:
        return flows.pipelines.start(pipeline, values.as_pipeline_inputs(), **options)
    hint = nearest(name, [*known, *saved]) or " Name the application that registers it with -A."
    raise UnknownFlow(f"There is no flow or pipeline named {name!r}.{hint}")


def _hero(kind: str, identifier: str) -> tuple[Any, str]:
    if "." not in kind:
        return kind, identifier
    with importing(f"the hero's model {kind}"):
        return pkgutil.resolve_name(kind), identifier


@click.command()
@click.argument("run_id", metavar="ID")
@click.argument("name")
@values_argument
@_dedupe_option
@click.option("--visit", type=click.IntRange(1), metavar="N", help="Only if the run is still at this visit.")
@json_option
@pass_flows
def signal(
    flows: Orchestrator,
    run_id: str,
    name: str,
    values: tuple[str, ...],
    dedupe: str | None,
    visit: int | None,
    as_json: bool,
) -> None:
    """Send a signal to one run. It is stored, so it may come before its step.

    \b
    Examples:
      orchestrator -A shop signal ID approval ok=true note='Looks fine'
      orchestrator -A shop signal ID approval @verdict.json --dedupe ticket-7
    """
    payload = _payload(flows, run_id, name, Values(values))
    sent = flows.signal(run_id, name, payload, dedupe=dedupe, visit=visit, by=login_name())
    _report(sent, f"Sent {name!r} to run {run_id}.", as_json)


@click.command()
@click.argument("run_id", metavar="ID")
@click.argument("name")
@values_argument
@click.option("--dedupe", metavar="TOKEN", help="If this token has been sent before, send nothing: print its reply.")
@click.option(
    "--timeout",
    type=seconds_or_duration,
    default=f"{asking.TIMEOUT:g}s",
    show_default=True,
    metavar="DURATION",
    help="Stop waiting after this long. The signal is kept.",
)
@click.option("--json", is_flag=True, expose_value=False, help="The reply is JSON with or without this.")
@pass_flows
def ask(
    flows: Orchestrator, run_id: str, name: str, values: tuple[str, ...], dedupe: str | None, timeout: timedelta
) -> None:
    """Send a signal to one run, wait for its handler or step, and print the reply as JSON.

    Exits with 1 if the signal is rejected or the run never takes it, and with 7 if there is no reply in time.

    \b
    Example:
      orchestrator -A shop ask ID move country=ES --dedupe ticket-7
    """
    payload = _payload(flows, run_id, name, Values(values))
    try:
        reply = flows.ask(run_id, name, payload, timeout=timeout, dedupe=dedupe, by=login_name())
    except Rejected as error:
        raise Failure(f"Rejected: {asking.masked(flows.engine, run_id, str(error))}", Exit.REFUSED) from None
    except TimeoutError as error:
        raise Failure(error, Exit.NOT_ENDED) from None
    print_json(asking.masked(flows.engine, run_id, reply))


def _payload(flows: Orchestrator, run_id: str, name: str, given: Values) -> Any:
    definition = flows.engine.registry.find_or_described(reading.load(flows.engine, run_id, state=False))
    awaited = definition.signals.get(name) if definition else None
    return given.as_payload(awaited)


@click.command()
@click.argument("name")
@values_argument
@click.option("--key", help="Reach the runs that wait for this key.")
@_dedupe_option
@json_option
@pass_flows
def publish(
    flows: Orchestrator, name: str, values: tuple[str, ...], key: str | None, dedupe: str | None, as_json: bool
) -> None:
    """Send an event to every run that waits for it.

    \b
    Example:
      orchestrator -A shop publish payment.settled amount=1990 --key ch_42
    """
    events = {event.name: event for flow in flows.engine.registry.known() for event in flow.events}
    payload = Values(values).as_payload(events.get(name))
    _report(flows.publish(name, payload, key=key, dedupe=dedupe), f"Published {name!r}.", as_json)
    if name not in events:
        remark(f"No flow that is registered here waits for it.{nearest(name, events)}")


def _report(sent: bool, success: str, as_json: bool) -> None:
    if as_json:
        print_json({"sent": sent})
    else:
        remark(success if sent else "Nothing was sent: this --dedupe has been sent before.")
