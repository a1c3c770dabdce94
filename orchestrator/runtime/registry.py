"""The definitions that this process has, and those that it knows only from the workers' descriptions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from orchestrator.authoring.definition import CANVAS, PIPELINE, Definition, NewRun
from orchestrator.errors import DefinitionError, UnknownFlow, nearest
from orchestrator.runtime.described_flows import DescribedFlows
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

    def __init__(self, described: DescribedFlows) -> None:
        self._described = described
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
        """This process's own flow, or else one made from the workers' description of it."""
        definition = self.get(name)
        if definition is None:
            names = [each.name for each in self.known()]
            raise UnknownFlow(
                f"No flow named {name!r} is registered here, and no worker has had one.{nearest(name, names)} Start a "
                "worker that has it, or import the module that defines it; on the command line, with -A."
            )
        return definition

    def get(self, name: str) -> Definition | None:
        return self.flows.get(name) or self._described.named(name)

    def known(self) -> list[Definition]:
        """This process's own flows, and those that only workers have."""
        if self.flows and self._described.may_block:
            return list(self.flows.values())
        others = [found for name, found in self._described.current().items() if name not in self.flows]
        return [*self.flows.values(), *others]

    def find_or_described(self, run: RunRow) -> Definition | None:
        """For showing a run and checking what is sent to it. It may have no code, so it must never move a run."""
        return self.find(run) or self.get(run.flow)

    def redacted(self, flow: str) -> frozenset[str]:
        """The fields that a flow's code marks now, which may be more than it did when a run began."""
        if flow in self.built_in or flow.startswith((PIPELINE, CANVAS)):
            return frozenset()
        definition = self.flows.get(flow)
        if definition is None and not self._described.may_block:
            definition = self._described.known(flow)
        return definition.redacted if definition else frozenset()

    def described_route(self, label: str) -> str | None:
        flow = label.rpartition(".")[0]
        return None if flow in self.flows else self._described.route(flow, label)

    def of_class(self, cls: type) -> Definition:
        definition = self.flows.get(getattr(cls, "__flow_options__", {}).get("name", ""))
        if definition is None or definition.source is not cls:
            raise UnknownFlow(f"{cls.__name__} is not registered with this Orchestrator. Add @flows.register to it.")
        return definition

    def find(self, run: RunRow) -> Definition | None:
        """The run's definition with its code. It is never a described one."""
        if known := self.flows.get(run.flow) or self.built_in.get(run.flow):
            return known
        return next(filter(None, (source(run.flow, run.version) for source in self.sources)), None)

    def find_exact(self, run: RunRow) -> Definition | None:
        """The run's definition, if this process can move it without loading its state."""
        definition = self.find(run)
        return definition if definition and definition.version == run.version and definition.find(run.step) else None
