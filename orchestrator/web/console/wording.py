"""How values are written on a page."""

from __future__ import annotations

import json
import re
from datetime import datetime
from typing import Any

from markupsafe import Markup

from orchestrator.display.text import safe, span

_NOTABLE = re.compile(r"(`[^`]{1,200}`|(?:(?<=[Rr]un )|(?<=Child )|(?<=parent ))[0-9a-f]{8}-[0-9a-f-]{27})")
_TOKEN = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)(:?)|[\w.+-]+')


def shown(value: Any) -> Any:
    """Every value passes through here, and is then escaped. What a form sends back is escaped first, to stay whole."""
    if value is None:
        return ""
    return value if isinstance(value, Markup) else safe(value)


def relative(moment: datetime, now: datetime) -> Markup:
    seconds = (now - moment).total_seconds()
    length = span(max(round(abs(seconds)), 1))
    return _time(moment, f"{length.split()[0]} ago" if seconds > -1 else f"in {length}")


def clock(moment: datetime, now: datetime) -> Markup:
    day = "%b %d " if moment.year == now.year else "%Y-%m-%d "
    return _time(moment, moment.strftime("%H:%M:%S" if moment.date() == now.date() else f"{day}%H:%M:%S"))


def _time(moment: datetime, text: str) -> Markup:
    exact = moment.isoformat(timespec="milliseconds")
    return Markup('<time datetime="{}" title="{} UTC">{}</time>').format(exact, exact[:23].replace("T", " "), text)


def linked(text: str, runs_url: str) -> Markup:
    """A reason, with its `commands` set as code and a link for each run that it names."""
    parts: list[str] = _NOTABLE.split(safe(text))
    for place in range(1, len(parts), 2):
        found = parts[place]
        if found.startswith("`"):
            parts[place] = Markup("<code>{}</code>").format(found[1:-1])
        else:
            parts[place] = Markup('<a href="{0}{1}">{1}</a>').format(runs_url, found)
    return Markup().join(parts)


def coloured(value: Any, address: str, longest: int = 50_000) -> Markup:
    """Indented JSON with its keys, texts and numbers marked. A long one is cut off, and links to `address`."""
    whole = safe(json.dumps(value, indent=2, ensure_ascii=False))
    text, parts, done = whole[:longest], [], 0
    for token in _TOKEN.finditer(text):
        kind = "text" if token[1] else "atom"
        if token[2]:
            kind = "key"
        parts += [text[done : token.start()], Markup('<span class="{}">{}</span>').format(kind, token[0])]
        done = token.end()
    return Markup().join([*parts, text[done:], _link_to_the_rest(whole, longest, address)])


def shortened(text: str, address: str, longest: int) -> Markup:
    """Text as it was written. A long one is cut off, and links to `address`."""
    whole = safe(text)
    return Markup().join([whole[:longest], _link_to_the_rest(whole, longest, address)])


def emitted(value: Any, longest: int) -> str:
    """An item of a stream: text as it is, and anything else as JSON. `console.js` writes live ones alike."""
    text = safe(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":")))
    return text if len(text) <= longest else text[:longest] + "…"


def _link_to_the_rest(whole: str, longest: int, address: str) -> Markup:
    if len(whole) <= longest:
        return Markup()
    return Markup('\n… and {:,} more characters. <a href="{}">Show all</a>').format(len(whole) - longest, address)
