"""`run`: one flow or pipeline from a file, to its end, without servers."""

from __future__ import annotations

import contextlib
import inspect
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from types import ModuleType
from typing import cast

import click

from orchestrator.authoring.flow import Flow
from orchestrator.authoring.options import Event
from orchestrator.authoring.steps import Step
from orchestrator.cli import views
from orchestrator.cli.application import import_file, importing, named_flows, orchestrators_in
from orchestrator.cli.failures import Exit, Failure
from orchestrator.cli.output import ProgressLines, remark
from orchestrator.cli.parameters import timeout_option
from orchestrator.cli.sandbox import sandbox
from orchestrator.cli.sending import values_argument
from orchestrator.cli.values import Values
from orchestrator.client import reading
from orchestrator.display.narration import Narrator
from orchestrator.display.text import counted, safe
from orchestrator.errors import DefinitionError, StaleSignal, nearest
from orchestrator.facade import Orchestrator
from orchestrator.snapshots import Run
from orchestrator_stores.enums import Status
from orchestrator_tasks import celery_internals

_PIPELINES = (".yaml", ".yml")
_GOING = (Status.READY, Status.RUNNING, Status.WAITING)
_SOON = timedelta(minutes=1)
_Answers = list[tuple[str, Values]]


@click.command()
@click.argument("target", metavar="FILE[:FLOW]")
@values_argument
@click.option("--database", metavar="URL|FILE", help="Keep the run in this database, not in a temporary one.")
@click.option(
    "--signal",
    "signals",
    multiple=True,
    metavar="NAME[=JSON]",
    help="Send this signal or event once a step waits for it. Repeat it for more.",
)
@click.option("-c", "--concurrency", type=click.IntRange(1, 1000), default=4, show_default=True, help="Steps at once.")
@timeout_option
@click.option("-q", "--quiet", is_flag=True, help="Print no progress.")
@click.option("--json", is_flag=True, expose_value=False, help="The result is JSON with or without this.")
def run(
    target: str,
    values: tuple[str, ...],
    database: str | None,
    signals: tuple[str, ...],
    concurrency: int,
    timeout: timedelta | None,
    quiet: bool,
) -> None:
    """Run one flow or YAML pipeline to its end, on an embedded worker. Its steps really run.

    Progress goes to stderr, and the result to stdout as JSON. Exits with 4 if the run failed, 5 if it was
    cancelled, 6 if it paused and 7 if it has not ended.

    \b
    Examples:
      orchestrator run checkout.py order_id=42
      orchestrator run shop/flows.py:Refund order_id=42 --signal approval='{"ok": true}'
      orchestrator run greet.yaml name=world
    """
    given = Values(values)
    answers = [(name, Values([text] if text else [])) for name, _, text in (each.partition("=") for each in signals)]
    originals, start = _prepare(target, given)
    lines = ProgressLines(quiet=quiet)
    narrator = Narrator(lines.say)
    # What steps print must not mix with the result.
    with contextlib.redirect_stdout(sys.stderr), sandbox(originals, database) as flows:
        flows.engine.observers.append(narrator)
        if earlier := flows.count(status=_GOING)[0]["count"]:
            remark(f"This database has {counted(earlier, 'unfinished run')}, which will go on too.")
        run_id = start(flows).id
        definition = flows.engine.registry.find(reading.load(flows.engine, run_id, state=False))
        lines.begin(definition.steps if definition else ())
        narrator.run_id = run_id
        if database and not quiet:
            remark(f"Run {run_id} is kept in {flows.engine.database}")
        with flows.worker(concurrency):
            try:
                _wait(flows, run_id, answers, timeout, alone=database is None)
            except KeyboardInterrupt:
                remark("Stopping once the running steps have ended.")
                raise
        final = flows.get(run_id)
    for name, _ in answers:
        remark(f"--signal {name} was not sent: no step waited for it.")
    if final.status is not Status.FINISHED and narrator.traceback and not quiet:
        click.echo(safe(narrator.traceback).rstrip(), err=True)
    views.print_result(final)


def _prepare(target: str, given: Values) -> tuple[list[Orchestrator], Callable[[Orchestrator], Run]]:
    """The Orchestrators that the file's steps may call, and how to start it in another."""
    location, _, name = (target, "", "") if Path(target).exists() or ":" not in target else target.rpartition(":")
    path = Path(location)
    if not path.is_file():
        raise Failure(f"There is no file {location!r}. To start a registered flow on your workers, use `start`.")
    originals = list(filter(None, [named_flows()]))
    if path.suffix.lower() in _PIPELINES and not name:
        return originals, lambda flows: _start_pipeline(flows, path, given)
    if path.suffix != ".py":
        raise Failure(f"Cannot run {target}. Give FILE.py, FILE.py:Flow or FILE.yaml.")
    apps = celery_internals.active_apps()
    with importing(path):
        module = import_file(path)
    made = (vars(app).get("flows") for app in celery_internals.active_apps() - apps)
    originals += [*orchestrators_in(module), *(each for each in made if isinstance(each, Orchestrator))]
    return list(dict.fromkeys(originals)), lambda flows: _start_flow(flows, module, name, given)


def _start_pipeline(flows: Orchestrator, path: Path, given: Values) -> Run:
    pipelines = flows.pipelines
    from orchestrator.pipelines import InvalidPipeline
    from orchestrator.pipelines.naming import id_for

    try:
        text = path.read_bytes()
        pipelines.save(id_for(path), text)
    except OSError as error:
        raise Failure(f"Cannot read {path}: {error.strerror}.") from None
    except InvalidPipeline as error:
        for fault in error.faults:
            remark(f"{path}:{fault.line}: {fault.message}")
        raise click.exceptions.Exit(Exit.USAGE) from None
    for warning in pipelines.check(text).warnings:
        remark(f"{path}:{warning.line}: warning: {warning.message}")
    return pipelines.start(id_for(path), given.as_pipeline_inputs())


def _start_flow(flows: Orchestrator, module: ModuleType, name: str, given: Values) -> Run:
    found = {key: value for key, value in vars(module).items() if _is_flow(value)}
    chosen = _choose(module, found, name)
    definitions = flows.engine.registry.flows
    if not any(definition.source is chosen for definition in definitions.values()):
        flows.register(chosen)
    for cls in found.values():  # they may be its children
        try:
            if cls.__flow_options__["name"] not in definitions:
                flows.register(cls)
        except DefinitionError as error:
            if not cls.__subclasses__():  # a base class need not be whole
                remark(f"{cls.__name__} cannot be used as a child. {error}")
    return flows.start(chosen.__flow_options__["name"], state=given.as_state(chosen))


def _is_flow(value: object) -> bool:
    return (
        issubclass(type(value), type)
        and issubclass(cast(type, value), Flow)
        and any(isinstance(member, Step) for _, member in inspect.getmembers_static(value))
    )


def _choose(module: ModuleType, found: dict[str, type[Flow]], name: str) -> type[Flow]:
    file = Path(module.__file__ or "").name
    if name:
        found = {cls.__flow_options__["name"]: cls for cls in found.values()} | found
        if name not in found:
            raise Failure(f"{file} has no flow {name!r}.{nearest(name, found)}")
        return found[name]
    own = {cls: key for key, cls in found.items() if cls.__module__ == module.__name__}
    if not own:
        raise Failure(f"{file} defines no flow. Write a subclass of Flow with a @step, or name one: {file}:Flow.")
    if len(own) > 1:
        raise Failure(f"{file} has several flows: {', '.join(own.values())}. Name one: {file}:{[*own.values()][-1]}")
    return next(iter(own))


def _wait(flows: Orchestrator, run_id: str, answers: _Answers, timeout: timedelta | None, *, alone: bool) -> None:
    """Until the run has ended or paused; or, `alone` in a temporary database, until nothing could move it."""
    began = moved = time.monotonic()
    while timeout is None or time.monotonic() - began < timeout.total_seconds():
        root = reading.load(flows.engine, run_id, state=False)
        if root.status not in _GOING:
            return
        if root.status is not Status.WAITING or flows.runs(status=[Status.READY, Status.RUNNING], limit=1):
            moved = time.monotonic()
        else:
            waiting = [run for run in flows.runs(status=Status.WAITING, limit=None) if run.root_id == run_id]
            if any(_answer(flows, run, answers) for run in waiting) or any(map(_wakes_soon, waiting)):
                moved = time.monotonic()
            # An inbox message between two runs may be on its way, which the next sweep would deliver.
            elif alone and timeout is None and time.monotonic() - moved > 2 * flows.engine.settings.sweep_interval:
                for name in dict.fromkeys(name for run in waiting for name in run.waiting_for):
                    remark(f"Nothing else can reach this run. To answer it, add --signal {name}=JSON")
                return
        time.sleep(0.05)


def _wakes_soon(run: Run) -> bool:
    """A deadline of days is not waited for, unless --timeout says so."""
    return run.due_at is not None and (not run.waiting_for or run.due_at - run.updated_at <= _SOON)


def _answer(flows: Orchestrator, run: Run, answers: _Answers) -> bool:
    answer = next((answer for answer in answers if answer[0] in run.waiting_for), None)
    if answer is None:
        return False
    row = reading.load(flows.engine, run.id)
    definition = flows.engine.registry.find(row)
    if definition is None or row.visit != run.visit:
        return False
    name, given = answer
    wait = next(wait for wait in definition.steps[run.step].waits if wait.name == name)
    payload = given.as_payload(wait)
    if isinstance(wait, Event):
        flows.publish(name, payload, key=wait.key and wait.key(definition.codec.load(row.state or "", row.version)))
    else:
        try:
            flows.signal(run.id, name, payload, visit=run.visit)
        except StaleSignal:
            return False
    answers.remove(answer)
    return True
