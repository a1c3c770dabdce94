"""Follows a run: what it emits, and its steps, retries, pauses and ending."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from orchestrator.durations import Duration
from orchestrator.runtime.engine import Engine
from orchestrator.snapshots import RunUpdate


def watch(engine: Engine, run_id: Any, after: str | None, timeout: Duration | None) -> Iterator[RunUpdate]:
    raise NotImplementedError
