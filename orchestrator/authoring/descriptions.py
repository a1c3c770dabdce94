"""A flow without its code: what a worker stores about it, and the `Definition` that another process makes of that."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NoReturn

from pydantic import ValidationError

from orchestrator.authoring import zones
from orchestrator.authoring.bounds import Bounds
from orchestrator.authoring.definition import Definition, Hook, StepSpec, Timing
from orchestrator.authoring.exits import Exits, exits_in_source
from orchestrator.authoring.options import Event, Retry, Signal
from orchestrator.authoring.schemas import Described, Schema, schema_of
from orchestrator.errors import InvalidTransition, StateError, UnknownFlow
from orchestrator.validation import explain
from orchestrator_stores.engine_state import Record

StoredTiming = float | Literal["computed"]


class WaitDescription(Record):
    """`schemas` has one for the fields' names, and another for their aliases if those differ."""

    name: str
    is_event: bool
    keyed: bool = False
    queue: bool = False
    schemas: list[Schema]


class StepDescription(Record):
    name: str
    next: str | None
    label: str | None
    timeout: float | None
    queue: str | None
    on_deadline: str | None
    branch: bool
    at_most_once: bool
    was: list[str]
    delay: StoredTiming
    deadline: StoredTiming | None
    may_skip: bool
    max_retries: int
    then: Literal["pause", "fail", "cancel", "skip"]
    waits: list[WaitDescription]
    hooks: dict[str, str]  # the method of each kind
    reminders: list[tuple[str, float]]
    exits: Exits


class FlowDescription(Record):
    """`routes` gives the queue that the worker's `task_routes` name for each label."""

    name: str
    version: int
    first: str
    queue: str | None
    express: bool | None
    upgrades: bool
    finalizer: str | None
    redacted: list[str]
    state: Schema
    steps: list[StepDescription]
    handlers: dict[str, StepDescription]
    routes: dict[str, str]


_STEP_FIELDS = ("name", "next", "label", "timeout", "queue", "on_deadline", "branch", "at_most_once", "was")
_FLOW_FIELDS = ("name", "version", "first", "queue", "express", "upgrades", "finalizer")


def _copied(source: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def describe(definition: Definition, queue_for: Callable[[str], str]) -> FlowDescription:
    specs = definition.listeners
    methods = [*(spec.name for spec in specs), *(hook.name for spec in specs for hook in spec.hooks.values())]
    labels = [f"{definition.name}.{method}" for method in methods]
    return FlowDescription(
        **_copied(definition, _FLOW_FIELDS),
        redacted=sorted(definition.redacted),
        state=schema_of(definition.source),
        steps=[_describe_step(definition, spec) for spec in definition.steps.values()],
        handlers={name: _describe_step(definition, spec) for name, spec in definition.handlers.items()},
        routes={label: queue_for(label) for label in labels},
    )


def _describe_step(definition: Definition, spec: StepSpec) -> StepDescription:
    return StepDescription(
        **_copied(spec, _STEP_FIELDS),
        delay="computed" if callable(spec.delay) else spec.delay,
        deadline="computed" if callable(spec.deadline) else spec.deadline,
        may_skip=spec.skip_if is not None,
        max_retries=spec.retry.max_retries,
        then=spec.retry.then,
        waits=[_describe_wait(wait) for wait in spec.waits],
        hooks={kind: hook.name for kind, hook in spec.hooks.items()},
        reminders=[(hook.name, hook.after) for hook in spec.reminders],
        exits=exits_in_source(definition.source, spec),
    )


def _describe_wait(wait: Signal | Event) -> WaitDescription:
    schemas = []
    if wait.model is not None:
        by_name, by_alias = schema_of(wait.model), schema_of(wait.model, by_alias=True)
        schemas = [by_name] if by_name == by_alias else [by_name, by_alias]
    if isinstance(wait, Event):
        return WaitDescription(name=wait.name, is_event=True, keyed=wait.key is not None, schemas=schemas)
    return WaitDescription(name=wait.name, is_event=False, queue=wait.queue, schemas=schemas)


def definition_from(flow: FlowDescription, bounds: Callable[[], Bounds]) -> Definition:
    """It can start, route, check and draw runs. Each of its functions raises."""
    handlers = {handler.name: _spec(handler) for handler in flow.handlers.values()}
    return Definition(
        **_copied(flow, _FLOW_FIELDS),
        steps={step.name: _spec(step) for step in flow.steps},
        codec=DescribedCodec(flow, bounds),
        redacted=frozenset(flow.redacted),
        source=flow,
        handlers={name: handlers[handler.name] for name, handler in flow.handlers.items()},
        described=True,
    )


def _missing_code(*_: Any) -> NoReturn:
    raise UnknownFlow("This process has only a description of the flow, and cannot run its code.")


def _timing(stored: StoredTiming) -> Timing:
    return _missing_code if isinstance(stored, str) else stored


def _spec(step: StepDescription) -> StepSpec:
    return StepSpec(
        **_copied(step, _STEP_FIELDS),
        body=_missing_code,
        delay=_timing(step.delay),
        deadline=None if step.deadline is None else _timing(step.deadline),
        skip_if=_missing_code if step.may_skip else None,
        retry=Retry(step.max_retries, then=step.then),
        waits=[_wait(wait) for wait in step.waits],
        hooks={kind: Hook(name, _missing_code) for kind, name in step.hooks.items()},
        reminders=[Hook(name, _missing_code, after) for name, after in step.reminders],
    )


def _wait(wait: WaitDescription) -> Signal | Event:
    model = Annotated[Any, Described(wait.schemas)] if wait.schemas else None
    if wait.is_event:
        return Event(wait.name, model, key=_missing_code if wait.keyed else None)
    return Signal(wait.name, model, wait.queue)


class DescribedCodec:
    """A state is a dict of JSON values here. The run's first attempt applies the defaults and the validators."""

    def __init__(self, flow: FlowDescription, bounds: Callable[[], Bounds]) -> None:
        self._flow, self._bounds = flow, bounds
        self._what = f"The state of {flow.name}"
        self.model = Described([flow.state], bytes_mode="base64")

    def make(self, values: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(values, Mapping):
            raise StateError(f"{self._what} must be a dict of its fields, not {type(values).__name__}.")
        state = self._checked(self.model, dict(values))
        if found := zones.collect(dict(values)):
            state[zones.STATE_KEY] = found
        return state

    def patched(self, text: str, version: int, changes: Mapping[str, Any]) -> str:
        """Only the changes are checked, so the flow's validators do not see them until it next loads its state."""
        schema = self._flow.state
        # The schema of a flow that holds others of its kind is a reference.
        own = schema.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], schema)
        partial = {**own, "$defs": schema.get("$defs", {}), "required": []}
        plain = self._checked(Described([partial], bytes_mode="base64"), dict(changes))
        values = self.load(text, version) | plain
        if found := values.get(zones.STATE_KEY, {}) | zones.collect(dict(changes)):
            values[zones.STATE_KEY] = found
        return self.dump(values)

    def _checked(self, model: Described, values: dict[str, Any]) -> dict[str, Any]:
        self._bounds().weigh(values, self._what)
        try:
            plain: dict[str, Any] = model.validate(values)
        except ValidationError as error:
            known = self._flow.state.get("properties", ())
            raise StateError(f"{self._what} is not valid. {explain(error, known)}") from None
        except ValueError as error:
            raise StateError(f"{self._what} cannot be saved as JSON: {error}") from None
        return plain

    def load(self, text: str, version: int) -> Any:
        if version != self._flow.version:
            raise InvalidTransition(
                f"The run was saved by version {version} of {self._flow.name}, and only the code of version "
                f"{self._flow.version} can upgrade it. Do this in a process that imports the flow."
            )
        return json.loads(text)

    def dump(self, state: Any) -> str:
        return self._bounds().encode(state, self._what)
