"""The list of runs and its filters."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from starlette.responses import Response

from orchestrator import names, reading
from orchestrator.engine import Engine
from orchestrator.errors import InvalidInput
from orchestrator.options import one_of
from orchestrator.snapshots import Run
from orchestrator.web.console.call import Call
from orchestrator_stores import browsing
from orchestrator_stores.browsing import Found, Search
from orchestrator_stores.records import LIVE, RunRow, Status

PAGE = 50
PERIODS = {"15m": 900, "1h": 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400}
_COLUMNS = {"flow": "flow", "step": "step", "error": "error_type", "hero": "hero_id", "key": "run_key"}
_FILTERS = (*_COLUMNS, "hero_type", "status", "cause", "id", "within", "from", "until")
_STATUSES = {"live": LIVE, **{status.value: (status,) for status in Status}}
CAUSES = {"purpose": "Paused on purpose", "late": "Overdue", "long": "Running for long", "unknown": "Code missing"}
LATE = timedelta(seconds=60)
_ID_PREFIX = re.compile(r"[0-9a-f-]{1,36}")


def filters_of(call: Call) -> dict[str, str]:
    return {name: names.name(text, name) for name in _FILTERS if (text := call.query.get(name, "").strip())}


def cutoffs(engine: Engine, now: datetime) -> browsing.Cutoffs:
    return browsing.Cutoffs(due=now - LATE, claimed=now - timedelta(seconds=engine.settings.long_step))


def search_of(call: Call, given: dict[str, str], before: str | None = None) -> Search:
    now = call.now
    for name, choices in (("status", _STATUSES), ("cause", CAUSES), ("within", PERIODS)):
        if name in given:
            one_of(given[name], choices, name, InvalidInput)
    starts = [now - timedelta(seconds=PERIODS[given["within"]])] if "within" in given else []
    starts += [_moment(given["from"])] if "from" in given else []
    ends = [browsing.first_id_at(_moment(given["until"]))] if "until" in given else []
    ends += [id_prefix(before)] if before else []
    which = Search(
        **{column: given.get(name) for name, column in _COLUMNS.items()},
        hero_type=given.get("hero_type"),
        statuses=_STATUSES.get(given.get("status", ""), ()),
        cause=(given["cause"], cutoffs(call.engine, now)) if "cause" in given else None,
        low=browsing.first_id_at(max(starts)) if starts else None,
        high=min(ends, default=None),
    )
    return browsing.starting_with(which, id_prefix(given["id"])) if "id" in given else which


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput(f"{text!r} is not a time. Write it as 2030-01-31T09:30, in UTC.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def id_prefix(text: str) -> str:
    if not _ID_PREFIX.fullmatch(text.lower()):
        raise InvalidInput(f"{text[:80]!r} is not the beginning of a run's id.")
    return text.lower()


def find(engine: Engine, which: Search, limit: int) -> tuple[Found, list[RunRow]]:
    with engine.database.connect() as connection:
        found = browsing.search(connection, which, limit)
        return found, browsing.read_runs(connection, found.ids)


def latest(engine: Engine, flow: str, limit: int) -> list[RunRow]:
    with engine.database.connect() as connection:
        return browsing.latest_runs(connection, flow, limit)


def presentable(engine: Engine, rows: Sequence[RunRow]) -> list[Run]:
    """Rows that were read without their state. Masking needs it, to know what to look for in a key or a reason."""
    runs = reading.snapshots(engine, rows)
    if not (private := [run.id for run in runs if run.redacted]):
        return [run.masked() for run in runs]
    with engine.database.connect() as connection:
        whole = browsing.read_runs(connection, private, state=True)
    masked = {run.id: run.masked() for run in reading.snapshots(engine, whole)}
    return [masked.get(run.id) or run.masked() for run in runs if run.id in masked or not run.redacted]


def flow_names(engine: Engine) -> list[str]:
    with engine.database.connect() as connection:
        return sorted({*engine.registry.flows, *browsing.flow_names(connection)}, key=str.casefold)


def runs_page(call: Call) -> Response:
    engine, given, before = call.engine, filters_of(call), call.query.get("before")
    found, rows = find(engine, search_of(call, given, before), PAGE)
    flows = engine.registry.flows
    plans = [flows[given["flow"]]] if given.get("flow") in flows else flows.values()
    return call.page(
        "runs.html",
        given=given,
        before=before,
        found=found,
        runs=presentable(engine, rows),
        flows=flow_names(engine),
        steps=sorted({step for plan in plans for step in plan.steps}),
        statuses=_STATUSES,
        periods=PERIODS,
        causes=CAUSES,
    )
