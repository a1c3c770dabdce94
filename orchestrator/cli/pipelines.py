"""`pipeline`: saving, listing and checking YAML pipelines."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from orchestrator.cli.application import current_flows, pass_flows
from orchestrator.cli.failures import Exit, Failure
from orchestrator.cli.operating import login_name
from orchestrator.cli.output import json_option, print_json, print_table, remark
from orchestrator.display.text import counted, inert, line
from orchestrator.facade import Orchestrator
from orchestrator.pipelines import json_schema
from orchestrator.pipelines.naming import id_for

_FAULT = "{file}:{line}: {message}"
_files = click.argument(
    "files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
)


@click.group()
def pipeline() -> None:
    """Add, list and validate YAML pipelines."""


@pipeline.command()
@_files
@click.option("--id", "pipeline_id", help="By default the file's name without its extension.")
@click.option("--name", help="A name for people.")
@click.option("--description")
@click.option("--cron", metavar="EXPRESSION", help="Start a job on this schedule: five fields, or Spring's six.")
@click.option("--every", metavar="DURATION", help="Start a job at this interval, such as 15m.")
@click.option("--at", metavar="TIME", help="Start one job at this time, such as 2030-01-31T09:00.")
@click.option("--manual", is_flag=True, help="Remove the schedule.")
@click.option("--timezone", metavar="ZONE", help="For --cron and --at. By default Celery's.")
@click.option("--active/--inactive", default=None, help="An inactive pipeline starts no jobs.")
@json_option
@pass_flows
def add(flows: Orchestrator, files: Sequence[Path], pipeline_id: str | None, as_json: bool, **settings: Any) -> None:
    """Save each file as its pipeline's next version. If one has a fault, none is saved.

    Settings that are left out stay as they were.
    """
    ids = [pipeline_id or id_for(path) for path in files]
    if len(set(ids)) < len(ids):
        raise Failure("Several of these files would get the same id. Add them one at a time, with --id.")
    if pipeline_id is None and Path("-") in files:
        raise Failure("A pipeline on standard input needs --id.")
    texts = [_read(flows, path) for path in files]
    faults, warnings = _check(flows, files, texts)
    for report in (*map(_FAULT.format_map, faults), *warnings):
        remark(report)
    if faults:
        raise Failure(f"Nothing was saved: {counted(len(faults), 'fault')}.")
    saved = [flows.pipelines.save(id, text, by=login_name(), **settings) for id, text in zip(ids, texts, strict=True)]
    if as_json:
        print_json([entry.model_dump(exclude={"text"}) for entry in saved])
        return
    for entry in saved:
        click.echo(f"Saved {entry.id} as version {entry.version}.")


@pipeline.command("list")
@json_option
@pass_flows
def list_pipelines(flows: Orchestrator, as_json: bool) -> None:
    """List the saved pipelines."""
    saved = flows.pipelines.list()
    if as_json:
        print_json([entry.model_dump(exclude={"text", "saved_by"}) for entry in saved])
    elif saved:
        rows = []
        for each in saved:
            trigger = " ".join(filter(None, (each.trigger, each.schedule, each.schedule and each.timezone)))
            rows.append((each.id, each.version, "yes" if each.active else "no", trigger, each.updated_at, each.name))
        print_table(("ID", "VERSION", "ACTIVE", "TRIGGER", "UPDATED", "NAME"), rows)
    else:
        remark("No pipeline has been saved. Use `orchestrator pipeline add FILE`.")


@pipeline.command()
@click.argument("pipeline_id", metavar="ID")
@click.option("--version", type=click.IntRange(1), help="By default the latest.")
@pass_flows
def show(flows: Orchestrator, pipeline_id: str, version: int | None) -> None:
    """Print a saved pipeline's YAML."""
    click.echo(inert(flows.pipelines.get(pipeline_id, version).text or "").removesuffix("\n"))


@pipeline.command()
@click.argument("pipeline_id", metavar="ID")
@pass_flows
def activate(flows: Orchestrator, pipeline_id: str) -> None:
    """Let a pipeline start jobs again."""
    click.echo(f"{flows.pipelines.set_active(pipeline_id, True).id} is active.")


@pipeline.command()
@click.argument("pipeline_id", metavar="ID")
@pass_flows
def deactivate(flows: Orchestrator, pipeline_id: str) -> None:
    """Stop a pipeline from starting jobs. Those that have started go on."""
    click.echo(f"{flows.pipelines.set_active(pipeline_id, False).id} is inactive.")


@pipeline.command()
@click.argument("pipeline_id", metavar="ID")
@pass_flows
def delete(flows: Orchestrator, pipeline_id: str) -> None:
    """Delete a pipeline that has no live jobs. Its ended jobs can still be read."""
    flows.pipelines.delete(pipeline_id)
    click.echo(f"Deleted {pipeline_id}.")


@pipeline.command()
@click.argument("job_id", metavar="JOB")
@pass_flows
def rerun(flows: Orchestrator, job_id: str) -> None:
    """Start a job of the latest version with the inputs of an ended job, and print its id."""
    click.echo(flows.pipelines.rerun(job_id, by=login_name()).id)


@pipeline.command()
@_files
@json_option
def validate(files: Sequence[Path], as_json: bool) -> None:
    """Report every fault and warning with its line, and exit with 2 if there is a fault. It needs no database."""
    flows = current_flows()
    faults, warnings = _check(flows, files, [_read(flows, path) for path in files])
    if as_json:
        print_json(faults)
        for report in warnings:
            remark(report)
    else:
        for report in (*map(_FAULT.format_map, faults), *warnings):
            click.echo(line(report))
        also = f" and {counted(len(warnings), 'warning')}" if warnings else ""
        remark(f"{counted(len(faults), 'fault')}{also} in {counted(len(files), 'file')}.")
    if faults:
        click.get_current_context().exit(Exit.USAGE)


@pipeline.command()
@pass_flows
def schema(flows: Orchestrator) -> None:
    """Print a JSON Schema of the language and this application's handlers, for editors."""
    print_json(json_schema(flows.handlers))


def _read(flows: Orchestrator, path: Path) -> bytes:
    with click.open_file(path, "rb") as file:
        text: bytes = file.read(flows.pipelines.limits.max_pipeline_bytes + 1)
    return text


def _check(flows: Orchestrator, files: Sequence[Path], texts: Sequence[bytes]) -> tuple[list[Any], list[str]]:
    """The faults of all the files, each with its file, and their warnings as lines."""
    checked = [(path, flows.pipelines.check(text)) for path, text in zip(files, texts, strict=True)]
    faults = [{"file": str(path), **fault._asdict()} for path, found in checked for fault in found.faults]
    warnings = [f"{path}:{each.line}: warning: {each.message}" for path, found in checked for each in found.warnings]
    return faults, warnings
