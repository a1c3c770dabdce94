"""Deletes chosen runs and everything that holds their data."""

from __future__ import annotations

from typing import Any

from orchestrator.runtime.engine import Engine


def erase(engine: Engine, run_id: Any, hero: Any, key: Any, dry_run: bool, force: bool, session: Any) -> int:
    raise NotImplementedError
