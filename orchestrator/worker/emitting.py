"""Appends what a step emits to its run's stream."""

from __future__ import annotations

from typing import Any

from orchestrator.runtime.current import ActiveStep


def emit(active: ActiveStep, value: Any) -> None:
    raise NotImplementedError
