"""One run's page."""

from __future__ import annotations

import re
from typing import Any

from orchestrator.client import browsing
from orchestrator.contrib.django.admin import acting
from orchestrator.contrib.django.admin.call import Call
from orchestrator.contrib.django.admin.listing import Link
from orchestrator.display import consequences, timeline
from orchestrator.errors import InvalidInput

ENTRIES = 50
CHILDREN = 25


def run_page(call: Call, run_id: str) -> Any:
    detail = call.detail(run_id, ENTRIES, _number(call, "before"))
    run = detail.run
    buttons = [Link(name.capitalize(), call.url("action", run.id, name)) for name in acting.offered(call, detail)]
    if call.may("signal"):
        buttons += [
            Link(f"Send {name}", call.url("action", run.id, "signal", signal=name)) for name in acting.signals(detail)
        ]
    moments = timeline.moments(run, detail.definition, detail.entries, call.now, latest=detail.latest)
    first = detail.entries[0].id if detail.entries and not detail.earliest else None
    return call.page(
        "run.html",
        consequences.named(detail.row),
        row=call.rows([run])[0],
        run=run,
        buttons=buttons,
        parent=next(iter(call.rows(call.runs([run.parent_id]))), None) if run.parent_id else None,
        moments=[(moment, _link_of(call, moment)) for moment in moments],
        earlier=call.url("change", run.id, before=first) if first else None,
        latest=None if detail.latest else call.url("change", run.id),
        children=_children(call, detail),
        console=call.console_url(f"runs/{run.id}"),
    )


def _link_of(call: Call, moment: timeline.Moment) -> Link | None:
    if moment.link:
        return Link(f"…{moment.link[-8:]}", call.url("change", moment.link))
    if moment.spawn is not None:
        return Link("Children", call.url("change", moment.entry.run_id, spawn=moment.spawn) + "#children")
    return None


def _children(call: Call, parent: browsing.RunDetail) -> dict[str, Any] | None:
    """A page of the children of one spawn, by default the latest."""
    run_id, group = parent.run.id, parent.row.related.child_group
    visit = _number(call, "spawn")
    if visit is None and group and group.parent == run_id:
        visit = group.visit
    if visit is None:
        return None
    start = _number(call, "child") or 0
    counts, page = browsing.children(call.engine, run_id, visit, None, start, CHILDREN + 1)
    return {
        "counts": ", ".join(f"{number:,} {status}" for status, number in counts.items() if number),
        "rows": call.rows(call.visible(child for _, child in page[:CHILDREN])),
        "first": call.url("change", run_id, spawn=visit) if start else None,
        "next": call.url("change", run_id, spawn=visit, child=page[-1][0]) if len(page) > CHILDREN else None,
    }


def _number(call: Call, name: str) -> int | None:
    text = call.request.GET.get(name, "")
    if not re.fullmatch(r"[0-9]{0,18}", text):
        raise InvalidInput(f"{name} must be a whole number, not {text[:40]!r}.")
    return int(text) if text else None
