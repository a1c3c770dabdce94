"""How values are written in the admin. Each filter returns plain text, which the template then escapes."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any

from django import template
from django.utils import timezone

from orchestrator.display import text

register = template.Library()
_LONGEST = 50_000


def shown(value: Any) -> str:
    return "" if value is None else text.safe(value)


def as_json(value: Any) -> str:
    whole = text.safe(json.dumps(value, indent=2, ensure_ascii=False))
    if len(whole) <= _LONGEST:
        return whole
    return f"{whole[:_LONGEST]}\n… and {len(whole) - _LONGEST:,} more characters."


def clock(moment: datetime | None) -> str:
    """In the current time zone, even without USE_TZ."""
    return timezone.localtime(moment).strftime("%Y-%m-%d %H:%M:%S") if moment else ""


def span(seconds: float | None) -> str:
    return "" if seconds is None else text.span(seconds)


for _filter in (shown, as_json, clock, span):
    register.filter(_filter)
