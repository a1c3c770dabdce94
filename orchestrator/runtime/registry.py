"""The definitions that this process has."""

from __future__ import annotations

from collections.abc import Callable

from orchestrator.authoring.definition import Definition
from orchestrator.errors import DefinitionError, UnknownFlow, nearest
from orchestrator.machine import position
from orchestrator.machine.inputs import CodeMissing
from orchestrator_stores.enums import Phase
from orchestrator_stores.records import RunRow


class Registry:
    """`sources` find definitions that are not registered at import, by name and version."""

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


def missing_code(definition: Definition | None, run: RunRow) -> CodeMissing | None:
    """What keeps a worker with this definition from the run's next attempt."""
    if definition is None:
        return CodeMissing(f"A worker does not have the flow {run.flow!r}.")
    if definition.version < run.version:
        return CodeMissing(
            f"A worker has version {definition.version} of {run.flow}, and this run needs {run.version}."
        )
    if run.phase is Phase.PLAN_COMPENSATION:
        needed = run.compensable or []
    elif run.phase is Phase.LEAVE and run.then:
        # A step that is only being left matters if it may have an on_exit, or must say what follows it.
        needed = [run.step] if position.owes_exit(run) or run.then["to"] in ("next", "repeat") else []
        needed += [run.then["step"]] if run.then["to"] == "goto" else []
    elif run.phase is Phase.COMPENSATE and not run.undo:
        needed = []
    elif definition.version > run.version and not definition.upgrades:
        return CodeMissing(
            f"Version {definition.version} of {run.flow} has no `upgrade` for this run of version {run.version}.",
            hopeless=True,
        )
    else:
        needed = [run.step]
    for step in needed:
        if definition.find(step) is None:
            return CodeMissing(f"A worker's {run.flow} has no step {step!r}; if it was renamed, say so with `was`.")
    if name := _strange_message(definition, run):
        return CodeMissing(f"A worker's {run.flow}.{run.step} does not wait for {name!r}, which this run has received.")
    missing = definition.missing and definition.missing(run)
    return CodeMissing(missing) if missing else None


def _strange_message(definition: Definition, run: RunRow) -> str | None:
    """A body that was written for "approved" alone must not be run for "rejected"."""
    spec = definition.find(run.step)
    if not (run.mail and run.awaits and run.phase is Phase.TICK and spec and spec.awaits):
        return None
    return next((name for name in run.mail if name in run.awaits and name not in spec.awaits), None)
