"""The list of runs. It reads bounded stretches of indexes, so it has "Older" in place of page numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from django.http import HttpResponseRedirect

from orchestrator import validation
from orchestrator.client import browsing
from orchestrator.contrib.django.admin import bulk
from orchestrator.contrib.django.admin.call import Call

_ID_START = re.compile(r"[0-9a-f][0-9a-f-]{7,35}")
_ID_END = re.compile(r"(?:.*…)?([0-9a-f]{8})")
_PERIODS = {"1h": "Past hour", "24h": "Past 24 hours", "7d": "Past 7 days", "30d": "Past 30 days"}


class Link(NamedTuple):
    label: str
    url: str
    selected: bool = False


def list_page(call: Call) -> Any:
    texts = {name: call.request.GET.get(name, "").strip() for name in (*browsing.FILTERS, "q")}
    given = {name: validation.name(text, name) for name, text in texts.items() if text}
    before = call.request.GET.get("before")
    ids, resume = _search(call, given, before)
    if "q" in given and not ids and (run_id := _ending_in(call, given["q"])):
        return HttpResponseRedirect(call.url("change", run_id))

    def here(**changes: str | None) -> str:
        return call.url("changelist", **{**given, **changes})

    def links(name: str, labels: Mapping[str, str]) -> list[Link]:
        choices = [(None, "All"), *labels.items()]
        return [Link(label, here(**{name: value}), given.get(name) == value) for value, label in choices]

    filters = {
        "status": links("status", {status: status.capitalize() for status in browsing.STATUSES}),
        "flow": links("flow", {flow: flow for flow in browsing.flow_names(call.engine)}),
        "trouble": links("cause", browsing.CAUSES),
        "start": links("within", _PERIODS),
    }
    narrowed = {name: value for name, value in given.items() if name != "q"}
    return call.page(
        "list.html",
        "Runs",
        rows=call.rows(call.runs(ids)),
        query=given.get("q", ""),
        kept=list(narrowed.items()),
        removable=[Link(f"{name}: {value}", here(**{name: None})) for name, value in narrowed.items()],
        filters=filters.items(),
        actions=[name for name in bulk.ACTIONS if call.may(name)],
        selected_url=call.url("selected", **given),
        newest=here() if before else None,
        older=here(before=resume) if resume else None,
        console=call.console_url("runs"),
    )


def _search(call: Call, given: Mapping[str, str], before: str | None) -> tuple[list[str], str | None]:
    """A page of ids, newest first, and where the next page begins."""
    engine, size = call.engine, call.admin.list_per_page
    found = [browsing.search(engine, browsing.to_filter(engine, each, before), size) for each in _readings(given)]
    # Below the newest point at which one search stopped, another's matches would come out of order.
    resume = max((each.resume for each in found if each.resume), default=None)
    ids = sorted({run_id for each in found for run_id in each.ids if run_id >= (resume or "")}, reverse=True)
    return ids[:size], ids[size - 1] if len(ids) > size else resume


def _readings(given: Mapping[str, str]) -> list[Mapping[str, str]]:
    """The filters, once for each thing that the searched text may be."""
    if "q" not in given:
        return [given]
    meanings = dict.fromkeys(("hero", "key", "flow", "step", "error"), given["q"])
    if _ID_START.fullmatch(given["q"].lower()):
        meanings["id"] = given["q"].lower()
    return [{**given, name: text} for name, text in meanings.items() if given.get(name, text) == text]


def _ending_in(call: Call, text: str) -> str | None:
    """The one recent run whose id ends as the lists show it. No index finds that."""
    end = _ID_END.fullmatch(text.lower())
    runs = call.runs(browsing.scan(call.engine, end[1], [], [], 2, None)[0]) if end else []
    return runs[0].id if len(runs) == 1 else None
