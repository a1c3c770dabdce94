"""The options that several commands share: durations, rates, heroes and filters."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar, cast

import click

from orchestrator import durations
from orchestrator.client.reading import Filters
from orchestrator.errors import nearest
from orchestrator_stores.enums import ENDED, LIVE, Status

Command = TypeVar("Command", bound=Callable[..., Any])

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?"
_STATUSES = {**{status.value: (status,) for status in Status}, "live": LIVE, "ended": ENDED}


def duration(text: str) -> timedelta:
    try:
        return durations.parse(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


def seconds_or_duration(text: str) -> timedelta:
    return duration(f"{text}s" if re.fullmatch(_NUMBER, text) else text)


def duration_or_time(text: str) -> timedelta | datetime:
    if not re.match(r"[0-9]{4}-", text):
        return duration(text)
    try:
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter(f"{text!r} is not a time. Write it as in 2030-01-31T09:00+01:00.") from None


def per_second(text: str) -> float:
    match = re.fullmatch(rf"({_NUMBER})(?:/([smh]))?", text)
    if not match or not float(match[1]):
        raise click.BadParameter(f"{text!r} is not a rate above 0. Write it as in 20, 20/s, 100/m or 500/h.")
    return float(match[1]) / _SECONDS[match[2] or "s"]


def hero_pair(text: str) -> tuple[str, str]:
    kind, _, identifier = text.partition(":")
    if not kind or not identifier:
        raise click.BadParameter(f"{text!r} is not a hero. Write it as TYPE:ID, as in Order:42.")
    return kind, identifier


def _statuses(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in _STATUSES:
            hint = nearest(name, _STATUSES) or f" Use {', '.join(_STATUSES)}."
            raise click.BadParameter(f"{name!r} is not a status.{hint}")
    return [status.value for name in names for status in _STATUSES[name]]


timeout_option = click.option(
    "--timeout", type=seconds_or_duration, metavar="DURATION", help="Stop waiting after this long, with exit code 7."
)

_FILTERS = (
    click.option("--flow", metavar="NAME", help="Runs of this flow."),
    click.option(
        "--status",
        type=_statuses,
        multiple=True,
        metavar="A,B",
        help="Runs with one of these statuses; `live` and `ended` stand for several.",
    ),
    click.option("--step", metavar="NAME", help="Runs that are at this step."),
    click.option("--error", metavar="CLASS", help="Runs whose latest error is of this class, as in TimeoutError."),
    click.option(
        "--since",
        type=duration_or_time,
        metavar="WHEN",
        help="Runs that changed within a duration (12h), or since a time (UTC unless it says otherwise).",
    ),
    click.option("--hero", type=hero_pair, metavar="TYPE:ID", help="Runs of this hero."),
    click.option("--key", help="Runs started with this key."),
    click.option("--parent", metavar="ID", help="Children of this run."),
)


def filter_options(command: Command) -> Command:
    for option in reversed(_FILTERS):
        command = option(command)
    return command


def filters_in(options: dict[str, Any]) -> Filters:
    """The filters that were given. An empty text stays, to be refused: it may be an unset shell variable."""
    given = {**options, "status": [status for group in options["status"] for status in group] or None}
    return cast(Filters, {name: value for name, value in given.items() if value is not None})
