"""The command line: `orchestrator -A shop COMMAND`, and the same as `celery -A shop flows COMMAND`.

Every `celery` command imports this module, so a command's code is imported only when it is asked for.
"""

from __future__ import annotations

import pkgutil
from typing import Any

import click

# The summaries stand here so that `--help` imports nothing, and works without the extras.
COMMANDS = {
    "run": ("orchestrator.cli.running:run", "Run one flow or pipeline from a file, without servers."),
    "start": ("orchestrator.cli.sending:start", "Start a run on the application's workers."),
    "list": ("orchestrator.cli.inspecting:list_runs", "List or count runs."),
    "show": ("orchestrator.cli.inspecting:show", "Show a run, its state and its history."),
    "history": ("orchestrator.cli.inspecting:history", "Show a run's attempts, signals and operator actions."),
    "result": ("orchestrator.cli.inspecting:result", "Wait for a run and print its result."),
    "watch": ("orchestrator.cli.watching:watch", "Follow what a run emits and does, until it ends."),
    "signal": ("orchestrator.cli.sending:signal", "Send a signal to one run."),
    "ask": ("orchestrator.cli.sending:ask", "Send a signal to one run, and print its reply."),
    "publish": ("orchestrator.cli.sending:publish", "Send an event to every run that waits for it."),
    "pause": ("orchestrator.cli.operating:pause", "Hold runs."),
    "resume": ("orchestrator.cli.operating:resume", "Let paused runs go on."),
    "skip": ("orchestrator.cli.operating:skip", "Move runs past the step that they are at."),
    "cancel": ("orchestrator.cli.operating:cancel", "End runs and their children."),
    "restart": ("orchestrator.cli.operating:restart", "Make new runs from ended ones."),
    "wake": ("orchestrator.cli.operating:wake", "Make sleeping runs due now."),
    "patch": ("orchestrator.cli.editing:patch", "Change fields of a run."),
    "erase": ("orchestrator.cli.editing:erase", "Delete runs and all that holds their data."),
    "repair": ("orchestrator.cli.upkeep:repair", "Send due runs again and recover lost attempts, now."),
    "prune": ("orchestrator.cli.upkeep:prune", "Delete runs that ended long ago."),
    "dump": ("orchestrator.cli.upkeep:dump", "Print definitions, workers and live runs as JSON."),
    "migrate": ("orchestrator.cli.upkeep:migrate", "Create or upgrade the tables."),
    "graph": ("orchestrator.cli.inspecting:graph", "Draw a flow's steps."),
    "check": ("orchestrator.check.command:check", "Find misuse of flows, without running the code."),
    "pipeline": ("orchestrator.cli.pipelines:pipeline", "Add, list and validate YAML pipelines."),
    "serve": ("orchestrator.cli.serve:serve", "Serve the HTTP API and the console."),
    "dev": ("orchestrator.cli.serve:dev", "Serve them with an embedded worker, for development."),
}


class Commands(click.Group):
    """Loads commands by name, and reports their expected errors in one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in COMMANDS:
            command: click.Command = pkgutil.resolve_name(COMMANDS[name][0])
            return command
        if not ctx.resilient_parsing:
            from orchestrator.errors import nearest

            ctx.fail(f"No such command {name!r}.{nearest(name, COMMANDS)}")
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        from orchestrator.cli.failures import in_one_line
        from orchestrator.display.text import safe_logging

        with in_one_line(), safe_logging():
            return super().invoke(ctx)


_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


@click.group("orchestrator", cls=Commands, context_settings=_SETTINGS)
@click.option(
    "-A",
    "--app",
    envvar="ORCHESTRATOR_APP",
    show_envvar=True,
    metavar="MODULE[:NAME]",
    help="Your Celery application or Orchestrator. By default the stand-alone app.",
)
@click.version_option(package_name="celery-orchestrator")
def main(app: str | None) -> None:
    """Run, inspect and repair durable flows."""


@click.group("flows", cls=Commands, context_settings=_SETTINGS)
def flows() -> None:
    """Run, inspect and repair durable flows."""
