"""What the engine knows of a flow. `Flow` classes and YAML pipelines are both compiled to this."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from operator import attrgetter
from typing import Any, Protocol, runtime_checkable

from orchestrator.authoring.options import Event, Limit, Retry, Signal
from orchestrator_stores.records import RunRow

PIPELINE = "pipeline:"  # how the flow name of every pipeline begins
CANVAS = "canvas:"  # and that of every canvas

Code = Callable[[Any, Any], Any]  # of the state and a StepContext; may return an awaitable
Timing = float | Callable[[Any, datetime], Any]  # seconds, or a function of the state and the time


class Codec(Protocol):
    """Turns a run's state into JSON text and back. Both raise `StateError`."""

    def load(self, text: str, version: int) -> Any: ...

    def dump(self, state: Any) -> str: ...


@runtime_checkable
class FieldCodec(Codec, Protocol):
    """The codec of a state that has named fields, as a `Flow` does."""

    def make(self, values: Mapping[str, Any]) -> Any: ...

    def patched(self, text: str, version: int, changes: Mapping[str, Any]) -> str: ...


@dataclass(frozen=True)
class Hook:
    name: str
    code: Code
    after: float = 0.0  # for a reminder
    each_visit: bool = False  # for a compensation


@dataclass(frozen=True)
class StepSpec:
    """`next` is the step that `done` leads to, or None to finish. `hooks` is keyed by kind, such as "on_exit".

    A handler is described by one too, whose `waits` are what it handles.
    """

    name: str
    body: Code
    next: str | None = None
    label: str | None = None  # the Celery task's name; by default "Flow.step"
    delay: Timing = 0.0
    timeout: float | None = None
    retry: Retry = field(default_factory=Retry)
    queue: str | None = None
    skip_if: Callable[[Any], Any] | None = None
    waits: Sequence[Signal | Event] = ()
    deadline: Timing | None = None
    on_deadline: str | None = None
    branch: bool = False
    at_most_once: bool = False
    limit: Limit | None = None
    atomic: bool = False
    was: Sequence[str] = ()
    hooks: Mapping[str, Hook] = field(default_factory=dict)
    reminders: Sequence[Hook] = ()  # soonest first
    results: Sequence[str] | None = None  # the kinds of result that the body may return, if not all

    @cached_property
    def opens(self) -> bool:
        """Whether entering the step is a checkpoint of its own, before the body first runs."""
        return bool(self.waits or self.deadline is not None or self.reminders or "on_enter" in self.hooks)

    @cached_property
    def events(self) -> list[Event]:
        return [wait for wait in self.waits if isinstance(wait, Event)]

    @cached_property
    def wait_digest(self) -> str | None:
        """Changes when a deploy gives the step another event, or edits the function of an event's key."""
        return _digest_of(self.events)

    @cached_property
    def awaits(self) -> dict[str, bool]:
        return {wait.name: isinstance(wait, Signal) and wait.queue for wait in self.waits}


def _digest_of(events: Sequence[Event]) -> str | None:
    if not events:
        return None
    described = sorted(f"{event.name} {_words_of(event.key)}" for event in events)
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def _words_of(function: Any) -> list[object]:
    """The names and constants in a function. Unlike its bytecode, they outlast an upgrade of Python."""
    code = getattr(function, "__code__", None)
    if code is None:
        return [repr(function) if isinstance(function, attrgetter) else type(function).__name__]
    return [*code.co_names, *(value for value in code.co_consts if isinstance(value, str | int))]


@dataclass(frozen=True)
class Definition:
    """`finalizer` is the first of the steps that run after any ending. `missing` says what else a worker may lack."""

    name: str
    version: int
    steps: Mapping[str, StepSpec]
    first: str
    codec: Codec
    queue: str | None = None
    express: bool | None = None  # None leaves it to the setting
    needs_hero: bool = True
    upgrades: bool = False
    cancel_if: Code | None = None
    finalizer: str | None = None
    missing: Callable[[RunRow], str | None] | None = None
    relay: Callable[[RunRow, str], str | None] | None = None  # the child that takes a signal in the run's place
    why_not_start: Callable[[], str | None] | None = None  # such as a pipeline that has been turned off
    # Tells others of a run's ending, in a worker or not. It is called until it returns True.
    report: Callable[[RunRow, bool], bool] | None = None
    takes_jumps: bool = True  # whether an operator may name the step at which a run goes on
    redacted: frozenset[str] = frozenset()  # names of fields
    source: Any = None  # the Flow class, or the pipeline
    handlers: Mapping[str, StepSpec] = field(default_factory=dict)  # by the name of the signal or event
    described: bool = False  # made from what workers have stored, so it has no code

    @cached_property
    def _by_any_name(self) -> dict[str, StepSpec]:
        return {name: spec for spec in self.steps.values() for name in (spec.name, *spec.was)}

    def find(self, step: str) -> StepSpec | None:
        return self._by_any_name.get(step)

    def can_load(self, version: int) -> bool:
        return version == self.version or (version < self.version and self.upgrades and not self.described)

    def handler_of(self, run: RunRow) -> StepSpec | None:
        """The handler that the run is at, if any."""
        interrupted = run.control.interrupted
        return self.handlers.get(interrupted.name or "") if interrupted else None

    def work_of(self, run: RunRow) -> StepSpec | None:
        """The handler that the run is at, or else its step."""
        return self.handler_of(run) or self.find(run.step)

    @cached_property
    def listeners(self) -> list[StepSpec]:
        """The steps and the handlers, each once."""
        return [*self.steps.values(), *{id(spec): spec for spec in self.handlers.values()}.values()]

    @cached_property
    def awaited(self) -> frozenset[str]:
        """The names that steps wait for."""
        return frozenset(name for spec in self.steps.values() for name in spec.awaits)

    @cached_property
    def events(self) -> list[Event]:
        return [event for spec in self.listeners for event in spec.events]

    @cached_property
    def handler_events(self) -> list[Event]:
        return [event for event in self.events if event.name in self.handlers]

    @cached_property
    def handler_digest(self) -> str | None:
        """As a step's `wait_digest`, for the events of all handlers."""
        return _digest_of(self.handler_events)

    @cached_property
    def compensable(self) -> list[str]:
        return [name for name, spec in self._by_any_name.items() if "compensate" in spec.hooks]

    @cached_property
    def first_limit_key(self) -> Callable[[Any], Any] | None:
        """The key function of the first step whose limit has one."""
        return next((spec.limit.key for spec in self.steps.values() if spec.limit and spec.limit.key), None)

    @cached_property
    def signals(self) -> dict[str, Signal]:
        return {wait.name: wait for spec in self.listeners for wait in spec.waits if isinstance(wait, Signal)}

    @cached_property
    def targets(self) -> list[str]:
        """The steps that a jump may name."""
        return [name for name in self.steps if name != self.finalizer and self.takes_jumps]


@dataclass(frozen=True)
class NewRun:
    """A run about to be made: its definition and its state as JSON text. `start` and `spawn` take one for a flow."""

    definition: Definition
    state: str
    queue: str | None = None
    priority: int | None = None
    timeout: float | None = None
    label: str | None = None
    delay: Any = None
    redacted: Sequence[str] = ()  # names of fields, besides those that the definition marks
    headers: str | None = None  # as JSON; they override those that it inherits
    step: str | None = None  # where it begins, if not at the first
    reports_end: bool = False  # whether the definition's `report` follows its ending

    @cached_property
    def digest(self) -> str:
        """The same for two children that are given the same work."""
        return hashlib.sha256(f"{self.definition.name}/{self.state}{self.headers or ''}".encode()).hexdigest()[:32]
