"""The `@step` and `@on` decorators, and the decorators that attach hooks to a step."""

from __future__ import annotations

import inspect
import types
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, TypeVar, Unpack, overload

from orchestrator.authoring.options import Event, Limit, Retry, Signal
from orchestrator.authoring.results import StepResult
from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, nearest

Method = TypeVar("Method", bound=Callable[..., Any])
Awaited = str | Signal | Event
Body = Callable[[Any, Any], StepResult | Awaitable[StepResult | None] | None]
When = Duration | Callable[[Any], Duration | datetime] | Callable[[Any, datetime], Duration | datetime]

HOOKS = ("on_enter", "on_exit", "on_reset", "on_resume", "guard", "after", "compensate")


class StepOptions(TypedDict, total=False):
    delay: When
    timeout: Duration | None
    retry: Retry
    queue: str | None
    skip_if: Callable[[Any], Any]
    wait_for: Awaited | Sequence[Awaited]
    deadline: When | None
    on_deadline: str | None
    branch: bool
    recovery: Literal["rerun", "pause"]
    limit: Limit | None
    atomic: bool
    was: str | Sequence[str]


class HandlerOptions(TypedDict, total=False):
    timeout: Duration | None
    retry: Retry
    atomic: bool


class Mark(NamedTuple):
    """What a decorator has made of a method: a hook of a step, or, with no step, a handler."""

    step: Step | None
    kind: str
    options: dict[str, Any]

    @property
    def decorator(self) -> str:
        return f"{self.step.name}.{self.kind}" if self.step else self.kind


def _marked(method: Method, mark: Mark) -> Method:
    if not inspect.isfunction(method):
        raise DefinitionError(f"@{mark.decorator} must decorate a plain method, not {type(method).__name__}.")
    # The mark goes on the method, so that a subclass's hook does not change its base class's step.
    method.__dict__["hook_of"] = [*method.__dict__.get("hook_of", ()), mark]
    return method


def _refuse_unknown(decorator: str, options: Iterable[str], known: Collection[str]) -> None:
    for option in options:
        if option not in known:
            raise DefinitionError(f"@{decorator} has no option {option!r}.{nearest(option, known)}")


class Step:
    """A method marked with `@step`. Its decorators attach hooks, which are methods of their own name.

    >>> @charge.compensate
    ... def refund(self, ctx): ...
    """

    def __init__(self, function: Callable[..., Any], options: StepOptions) -> None:
        self.function = function
        self.options = options
        self.name: str = function.__name__
        self.__doc__ = function.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        limit = self.options.get("limit")
        if isinstance(limit, Limit):
            limit.take_name(f"{owner.__module__}.{owner.__qualname__}.{name}")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    if not TYPE_CHECKING:  # so that they report a misspelt hook too

        def __getattr__(self, name):
            raise AttributeError(f"A step has no hook {name!r}.{nearest(name, HOOKS)}")

    def on_enter(self, method: Method) -> Method:
        """Once per visit, checkpointed before the first tick."""
        return self._attach("on_enter", method)

    def on_exit(self, method: Method) -> Method:
        """When a step that was entered is left, by any way but `repeat`."""
        return self._attach("on_exit", method)

    def on_reset(self, method: Method) -> Method:
        """After `ctx.repeat()`, before the new visit."""
        return self._attach("on_reset", method)

    def on_resume(self, method: Method) -> Method:
        """Before a rerun after a crash. A result that it returns stands in for the rerun."""
        return self._attach("on_resume", method)

    def guard(self, method: Method) -> Method:
        """Before entry and each tick. It returns nothing to pass, or a result."""
        return self._attach("guard", method)

    @overload
    def compensate(self, method: Method, /) -> Method: ...
    @overload
    def compensate(self, /, *, each_visit: bool = False) -> Callable[[Method], Method]: ...
    def compensate(self, method: Method | None = None, /, *, each_visit: bool = False) -> Any:
        """Undoes the step when the run fails or is cancelled: its last visit, or each of them, newest first."""
        if not isinstance(each_visit, bool):
            raise DefinitionError(f"each_visit in @{self.name}.compensate must be True or False, not {each_visit!r}.")
        if method is None:
            return lambda decorated: self._attach("compensate", decorated, each_visit=each_visit)
        return self._attach("compensate", method, each_visit=each_visit)

    def after(self, duration: Duration) -> Callable[[Method], Method]:
        """A reminder, this long after the step was entered. The wait and its deadline go on."""
        after = seconds(duration, f"The duration in @{self.name}.after(...)", DefinitionError)
        return lambda method: self._attach("after", method, after=after)

    def _attach(self, kind: str, method: Method, **options: Any) -> Method:
        return _marked(method, Mark(self, kind, options))


@overload
def step(function: Body, /) -> Step: ...
@overload
def step(**options: Unpack[StepOptions]) -> Callable[[Body], Step]: ...
def step(function: Callable[..., Any] | None = None, /, **options: Unpack[StepOptions]) -> Any:
    """Mark a method of a `Flow` as a step. Steps run in the order of the class body.

    >>> @step(retry=Retry(max_retries=5, backoff=2), timeout=30)
    ... def charge(self, ctx: StepContext):
    ...     self.charge_id = payments.charge(self.order_id, key=ctx.idempotency_key)
    """
    _refuse_unknown("step", options, StepOptions.__annotations__)

    def mark(method: Callable[..., Any]) -> Step:
        if not inspect.isfunction(method):
            raise DefinitionError(f"@step must decorate a plain method and takes options by name; it got {method!r}.")
        return Step(method, options)

    return mark if function is None else mark(function)


def on(*sources: Awaited, **options: Unpack[HandlerOptions]) -> Callable[[Method], Method]:
    """Mark a method of a `Flow` as the handler of these signals and events, at whatever step the run is.

    >>> @on(Event("paid", key=lambda flow: flow.invoice))
    ... def paid(self, ctx: StepContext):
    ...     return ctx.finish("paid")
    """
    _refuse_unknown("on", options, HandlerOptions.__annotations__)
    if not sources or not all(isinstance(source, str | Signal | Event) for source in sources):
        raise DefinitionError('@on takes signal names, Signal(...) or Event(...), as in @on("cancel").')
    return lambda method: _marked(method, Mark(None, "on", {**options, "sources": sources}))
