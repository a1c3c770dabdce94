"""`manage.py flows COMMAND`: the command line, aimed at the project's Orchestrator."""

from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from celery import current_app
from django.core.management.base import BaseCommand, CommandError

from orchestrator import cli
from orchestrator.facade import Orchestrator


class Command(BaseCommand):  # type: ignore[misc]
    help = "Run, inspect and repair durable flows."
    requires_system_checks = ()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        # Django has acted on these two by now. Everything else, even --help, is the command line's.
        djangos = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        djangos.add_argument("--settings")
        djangos.add_argument("--pythonpath")
        _run(djangos.parse_known_args(argv[2:])[1])

    def print_help(self, prog_name: str, subcommand: str) -> None:
        _run(["--help"])

    def handle(self, *args: str, **options: Any) -> None:
        """For `call_command`, where a failure is an exception."""
        stdout, stderr = options.get("stdout") or sys.stdout, options.get("stderr") or sys.stderr
        try:
            with redirect_stdout(stdout), redirect_stderr(stderr):
                _run(list(args))
        except SystemExit as ending:
            if isinstance(ending.code, str):
                raise CommandError(ending.code) from None
            if ending.code:
                raise CommandError(f"`flows {' '.join(args[:1])}` failed.", returncode=ending.code) from None


def _run(arguments: list[str]) -> None:
    flows = getattr(current_app, "flows", None)
    if not isinstance(flows, Orchestrator):
        raise SystemExit(
            "Error: The project's Celery application has no Orchestrator. Add `flows = Orchestrator(app, "
            'django="default")` to its celery.py, and import that module in its __init__.py.'
        )
    cli.flows.main(arguments, prog_name="manage.py flows", obj=flows)
