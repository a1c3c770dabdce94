"""What a signal's or event's JSON cannot say: its time zones, and which of its values are redacted."""

from __future__ import annotations

import json
from typing import Any

from pydantic import TypeAdapter

from orchestrator.authoring import zones
from orchestrator.authoring.hidden_values import Secrets


def info(payload: Any, text: str, secrets: Secrets | None) -> str | None:
    """The `payload_info` of a payload that is saved as `text`. `secrets` are those of the step that sends it."""
    found = {"zones": zones.collect(payload), "hidden": sorted(secrets.within(json.loads(text))) if secrets else []}
    return json.dumps(found) if any(found.values()) else None


def hidden_in(payload_info: str | None) -> list[str]:
    """The values of a payload that were redacted in the run that sent it."""
    values: list[str] = json.loads(payload_info or "{}").get("hidden", [])
    return values


def load(adapter: TypeAdapter[Any] | None, text: str | None, payload_info: str | None, secrets: Secrets) -> Any:
    """The payload as a step gets it. Its redacted values are added to `secrets`."""
    secrets.add(hidden_in(payload_info))
    secrets.add_marked(text)
    if adapter is None:
        return json.loads(text or "null")
    payload = adapter.validate_json(text or "null", by_name=True)
    return zones.restore(payload, json.loads(payload_info or "{}").get("zones", {}))
