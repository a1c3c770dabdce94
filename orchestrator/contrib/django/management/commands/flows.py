"""`manage.py flows COMMAND`: the command line, aimed at the project's Orchestrator."""

from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from orchestrator import cli
from orchestrator.contrib.django.project import project_flows
from orchestrator.errors import ConfigurationError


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
    try:
        flows = project_flows()
    except ConfigurationError as error:
        raise SystemExit(f"Error: {error}") from None
    cli.flows.main(arguments, prog_name="manage.py flows", obj=flows)
