"""The search box. It takes whatever the lists show of a run, in either letter case."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from starlette.responses import Response

from orchestrator import validation
from orchestrator.client import browsing, reading
from orchestrator.errors import RunNotFound
from orchestrator.web.console import listing
from orchestrator.web.console.call import Call

_ID_START = re.compile(r"[0-9a-f][0-9a-f-]{7,35}")
# As a list shows it, perhaps after the flow's name. A shorter number is an order's, however many ids end with it.
_ID_END = re.compile(r"(?:^|…|\.\.\.|\s)([0-9a-f-]{8,35})$")
_MEANINGS = {
    "hero": "Runs of a hero with this id",
    "hero_type": "Runs of this hero",
    "key": "Runs with this key",
    "id": "Runs whose id begins like this",
    "flow": "Runs of this flow",
    "error": "Runs with this error",
    "step": "Runs at this step",
}


def search_page(call: Call) -> Response:
    """One match opens, and several are listed."""
    text = call.query.get("q", "").strip()
    if not text:
        return call.redirect("/runs")
    validation.name(text, "A search")
    with contextlib.suppress(RunNotFound):
        return call.redirect(f"/runs/{reading.load(call.engine, text, state=False).id}", q=text)
    matches, ids = _exact_matches(call, text)
    if len(ids) == 1:
        return call.redirect(f"/runs/{ids.pop()}", q=text)
    if len(matches) == 1:
        return call.redirect("/runs", q=text, **matches[0][1])
    if matches:
        return call.page("search.html", text=text, matches=matches, runs=[], resume=None)
    return _scan(call, text)


def _spellings(text: str) -> list[str]:
    """An id or key as typed, and without the sign that people put before a number."""
    return [spelling for spelling in dict.fromkeys([text, text.removeprefix("#").strip()]) if spelling]


def _heroes(text: str) -> list[tuple[str, str]]:
    """The ways to read the text as a hero's type and id, as in "Order 1042" and "Order #1042"."""
    splits = [(text[: gap.start()], text[gap.end() :]) for gap in re.finditer(r"\s+|(?=#)", text) if gap.start()]
    return list(dict.fromkeys((kind.strip(), hero) for kind, rest in splits[:5] for hero in _spellings(rest)))


def _readings(call: Call, text: str) -> Iterator[dict[str, str]]:
    """The list's filters that the text may stand for."""
    for spelling in _spellings(text):
        yield {"hero": spelling}
        yield {"key": spelling}
    for kind, hero in _heroes(text):
        stored_types = browsing.hero_types(call.engine, hero)
        yield from ({"hero_type": each, "hero": hero} for each in stored_types if _is_type(each, kind))
    if _ID_START.fullmatch(text.lower()):
        yield {"id": text.lower()}
    for flow in browsing.flow_names(call.engine):
        if text.casefold() in (flow.casefold(), flow.casefold().removeprefix("pipeline:")):
            yield {"flow": flow}
    yield {"error": text}
    yield {"step": text}


def _is_type(stored: str, typed: str) -> bool:
    """Whether a hero's type, such as "shop.Order" or "orders", is the one that was typed, such as "order"."""
    stored, typed = stored.casefold(), typed.casefold()
    return typed == stored or typed.removesuffix("s") == re.split(r"[.:]", stored)[-1].removesuffix("s")


def _exact_matches(call: Call, text: str) -> tuple[list[tuple[str, dict[str, str]]], set[str]]:
    """The readings that an index finds runs for, each with its meaning, and the ids of the first of those runs."""
    matches, ids = [], set()
    for filters in _readings(call, text):
        if found := browsing.search(call.engine, browsing.to_filter(call.engine, filters), 2).ids:
            matches.append((_MEANINGS[next(iter(filters))], filters))
            ids.update(found)
    return matches, ids


def _scan(call: Call, text: str) -> Response:
    """No index finds the end of an id or another letter case, so this reads runs, from the newest."""
    before = call.query.get("before")
    found = _ID_END.search(text.lower())
    id_end = found[1] if found else None
    ids, resume = browsing.scan(call.engine, id_end, _spellings(text), _heroes(text), listing.PAGE, before)
    if len(ids) == 1 and (id_end or not (resume or before)):
        return call.redirect(f"/runs/{ids[0]}", q=text)
    runs = browsing.runs(call.engine, ids)
    return call.page("search.html", 200 if runs or resume else 404, text=text, matches=[], runs=runs, resume=resume)
