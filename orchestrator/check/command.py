"""The `check` command."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import click

from orchestrator.check.analysis import Analysis, Finding, analyse
from orchestrator.check.baseline import Baseline, write_baseline
from orchestrator.check.reports import as_sarif, as_text, catalogue
from orchestrator.check.rules import RULES
from orchestrator.check.settings import SEVERITY, load_settings

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(exists=True, readable=False, path_type=Path))
@click.option("--format", "output", type=click.Choice(["text", "sarif"]), default="text", show_default=True)
@click.option("--fail-on", type=click.Choice(list(SEVERITY)), help="The lowest level that fails. [default: error]")
@click.option("--config", type=_FILE, help="A TOML file to read in place of the nearest pyproject.toml.")
@click.option("--baseline", type=_FILE, help="Report only the findings that this file does not accept.")
@click.option("--write-baseline", "new_baseline", type=_FILE, help="Accept today's findings, in this file.")
@click.option("--list-rules", is_flag=True, help="Print each rule with its level in this project.")
def check(
    paths: tuple[Path, ...],
    output: str,
    fail_on: str | None,
    config: Path | None,
    baseline: Path | None,
    new_baseline: Path | None,
    list_rules: bool,
) -> None:
    """Find misuse of flows in PATHS (default: this folder), without running any of the code.

    Exits with 0 when clean, 1 on findings at or above --fail-on, and 2 on wrong usage.

    \b
    Example:
      orchestrator check shop --format sarif > check.sarif
    """
    paths = paths or (Path(),)
    settings = load_settings(config, paths, RULES)
    if list_rules:
        for id, level, summary in catalogue(settings):
            needs = RULES[id].needs if id in RULES else ()
            click.echo(f"{id}  {level:<7}  {summary}" + (f" (opt-in: set {' and '.join(needs)})" if needs else ""))
        return
    if baseline and new_baseline:
        raise click.UsageError("--baseline reads a baseline and --write-baseline makes one. Give only one.")
    if settings.baseline and not new_baseline:
        baseline = baseline or settings.root / settings.baseline
    accepted = Baseline(baseline) if baseline else None

    analysis = analyse(paths, settings)
    if new_baseline:
        write_baseline(new_baseline, analysis)
        accepted = Baseline(new_baseline)
    findings = accepted.new(analysis.findings) if accepted else analysis.findings
    if output == "sarif":
        click.echo(as_sarif(findings, settings))
    else:
        for finding in findings:
            click.echo(as_text(finding))
    click.echo(_summary(analysis, findings), err=True)
    if any(SEVERITY[finding.level] >= SEVERITY[fail_on or settings.fail_on] for finding in findings):
        raise click.exceptions.Exit(1)


def _summary(analysis: Analysis, reported: list[Finding]) -> str:
    def count(number: int, noun: str) -> str:
        return f"{number} {noun}{'' if number == 1 else 's'}"

    levels = Counter[str](finding.level for finding in reported)
    found = ", ".join(count(levels[level], level) for level in reversed(SEVERITY) if levels[level])
    accepted = len(analysis.findings) - len(reported)
    baseline = f" The baseline accepts {count(accepted, 'finding')}." if accepted else ""
    return f"Checked {count(len(analysis.paths), 'file')}: {found or 'no findings'}.{baseline}"
