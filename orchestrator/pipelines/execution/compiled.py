"""One version of a pipeline, as its steps see it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from orchestrator.authoring.definition import Definition, NewRun
from orchestrator.pipelines.handlers.registry import Handlers
from orchestrator.pipelines.language.model import Pipeline
from orchestrator.pipelines.limits import Limits
from orchestrator.runtime.engine import Engine


class Catalog(Protocol):
    """What a job needs of `flows.pipelines`."""

    engine: Engine
    handlers: Handlers

    @property
    def limits(self) -> Limits: ...

    def seed(self, id: str, inputs: Mapping[str, Any], *, depth: int) -> NewRun: ...

    def why_not_start(self, id: str) -> str | None: ...


@dataclass(frozen=True)
class Compiled:
    catalog: Catalog
    pipeline: Pipeline
    credentials: set[str]  # those that are written into its text
    definitions: dict[str, Definition] = field(default_factory=dict)  # by flow name, the job's first

    @property
    def job(self) -> Definition:
        return next(iter(self.definitions.values()))
