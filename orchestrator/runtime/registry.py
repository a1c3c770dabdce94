"""The definitions that this process has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from orchestrator.authoring.definition import Definition, NewRun
from orchestrator.errors import DefinitionError, UnknownFlow, nearest
from orchestrator_stores.records import RunRow


class Canvases(Protocol):
    """What the layers below `canvas` ask of it. The last two raise TypeError or ValueError for what cannot run."""

    @property
    def definition(self) -> Callable[[str], Definition]: ...

    def new_run(self, canvas: Any, queue: str | None = None, priority: int | None = None) -> NewRun: ...

    def replacement(self, canvas: Any, task_id: str, run: RunRow) -> NewRun: ...


class Registry:
    """`sources` find definitions that are not registered at import, by name and version."""

    canvases: Canvases

    def __init__(self) -> None:
        self.flows: dict[str, Definition] = {}
        self.built_in: dict[str, Definition] = {}
        self.sources: list[Callable[[str, int], Definition | None]] = []

    def add(self, definition: Definition) -> None:
        other = self.built_in.get(definition.name) or self.flows.setdefault(definition.name, definition)
        if other.source is not definition.source:
            raise DefinitionError(
                f"Two flows are named {definition.name!r}. Give one a name of its own: "
                f'class {definition.source.__name__}(Flow, name="...").'
            )

    def named(self, name: str) -> Definition:
        if name not in self.flows:
            raise UnknownFlow(
                f"No flow named {name!r} is registered here.{nearest(name, self.flows)} Import the module that "
                "defines it; on the command line, name your application with -A."
            )
        return self.flows[name]

    def of_class(self, cls: type) -> Definition:
        definition = self.flows.get(getattr(cls, "__flow_options__", {}).get("name", ""))
        if definition is None or definition.source is not cls:
            raise UnknownFlow(f"{cls.__name__} is not registered with this Orchestrator. Add @flows.register to it.")
        return definition

    def find(self, run: RunRow) -> Definition | None:
        if known := self.flows.get(run.flow) or self.built_in.get(run.flow):
            return known
        return next(filter(None, (source(run.flow, run.version) for source in self.sources)), None)

    def find_exact(self, run: RunRow) -> Definition | None:
        """The run's definition, if this process can move it without loading its state."""
        definition = self.find(run)
        return definition if definition and definition.version == run.version and definition.find(run.step) else None
